//! What the benchmarks share. `docs/performance.md` describes them and holds their results.

pub mod chart;
#[cfg(target_os = "linux")]
pub mod daemons;
pub mod machine;
pub mod options;
pub mod report;
pub mod stats;
#[cfg(target_os = "linux")]
pub mod wire;
