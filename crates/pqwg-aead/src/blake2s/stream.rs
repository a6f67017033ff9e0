//! What surrounds the kernel's compression function: the state, and the cutting into blocks.

use std::slice::from_ref;

use super::avx2::Kernel;
use super::{BLOCK_LEN, Block, Digest, Parts, is_empty};

pub(super) const IV: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];

#[derive(Clone, Copy)]
pub(super) struct State {
    pub words: [u32; 8],
    /// Of the message, up to the end of the blocks at hand.
    pub len: u64,
    /// Whether the block at hand is the last.
    pub last: bool,
}

/// Blocks to compress into a state, whose length counts them already. The last block of a message
/// comes alone.
pub(super) type Job<'a> = (&'a mut State, &'a [Block]);

impl State {
    #[inline]
    pub fn new(key_len: usize, digest_len: usize) -> State {
        let mut words = IV;
        words[0] ^= 0x0101_0000 | (key_len as u32) << 8 | digest_len as u32;
        State { words, len: 0, last: false }
    }

    fn digest(&self) -> Digest {
        let mut digest = [0; 32];
        digest.copy_from_slice(self.words.map(u32::to_le_bytes).as_flattened());
        digest
    }
}

impl Kernel {
    #[inline]
    pub(super) fn start_both(self, blocks: &[Block; 2]) -> [State; 2] {
        let mut states = [State { len: BLOCK_LEN as u64, ..State::new(0, 32) }; 2];
        let [first, second] = &mut states;
        self.compress((first, &blocks[..1]), Some((second, &blocks[1..])));
        states
    }

    #[inline]
    pub(super) fn finish(self, state: State, parts: Parts) -> Digest {
        Stream::new(state, parts).finish(self)
    }

    pub(super) fn finish_both(self, messages: [(State, Parts); 2]) -> [Digest; 2] {
        let [mut first, mut second] = messages.map(|(state, parts)| Stream::new(state, parts));
        while !first.state.last && !second.state.last {
            let run = first.run_len().min(second.run_len());
            self.compress(first.next(run), Some(second.next(run)));
        }
        [first.finish(self), second.finish(self)]
    }
}

/// Cuts a list of slices into blocks.
struct Stream<'a> {
    state: State,
    block: Block,
    part: &'a [u8],
    later_parts: Parts<'a>,
}

impl<'a> Stream<'a> {
    fn new(state: State, parts: Parts<'a>) -> Stream<'a> {
        Stream { state, block: [0; BLOCK_LEN], part: &[], later_parts: parts }
    }

    #[inline]
    fn copy_block(&mut self) {
        let mut filled = BLOCK_LEN;
        if let Some((block, rest)) = self.part.split_first_chunk() {
            (self.block, self.part) = (*block, rest);
        } else {
            (self.block, filled) = ([0; BLOCK_LEN], 0);
            loop {
                let taken;
                (taken, self.part) = self.part.split_at(self.part.len().min(BLOCK_LEN - filled));
                self.block[filled..][..taken.len()].copy_from_slice(taken);
                filled += taken.len();
                match self.later_parts {
                    [next, later @ ..] if filled < BLOCK_LEN => {
                        (self.part, self.later_parts) = (next, later)
                    }
                    _ => break,
                }
            }
        }
        self.state.len += filled as u64;
        self.state.last = self.part.is_empty() && is_empty(self.later_parts);
    }

    /// How many blocks can be compressed where they lie. The last block of all never is.
    #[inline]
    fn run_len(&self) -> usize {
        self.part.len().saturating_sub(1) / BLOCK_LEN
    }

    /// The next `run` blocks, up to [`run_len`](Self::run_len). With 0, a copy of the next one.
    #[inline]
    fn next(&mut self, run: usize) -> Job<'_> {
        if run == 0 {
            self.copy_block();
            return (&mut self.state, from_ref(&self.block));
        }
        let (blocks, rest) = self.part.split_at(run * BLOCK_LEN);
        self.part = rest;
        self.state.len += blocks.len() as u64;
        (&mut self.state, blocks.as_chunks().0)
    }

    fn finish(&mut self, kernel: Kernel) -> Digest {
        while !self.state.last {
            kernel.compress(self.next(self.run_len()), None);
        }
        self.state.digest()
    }
}
