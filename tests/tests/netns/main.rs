//! Tests between network namespaces. They need root and a built `pqwgd`:
//!
//! ```text
//! cargo build && cargo test -p pqwg-tests --test netns -- --ignored
//! ```

#![cfg(target_os = "linux")]

mod control;
mod datapath;
mod manual;
mod test_bed;
