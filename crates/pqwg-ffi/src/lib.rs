//! A C library with the functions of BoringTun's `wireguard_ffi.h`, for keys of any suite.
//!
//! This crate has no Rust interface: that is [`pqwg_core::boringtun`]. Its header, `include/pqwg.h`,
//! is the reference, and states what each function asks of its caller.
//!
//! ```c
#![doc = include_str!("../include/pqwg.h")]
//! ```

mod keys;
mod log;
mod tunnel;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `call`, and gives `None` if it panics. Where an exported function has no way to fail, and
/// does not use this, a panic aborts: `extern "C"` lets none unwind.
fn contain<T>(call: impl FnOnce() -> T) -> Option<T> {
    // The only state that a call changes is behind a mutex, which a panic poisons.
    catch_unwind(AssertUnwindSafe(call)).ok()
}
