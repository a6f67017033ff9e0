//! Two compressions at once. A register holds a row of the working state of each, one in each half.

use std::arch::x86_64::*;
use std::hint::black_box;

use super::{BLOCK_LEN, IV, SIGMA, State};

#[target_feature(enable = "avx2")]
pub(super) fn compress(state: &mut State, block: &[u8; BLOCK_LEN]) {
    let rows = next_words([state; 2], [block; 2]);
    store(state, rows.map(|row| _mm256_castsi256_si128(row)));
}

#[target_feature(enable = "avx2")]
pub(super) fn compress_two([low, high]: [&mut State; 2], blocks: [&[u8; BLOCK_LEN]; 2]) {
    let rows = next_words([low, high], blocks);
    store(low, rows.map(|row| _mm256_castsi256_si128(row)));
    store(high, rows.map(|row| _mm256_extracti128_si256::<1>(row)));
}

#[target_feature(enable = "avx2")]
#[inline]
fn next_words([low, high]: [&State; 2], blocks: [&[u8; BLOCK_LEN]; 2]) -> [__m256i; 2] {
    let start = [0, 4].map(|at| load(&low.words[at..], &high.words[at..]));
    let message = [0, 16, 32, 48].map(|at| load(&blocks[0][at..], &blocks[1][at..]));
    // Hidden, or the compiler turns one byte shuffle into two slower ones.
    let rotations = black_box(&ROTATIONS).each_ref().map(|order| load(order, order));
    let mut rows = [start[0], start[1], load(&IV, &IV), load(&low.position(), &high.position())];

    // Each step is given the four places in the round's order that its four lanes read. For the
    // diagonals, row `b` stays put, since it is the last to be ready; so its lanes lead.
    macro_rules! step {
        ($round:literal, $places:expr, $rotation:literal, $right:literal, $left:literal) => {
            step::<$right, $left>(&mut rows, gather!($round, $places), rotations[$rotation])
        };
    }
    macro_rules! gather {
        ($round:literal, $places:expr) => {{
            const WORDS: [usize; 4] = words($round, $places);
            let lane = [
                _mm256_shuffle_epi32::<{ spread(WORDS, 0) }>(message[WORDS[0] / 4]),
                _mm256_shuffle_epi32::<{ spread(WORDS, 1) }>(message[WORDS[1] / 4]),
                _mm256_shuffle_epi32::<{ spread(WORDS, 2) }>(message[WORDS[2] / 4]),
                _mm256_shuffle_epi32::<{ spread(WORDS, 3) }>(message[WORDS[3] / 4]),
            ];
            let halves = [
                _mm256_blend_epi32::<0x22>(lane[0], lane[1]),
                _mm256_blend_epi32::<0x88>(lane[2], lane[3]),
            ];
            _mm256_blend_epi32::<0xcc>(halves[0], halves[1])
        }};
    }
    macro_rules! rounds {
        ($($round:literal)*) => {$(
            step!($round, [0, 2, 4, 6], 0, 12, 20);
            step!($round, [1, 3, 5, 7], 1, 7, 25);
            turn::<0x93, 0x39>(&mut rows);
            step!($round, [14, 8, 10, 12], 0, 12, 20);
            step!($round, [15, 9, 11, 13], 1, 7, 25);
            turn::<0x39, 0x93>(&mut rows);
        )*};
    }
    rounds!(0 1 2 3 4 5 6 7 8 9);

    [0, 1].map(|row| _mm256_xor_si256(start[row], _mm256_xor_si256(rows[row], rows[row + 2])))
}

/// Byte orders that rotate each word right by 16 and by 8.
const ROTATIONS: [[u8; 16]; 2] = [
    [2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13],
    [1, 2, 3, 0, 5, 6, 7, 4, 9, 10, 11, 8, 13, 14, 15, 12],
];

const fn words(round: usize, [a, b, c, d]: [usize; 4]) -> [usize; 4] {
    [SIGMA[round][a], SIGMA[round][b], SIGMA[round][c], SIGMA[round][d]]
}

/// The shuffle that copies `lane`'s word, within its register, to every lane.
const fn spread(words: [usize; 4], lane: usize) -> i32 {
    (words[lane] % 4) as i32 * 0x55
}

/// The first 16 bytes of each slice.
#[target_feature(enable = "avx2")]
#[inline]
fn load<Word: Copy + Into<u32>>(low: &[Word], high: &[Word]) -> __m256i {
    assert!(size_of_val(low) >= 16 && size_of_val(high) >= 16);
    // SAFETY: each slice has 16 bytes of integers, and the load needs no alignment.
    unsafe { _mm256_loadu2_m128i(high.as_ptr().cast(), low.as_ptr().cast()) }
}

#[inline]
fn store(state: &mut State, rows: [__m128i; 2]) {
    // SAFETY: both types are 32 bytes of integers.
    state.words = unsafe { std::mem::transmute::<[__m128i; 2], [u32; 8]>(rows) };
}

/// Half of the mixing function, on all four columns.
#[target_feature(enable = "avx2")]
#[inline]
fn step<const RIGHT: i32, const LEFT: i32>(
    [a, b, c, d]: &mut [__m256i; 4],
    words: __m256i,
    rotation: __m256i,
) {
    *a = _mm256_add_epi32(_mm256_add_epi32(*a, words), *b);
    *d = _mm256_shuffle_epi8(_mm256_xor_si256(*d, *a), rotation);
    *c = _mm256_add_epi32(*c, *d);
    *b = _mm256_xor_si256(*b, *c);
    *b = _mm256_or_si256(_mm256_srli_epi32::<RIGHT>(*b), _mm256_slli_epi32::<LEFT>(*b));
}

/// Turns diagonals into columns, or back.
#[target_feature(enable = "avx2")]
#[inline]
fn turn<const A: i32, const C: i32>([a, _, c, d]: &mut [__m256i; 4]) {
    *a = _mm256_shuffle_epi32::<A>(*a);
    *c = _mm256_shuffle_epi32::<C>(*c);
    *d = _mm256_shuffle_epi32::<0x4e>(*d);
}
