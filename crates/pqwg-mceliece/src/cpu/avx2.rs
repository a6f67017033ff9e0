//! AVX2. A scalar becomes tables that `vpshufb` looks nibbles up in. The tables stay in
//! registers, so no address depends on a secret.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Bits, Cpu, Elements, Select, Vectors};
use crate::T;

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        (has!("avx2") && has!("bmi1") && has!("bmi2") && has!("popcnt")).then_some(Avx2(()))
    }

    /// `scalar * z^j` in 16-bit lane j, for j up to 12.
    #[inline(always)]
    pub fn multiples(self, scalar: u16) -> __m256i {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let powers =
                _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 0, 0, 0);
            let (scalar, low_bits) = (_mm256_set1_epi16(scalar as i16), _mm256_set1_epi16(0x1fff));
            let low = _mm256_and_si256(_mm256_mullo_epi16(scalar, powers), low_bits);
            let excess = _mm256_mulhi_epu16(_mm256_slli_epi16::<3>(scalar), powers);
            // z^13 = (z + 1)(z^3 + 1). Folding once leaves three bits over, which a table folds.
            let excess = _mm256_xor_si256(excess, _mm256_slli_epi16::<1>(excess));
            let folded =
                _mm256_xor_si256(_mm256_xor_si256(low, excess), _mm256_slli_epi16::<3>(excess));
            let table = _mm256_set1_epi64x(0x415a_776c_2d36_1b00);
            let rest = _mm256_shuffle_epi8(table, _mm256_srli_epi16::<13>(folded));
            _mm256_xor_si256(_mm256_and_si256(folded, low_bits), rest)
        }
    }
}

impl Cpu for Avx2 {
    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        #[inline(never)]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves these features.
        unsafe { with_avx2(work) }
    }
}

/// As [`Elements`], the low bytes of 16 elements and then their high bytes.
#[derive(Clone, Copy)]
pub(crate) struct Ymm(__m256i);

/// Shuffles that build the four tables of a factor from [`Avx2::multiples`]. Entry `[table][bit]`
/// puts a byte of that bit's multiple at each index that has the bit, and zero elsewhere.
///
/// Even tables serve low nibbles and odd ones high nibbles. Tables 0 and 1 give the byte of the
/// product that belongs in the same half of the vector; 2 and 3 give the other.
static TABLE_SHUFFLES: [[[u8; 32]; 4]; 4] = {
    let (mut shuffles, mut i) = ([[[0x80; 32]; 4]; 4], 0);
    while i < 4 * 4 * 32 {
        let (table, bit, index) = (i / 128, i / 32 % 4, i % 32);
        if index >> bit & 1 == 1 {
            let (multiple, byte) = (table % 2 * 4 + bit, (table / 2) ^ (index / 16));
            shuffles[table][bit][index] = (2 * multiple + byte) as u8;
        }
        i += 1;
    }
    shuffles
};

impl Vectors for Avx2 {
    type Bits = Ymm;
    type Elements = Ymm;
    type Rows = [Ymm; 2 * T / 16];

    #[inline(always)]
    fn load_bits(self, words: &[u64]) -> Ymm {
        // SAFETY: `self` proves AVX2, and the slice has 32 bytes.
        Ymm(unsafe { _mm256_loadu_si256(words[..4].as_ptr().cast()) })
    }

    #[inline(always)]
    fn reload_bits(self, words: &[u64]) -> Ymm {
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        struct Unaligned(__m256i);
        // SAFETY: the slice has 32 bytes, and any bytes are a vector.
        Ymm(unsafe { words[..4].as_ptr().cast::<Unaligned>().read_volatile() }.0)
    }

    #[inline(always)]
    fn splat_bits(self, word: u64) -> Ymm {
        // SAFETY: `self` proves AVX2.
        Ymm(unsafe { _mm256_set1_epi64x(word as i64) })
    }

    #[inline(always)]
    fn zero_rows(self) -> Self::Rows {
        [self.splat_bits(0); 2 * T / 16]
    }

    #[inline(always)]
    fn factor(self, scalar: u16) -> [Ymm; 4] {
        let multiples = self.multiples(scalar);
        let mut tables = [self.splat_bits(0); 4];
        for (table, shuffles) in tables.iter_mut().zip(&TABLE_SHUFFLES) {
            for shuffle in shuffles {
                // SAFETY: `self` proves AVX2, and the array has 32 bytes.
                *table = table.xor(Ymm(unsafe {
                    _mm256_shuffle_epi8(multiples, _mm256_loadu_si256(shuffle.as_ptr().cast()))
                }));
            }
        }
        tables
    }
}

impl Bits for Ymm {
    const WORDS: usize = 4;

    #[inline(always)]
    fn and(self, other: Ymm) -> Ymm {
        // SAFETY: `self` proves AVX2.
        Ymm(unsafe { _mm256_and_si256(self.0, other.0) })
    }

    #[inline(always)]
    fn xor(self, other: Ymm) -> Ymm {
        // SAFETY: `self` proves AVX2.
        Ymm(unsafe { _mm256_xor_si256(self.0, other.0) })
    }

    #[inline(always)]
    fn store(self, words: &mut [u64]) {
        // SAFETY: `self` proves AVX2, and the slice has 32 bytes.
        unsafe { _mm256_storeu_si256(words[..4].as_mut_ptr().cast(), self.0) }
    }
}

impl Select for Ymm {
    #[inline(always)]
    fn select(self, other: Ymm, mask: u32) -> Ymm {
        // SAFETY: `self` proves AVX2.
        Ymm(unsafe { _mm256_blendv_epi8(self.0, other.0, _mm256_set1_epi32(mask as i32)) })
    }
}

impl Ymm {
    /// The parts of the product that stay in their half of the vector, and those that cross over.
    #[inline(always)]
    fn look_up(self, tables: &[Ymm; 4]) -> (Ymm, Ymm) {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let nibble = _mm256_set1_epi8(15);
            let low = _mm256_and_si256(self.0, nibble);
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(self.0), nibble);
            let [a, b, c, d] = *tables;
            (
                Ymm(_mm256_shuffle_epi8(a.0, low)).xor(Ymm(_mm256_shuffle_epi8(b.0, high))),
                Ymm(_mm256_shuffle_epi8(c.0, low)).xor(Ymm(_mm256_shuffle_epi8(d.0, high))),
            )
        }
    }

    #[inline(always)]
    fn bytes(self) -> [[u8; 16]; 2] {
        // SAFETY: both types are 32 plain bytes.
        unsafe { transmute(self.0) }
    }
}

impl Elements for Ymm {
    const LANES: usize = 16;
    type Factor = [Ymm; 4];

    #[inline(always)]
    fn load(&mut self, elements: &[u16]) {
        let mut bytes = [[0; 16]; 2];
        for (lane, element) in elements[..16].iter().enumerate() {
            [bytes[0][lane], bytes[1][lane]] = element.to_le_bytes();
        }
        // SAFETY: both types are 32 plain bytes.
        self.0 = unsafe { transmute::<[[u8; 16]; 2], __m256i>(bytes) };
    }

    #[inline(always)]
    fn store(self, elements: &mut [u16]) {
        let [low, high] = self.bytes();
        for (lane, element) in elements[..16].iter_mut().enumerate() {
            *element = u16::from_le_bytes([low[lane], high[lane]]);
        }
    }

    #[inline(always)]
    fn first(self) -> u16 {
        let [low, high] = self.bytes();
        u16::from_le_bytes([low[0], high[0]])
    }

    #[inline(always)]
    fn shift_down(self) -> Ymm {
        // SAFETY: `self` proves AVX2.
        Ymm(unsafe { _mm256_bsrli_epi128::<1>(self.0) })
    }

    #[inline(always)]
    fn clear(self, lane: usize) -> Ymm {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let lanes = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let lanes = _mm256_broadcastsi128_si256(lanes);
            let chosen = _mm256_cmpeq_epi8(lanes, _mm256_set1_epi8(lane as i8));
            Ymm(_mm256_andnot_si256(chosen, self.0))
        }
    }

    #[inline(always)]
    fn combine(a: &[Ymm; 4], x: Ymm, b: &[Ymm; 4], y: Ymm) -> Ymm {
        let (ax, by) = (x.look_up(a), y.look_up(b));
        let crossing = ax.1.xor(by.1).0;
        // SAFETY: `x` proves AVX2.
        let crossed = Ymm(unsafe { _mm256_permute2x128_si256::<1>(crossing, crossing) });
        ax.0.xor(by.0).xor(crossed)
    }
}
