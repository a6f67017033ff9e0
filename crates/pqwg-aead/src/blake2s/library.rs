//! The portable path, through the blake2 crate.

use blake2::Blake2sVarCore;
use blake2::digest::block_api::{Buffer, UpdateCore, VariableOutputCore};

use super::{Block, Digest, Parts};

#[derive(Clone)]
pub(super) struct State(Blake2sVarCore);

impl State {
    #[inline]
    pub fn new(key_len: usize, digest_len: usize) -> State {
        State(Blake2sVarCore::new_with_params(&[], &[], key_len, digest_len))
    }

    /// Of a message that starts with `block`, and does not end there.
    pub fn after(block: &Block) -> State {
        let mut state = State::new(0, 32);
        state.0.update_blocks(&[(*block).into()]);
        state
    }

    pub fn finish(self, parts: Parts) -> Digest {
        let (State(mut core), mut buffer) = (self, Buffer::<Blake2sVarCore>::default());
        for part in parts {
            buffer.digest_blocks(part, |blocks| core.update_blocks(blocks));
        }
        let mut digest = Default::default();
        core.finalize_variable_core(&mut buffer, &mut digest);
        digest.into()
    }
}
