//! The primitives of protocol section 2, under the names that it gives them.
//!
//! `fuzz/run` swaps the slow ones for stand-ins, whose files no published crate has.

pub mod kem;
#[cfg(not(pqwg_insecure_fuzzing))]
pub mod mlkem;
pub mod random;
#[cfg(pqwg_insecure_fuzzing)]
#[path = "../../../../fuzz/stand_ins/kems.rs"]
mod stand_ins;
pub mod symmetric;
#[cfg_attr(pqwg_insecure_fuzzing, path = "../../../../fuzz/stand_ins/x25519.rs")]
pub mod x25519;

#[cfg(all(pqwg_insecure_fuzzing, not(fuzzing)))]
compile_error!("fuzz/rustc-wrapper swaps in fake cryptography; unset RUSTC_WRAPPER");

#[cfg(pqwg_insecure_fuzzing)]
pub use stand_ins::mlkem;
use zeroize::Zeroizing;

/// Thirty-two secret bytes, wiped on drop.
pub type Secret = Zeroizing<[u8; 32]>;

#[cfg(test)]
thread_local! {
    /// How many X25519 agreements and decapsulations with a long-term key this thread has made.
    pub static OPERATIONS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Runs `work`, then overwrites the stack that it used.
///
/// `Zeroizing` cannot reach the copies that moves, register spills and libraries leave behind.
/// The KEMs go much deeper than the rest of a handshake, and each wipes after itself.
pub fn with_stack_wiped<T>(work: impl FnOnce() -> T) -> T {
    const DEPTH: usize = if cfg!(debug_assertions) { 64 << 10 } else { 16 << 10 };
    if cfg!(pqwg_insecure_fuzzing) { work() } else { wiping::<DEPTH, T>(work) }
}

fn wiping<const DEPTH: usize, T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn below<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn wipe<const DEPTH: usize>() {
        std::hint::black_box(&mut [0u8; DEPTH]);
    }

    let result = below(work);
    wipe::<DEPTH>();
    result
}
