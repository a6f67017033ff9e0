//! Keys, packets and scripted traffic for tests that need no network.

pub mod dice;
pub mod fixtures;
pub mod insider;
pub mod script;
pub mod stored;
