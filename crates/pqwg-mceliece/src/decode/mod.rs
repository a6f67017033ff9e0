//! Decoding, and the decapsulation around it. The crate's documentation has the argument.

mod basis;
mod benes;
pub(crate) mod berlekamp_massey;
pub(crate) mod fft;
mod tables;

use std::hint::black_box;

use zeroize::{DefaultIsZeroes, Zeroize};

use crate::cpu::{Cpu, Select};
use crate::field::{Block, M, WORDS};
use crate::keccak::session_key;
use crate::{CIPHERTEXT_LEN, N, T};
use benes::{CONTROL_BYTES, Network};
use fft::Values;

/// A standard secret key is a seed, a pivot mask, the Goppa polynomial, control bits and s.
const GOPPA_START: usize = 32 + 8;
const CONTROL_START: usize = GOPPA_START + 2 * T;
pub(crate) const SECRET_KEY_LEN: usize = CONTROL_START + CONTROL_BYTES + N / 8;

/// One bit for each element of the field.
#[derive(Clone, Copy, PartialEq)]
#[repr(align(64))]
pub(crate) struct Points([u64; (1 << M) / 64]);

impl Default for Points {
    fn default() -> Points {
        Points([0; _])
    }
}

impl DefaultIsZeroes for Points {}

/// All that decapsulation needs from a secret key, worked out once.
pub(crate) struct Decoder {
    support: Network,
    /// 1 / g(x)² at every point.
    weights: Box<Values>,
    /// The string s, which stands in for the error vector of an invalid ciphertext.
    rejection: Box<[u8; N / 8]>,
}

/// What the syndromes say about the error.
#[derive(PartialEq)]
pub(crate) struct Decoded {
    /// Highest degree first.
    locator: [u16; T + 1],
    complexity: u32,
    /// In the support's order. Bits from n on stand for points outside it.
    roots: Points,
}

impl Decoder {
    pub fn new<C: Cpu>(cpu: C, key: &[u8; SECRET_KEY_LEN]) -> Decoder {
        let (control, rejection) = key[CONTROL_START..]
            .split_first_chunk()
            .expect("SECRET_KEY_LEN counts the control bits");
        let mut decoder = Decoder {
            support: Network::new(control),
            weights: Box::default(),
            rejection: Box::new([0; N / 8]),
        };
        decoder.rejection.copy_from_slice(rejection);

        let mut goppa = [0; 128];
        for (coefficient, bytes) in goppa[..T].iter_mut().zip(key[GOPPA_START..].as_chunks().0) {
            *coefficient = u16::from_le_bytes(*bytes);
        }
        goppa[T] = 1;
        fft::evaluate(cpu, Block::from_elements(&goppa), &mut decoder.weights);
        for block in decoder.weights.iter_mut() {
            raise_to_minus_two(cpu, block);
        }
        decoder
    }

    #[inline(always)]
    pub fn decapsulate<C: Cpu>(
        &self,
        cpu: C,
        ciphertext: &[u8; CIPHERTEXT_LEN],
        key: &mut [u8; 32],
    ) {
        let decoded = self.decode(cpu, ciphertext);
        let error = &decoded.roots.0[..N / 64];
        let weight = error.iter().map(|word| word.count_ones()).fold(0, u32::wrapping_add);
        let mismatch = (weight ^ T as u32) | (decoded.complexity ^ T as u32);
        // Hides from the compiler that there are two cases that it could branch between.
        let valid = black_box((mismatch.wrapping_sub(1) as i32 >> 31) as u32);

        let mut vector = *self.rejection;
        for (bytes, word) in vector.as_chunks_mut::<8>().0.iter_mut().zip(error) {
            *bytes = bytes.select(word.to_le_bytes(), valid);
        }
        session_key(cpu, valid as u8 & 1, &vector, ciphertext, key);
    }

    pub fn decode<C: Cpu>(&self, cpu: C, ciphertext: &[u8; CIPHERTEXT_LEN]) -> Decoded {
        cpu.run(
            #[inline(always)]
            || self.find_roots(cpu, ciphertext),
        )
    }

    #[inline(always)]
    fn find_roots<C: Cpu>(&self, cpu: C, ciphertext: &[u8; CIPHERTEXT_LEN]) -> Decoded {
        let mut values: Values = [Block::ZERO; _];

        // The ciphertext, padded with zeros, has the same syndromes as the error.
        let mut received = Points::default();
        for (word, bytes) in received.0.iter_mut().zip(ciphertext.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            *word = u64::from_le_bytes(padded);
        }
        self.support.scatter(cpu, &mut received);
        let masks = received.0.as_chunks().0;
        for ((block, weights), mask) in values.iter_mut().zip(&*self.weights).zip(masks) {
            copy_masked(block, weights, mask);
        }
        let syndromes = fft::power_sums(cpu, &mut values).elements();

        let (locator, complexity) = berlekamp_massey::shortest_recurrence(cpu, &syndromes);

        let mut lowest_first = [0; (T + 1).next_multiple_of(8)];
        lowest_first[..=T].copy_from_slice(&locator);
        lowest_first[..=T].reverse();
        fft::evaluate(cpu, Block::from_elements(&lowest_first), &mut values);
        let mut roots = Points::default();
        for (words, block) in roots.0.as_chunks_mut().0.iter_mut().zip(&values) {
            *words = zeros(block);
        }
        self.support.gather(cpu, &mut roots);
        Decoded { locator, complexity, roots }
    }
}

impl Drop for Decoder {
    fn drop(&mut self) {
        self.weights.iter_mut().zeroize();
        self.rejection.zeroize();
    }
}

/// Square and multiply, by the public exponent 2^13 - 3.
fn raise_to_minus_two<C: Cpu>(cpu: C, block: &mut Block) {
    let base = *block;
    for bit in (0..M - 1).rev() {
        block.multiply(cpu, &{ *block }, WORDS);
        if bit != 1 {
            block.multiply(cpu, &base, WORDS);
        }
    }
}

#[inline(always)]
fn copy_masked(target: &mut Block, source: &Block, mask: &[u64; WORDS]) {
    for (target, source) in target.0.iter_mut().zip(&source.0) {
        for word in 0..WORDS {
            target[word] = source[word] & mask[word];
        }
    }
}

#[inline(always)]
fn zeros(block: &Block) -> [u64; WORDS] {
    let mut zeros = [u64::MAX; WORDS];
    for plane in &block.0 {
        for (zero, word) in zeros.iter_mut().zip(plane) {
            *zero &= !word;
        }
    }
    zeros
}
