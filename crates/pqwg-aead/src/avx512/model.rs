//! [`Instructions`] in plain arithmetic.

use std::array::from_fn;

use super::Instructions;

#[derive(Clone, Copy)]
pub(crate) struct Model;

type V = [u64; 8];

const LOW_52: u64 = (1 << 52) - 1;

fn word32(vector: V, i: usize) -> u32 {
    (vector[i / 2] >> (i % 2 * 32)) as u32
}

fn from_words32(word: impl Fn(usize) -> u32) -> V {
    from_fn(|i| u64::from(word(2 * i)) | u64::from(word(2 * i + 1)) << 32)
}

/// The hardware ignores bits from 52 up, and lets sums wrap. The model insists that the kernel
/// never relies on either.
fn product52(a: u64, b: u64) -> u128 {
    assert!(a <= LOW_52 && b <= LOW_52, "a factor is too wide for IFMA");
    u128::from(a) * u128::from(b)
}

impl Instructions for Model {
    type Vector = V;

    fn load(self, bytes: &[u8]) -> V {
        from_fn(|i| u64::from_le_bytes(from_fn(|j| *bytes.get(8 * i + j).unwrap_or(&0))))
    }

    fn load32(self, words: &[u32; 16]) -> V {
        from_words32(|i| words[i])
    }

    fn load64(self, words: &[u64; 8]) -> V {
        *words
    }

    fn store(self, vector: V) -> [u8; 64] {
        from_fn(|i| vector[i / 8].to_le_bytes()[i % 8])
    }

    fn splat32(self, word: u32) -> V {
        from_words32(|_| word)
    }

    fn splat64(self, word: u64) -> V {
        [word; 8]
    }

    fn and(self, a: V, b: V) -> V {
        from_fn(|i| a[i] & b[i])
    }

    fn or(self, a: V, b: V) -> V {
        from_fn(|i| a[i] | b[i])
    }

    fn xor(self, a: V, b: V) -> V {
        from_fn(|i| a[i] ^ b[i])
    }

    fn add32(self, a: V, b: V) -> V {
        from_words32(|i| word32(a, i).wrapping_add(word32(b, i)))
    }

    fn add64(self, a: V, b: V) -> V {
        from_fn(|i| a[i].strict_add(b[i]))
    }

    fn rotate_left32<const BITS: i32>(self, a: V) -> V {
        from_words32(|i| word32(a, i).rotate_left(BITS as u32))
    }

    fn shift_left64<const BITS: u32>(self, a: V) -> V {
        a.map(|word| word << BITS)
    }

    fn shift_right64<const BITS: u32>(self, a: V) -> V {
        a.map(|word| word >> BITS)
    }

    fn madd_low(self, sum: V, a: V, b: V) -> V {
        self.add64(sum, from_fn(|i| product52(a[i], b[i]) as u64 & LOW_52))
    }

    fn madd_high(self, sum: V, a: V, b: V) -> V {
        self.add64(sum, from_fn(|i| (product52(a[i], b[i]) >> 52) as u64))
    }

    fn greater64(self, a: V, b: V) -> u8 {
        (0..8).map(|i| u8::from(a[i] > b[i]) << i).sum()
    }

    fn select64(self, mask: u8, set: V, clear: V) -> V {
        from_fn(|i| if mask >> i & 1 == 1 { set[i] } else { clear[i] })
    }

    fn interleave32(self, a: V, b: V) -> [V; 2] {
        [0, 2].map(|first| from_words32(|i| word32([a, b][i % 2], i / 4 * 4 + first + i % 4 / 2)))
    }

    fn interleave64(self, a: V, b: V) -> [V; 2] {
        [0, 1].map(|first| from_fn(|i| [a, b][i % 2][i / 2 * 2 + first]))
    }

    fn deal_quarters(self, a: V, b: V) -> [V; 2] {
        [0, 1].map(|first| from_fn(|i| [a, b][i / 4][(first + i % 4 / 2 * 2) * 2 + i % 2]))
    }
}
