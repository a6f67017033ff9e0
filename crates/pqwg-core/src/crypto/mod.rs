//! The primitives of protocol section 2, under the names that it gives them.

pub mod kem;
pub mod mlkem;
pub mod random;
pub mod symmetric;
pub mod x25519;

use zeroize::Zeroizing;

/// Thirty-two secret bytes, wiped on drop.
pub type Secret = Zeroizing<[u8; 32]>;

/// Runs `work`, then overwrites the stack that it used.
///
/// `Zeroizing` cannot reach the copies that moves, register spills and libraries leave behind.
/// The KEMs go much deeper than the rest of a handshake, and each wipes after itself.
pub fn with_stack_wiped<T>(work: impl FnOnce() -> T) -> T {
    const DEPTH: usize = if cfg!(debug_assertions) { 64 << 10 } else { 16 << 10 };
    wiping::<DEPTH, T>(work)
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
