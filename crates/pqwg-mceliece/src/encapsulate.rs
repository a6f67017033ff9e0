//! Encapsulation: sample an error vector e of weight t, and send its syndrome (I | T) e.

use std::array;
use std::hint::black_box;

use crate::cpu::{Bits, Cpu};
use crate::keccak::{Shake256, session_key};
use crate::{CIPHERTEXT_LEN, N, T};

const ROW_WORDS: usize = (N / 8 - CIPHERTEXT_LEN) / 4;
const TILE_ROWS: usize = 32;
const TILE_WORDS: usize = TILE_ROWS / 2;
const CACHE_LINE: usize = 64;
/// Words of the random stream in one attempt at sampling.
const CANDIDATES: usize = 2 * T;

/// The same 32 columns of 32 successive rows. Word i has row i in its low half, and row 16 + i.
type Tile = [u64; TILE_WORDS];

/// The public matrix T, ordered so that a product reads it once from end to end, with each row's
/// running sum in a vector lane of its own.
pub(crate) struct Matrix {
    words: Vec<u64>,
    /// The first word on a cache line. glibc can't fit an aligned allocation into the hole that an
    /// equal one left, so asking it for one would let a cache of keys grow the heap without end.
    start: usize,
}

impl Matrix {
    /// Takes whole bands of 32 rows. A public key is 39 of them.
    pub fn from_rows(bytes: &[u8]) -> Matrix {
        let bands = bytes.as_chunks().0.chunks_exact(TILE_ROWS * ROW_WORDS);
        let mut words: Vec<u64> = Vec::with_capacity((bytes.len() + CACHE_LINE) / 8);
        let start = words.as_ptr().addr().wrapping_neg() % CACHE_LINE / 8;
        words.resize(start, 0);
        for band in bands {
            for column in 0..ROW_WORDS {
                let entry =
                    |row: usize| u64::from(u32::from_le_bytes(band[row * ROW_WORDS + column]));
                words.extend((0..TILE_WORDS).map(|row| entry(row) | entry(TILE_WORDS + row) << 32));
            }
        }
        Matrix { words, start }
    }

    #[inline(always)]
    fn syndrome<C: Cpu>(&self, cpu: C, error: &[u32; N / 32]) -> [u8; CIPHERTEXT_LEN] {
        let (under_identity, under_matrix) = error.split_at(CIPHERTEXT_LEN / 4);
        let doubled =
            array::from_fn(|column| u64::from(under_matrix[column]).wrapping_mul(0x1_0000_0001));
        let mut syndrome = [0; CIPHERTEXT_LEN];
        let tiles: &[Tile] = self.words[self.start..].as_chunks().0;
        for (i, band) in tiles.as_chunks().0.iter().enumerate() {
            let bits = under_identity[i] ^ band_product(cpu, band, &doubled);
            syndrome[4 * i..][..4].copy_from_slice(&bits.to_le_bytes());
        }
        syndrome
    }
}

/// The inner products of 32 rows with the error, each word of which comes twice over.
#[inline(always)]
fn band_product<C: Cpu>(cpu: C, band: &[Tile; ROW_WORDS], error: &[u64; ROW_WORDS]) -> u32 {
    let width = C::Bits::WORDS;
    let mut sums = [cpu.splat_bits(0); TILE_WORDS];
    let sums = &mut sums[..TILE_WORDS / width];
    for (tile, &bits) in band.iter().zip(error) {
        let bits = cpu.splat_bits(bits);
        for (i, sum) in sums.iter_mut().enumerate() {
            *sum = sum.xor(cpu.load_bits(&tile[i * width..]).and(bits));
        }
    }
    let mut words = [0; TILE_WORDS];
    for (i, sum) in sums.iter().enumerate() {
        sum.store(&mut words[i * width..]);
    }
    let mut parities = 0;
    for (row, mut word) in words.into_iter().enumerate() {
        for shift in [16, 8, 4, 2, 1] {
            word ^= word >> shift;
        }
        parities |= (word & 0x1_0000_0001) << row;
    }
    (parities | parities >> 16) as u32
}

pub(crate) fn encapsulate<C: Cpu>(
    cpu: C,
    matrix: &Matrix,
    coins: &[u8; 32],
    key: &mut [u8; 32],
) -> [u8; CIPHERTEXT_LEN] {
    let error = cpu.run(
        #[inline(always)]
        || to_bits(&sample_positions(cpu, coins)),
    );
    let ciphertext = cpu.run(
        #[inline(always)]
        || matrix.syndrome(cpu, &error),
    );
    let mut error_bytes = [0; N / 8];
    for (bytes, word) in error_bytes.as_chunks_mut().0.iter_mut().zip(&error) {
        *bytes = word.to_le_bytes();
    }
    session_key(cpu, 1, &error_bytes, &ciphertext, key);
    ciphertext
}

/// The standard's FixedWeight, on the stream SHAKE256(coins).
#[inline(always)]
fn sample_positions<C: Cpu>(cpu: C, coins: &[u8; 32]) -> [u16; T] {
    let mut stream = Shake256::new(cpu, coins);
    loop {
        let mut bytes = [0; 2 * CANDIDATES];
        stream.read(&mut bytes);
        let (positions, enough) = first_in_range(&bytes);
        // A rejected attempt is thrown away whole, so its fate says nothing about the one kept.
        if declassify(enough & all_distinct(&positions)) {
            return positions;
        }
    }
}

/// The first t candidates below n, and whether there were so many.
///
/// Each must move left by the number of rejects before it. Moving by that distance's bits, lowest
/// first, never makes two collide, and needs no secret index.
#[inline(always)]
pub(crate) fn first_in_range(bytes: &[u8; 2 * CANDIDATES]) -> ([u16; T], bool) {
    // A slot holds a position above its distance, or zero. The padding stays empty.
    let mut slots = [0u32; CANDIDATES + 64];
    let mut rejects = 0u32;
    for (slot, word) in slots.iter_mut().zip(bytes.as_chunks().0) {
        let position = u32::from(u16::from_le_bytes(*word) & 0x1fff);
        let in_range = (position.wrapping_sub(N as u32) as i32 >> 31) as u32;
        *slot = (position << 16 | rejects) & in_range;
        rejects = rejects.wrapping_add(in_range.wrapping_add(1));
    }
    // Seven bits suffice, since an attempt with more than t rejects fails.
    for bit in 0..7 {
        let moving = |slot: u32| slot & ((slot << (31 - bit)) as i32 >> 31) as u32;
        for i in 0..CANDIDATES {
            slots[i] = slots[i] ^ moving(slots[i]) | moving(slots[i + (1 << bit)]);
        }
    }
    let mut positions = [0; T];
    for (position, slot) in positions.iter_mut().zip(slots) {
        *position = (slot >> 16) as u16;
    }
    (positions, rejects <= (CANDIDATES - T) as u32)
}

/// Every pair is at most t/2 apart around a circle.
#[inline(always)]
pub(crate) fn all_distinct(positions: &[u16; T]) -> bool {
    let twice = [*positions; 2];
    let mut repeats = [0u16; T];
    for distance in 1..=T / 2 {
        // Without `black_box`, the compiler builds each rotation lane by lane instead of loading it.
        let rotated = &black_box(&twice).as_flattened()[distance..][..T];
        for i in 0..T {
            repeats[i] |= u16::from(positions[i] == rotated[i]).wrapping_neg();
        }
    }
    repeats.iter().fold(0, |any, repeat| any | repeat) == 0
}

#[inline(always)]
fn to_bits(positions: &[u16; T]) -> [u32; N / 32] {
    let mut words = [0; N / 32];
    for &position in positions {
        let bit = 1u32 << (position % 32);
        for (index, word) in (0u32..).zip(&mut words) {
            *word |= bit & u32::from(index == u32::from(position / 32)).wrapping_neg();
        }
    }
    words
}

/// Marks the one bit derived from a secret that may steer a branch. The constant-time check
/// excuses this function by name, and sees what comes out of the table as public.
#[inline(never)]
fn declassify(bit: bool) -> bool {
    black_box(&[false, true])[usize::from(bit)]
}
