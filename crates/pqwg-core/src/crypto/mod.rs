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
pub fn with_stack_wiped<T>(work: impl FnOnce() -> T) -> T {
    /// Deeper than an optimised handshake goes, and well within a small thread's stack.
    const DEPTH: usize = 64 * 1024;

    #[inline(never)]
    fn below<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn wipe() {
        std::hint::black_box(&mut [0u8; DEPTH]);
    }

    let result = below(work);
    wipe();
    result
}
