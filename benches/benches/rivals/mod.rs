//! Runs pqwgd and its rivals on the test bed.
//!
//! This is a module of each benchmark, not of the library, which could not be packaged if it
//! depended on the unpublished test bed.
#![allow(dead_code, unused_imports, reason = "each benchmark uses a part")]

pub mod daemons;
pub mod wire;
