//! The AVX2 kernel: eight ChaCha20 blocks at a time, and Poly1305 in the scalar unit.
//!
//! ChaCha20 keeps the vector unit busy and the scalar unit idle. So for long packets, `pipeline`
//! runs one packet's Poly1305 inside another's ChaCha20 rounds, where it costs almost nothing.
//! Short packets would leave lanes empty that way; they share lanes through [`batch`] instead.

mod pipeline;
mod rounds;

use std::arch::x86_64::*;

use crate::Packet;
use crate::batch::{self, CONSTANTS, Kernel, Keystream, Lanes, wipe};
use crate::poly1305::Poly1305;

const LANES: usize = 8;

/// The mean packet length from which the pipeline is faster, as measured on Zen 3.
const PIPELINE_FROM: usize = 192;

/// Proof that the CPU has AVX2 and BMI2.
#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Avx2> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2")).then_some(Avx2(()))
    }

    pub(crate) fn seal(self, key: &[u8; 32], packets: &mut [Packet<'_>]) {
        #[target_feature(enable = "avx2,bmi2")]
        fn shared_lanes(cpu: Avx2, key: &[u8; 32], packets: &mut [Packet<'_>]) {
            batch::seal(cpu, key, packets);
        }
        // SAFETY: `self` proves that the CPU has the features.
        unsafe {
            if are_long(packets) {
                pipeline::seal(key, packets);
            } else {
                shared_lanes(self, key, packets);
            }
        }
    }

    pub(crate) fn open(self, key: &[u8; 32], packets: &mut [Packet<'_>]) -> u64 {
        #[target_feature(enable = "avx2,bmi2")]
        fn shared_lanes(cpu: Avx2, key: &[u8; 32], packets: &mut [Packet<'_>]) -> u64 {
            batch::open(cpu, key, packets)
        }
        // SAFETY: `self` proves that the CPU has the features.
        unsafe {
            if are_long(packets) {
                pipeline::open(key, packets)
            } else {
                shared_lanes(self, key, packets)
            }
        }
    }
}

fn are_long(packets: &[Packet<'_>]) -> bool {
    let total: usize = packets.iter().map(|packet| packet.data.len()).sum();
    total > packets.len() * PIPELINE_FROM
}

impl Kernel<LANES> for Avx2 {
    #[inline(always)]
    fn keystream(self, key: &[u8; 32], lanes: &Lanes<LANES>, out: &mut Keystream<LANES>) {
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { keystream(key, lanes, out) }
    }
}

#[target_feature(enable = "avx2,bmi2")]
fn keystream(key: &[u8; 32], lanes: &Lanes<LANES>, out: &mut Keystream<LANES>) {
    let mut cipher = Cipher::new(key);
    cipher.state[12] = load(&lanes.block);
    cipher.state[14] = load(&lanes.counter_low);
    cipher.state[15] = load(&lanes.counter_high);
    cipher.keystream(out, &mut Poly1305::new(&[0; 32]), &mut &[][..]);
}

/// Eight ChaCha20 states, one word of each in every vector. Wiped when dropped.
struct Cipher {
    state: [__m256i; 16],
    scratch: rounds::Scratch,
}

impl Cipher {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(key: &[u8; 32]) -> Cipher {
        let mut state = [_mm256_setzero_si256(); 16];
        for (word, bytes) in state[..4].iter_mut().zip(CONSTANTS.as_chunks().0) {
            *word = _mm256_set1_epi32(i32::from_le_bytes(*bytes));
        }
        for (word, bytes) in state[4..].iter_mut().zip(key.as_chunks().0) {
            *word = _mm256_set1_epi32(i32::from_le_bytes(*bytes));
        }
        Cipher { state, scratch: rounds::Scratch::new() }
    }

    /// Computes the eight blocks. Meanwhile `mac` absorbs what it can from the front of `text`.
    #[inline]
    #[target_feature(enable = "avx2,bmi2")]
    fn keystream(&mut self, out: &mut Keystream<LANES>, mac: &mut Poly1305, text: &mut &[u8]) {
        let mut x = rounds::run(&self.state, &mut self.scratch, mac, text);
        for (word, initial) in x.iter_mut().zip(&self.state) {
            *word = _mm256_add_epi32(*word, *initial);
        }
        for (half, x) in x.as_chunks::<8>().0.iter().enumerate() {
            let first = transpose_halves([x[0], x[1], x[2], x[3]]);
            let second = transpose_halves([x[4], x[5], x[6], x[7]]);
            for lane in 0..4 {
                let low = _mm256_permute2x128_si256::<0x20>(first[lane], second[lane]);
                let high = _mm256_permute2x128_si256::<0x31>(first[lane], second[lane]);
                store(&mut out.0[lane].as_chunks_mut().0[half], low);
                store(&mut out.0[lane + 4].as_chunks_mut().0[half], high);
            }
        }
    }
}

impl Drop for Cipher {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: every bit pattern is a valid value of both types.
        let (_, key_words, _) = unsafe { self.state[4..12].align_to_mut::<u8>() };
        wipe(key_words);
    }
}

/// Transposes the 4×4 words in the low halves, and those in the high halves.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_halves([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
    [
        _mm256_unpacklo_epi64(ab_low, cd_low),
        _mm256_unpackhi_epi64(ab_low, cd_low),
        _mm256_unpacklo_epi64(ab_high, cd_high),
        _mm256_unpackhi_epi64(ab_high, cd_high),
    ]
}

#[inline]
#[target_feature(enable = "avx2")]
fn load(words: &[u32; LANES]) -> __m256i {
    // SAFETY: `words` is 32 readable bytes, and the load needs no alignment.
    unsafe { _mm256_loadu_si256(words.as_ptr().cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn store(bytes: &mut [u8; 32], vector: __m256i) {
    // SAFETY: `bytes` is 32 writable bytes, and the store needs no alignment.
    unsafe { _mm256_storeu_si256(bytes.as_mut_ptr().cast(), vector) }
}

#[cfg(test)]
impl Avx2 {
    /// A tag from the assembly's Poly1305, under a key of the test's choice.
    pub(crate) fn woven_tag(self, key: &[u8; 32], text: &[u8]) -> crate::poly1305::Tag {
        let (mut mac, mut rest) = (Poly1305::new(key), text);
        for _ in 0..=text.len() / 480 {
            // SAFETY: `self` proves that the CPU has the features.
            unsafe { Cipher::new(key).keystream(&mut Keystream::new(), &mut mac, &mut rest) };
        }
        mac.finish(rest, text.len())
    }
}
