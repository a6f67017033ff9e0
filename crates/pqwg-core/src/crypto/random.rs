//! The random generator: ChaCha20 with fast key erasure.

use zeroize::Zeroizing;

use super::{Secret, symmetric::kdf1, symmetric::xor_key_stream};

/// Every draw replaces the key, so a stolen state reveals nothing that was drawn before.
pub struct Random {
    /// Boxed, so that moving a device leaves no copy.
    key: Box<Secret>,
}

impl Random {
    pub fn new(seed: &[u8; 32]) -> Random {
        let mut key = Box::<Secret>::default();
        key.copy_from_slice(seed);
        Random { key }
    }

    pub fn reseed(&mut self, fresh: &Secret) {
        self.key.iter_mut().zip(fresh.iter()).for_each(|(byte, fresh)| *byte ^= fresh);
    }

    /// A generator for one purpose. Two copies of one state agree only if `context` does too.
    pub fn fork(&mut self, context: &[&[u8]]) -> Random {
        Random::new(&kdf1(&self.draw(), context))
    }

    pub fn draw<const N: usize>(&mut self) -> Zeroizing<[u8; N]> {
        const { assert!(N <= 64) };
        let mut stream = Zeroizing::new([0; 96]);
        xor_key_stream(&self.key, &mut stream[..32 + N]);
        let (next_key, rest) = stream.split_at(32);
        self.key.copy_from_slice(next_key);
        let mut drawn = Zeroizing::new([0; N]);
        drawn.copy_from_slice(&rest[..N]);
        drawn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draw_erases_the_key_and_is_not_the_next_key() {
        let mut random = Random::new(&[7; 32]);
        let first = random.draw::<32>();
        assert_ne!(**random.key, [7; 32]);
        assert_ne!(**random.key, *first);
        assert_ne!(*random.draw::<32>(), *first);
    }
}
