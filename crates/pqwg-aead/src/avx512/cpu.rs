//! [`Instructions`] on the CPU.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Instructions, LANES, Wide};
use crate::Packet;
use crate::batch::{self, Kernel, Keystream, Lanes};
use crate::poly1305::{OneTimeKey, Tag};

/// Proof that the CPU has AVX-512 F, BW and IFMA, and BMI2.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

/// Calls `$body` in a function of its own that is compiled for AVX-512. Unoptimised, each such
/// function has a large stack frame, which inlining them into each other would add up.
macro_rules! with_avx512 {
    (|$cpu:ident = $proof:ident, $($name:ident: $type:ty),+| -> $result:ty $body:block) => {{
        #[target_feature(enable = "avx512f,avx512bw,avx512ifma,bmi2")]
        fn compiled($cpu: Avx512, $($name: $type),+) -> $result $body
        // SAFETY: the first argument proves that the CPU has the features.
        unsafe { compiled($proof, $($name),+) }
    }};
}

impl Avx512 {
    pub(crate) fn detect() -> Option<Avx512> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512ifma")
            && is_x86_feature_detected!("bmi2");
        present.then_some(Avx512(()))
    }

    pub(crate) fn seal(self, key: &[u8; 32], packets: &mut [Packet<'_>]) {
        with_avx512!(|cpu = self, key: &[u8; 32], packets: &mut [Packet<'_>]| -> () {
            batch::seal(cpu, key, packets)
        })
    }

    pub(crate) fn open(self, key: &[u8; 32], packets: &mut [Packet<'_>]) -> u64 {
        with_avx512!(|cpu = self, key: &[u8; 32], packets: &mut [Packet<'_>]| -> u64 {
            batch::open(cpu, key, packets)
        })
    }
}

impl Kernel<LANES> for Avx512 {
    #[inline(always)]
    fn keystream(self, key: &[u8; 32], lanes: &Lanes<LANES>, out: &mut Keystream<LANES>) {
        with_avx512!(|cpu = self, key: &[u8; 32], lanes: &Lanes<LANES>, out: &mut Keystream<LANES>| -> () {
            Wide(cpu).keystream(key, lanes, out)
        })
    }

    #[inline(always)]
    fn tags(self, keys: &[OneTimeKey], packets: &[Packet<'_>], tags: &mut [Tag; LANES]) {
        with_avx512!(|cpu = self, keys: &[OneTimeKey], packets: &[Packet<'_>], tags: &mut [Tag; LANES]| -> () {
            Wide(cpu).tags(keys, packets, tags)
        })
    }
}

/// Defines methods that touch no memory but their arguments.
macro_rules! instructions {
    ($(fn $name:ident $(<$bits:ident: $bits_type:ty>)? ($($arg:ident: $type:ty),+) -> $result:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name $(<const $bits: $bits_type>)? (self, $($arg: $type),+) -> $result {
            // SAFETY: `self` proves that the CPU has the instruction. Each `transmute` is between
            // 64 bytes of plain integers.
            unsafe { $body }
        }
    )+};
}

type V = __m512i;

impl Instructions for Avx512 {
    type Vector = V;

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> V {
        let present = bytes.len().min(64) as u32;
        // SAFETY: `self` proves that the CPU has the instructions. The load touches only the bytes
        // whose bits are in the mask, and those are inside `bytes`.
        unsafe { _mm512_maskz_loadu_epi8(_bzhi_u64(u64::MAX, present), bytes.as_ptr().cast()) }
    }

    instructions! {
        fn load32(words: &[u32; 16]) -> V = transmute::<[u32; 16], V>(*words);
        fn load64(words: &[u64; 8]) -> V = transmute::<[u64; 8], V>(*words);
        fn store(vector: V) -> [u8; 64] = transmute::<V, [u8; 64]>(vector);
        fn splat32(word: u32) -> V = _mm512_set1_epi32(word as i32);
        fn splat64(word: u64) -> V = _mm512_set1_epi64(word as i64);
        fn and(a: V, b: V) -> V = _mm512_and_si512(a, b);
        fn or(a: V, b: V) -> V = _mm512_or_si512(a, b);
        fn xor(a: V, b: V) -> V = _mm512_xor_si512(a, b);
        fn add32(a: V, b: V) -> V = _mm512_add_epi32(a, b);
        fn add64(a: V, b: V) -> V = _mm512_add_epi64(a, b);
        fn rotate_left32<BITS: i32>(a: V) -> V = _mm512_rol_epi32::<BITS>(a);
        fn shift_left64<BITS: u32>(a: V) -> V = _mm512_slli_epi64::<BITS>(a);
        fn shift_right64<BITS: u32>(a: V) -> V = _mm512_srli_epi64::<BITS>(a);
        fn madd_low(sum: V, a: V, b: V) -> V = _mm512_madd52lo_epu64(sum, a, b);
        fn madd_high(sum: V, a: V, b: V) -> V = _mm512_madd52hi_epu64(sum, a, b);
        fn greater64(a: V, b: V) -> u8 = _mm512_cmpgt_epu64_mask(a, b);
        fn select64(mask: u8, set: V, clear: V) -> V = _mm512_mask_blend_epi64(mask, clear, set);
        fn interleave32(a: V, b: V) -> [V; 2] =
            [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)];
        fn interleave64(a: V, b: V) -> [V; 2] =
            [_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b)];
        fn deal_quarters(a: V, b: V) -> [V; 2] = [
            _mm512_shuffle_i32x4::<0b10_00_10_00>(a, b),
            _mm512_shuffle_i32x4::<0b11_01_11_01>(a, b),
        ];
    }
}
