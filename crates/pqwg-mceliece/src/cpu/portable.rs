//! Plain integers, in shapes that compilers turn into SSE2 or NEON.

use super::{Bits, Cpu, Elements, Select, Vectors};
use crate::T;
use crate::field::{M, times_z};

const LANES: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Cpu for Portable {
    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }
}

impl Vectors for Portable {
    type Bits = [u64; 2];
    type Elements = [u16; LANES];
    type Rows = [[u16; LANES]; 2 * T / LANES];

    #[inline(always)]
    fn load_bits(self, words: &[u64]) -> [u64; 2] {
        [words[0], words[1]]
    }

    #[inline(always)]
    fn splat_bits(self, word: u64) -> [u64; 2] {
        [word; 2]
    }

    #[inline(always)]
    fn zero_rows(self) -> Self::Rows {
        [[0; LANES]; 2 * T / LANES]
    }

    /// The scalar times each power of z.
    #[inline(always)]
    fn factor(self, scalar: u16) -> [u16; M] {
        let mut multiples = [scalar; M];
        for bit in 1..M {
            multiples[bit] = times_z(multiples[bit - 1]);
        }
        multiples
    }
}

impl Bits for [u64; 2] {
    const WORDS: usize = 2;

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        [self[0] & other[0], self[1] & other[1]]
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        [self[0] ^ other[0], self[1] ^ other[1]]
    }

    #[inline(always)]
    fn store(self, words: &mut [u64]) {
        words[..2].copy_from_slice(&self);
    }
}

impl Select for u16 {
    #[inline(always)]
    fn select(self, other: u16, mask: u32) -> u16 {
        self ^ (self ^ other) & mask as u16
    }
}

impl Elements for [u16; LANES] {
    const LANES: usize = LANES;
    type Factor = [u16; M];

    #[inline(always)]
    fn load(&mut self, elements: &[u16]) {
        self.copy_from_slice(&elements[..LANES]);
    }

    #[inline(always)]
    fn store(self, elements: &mut [u16]) {
        elements[..LANES].copy_from_slice(&self);
    }

    #[inline(always)]
    fn first(self) -> u16 {
        self[0]
    }

    #[inline(always)]
    fn shift_down(self) -> Self {
        let mut shifted = [0; LANES];
        shifted[..LANES - 1].copy_from_slice(&self[1..]);
        shifted
    }

    #[inline(always)]
    fn clear(mut self, lane: usize) -> Self {
        self[lane] = 0;
        self
    }

    #[inline(always)]
    fn combine(a: &[u16; M], x: Self, b: &[u16; M], y: Self) -> Self {
        let mut sum = [0; LANES];
        for lane in 0..LANES {
            for bit in 0..M {
                let mask = |element: u16| ((element << (15 - bit)) as i16 >> 15) as u16;
                sum[lane] ^= a[bit] & mask(x[lane]) ^ b[bit] & mask(y[lane]);
            }
        }
        sum
    }
}
