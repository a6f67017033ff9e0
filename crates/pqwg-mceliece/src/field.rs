//! GF(2^13) modulo z^13 + z^4 + z^3 + z + 1: one element at a time, and bitsliced.

use std::array;

use zeroize::DefaultIsZeroes;

use crate::cpu::{Bits, Cpu};

/// Bits in an element.
pub(crate) const M: usize = 13;
/// 64-bit words in each plane of a [`Block`].
pub(crate) const WORDS: usize = 8;

pub(crate) const fn times_z(a: u16) -> u16 {
    (a << 1) ^ ((a >> (M - 1)).wrapping_neg() & 0x201b)
}

/// For tables of constants and for tests.
pub(crate) const fn multiply(mut a: u16, b: u16) -> u16 {
    let (mut product, mut bit) = (0, 0);
    while bit < M {
        product ^= a & (b >> bit & 1).wrapping_neg();
        a = times_z(a);
        bit += 1;
    }
    product
}

/// a^(2^13 - 2). For tables of constants and for tests.
pub(crate) const fn invert(mut a: u16) -> u16 {
    let (mut inverse, mut bit) = (1, 1);
    while bit < M {
        a = multiply(a, a);
        inverse = multiply(inverse, a);
        bit += 1;
    }
    inverse
}

/// 512 elements, bitsliced: plane p holds bit p of each.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(crate) struct Block(pub [[u64; WORDS]; M]);

impl DefaultIsZeroes for Block {}

impl Block {
    pub const ZERO: Block = Block([[0; WORDS]; M]);

    /// Fills the first lanes, and leaves the rest zero. `COUNT` is a multiple of 8.
    #[inline(always)]
    pub fn from_elements<const COUNT: usize>(elements: &[u16; COUNT]) -> Block {
        let mut block = Block::ZERO;
        for (group, eight) in elements.as_chunks::<8>().0.iter().enumerate() {
            let low = transpose(eight.map(|element| element as u8));
            let high = transpose(eight.map(|element| (element >> 8) as u8));
            for (plane, &byte) in block.0.iter_mut().zip([low, high].as_flattened()) {
                plane[group / 8] |= u64::from(byte) << (group % 8 * 8);
            }
        }
        block
    }

    /// The first lanes. `COUNT` is a multiple of 8.
    #[inline(always)]
    pub fn elements<const COUNT: usize>(&self) -> [u16; COUNT] {
        let mut elements = [0; COUNT];
        for (group, eight) in elements.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let mut bytes = [[0; 8]; 2];
            for (byte, plane) in bytes.as_flattened_mut().iter_mut().zip(&self.0) {
                *byte = (plane[group / 8] >> (group % 8 * 8)) as u8;
            }
            let (low, high) = (transpose(bytes[0]), transpose(bytes[1]));
            *eight = array::from_fn(|i| u16::from_le_bytes([low[i], high[i]]));
        }
        elements
    }

    /// Multiplies lane by lane, in at least the first `words` words.
    #[inline(always)]
    pub fn multiply<C: Cpu>(&mut self, cpu: C, factor: &Block, words: usize) {
        cpu.run(
            #[inline(always)]
            || {
                for word in (0..words.min(WORDS)).step_by(C::Bits::WORDS) {
                    let planes = product(cpu, &self.load(cpu, word), factor, word);
                    self.store(word, &planes);
                }
            },
        );
    }

    /// One vector of each plane.
    #[inline(always)]
    pub fn load<C: Cpu>(&self, cpu: C, word: usize) -> [C::Bits; M] {
        let mut planes = [cpu.splat_bits(0); M];
        for (vector, plane) in planes.iter_mut().zip(&self.0) {
            *vector = cpu.load_bits(&plane[word..]);
        }
        planes
    }

    #[inline(always)]
    pub fn store<B: Bits>(&mut self, word: usize, planes: &[B; M]) {
        for (vector, plane) in planes.iter().zip(&mut self.0) {
            vector.store(&mut plane[word..]);
        }
    }
}

/// Transposes an 8 x 8 matrix of bits.
#[inline(always)]
fn transpose(rows: [u8; 8]) -> [u8; 8] {
    let mut matrix = u64::from_le_bytes(rows);
    for (shift, mask) in
        [(7, 0x00aa_00aa_00aa_00aa), (14, 0x0000_cccc_0000_cccc), (28, 0x0000_0000_f0f0_f0f0)]
    {
        let difference = (matrix ^ matrix >> shift) & mask;
        matrix ^= difference ^ difference << shift;
    }
    matrix.to_le_bytes()
}

#[inline(always)]
pub(crate) fn sum<B: Bits>(mut a: [B; M], b: &[B; M]) -> [B; M] {
    for (a, b) in a.iter_mut().zip(b) {
        *a = a.xor(*b);
    }
    a
}

/// `a` times the vectors at `word` of `b`, by schoolbook from the top coefficient down.
#[inline(always)]
pub(crate) fn product<C: Cpu>(cpu: C, a: &[C::Bits; M], b: &Block, word: usize) -> [C::Bits; M] {
    let mut wide = [cpu.splat_bits(0); 2 * M - 1];
    macro_rules! unrolled {
        ($($degree:literal)*) => { $(add_coefficient::<C, $degree>(cpu, &mut wide, a, b, word);)* };
    }
    unrolled!(24 23 22 21 20 19 18 17 16 15 14 13 12 11 10 9 8 7 6 5 4 3 2 1 0);
    let mut reduced = *a;
    reduced.copy_from_slice(&wide[..M]);
    reduced
}

// Forced inlining would give an unoptimised build 25 sets of locals in one frame.
#[cfg_attr(optimised, inline(always))]
#[allow(clippy::needless_range_loop, reason = "a plain range unrolls reliably")]
fn add_coefficient<C: Cpu, const DEGREE: usize>(
    cpu: C,
    wide: &mut [C::Bits; 2 * M - 1],
    a: &[C::Bits; M],
    b: &Block,
    word: usize,
) {
    for i in DEGREE.saturating_sub(M - 1)..M.min(DEGREE + 1) {
        let term = a[i].and(cpu.reload_bits(&b.0[DEGREE - i][word..]));
        wide[DEGREE] = wide[DEGREE].xor(term);
    }
    if let Some(excess) = DEGREE.checked_sub(M) {
        for tap in [0, 1, 3, 4] {
            wide[excess + tap] = wide[excess + tap].xor(wide[DEGREE]);
        }
    }
}
