//! What the tests, benchmarks and fuzz targets share. It is never published.
//!
//! At the top level is the test bed of small Linux hosts, which needs root: see `Host` and `Pair`.

#[cfg(target_os = "linux")]
mod bed;
pub mod machine;
pub mod protocol;
#[cfg(feature = "races")]
pub mod races;
#[cfg(target_os = "linux")]
pub mod rivals;
pub mod secrets;

#[cfg(target_os = "linux")]
pub use bed::*;
