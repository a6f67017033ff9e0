//! The AVX-512 kernel's own source, run on a software model of its instructions, so that its logic
//! is tested on CPUs that lack them.

use crate::cpu::Cpu;
use crate::cpu::avx2::Avx2;

#[allow(clippy::duplicate_mod, reason = "the same source is the point")]
#[path = "../cpu/avx512/vectors.rs"]
mod vectors;

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn new() -> Option<Avx512> {
        Avx2::detect().map(Avx512)
    }
}

impl Cpu for Avx512 {
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.run(work)
    }
}

/// What Intel's manual says each instruction does. Inlining these would take long to compile.
mod isa {
    use std::arch::x86_64::__m256i;
    pub use std::arch::x86_64::{_mm256_setr_epi64x, _mm256_shuffle_epi8};
    use std::array::from_fn;
    use std::mem::transmute;

    #[allow(non_camel_case_types, reason = "it stands in for the real type")]
    pub type __m512i = [[u8; 8]; 8];

    fn from_bytes(byte: impl Fn(usize) -> u8) -> __m512i {
        from_fn(|word| from_fn(|i| byte(8 * word + i)))
    }

    fn from_words(word: impl Fn(usize) -> u64) -> __m512i {
        from_fn(|i| word(i).to_le_bytes())
    }

    #[inline(never)]
    pub unsafe fn _mm512_loadu_si512(address: *const __m512i) -> __m512i {
        // SAFETY: the caller provides 64 bytes.
        unsafe { address.read() }
    }

    #[inline(never)]
    pub unsafe fn _mm512_storeu_si512(address: *mut __m512i, a: __m512i) {
        // SAFETY: the caller provides 64 bytes.
        unsafe { address.write(a) }
    }

    #[inline(never)]
    pub unsafe fn _mm512_zextsi256_si512(a: __m256i) -> __m512i {
        // SAFETY: both types are 32 plain bytes.
        let words: [u64; 4] = unsafe { transmute(a) };
        from_words(|i| if i < 4 { words[i] } else { 0 })
    }

    #[inline(never)]
    pub unsafe fn _mm512_set1_epi64(a: i64) -> __m512i {
        [a.to_le_bytes(); 8]
    }

    #[inline(never)]
    pub unsafe fn _mm512_and_si512(a: __m512i, b: __m512i) -> __m512i {
        from_words(|i| u64::from_le_bytes(a[i]) & u64::from_le_bytes(b[i]))
    }

    #[inline(never)]
    pub unsafe fn _mm512_xor_si512(a: __m512i, b: __m512i) -> __m512i {
        from_words(|i| u64::from_le_bytes(a[i]) ^ u64::from_le_bytes(b[i]))
    }

    #[inline(never)]
    pub unsafe fn _mm512_permutexvar_epi64(indices: __m512i, a: __m512i) -> __m512i {
        indices.map(|index| a[usize::from(index[0] & 7)])
    }

    #[inline(never)]
    pub unsafe fn _mm512_maskz_mov_epi8(mask: u64, a: __m512i) -> __m512i {
        from_bytes(|i| if mask >> i & 1 == 1 { a[i / 8][i % 8] } else { 0 })
    }

    #[inline(never)]
    pub unsafe fn _mm512_alignr_epi64<const WORDS: usize>(high: __m512i, low: __m512i) -> __m512i {
        from_fn(|i| [low, high].as_flattened()[i + WORDS])
    }

    /// Works on each 16 bytes by themselves.
    #[inline(never)]
    pub unsafe fn _mm512_alignr_epi8<const BYTES: usize>(high: __m512i, low: __m512i) -> __m512i {
        from_bytes(|i| match i % 16 + BYTES {
            0..16 => low.as_flattened()[i + BYTES],
            _ => high.as_flattened()[i + BYTES - 16],
        })
    }

    /// Bit i of each byte becomes its inner product with byte 7 - i of that word's matrix.
    #[inline(never)]
    pub unsafe fn _mm512_gf2p8affine_epi64_epi8<const ADD: u8>(
        x: __m512i,
        matrices: __m512i,
    ) -> __m512i {
        from_bytes(|i| {
            let (matrix, byte) = (matrices[i / 8], x[i / 8][i % 8]);
            let parity = |bit: usize| (matrix[7 - bit] & byte).count_ones() as u8 & 1;
            (0..8).fold(ADD, |sum, bit| sum ^ parity(bit) << bit)
        })
    }
}
