//! From powers of x to the FFT's basis, and the transpose of that (Gao and Mateer, 2010).
//!
//! Layer i starts with 2^i interleaved polynomials in n_i s_i. It scales their coefficients to make
//! them polynomials f in s = s_i, and expands each as `f0(s² + s) + s f1(s² + s)`, where `s² + s` is
//! the next layer's variable. Since `(s² + s)^q = s^2q + s^q` for q a power of two, dividing 4q
//! coefficients by it only adds the fourth quarter to the third, and then the third to the second.

use super::tables::{LAYERS, LOW_HALVES, TWISTS};
use crate::cpu::Cpu;
use crate::field::Block;

/// Marks the third quarters in a word, for quarters of `1 << size` bits.
const fn third_quarters(size: usize) -> u64 {
    LOW_HALVES[size] & !LOW_HALVES[size + 1]
}

/// Converts the 128 coefficients in the first two words.
#[inline(always)]
pub(super) fn convert<C: Cpu>(cpu: C, polynomial: &mut Block) {
    for (layer, twist) in TWISTS[..LAYERS - 1].iter().enumerate() {
        polynomial.multiply(cpu, twist, 2);
        if layer <= 5 {
            for [low, high, ..] in &mut polynomial.0 {
                *high ^= *high >> 32;
                *low ^= *high << 32;
            }
        }
        for size in (layer..5).rev() {
            let (third, shift) = (third_quarters(size), 1 << size);
            map_words(cpu, polynomial, |word| {
                let word = word ^ word >> shift & third;
                word ^ (word & third) >> shift
            });
        }
    }
}

/// The transpose of the conversion of 256 coefficients. No lane depends on a later one, so the
/// fourth word, which nobody needs, is left out.
#[inline(always)]
pub(super) fn convert_transposed<C: Cpu>(cpu: C, sums: &mut Block) {
    for (layer, twist) in TWISTS.iter().enumerate().rev() {
        for size in layer..5 {
            let (third, shift) = (third_quarters(size), 1 << size);
            map_words(cpu, sums, |word| {
                let word = word ^ word << shift & third;
                word ^ (word & third) << shift
            });
        }
        for [first, second, third, ..] in &mut sums.0 {
            if layer <= 5 {
                *second ^= *first >> 32;
                *second ^= *second << 32;
            }
            if layer <= 6 {
                *third ^= *second;
            }
        }
        sums.multiply(cpu, twist, 3);
    }
}

/// Changes the first four words of each plane.
#[inline(always)]
fn map_words<C: Cpu>(cpu: C, block: &mut Block, change: impl Fn(u64) -> u64) {
    cpu.run(
        #[inline(always)]
        || {
            for [a, b, c, d, ..] in &mut block.0 {
                [*a, *b, *c, *d] = [change(*a), change(*b), change(*c), change(*d)];
            }
        },
    );
}
