//! The additive FFT over the whole field, and its transpose.
//!
//! Let s_0 = x and s_(i+1) = (s_i² + s_i) / n_(i+1), with n_i chosen so that s_i(z^i) = 1. Each s_i
//! is linear and vanishes on the span of 1 .. z^(i-1). Polynomials are first rewritten in the basis
//! whose member k is the product of the s_i for the bits i of k. Then layer i of butterflies, from
//! the highest down, replaces bit i of a coefficient's number by a point's coefficient of z^i.
//!
//! Points are numbered as the standard numbers them, by their bits reversed. So z^0 .. z^3 choose
//! a block, z^4 .. z^6 a word and z^7 .. z^12 a bit. Butterflies always join two whole blocks:
//! for layers 4 to 6, [`exchange`] first trades a bit of the word's number for one of the block's.

use std::hint::black_box;

use super::basis;
use super::tables::{LAST_FACTOR, LOW_HALVES, TWIDDLES};
use crate::cpu::{Bits, Cpu};
use crate::field::{Block, M, WORDS, product, sum};

const HALF: usize = 8;

/// One element for each point of the field.
pub(crate) type Values = [Block; 2 * HALF];

/// Evaluates a polynomial of up to 128 coefficients at every point.
pub(crate) fn evaluate<C: Cpu>(cpu: C, mut polynomial: Block, values: &mut Values) {
    cpu.run(
        #[inline(always)]
        || {
            basis::convert(cpu, &mut polynomial);
            let (low, high) = values.split_at_mut(HALF);
            for (block, (a, b)) in low.iter_mut().zip(high).enumerate() {
                spread(a, &polynomial, 0, block);
                spread(b, &polynomial, 1, block);
                butterfly(cpu, a, b, &TWIDDLES[6][0]);
                exchange::<1>(a, b);
                butterfly(cpu, a, b, &TWIDDLES[5][0]);
                exchange::<2>(a, b);
                butterfly(cpu, a, b, &TWIDDLES[4][0]);
                exchange::<4>(a, b);
            }
            for layer in (0..4).rev() {
                for (a, b, twiddle) in pairs(values, layer) {
                    butterfly(cpu, a, b, twiddle);
                }
            }
        },
    );
}

/// Lane j gets the sum of `value * point^j` over all points, for j below 192. Spoils `values`.
pub(crate) fn power_sums<C: Cpu>(cpu: C, values: &mut Values) -> Block {
    cpu.run(
        #[inline(always)]
        || {
            for layer in 0..4 {
                for (a, b, twiddle) in pairs(values, layer) {
                    butterfly_transposed(cpu, a, b, twiddle);
                }
            }
            let (low, high) = values.split_at_mut(HALF);
            for (a, b) in low.iter_mut().zip(&mut *high) {
                exchange::<4>(a, b);
                butterfly_transposed(cpu, a, b, &TWIDDLES[4][0]);
                exchange::<2>(a, b);
                butterfly_transposed(cpu, a, b, &TWIDDLES[5][0]);
                exchange::<1>(a, b);
                butterfly_transposed(cpu, a, b, &TWIDDLES[6][0]);
            }
            let mut sums = Block::ZERO;
            collect(cpu, &mut sums, 0, low);
            collect(cpu, &mut sums, 1, high);
            // Basis member 128 + k is s_7 times member k.
            for block in &mut *low {
                block.multiply(cpu, &LAST_FACTOR, WORDS);
            }
            collect(cpu, &mut sums, 2, low);
            basis::convert_transposed(cpu, &mut sums);
            sums
        },
    )
}

/// The butterflies of one of the layers 0 to 3.
fn pairs(
    values: &mut Values,
    layer: usize,
) -> impl Iterator<Item = (&mut Block, &mut Block, &Block)> {
    let twiddles = TWIDDLES[layer];
    values.chunks_exact_mut(2 * twiddles.len()).flat_map(move |group| {
        let (low, high) = group.split_at_mut(twiddles.len());
        let pairs = low.iter_mut().zip(high).zip(twiddles);
        pairs.map(|((a, b), twiddle)| (a, b, twiddle))
    })
}

/// `a += twiddle * b; b += a`.
#[inline(always)]
fn butterfly<C: Cpu>(cpu: C, a: &mut Block, b: &mut Block, twiddle: &Block) {
    cpu.run(
        #[inline(always)]
        || {
            for word in (0..WORDS).step_by(C::Bits::WORDS) {
                let old_b = b.load(cpu, word);
                let new_a = sum(product(cpu, &old_b, twiddle, word), &a.load(cpu, word));
                a.store(word, &new_a);
                b.store(word, &sum(old_b, &new_a));
            }
        },
    );
}

/// `a += b; b += twiddle * a`.
#[inline(always)]
fn butterfly_transposed<C: Cpu>(cpu: C, a: &mut Block, b: &mut Block, twiddle: &Block) {
    cpu.run(
        #[inline(always)]
        || {
            for word in (0..WORDS).step_by(C::Bits::WORDS) {
                let new_a = sum(a.load(cpu, word), &b.load(cpu, word));
                a.store(word, &new_a);
                let new_b = sum(product(cpu, &new_a, twiddle, word), &b.load(cpu, word));
                b.store(word, &new_b);
            }
        },
    );
}

/// Swaps the words of `a` whose number has the bit `STRIDE` with those of `b` that lack it.
#[inline(always)]
fn exchange<const STRIDE: usize>(a: &mut Block, b: &mut Block) {
    for (a, b) in a.0.iter_mut().zip(&mut b.0) {
        let (old_a, old_b) = (*a, *b);
        for word in 0..WORDS {
            let source = if word & STRIDE == 0 { &old_a } else { &old_b };
            (a[word], b[word]) = (source[word & !STRIDE], source[word | STRIDE]);
        }
        // Keeps the compiler from vectorising across planes, and word by word within them.
        black_box(a);
    }
}

/// Word w of block b starts with coefficient `IN_WORD[w] + IN_BLOCK[b]` of 64. The exchanges and
/// layers then meet its bits in the right order.
const IN_WORD: [usize; WORDS] = [0, 32, 16, 48, 1, 33, 17, 49];
const IN_BLOCK: [usize; HALF] = [0, 8, 4, 12, 2, 10, 6, 14];

/// Fills each word of one block with copies of its coefficient.
#[inline(always)]
fn spread(values: &mut Block, polynomial: &Block, source_word: usize, block: usize) {
    // As constants, the shifts would be simplified one by one, and no longer form a vector.
    let shifts = black_box(IN_WORD.map(|position| (63 - position - IN_BLOCK[block]) as u32));
    for (plane, source) in values.0.iter_mut().zip(&polynomial.0) {
        let coefficients = source[source_word];
        for (word, shift) in plane.iter_mut().zip(shifts) {
            *word = (coefficients.wrapping_shl(shift) as i64 >> 63) as u64;
        }
    }
}

/// The transpose of [`spread`], for all eight blocks: the parity of each word becomes one bit.
fn collect<C: Cpu>(cpu: C, sums: &mut Block, target_word: usize, blocks: &[Block]) {
    cpu.run(
        #[inline(always)]
        || {
            let blocks = &blocks[..HALF];
            let mut merged = Block::ZERO;
            for plane in 0..M {
                for word in 0..WORDS {
                    let mut column = [0; HALF];
                    for (cell, block) in column.iter_mut().zip(blocks) {
                        *cell = block.0[plane][word];
                    }
                    merged.0[plane][word] = merge_eight(column, [3, 2, 1]);
                }
            }
            for (target, plane) in sums.0.iter_mut().zip(merged.0) {
                target[target_word] = merge_eight(plane, [5, 4, 0]);
            }
        },
    );
}

/// Sums over three bits of the position in a word, and puts the bits of the word's number there.
#[inline(always)]
fn merge_eight([a, b, c, d, e, f, g, h]: [u64; 8], [first, second, third]: [usize; 3]) -> u64 {
    let low = merge(merge(a, b, first), merge(c, d, first), second);
    let high = merge(merge(e, f, first), merge(g, h, first), second);
    merge(low, high, third)
}

#[inline(always)]
fn merge(low: u64, high: u64, bit: usize) -> u64 {
    let (shift, mask) = (1 << bit, LOW_HALVES[bit]);
    (low ^ low >> shift) & mask | (high ^ high << shift) & !mask
}
