//! The backends, and the choice among them, by timing before first use.
//!
//! A kernel is one long chain of vector instructions. Where each takes two cycles, as on Zen 5,
//! scalar code can be faster.

use std::hint::black_box;
use std::time::Instant;

use super::{Block, Digest, Parts, library};
#[cfg(target_arch = "x86_64")]
use super::{avx2::Kernel, stream};
use crate::self_check::fastest_first;

#[derive(Clone, Copy)]
pub(super) enum Backend {
    Library,
    #[cfg(target_arch = "x86_64")]
    Kernel(Kernel),
}

/// A hash under way.
#[derive(Clone)]
pub(super) enum State {
    Library(library::State),
    #[cfg(target_arch = "x86_64")]
    Kernel(Kernel, stream::State),
}

impl Backend {
    /// What this CPU and this build can run, widest first.
    pub fn supported() -> impl Iterator<Item = Backend> {
        #[cfg(target_arch = "x86_64")]
        let kernels = Kernel::supported().map(Backend::Kernel);
        #[cfg(not(target_arch = "x86_64"))]
        let kernels = std::iter::empty();
        kernels.filter(|_| crate::USES_KERNELS).chain([Backend::Library])
    }

    pub fn fastest_at<T>(work: impl Fn(Backend) -> T) -> Backend {
        fastest_first(Backend::supported(), |backend| {
            let start = Instant::now();
            black_box(work(black_box(backend)));
            start.elapsed()
        })[0]
    }

    #[inline]
    pub fn start(self, key_len: usize, digest_len: usize) -> State {
        match self {
            Backend::Library => State::Library(library::State::new(key_len, digest_len)),
            #[cfg(target_arch = "x86_64")]
            Backend::Kernel(kernel) => {
                State::Kernel(kernel, stream::State::new(key_len, digest_len))
            }
        }
    }

    /// Starts two messages with a block each. Neither may end there.
    #[inline]
    pub fn start_both(self, blocks: &[Block; 2]) -> [State; 2] {
        match self {
            Backend::Library => blocks.each_ref().map(library::State::after).map(State::Library),
            #[cfg(target_arch = "x86_64")]
            Backend::Kernel(kernel) => {
                kernel.start_both(blocks).map(|state| State::Kernel(kernel, state))
            }
        }
    }
}

impl State {
    #[inline]
    pub fn finish(&self, parts: Parts) -> Digest {
        match self {
            State::Library(state) => state.clone().finish(parts),
            #[cfg(target_arch = "x86_64")]
            State::Kernel(kernel, state) => kernel.finish(*state, parts),
        }
    }

    #[inline]
    pub fn finish_both(messages: [(&State, Parts); 2]) -> [Digest; 2] {
        match messages {
            #[cfg(target_arch = "x86_64")]
            [(State::Kernel(kernel, first), one), (State::Kernel(_, second), other)] => {
                kernel.finish_both([(*first, one), (*second, other)])
            }
            _ => messages.map(|(state, parts)| state.finish(parts)),
        }
    }
}
