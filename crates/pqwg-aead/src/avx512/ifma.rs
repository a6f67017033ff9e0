//! Poly1305 with one packet in each 64-bit lane, in limbs of 44, 44 and 42 bits.
//!
//! A lane whose packet has ended keeps its value while the others go on. Two vectors of eight
//! lanes take turns, since one alone would wait on its own multiplications.

use super::{Instructions, LANES, transpose_quarters};
use crate::Packet;
use crate::batch::wipe;
use crate::poly1305::{BLOCK_LEN, OneTimeKey, Poly1305, Tag, join};

const WIDTH: usize = 8;
const LOW_44: u64 = (1 << 44) - 1;
const LOW_42: u64 = (1 << 42) - 1;

/// One load brings this many blocks of a packet.
const BLOCKS_PER_LOAD: usize = 4;

#[inline(always)]
pub(super) fn tags<I: Instructions>(
    cpu: I,
    keys: &[OneTimeKey],
    packets: &[Packet<'_>],
    tags: &mut [Tag; LANES],
) {
    let mut texts = [[&[][..]; WIDTH]; 2];
    let mut r = [[[0; WIDTH]; 2]; 2];
    let mut longest = 0;
    for (i, (key, packet)) in keys.iter().zip(packets).enumerate() {
        let (group, lane) = (i / WIDTH, i % WIDTH);
        texts[group][lane] = packet.text();
        [r[group][0][lane], r[group][1][lane]] = Poly1305::new(key).r;
        longest = longest.max(packet.text().len());
    }
    let mut groups = [Group::new(cpu, &r[0], &texts[0]), Group::new(cpu, &r[1], &texts[1])];
    wipe(r.as_flattened_mut());

    let mut blocks = [[[cpu.splat64(0); 2]; BLOCKS_PER_LOAD]; 2];
    for start in (0..longest).step_by(BLOCKS_PER_LOAD * BLOCK_LEN) {
        for (blocks, texts) in blocks.iter_mut().zip(&texts) {
            *blocks = load_blocks(cpu, texts, start);
        }
        for block in 0..(longest - start).div_ceil(BLOCK_LEN).min(BLOCKS_PER_LOAD) {
            for (group, blocks) in groups.iter_mut().zip(&blocks) {
                group.absorb(cpu, blocks[block], start + block * BLOCK_LEN);
            }
        }
    }

    for (g, group) in groups.iter().enumerate() {
        let mut h = [[0; 64]; 3];
        for (bytes, limb) in h.iter_mut().zip(&group.h) {
            *bytes = cpu.store(*limb);
        }
        for (lane, key) in keys.iter().skip(g * WIDTH).take(WIDTH).enumerate() {
            let mut mac = Poly1305::new(key);
            mac.h = to_words(h.each_ref().map(|limb| u64::from_le_bytes(limb.as_chunks().0[lane])));
            tags[g * WIDTH + lane] = mac.finish(&[], texts[g][lane].len());
        }
        wipe(h.as_flattened_mut());
    }
}

/// Eight packets' states.
struct Group<I: Instructions> {
    /// Each limb is below 2^45, and the last at most 2^42 + 2^10.
    h: [I::Vector; 3],
    r: [I::Vector; 3],
    /// 20·`r[1]` and 20·`r[2]`, for products that reach 2^132, which is 20 modulo the prime.
    folded: [I::Vector; 2],
    lengths: I::Vector,
}

impl<I: Instructions> Group<I> {
    #[inline(always)]
    fn new(cpu: I, r: &[[u64; WIDTH]; 2], texts: &[&[u8]; WIDTH]) -> Self {
        let r = to_limbs(cpu, [cpu.load64(&r[0]), cpu.load64(&r[1])]);
        let (zero, twenty) = (cpu.splat64(0), cpu.splat64(20));
        Group {
            h: [zero; 3],
            r,
            folded: [cpu.madd_low(zero, r[1], twenty), cpu.madd_low(zero, r[2], twenty)],
            lengths: cpu.load64(&texts.map(|text| text.len() as u64)),
        }
    }

    /// h = (h + block + 2^128)·r, in the lanes whose text reaches past `offset`.
    #[inline(always)]
    fn absorb(&mut self, cpu: I, block: [I::Vector; 2], offset: usize) {
        let mut h = to_limbs(cpu, block);
        h[2] = cpu.or(h[2], cpu.splat64(1 << 40));
        for (limb, old) in h.iter_mut().zip(&self.h) {
            *limb = cpu.add64(*limb, *old);
        }

        // The factors are below 2^46 and 2^49, so IFMA sees all their bits. Column i is worth
        // (low[i] + 2^52·high[i])·2^(44·i).
        let ([r0, r1, r2], [f1, f2]) = (self.r, self.folded);
        let columns = [[r0, f2, f1], [r1, r0, f2], [r2, r1, r0]];
        let (mut low, mut high) = ([cpu.splat64(0); 3], [cpu.splat64(0); 3]);
        for (i, column) in columns.iter().enumerate() {
            for (limb, factor) in h.iter().zip(column) {
                low[i] = cpu.madd_low(low[i], *limb, *factor);
                high[i] = cpu.madd_high(high[i], *limb, *factor);
            }
        }

        // Every column carries into the next at once, and the last into the first, times 5.
        let (low_44, low_42) = (cpu.splat64(LOW_44), cpu.splat64(LOW_42));
        let c0 = cpu.add64(cpu.shift_right64::<44>(low[0]), cpu.shift_left64::<8>(high[0]));
        let c1 = cpu.add64(cpu.shift_right64::<44>(low[1]), cpu.shift_left64::<8>(high[1]));
        let c2 = cpu.add64(cpu.shift_right64::<42>(low[2]), cpu.shift_left64::<10>(high[2]));
        let c2 = cpu.add64(c2, cpu.shift_left64::<2>(c2));
        let d0 = cpu.add64(cpu.and(low[0], low_44), c2);
        let d1 = cpu.add64(cpu.and(low[1], low_44), c0);
        let d2 = cpu.add64(cpu.and(low[2], low_42), c1);
        // Those sums are below 2^52. Once more leaves carries of a few bits.
        let c2 = cpu.shift_right64::<42>(d2);
        let c2 = cpu.add64(c2, cpu.shift_left64::<2>(c2));
        let product = [
            cpu.add64(cpu.and(d0, low_44), c2),
            cpu.add64(cpu.and(d1, low_44), cpu.shift_right64::<44>(d0)),
            cpu.add64(cpu.and(d2, low_42), cpu.shift_right64::<44>(d1)),
        ];

        let unfinished = cpu.greater64(self.lengths, cpu.splat64(offset as u64));
        for (limb, new) in self.h.iter_mut().zip(&product) {
            *limb = cpu.select64(unfinished, *new, *limb);
        }
    }
}

/// The four blocks from `start` of every text, padded with zeros, as low and high words.
#[inline(always)]
fn load_blocks<I: Instructions>(
    cpu: I,
    texts: &[&[u8]; WIDTH],
    start: usize,
) -> [[I::Vector; 2]; BLOCKS_PER_LOAD] {
    let mut rows = [cpu.splat64(0); WIDTH];
    for (row, text) in rows.iter_mut().zip(texts) {
        *row = cpu.load(&text[start.min(text.len())..]);
    }
    // Quarter q of halves[half][pair] holds that half of block q, for a pair of packets.
    let mut halves = [[cpu.splat64(0); 4]; 2];
    for (pair, [a, b]) in rows.as_chunks().0.iter().enumerate() {
        [halves[0][pair], halves[1][pair]] = cpu.interleave64(*a, *b);
    }
    let mut blocks = [[cpu.splat64(0); 2]; BLOCKS_PER_LOAD];
    for (half, pairs) in halves.iter().enumerate() {
        for (block, words) in blocks.iter_mut().zip(&transpose_quarters(cpu, *pairs)) {
            block[half] = *words;
        }
    }
    blocks
}

#[inline(always)]
fn to_limbs<I: Instructions>(cpu: I, [low, high]: [I::Vector; 2]) -> [I::Vector; 3] {
    let middle = cpu.or(cpu.shift_right64::<44>(low), cpu.shift_left64::<20>(high));
    [
        cpu.and(low, cpu.splat64(LOW_44)),
        cpu.and(middle, cpu.splat64(LOW_44)),
        cpu.shift_right64::<24>(high),
    ]
}

#[inline]
fn to_words([h0, h1, h2]: [u64; 3]) -> [u64; 3] {
    let below = u128::from(h0).wrapping_add(u128::from(h1) << 44);
    let (low, carry) = below.overflowing_add(join(0, h2 << 24));
    [low as u64, (low >> 64) as u64, (h2 >> 40).wrapping_add(carry.into())]
}
