//! Two compressions at once. A register holds a row of the working state of each, one in each half.

use std::arch::x86_64::*;
use std::hint::black_box;
use std::mem::transmute;

use super::BLOCK_LEN;
use super::stream::{IV, Job, State};

/// The order in which each round reads the block's words.
const SIGMA: [[usize; 16]; 10] = [
    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15],
    [14, 10, 4, 8, 9, 15, 13, 6, 1, 12, 0, 2, 11, 7, 5, 3],
    [11, 8, 12, 0, 5, 2, 15, 13, 10, 14, 3, 6, 7, 1, 9, 4],
    [7, 9, 3, 1, 13, 12, 11, 14, 2, 6, 5, 10, 4, 0, 15, 8],
    [9, 0, 5, 7, 2, 4, 10, 15, 14, 1, 11, 12, 6, 8, 3, 13],
    [2, 12, 6, 10, 0, 11, 8, 3, 4, 13, 7, 5, 15, 14, 1, 9],
    [12, 5, 1, 15, 14, 13, 4, 10, 0, 7, 6, 3, 9, 2, 8, 11],
    [13, 11, 7, 14, 12, 1, 3, 9, 5, 0, 15, 4, 8, 6, 2, 10],
    [6, 15, 14, 9, 11, 3, 0, 8, 12, 2, 13, 7, 1, 4, 10, 5],
    [10, 2, 8, 4, 7, 6, 1, 5, 15, 11, 9, 14, 3, 12, 13, 0],
];

/// Proof that the CPU can run one build of the code below.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    /// AVX-512VL rotates, and gathers a step's words, in fewer instructions.
    avx512: bool,
}

impl Kernel {
    /// Those that this CPU can run, widest first.
    #[inline]
    pub(super) fn supported() -> impl Iterator<Item = Kernel> {
        let avx2 = is_x86_feature_detected!("avx2");
        let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vl");
        [(avx2 && avx512, true), (avx2, false)]
            .into_iter()
            .filter_map(|(present, avx512)| present.then_some(Kernel { avx512 }))
    }

    /// Does one job, or two of the same length.
    #[inline]
    pub(super) fn compress(self, low: Job, high: Option<Job>) {
        #[target_feature(enable = "avx2")]
        fn avx2(low: Job, high: Option<Job>) {
            // SAFETY: this function has AVX2.
            unsafe { compress(low, high) }
        }
        #[target_feature(enable = "avx2,avx512f,avx512vl")]
        fn avx512(low: Job, high: Option<Job>) {
            // SAFETY: this function has AVX2.
            unsafe { compress(low, high) }
        }
        // SAFETY: `self` proves that the CPU has the features.
        unsafe { if self.avx512 { avx512(low, high) } else { avx2(low, high) } }
    }
}

/// Inlined into each build, and so without a `target_feature` of its own.
///
/// # Safety
///
/// The CPU must have AVX2.
#[inline(always)]
#[allow(unsafe_op_in_unsafe_fn, reason = "nearly every line needs AVX2, and nothing else")]
unsafe fn compress((low, low_blocks): Job, second: Option<Job>) {
    let (high, high_blocks) = match &second {
        Some((state, blocks)) => (&**state, *blocks),
        None => (&*low, low_blocks),
    };
    let words =
        [transmute::<[u32; 8], __m256i>(low.words), transmute::<[u32; 8], __m256i>(high.words)];
    let mut state = transpose(words);
    // The length so far, and the flags. Each block first adds its own length.
    let before = |state: &State| state.len.wrapping_sub(size_of_val(low_blocks) as u64) as i64;
    let flags = |state: &State| i64::from(u32::from(state.last).wrapping_neg());
    let mut position = _mm256_setr_epi64x(before(low), flags(low), before(high), flags(high));
    for (low, high) in low_blocks.iter().zip(high_blocks) {
        let block_len = _mm256_setr_epi64x(BLOCK_LEN as i64, 0, BLOCK_LEN as i64, 0);
        position = _mm256_add_epi64(position, block_len);
        let mut message = [_mm256_setzero_si256(); 4];
        for (i, words) in message.iter_mut().enumerate() {
            *words = load(&low[16 * i..], &high[16 * i..]);
        }
        state = next_state(state, position, message);
    }
    let words = transpose(state);
    low.words = transmute::<__m256i, [u32; 8]>(words[0]);
    if let Some((high, _)) = second {
        high.words = transmute::<__m256i, [u32; 8]>(words[1]);
    }
}

/// # Safety
///
/// The CPU must have AVX2.
#[inline(always)]
#[allow(unsafe_op_in_unsafe_fn, reason = "nearly every line needs AVX2, and nothing else")]
unsafe fn next_state(
    start: [__m256i; 2],
    position: __m256i,
    message: [__m256i; 4],
) -> [__m256i; 2] {
    // Hidden, or the compiler turns one byte shuffle into two slower ones.
    let [by_16, by_8] = black_box(&ROTATIONS);
    let rotations = [load(by_16, by_16), load(by_8, by_8)];
    let position = _mm256_xor_si256(position, load(&IV[4..], &IV[4..]));
    let mut rows = [start[0], start[1], load(&IV, &IV), position];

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

    let first = _mm256_xor_si256(start[0], _mm256_xor_si256(rows[0], rows[2]));
    let last = _mm256_xor_si256(start[1], _mm256_xor_si256(rows[1], rows[3]));
    [first, last]
}

/// From one state in each register to one row of both in each, or back.
#[target_feature(enable = "avx2")]
#[inline]
fn transpose([a, b]: [__m256i; 2]) -> [__m256i; 2] {
    [_mm256_permute2x128_si256::<0x20>(a, b), _mm256_permute2x128_si256::<0x31>(a, b)]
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
