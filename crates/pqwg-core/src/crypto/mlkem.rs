//! ML-KEM (FIPS 203) in its two sizes, with explicit coins and keys that are wiped.

use libcrux_ml_kem::{MlKemPrivateKey, mlkem768, mlkem1024};
use zeroize::Zeroize;

use super::{Secret, kem::Encapsulation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MlKem {
    K768,
    K1024,
}

pub enum SecretKey {
    K768(Wiped<2400>),
    K1024(Wiped<3168>),
}

pub struct Wiped<const LEN: usize>(Box<MlKemPrivateKey<LEN>>);

impl<const LEN: usize> Drop for Wiped<LEN> {
    fn drop(&mut self) {
        self.0[0..].zeroize();
    }
}

/// Expands `$body` for each size, with `$library` naming that size's module.
macro_rules! for_size {
    ($size:expr, $library:ident, $variant:ident => $body:expr) => {
        with_room(|| match $size {
            MlKem::K768 => {
                use mlkem768 as $library;
                let $variant = SecretKey::K768;
                $body
            }
            MlKem::K1024 => {
                use mlkem1024 as $library;
                let $variant = SecretKey::K1024;
                $body
            }
        })
    };
}

impl MlKem {
    pub fn public_len(self) -> usize {
        match self {
            MlKem::K768 => 1184,
            MlKem::K1024 => 1568,
        }
    }

    pub fn ciphertext_len(self) -> usize {
        match self {
            MlKem::K768 => 1088,
            MlKem::K1024 => 1568,
        }
    }

    pub fn keygen(self, coins: &[u8; 64]) -> (Vec<u8>, SecretKey) {
        for_size!(self, library, secret_key => {
            let (secret, public) = library::generate_key_pair(*coins).into_parts();
            (public.as_slice().to_vec(), secret_key(Wiped(Box::new(secret))))
        })
    }

    /// The standard's length and modulus checks: every 12-bit coefficient is below q.
    pub fn is_valid(self, public: &[u8]) -> bool {
        const Q: u32 = 3329;
        const SEED_LEN: usize = 32;
        let reduced = |&[a, b, c]: &[u8; 3]| {
            let pair = u32::from_le_bytes([a, b, c, 0]);
            pair & 0xfff < Q && pair >> 12 < Q
        };
        public.len() == self.public_len()
            && public[..public.len() - SEED_LEN].as_chunks().0.iter().all(reduced)
    }

    /// `None` if the key is malformed.
    pub fn encapsulate(self, public: &[u8], coins: &[u8; 32]) -> Option<Encapsulation> {
        if !self.is_valid(public) {
            return None;
        }
        for_size!(self, library, _secret_key => {
            let (ciphertext, shared) = library::encapsulate(&public.try_into().ok()?, *coins);
            Some(Encapsulation::new(ciphertext.as_slice(), &shared))
        })
    }
}

impl SecretKey {
    /// `None` only for a wrong length: a bad ciphertext yields an unrelated key.
    pub fn decapsulate(&self, ciphertext: &[u8]) -> Option<Secret> {
        with_room(|| {
            Some(Secret::new(match self {
                SecretKey::K768(key) => mlkem768::decapsulate(&key.0, &ciphertext.try_into().ok()?),
                SecretKey::K1024(key) => {
                    mlkem1024::decapsulate(&key.0, &ciphertext.try_into().ok()?)
                }
            }))
        })
    }
}

/// Unoptimised, the library's frames overflow a small stack, so a debug build lends it a large one.
fn with_room<T>(work: impl FnOnce() -> T) -> T {
    if cfg!(debug_assertions) { stacker::maybe_grow(1 << 20, 4 << 20, work) } else { work() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_modulus_check_agrees_with_the_library_at_every_coefficient() {
        let (public, _) = MlKem::K768.keygen(&[1; 64]);
        assert!(MlKem::K768.is_valid(&public));
        for coefficient in 0..768 {
            for value in [3328u16, 3329, 4095] {
                let mut key = public.clone();
                let (at, shift) = (coefficient * 3 / 2, coefficient % 2 * 4);
                let word = u16::from_le_bytes([key[at], key[at + 1]]) & !(0xfff << shift);
                key[at..at + 2].copy_from_slice(&(word | value << shift).to_le_bytes());
                let library = mlkem768::validate_public_key(&key[..].try_into().unwrap());
                assert_eq!(MlKem::K768.is_valid(&key), value < 3329);
                assert_eq!(library, value < 3329);
            }
        }
    }
}
