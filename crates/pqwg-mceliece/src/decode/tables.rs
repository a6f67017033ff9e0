//! The FFT's constants, computed at compile time. All are public.

use crate::T;
use crate::field::{Block, M, WORDS, invert, multiply};

/// Enough layers for 2t coefficients.
pub(super) const LAYERS: usize = 8;

/// Entry k marks the bits of a word whose position has bit k clear.
pub(super) const LOW_HALVES: [u64; 6] = [
    0x5555_5555_5555_5555,
    0x3333_3333_3333_3333,
    0x0f0f_0f0f_0f0f_0f0f,
    0x00ff_00ff_00ff_00ff,
    0x0000_ffff_0000_ffff,
    0x0000_0000_ffff_ffff,
];

/// The linear map s_i, by its values at each power of z, and the n_i that it was divided by.
const fn subspace_polynomial(layer: usize) -> ([u16; M], u16) {
    let (mut values, mut norm) = ([0; M], 1);
    let mut i = 0;
    while i <= layer {
        if i > 0 {
            norm = multiply(values[i], values[i] ^ 1);
        }
        let (inverse, mut power) = (invert(norm), 0);
        while power < M {
            values[power] = match i {
                0 => 1 << power,
                _ => multiply(multiply(values[power], values[power] ^ 1), inverse),
            };
            power += 1;
        }
        i += 1;
    }
    (values, norm)
}

/// s_i at the points of a block, leaving out the powers of z below `lowest`.
const fn values_of(layer: usize, block: usize, lowest: usize) -> Block {
    let (values, mut result) = (subspace_polynomial(layer).0, Block::ZERO);
    let mut i = 0;
    while i < M * M * WORDS {
        let (power, plane, word) = (i / (M * WORDS), i / WORDS % M, i % WORDS);
        if power >= lowest && values[power] >> plane & 1 == 1 {
            // The points that have this power of z.
            result.0[plane][word] ^= match M - 1 - power {
                bit @ 0..6 => !LOW_HALVES[bit],
                bit => ((block * WORDS + word) as u64 >> (bit - 6) & 1).wrapping_neg(),
            };
        }
        i += 1;
    }
    result
}

/// A layer's twiddle factors repeat after so many blocks.
const fn twiddles<const BLOCKS: usize>(layer: usize) -> [Block; BLOCKS] {
    let (mut blocks, mut block) = ([Block::ZERO; BLOCKS], 0);
    while block < BLOCKS {
        blocks[block] = values_of(layer, block, layer + 1);
        block += 1;
    }
    blocks
}

/// For layer i, s_i at the point of each pair that lacks z^i.
pub(super) static TWIDDLES: [&[Block]; LAYERS - 1] = [
    &twiddles::<8>(0),
    &twiddles::<4>(1),
    &twiddles::<2>(2),
    &twiddles::<1>(3),
    &twiddles::<1>(4),
    &twiddles::<1>(5),
    &twiddles::<1>(6),
];

/// s_7, which is the same in every word.
pub(super) static LAST_FACTOR: Block = values_of(LAYERS - 1, 0, 0);

/// For layer i, lane k holds n_i^(k >> i).
pub(super) static TWISTS: [Block; LAYERS] = {
    let (mut blocks, mut layer) = ([Block::ZERO; LAYERS], 0);
    while layer < LAYERS {
        let (norm, mut power, mut lane) = (subspace_polynomial(layer).1, 1, 0);
        while lane < 2 * T {
            let mut plane = 0;
            while plane < M {
                blocks[layer].0[plane][lane / 64] |= ((power >> plane & 1) as u64) << (lane % 64);
                plane += 1;
            }
            lane += 1;
            if lane % (1 << layer) == 0 {
                power = multiply(power, norm);
            }
        }
        layer += 1;
    }
    blocks
};
