//! The AVX-512 kernel: sixteen ChaCha20 blocks, and sixteen packets' Poly1305 in IFMA, at a time.
//!
//! All the logic is written over [`Instructions`], one method an instruction. `cpu` maps each to
//! its intrinsic and `model` to plain arithmetic, so the logic is tested on every machine.

mod chacha20;
#[cfg(target_arch = "x86_64")]
mod cpu;
mod ifma;
#[cfg(test)]
mod model;

#[cfg(target_arch = "x86_64")]
pub(crate) use cpu::Avx512;
#[cfg(test)]
pub(crate) use model::Model;

use crate::Packet;
use crate::batch::{Kernel, Keystream, Lanes};
use crate::poly1305::{OneTimeKey, Tag};

pub(crate) const LANES: usize = 16;

/// The instructions that the kernel uses. A *quarter* is 128 bits of a vector.
pub(crate) trait Instructions: Copy {
    type Vector: Copy;

    /// Loads up to 64 bytes, and zeros for those that `bytes` lacks.
    fn load(self, bytes: &[u8]) -> Self::Vector;
    fn load32(self, words: &[u32; 16]) -> Self::Vector;
    fn load64(self, words: &[u64; 8]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [u8; 64];
    fn splat32(self, word: u32) -> Self::Vector;
    fn splat64(self, word: u64) -> Self::Vector;

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn or(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add32(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add64(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn rotate_left32<const BITS: i32>(self, a: Self::Vector) -> Self::Vector;
    fn shift_left64<const BITS: u32>(self, a: Self::Vector) -> Self::Vector;
    fn shift_right64<const BITS: u32>(self, a: Self::Vector) -> Self::Vector;

    /// Adds bits 0 to 51 of the product of the low 52 bits of `a` and `b` to `sum`.
    fn madd_low(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds bits 52 to 103 of the same product to `sum`.
    fn madd_high(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// A bit for each 64-bit lane in which `a` is greater than `b`.
    fn greater64(self, a: Self::Vector, b: Self::Vector) -> u8;
    /// Takes the 64-bit lanes whose bit is set from `set`, and the others from `clear`.
    fn select64(self, mask: u8, set: Self::Vector, clear: Self::Vector) -> Self::Vector;

    /// In each quarter: `a0 b0 a1 b1`, and `a2 b2 a3 b3`.
    fn interleave32(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// In each quarter: `a0 b0`, and `a1 b1`.
    fn interleave64(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
    /// Of the quarters: `a0 a2 b0 b2`, and `a1 a3 b1 b3`.
    fn deal_quarters(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];
}

/// The kernel, on real or modelled instructions.
#[derive(Clone, Copy)]
pub(crate) struct Wide<I>(pub(crate) I);

impl<I: Instructions> Kernel<LANES> for Wide<I> {
    #[inline(always)]
    fn keystream(self, key: &[u8; 32], lanes: &Lanes<LANES>, out: &mut Keystream<LANES>) {
        chacha20::keystream(self.0, key, lanes, out);
    }

    #[inline(always)]
    fn tags(self, keys: &[OneTimeKey], packets: &[Packet<'_>], tags: &mut [Tag; LANES]) {
        ifma::tags(self.0, keys, packets, tags);
    }
}

/// Moves quarter `j` of vector `i` to quarter `i` of vector `j`.
#[inline(always)]
fn transpose_quarters<I: Instructions>(cpu: I, [a, b, c, d]: [I::Vector; 4]) -> [I::Vector; 4] {
    let [ab_even, ab_odd] = cpu.deal_quarters(a, b);
    let [cd_even, cd_odd] = cpu.deal_quarters(c, d);
    let [first, third] = cpu.deal_quarters(ab_even, cd_even);
    let [second, fourth] = cpu.deal_quarters(ab_odd, cd_odd);
    [first, second, third, fourth]
}
