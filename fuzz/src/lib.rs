//! The datagram targets share their harness with the seeded tests of `pqwg-core`.

#[path = "../../crates/pqwg-core/tests/simulation/fixtures.rs"]
pub mod fixtures;
#[path = "../../crates/pqwg-core/tests/simulation/insider.rs"]
pub mod insider;
#[path = "../../crates/pqwg-core/tests/simulation/script.rs"]
pub mod script;
