//! Sixteen ChaCha20 blocks, one word of each in every vector.

use super::{Instructions, LANES, transpose_quarters};
use crate::batch::{CONSTANTS, DOUBLE_ROUNDS, Keystream, Lanes, QUARTER_ROUNDS};

#[inline(always)]
pub(super) fn keystream<I: Instructions>(
    cpu: I,
    key: &[u8; 32],
    lanes: &Lanes<LANES>,
    out: &mut Keystream<LANES>,
) {
    let mut initial = [cpu.splat32(0); 16];
    for (word, bytes) in initial[..4].iter_mut().zip(CONSTANTS.as_chunks().0) {
        *word = cpu.splat32(u32::from_le_bytes(*bytes));
    }
    for (word, bytes) in initial[4..].iter_mut().zip(key.as_chunks().0) {
        *word = cpu.splat32(u32::from_le_bytes(*bytes));
    }
    initial[12] = cpu.load32(&lanes.block);
    initial[14] = cpu.load32(&lanes.counter_low);
    initial[15] = cpu.load32(&lanes.counter_high);

    let mut x = initial;
    for _ in 0..DOUBLE_ROUNDS {
        for &[a, b, c, d] in &QUARTER_ROUNDS {
            x[a] = cpu.add32(x[a], x[b]);
            x[d] = cpu.rotate_left32::<16>(cpu.xor(x[d], x[a]));
            x[c] = cpu.add32(x[c], x[d]);
            x[b] = cpu.rotate_left32::<12>(cpu.xor(x[b], x[c]));
            x[a] = cpu.add32(x[a], x[b]);
            x[d] = cpu.rotate_left32::<8>(cpu.xor(x[d], x[a]));
            x[c] = cpu.add32(x[c], x[d]);
            x[b] = cpu.rotate_left32::<7>(cpu.xor(x[b], x[c]));
        }
    }
    for (word, initial) in x.iter_mut().zip(&initial) {
        *word = cpu.add32(*word, *initial);
    }

    // Afterwards, quarter q of x[4·row + i] holds that row of block 4·q + i.
    for row in x.as_chunks_mut::<4>().0 {
        let [ab_low, ab_high] = cpu.interleave32(row[0], row[1]);
        let [cd_low, cd_high] = cpu.interleave32(row[2], row[3]);
        [row[0], row[1]] = cpu.interleave64(ab_low, cd_low);
        [row[2], row[3]] = cpu.interleave64(ab_high, cd_high);
    }
    for i in 0..4 {
        let blocks = transpose_quarters(cpu, [x[i], x[4 + i], x[8 + i], x[12 + i]]);
        for (q, block) in blocks.iter().enumerate() {
            out.0[4 * q + i] = cpu.store(*block);
        }
    }
}
