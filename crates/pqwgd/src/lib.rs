//! A post-quantum WireGuard daemon, and the library behind it.

pub mod config;
#[allow(dead_code, unused_imports)]
mod host;
mod status;
#[cfg(feature = "cli")]
mod uapi {
    pub mod client;
}

pub use status::{KeyStatus, PeerStatus, Reason, Status};

/// What the `pqwgd` binary needs beyond the public API. It may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal {
    pub use crate::uapi::client;
}
