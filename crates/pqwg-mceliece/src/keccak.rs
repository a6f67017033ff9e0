//! SHAKE256 (FIPS 202). A handshake spends some twenty permutations here, so it is compiled for
//! each instruction set.

use std::hint::black_box;

use crate::cpu::Cpu;
use crate::{CIPHERTEXT_LEN, N};

const RATE: usize = 136;

type State = [u64; 25];

/// The output of the standard's shift register, at bits 2^j - 1 of each round's constant.
const ROUND_CONSTANTS: [u64; 24] = {
    let (mut constants, mut register, mut step) = ([0; 24], 1u8, 0);
    while step < 24 * 7 {
        constants[step / 7] |= ((register & 1) as u64) << ((1 << (step % 7)) - 1);
        register = (register << 1) ^ ((register >> 7) * 0x71);
        step += 1;
    }
    constants
};

/// The rotation that rho gives to lane x + 5y.
const RHO: [u32; 25] = {
    let (mut rotations, mut x, mut y, mut step) = ([0; 25], 1, 0, 1);
    while step <= 24 {
        rotations[x + 5 * y] = step * (step + 1) / 2 % 64;
        (x, y) = (y, (2 * x + 3 * y) % 5);
        step += 1;
    }
    rotations
};

/// One round, an output row at a time. `parity` holds the column parities of `input` on entry and
/// those of `output` on return, so that each lane is loaded and stored once.
#[inline(always)]
fn round(output: &mut State, input: &State, parity: &mut [u64; 5], iota: u64) {
    let mut theta = [0; 5];
    for x in 0..5 {
        theta[x] = parity[(x + 4) % 5] ^ parity[(x + 1) % 5].rotate_left(1);
    }
    *parity = [0; 5];
    for y in 0..5 {
        let mut row = [0; 5];
        for (x, lane) in row.iter_mut().enumerate() {
            let column = (x + 3 * y) % 5;
            *lane = (input[column + 5 * x] ^ theta[column]).rotate_left(RHO[column + 5 * x]);
        }
        for x in 0..5 {
            let chi = row[x] ^ (!row[(x + 1) % 5] & row[(x + 2) % 5]);
            output[x + 5 * y] = if x + y == 0 { chi ^ iota } else { chi };
            parity[x] ^= output[x + 5 * y];
        }
    }
}

fn permute<C: Cpu>(cpu: C, state: &mut State) {
    cpu.run(
        #[inline(always)]
        || all_rounds(state),
    );
}

#[inline(always)]
fn all_rounds(state: &mut State) {
    let mut other = [0; 25];
    let mut parity = [0; 5];
    for (i, lane) in state.iter().enumerate() {
        parity[i % 5] ^= lane;
    }
    // `black_box` keeps the state in memory. It cannot fit in registers, and spills cost more.
    for &[even, odd] in ROUND_CONSTANTS.as_chunks().0 {
        round(&mut other, state, &mut parity, even);
        black_box(&mut other);
        round(state, &other, &mut parity, odd);
        black_box(&mut *state);
    }
}

/// The output stream of SHAKE256.
pub(crate) struct Shake256<C> {
    cpu: C,
    state: State,
    next_lane: usize,
}

impl<C: Cpu> Shake256<C> {
    #[inline(always)]
    pub fn new(cpu: C, input: &[u8]) -> Self {
        let mut state = [0; 25];
        let (blocks, rest) = input.as_chunks::<RATE>();
        for block in blocks {
            absorb(&mut state, block);
            permute(cpu, &mut state);
        }
        let mut last = [0; RATE];
        last[..rest.len()].copy_from_slice(rest);
        last[rest.len()] = 0x1f;
        last[RATE - 1] |= 0x80;
        absorb(&mut state, &last);
        Shake256 { cpu, state, next_lane: RATE / 8 }
    }

    /// Fills `output`, whose length is a multiple of 8.
    #[inline(always)]
    pub fn read(&mut self, output: &mut [u8]) {
        for word in output.as_chunks_mut().0 {
            if self.next_lane == RATE / 8 {
                permute(self.cpu, &mut self.state);
                self.next_lane = 0;
            }
            *word = self.state[self.next_lane].to_le_bytes();
            self.next_lane += 1;
        }
    }
}

#[inline(always)]
fn absorb(state: &mut State, block: &[u8; RATE]) {
    for (lane, word) in state.iter_mut().zip(block.as_chunks().0) {
        *lane ^= u64::from_le_bytes(*word);
    }
}

/// The standard's Hash(b, e, C).
#[inline(always)]
pub(crate) fn session_key<C: Cpu>(
    cpu: C,
    valid: u8,
    error: &[u8; N / 8],
    ciphertext: &[u8; CIPHERTEXT_LEN],
    key: &mut [u8; 32],
) {
    let mut preimage = [valid; 1 + N / 8 + CIPHERTEXT_LEN];
    preimage[1..=N / 8].copy_from_slice(error);
    preimage[1 + N / 8..].copy_from_slice(ciphertext);
    Shake256::new(cpu, &preimage).read(key);
}
