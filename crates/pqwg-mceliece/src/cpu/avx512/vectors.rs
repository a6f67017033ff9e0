//! A scalar becomes four 8 x 8 bit matrices, which `vgf2p8affineqb` applies to 64 bytes at once.
//!
//! The tests compile this file a second time, with a software model in place of `isa`.

use std::mem::transmute;

use super::Avx512;
use super::isa::*;
use crate::T;
use crate::cpu::{Bits, Elements, Select, Vectors};

#[derive(Clone, Copy)]
pub(crate) struct Zmm(__m512i);

/// The low bytes of 64 elements, and their high bytes.
type Bytes = [Zmm; 2];

impl Vectors for Avx512 {
    type Bits = Zmm;
    type Elements = Bytes;
    type Rows = [Bytes; 2 * T / 64];

    #[inline(always)]
    fn load_bits(self, words: &[u64]) -> Zmm {
        // SAFETY: `self` proves AVX-512, and the slice has 64 bytes.
        Zmm(unsafe { _mm512_loadu_si512(words[..8].as_ptr().cast()) })
    }

    #[inline(always)]
    fn splat_bits(self, word: u64) -> Zmm {
        // SAFETY: `self` proves AVX-512.
        Zmm(unsafe { _mm512_set1_epi64(word as i64) })
    }

    #[inline(always)]
    fn zero_rows(self) -> Self::Rows {
        [[self.splat_bits(0); 2]; 2 * T / 64]
    }

    /// The matrices from low byte to low, low to high, high to low and high to high.
    #[inline(always)]
    fn factor(self, scalar: u16) -> [Zmm; 4] {
        // SAFETY: `self` proves AVX-512 and GFNI.
        unsafe {
            // Each word gathers one byte of eight multiples, last first: a matrix's columns.
            let (low, high) = (0x0002_0406_080a_0c0e, 0x0103_0507_090b_0d0f);
            let gather = _mm256_setr_epi64x(low, high, low, high);
            let columns = _mm256_shuffle_epi8(self.0.multiples(scalar), gather);
            // Applying a matrix to the unit vectors transposes it.
            let units = _mm512_set1_epi64(0x0102_0408_1020_4080);
            let rows = _mm512_gf2p8affine_epi64_epi8::<0>(units, _mm512_zextsi256_si512(columns));
            let mut matrices = [Zmm(rows); 4];
            for (word, matrix) in (0..4).zip(&mut matrices) {
                matrix.0 = _mm512_permutexvar_epi64(_mm512_set1_epi64(word), rows);
            }
            matrices
        }
    }
}

impl Bits for Zmm {
    const WORDS: usize = 8;

    #[inline(always)]
    fn and(self, other: Zmm) -> Zmm {
        // SAFETY: `self` proves AVX-512.
        Zmm(unsafe { _mm512_and_si512(self.0, other.0) })
    }

    #[inline(always)]
    fn xor(self, other: Zmm) -> Zmm {
        // SAFETY: `self` proves AVX-512.
        Zmm(unsafe { _mm512_xor_si512(self.0, other.0) })
    }

    #[inline(always)]
    fn store(self, words: &mut [u64]) {
        // SAFETY: `self` proves AVX-512, and the slice has 64 bytes.
        unsafe { _mm512_storeu_si512(words[..8].as_mut_ptr().cast(), self.0) }
    }
}

impl Select for Zmm {
    #[inline(always)]
    fn select(self, other: Zmm, mask: u32) -> Zmm {
        // SAFETY: `self` proves AVX-512.
        let mask = Zmm(unsafe { _mm512_set1_epi64(i64::from(mask as i32)) });
        self.xor(self.xor(other).and(mask))
    }
}

impl Zmm {
    #[inline(always)]
    fn apply(self, bytes: Zmm) -> Zmm {
        // SAFETY: `self` proves AVX-512 and GFNI.
        Zmm(unsafe { _mm512_gf2p8affine_epi64_epi8::<0>(bytes.0, self.0) })
    }

    #[inline(always)]
    fn shift_down(self) -> Zmm {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let next_quarters = _mm512_alignr_epi64::<2>(_mm512_set1_epi64(0), self.0);
            Zmm(_mm512_alignr_epi8::<1>(next_quarters, self.0))
        }
    }

    #[inline(always)]
    fn clear(self, byte: usize) -> Zmm {
        // SAFETY: `self` proves AVX-512.
        Zmm(unsafe { _mm512_maskz_mov_epi8(!(1 << byte), self.0) })
    }

    #[inline(always)]
    fn bytes(self) -> [u8; 64] {
        // SAFETY: both types are 64 plain bytes.
        unsafe { transmute(self.0) }
    }
}

impl Elements for Bytes {
    const LANES: usize = 64;
    type Factor = [Zmm; 4];

    #[inline(always)]
    fn load(&mut self, elements: &[u16]) {
        let mut bytes = [[0; 64]; 2];
        for (lane, element) in elements[..64].iter().enumerate() {
            [bytes[0][lane], bytes[1][lane]] = element.to_le_bytes();
        }
        // SAFETY: both types are 128 plain bytes.
        [self[0].0, self[1].0] = unsafe { transmute::<[[u8; 64]; 2], [__m512i; 2]>(bytes) };
    }

    #[inline(always)]
    fn store(self, elements: &mut [u16]) {
        let (low, high) = (self[0].bytes(), self[1].bytes());
        for (lane, element) in elements[..64].iter_mut().enumerate() {
            *element = u16::from_le_bytes([low[lane], high[lane]]);
        }
    }

    #[inline(always)]
    fn first(self) -> u16 {
        u16::from_le_bytes([self[0].bytes()[0], self[1].bytes()[0]])
    }

    #[inline(always)]
    fn shift_down(self) -> Bytes {
        [self[0].shift_down(), self[1].shift_down()]
    }

    #[inline(always)]
    fn clear(self, lane: usize) -> Bytes {
        [self[0].clear(lane), self[1].clear(lane)]
    }

    #[inline(always)]
    fn combine(a: &[Zmm; 4], x: Bytes, b: &[Zmm; 4], y: Bytes) -> Bytes {
        let mut sum = x;
        for (byte, sum) in sum.iter_mut().enumerate() {
            let ax = a[byte].apply(x[0]).xor(a[2 + byte].apply(x[1]));
            let by = b[byte].apply(y[0]).xor(b[2 + byte].apply(y[1]));
            *sum = ax.xor(by);
        }
        sum
    }
}
