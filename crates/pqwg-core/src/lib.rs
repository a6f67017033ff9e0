//! The WireGuard and post-quantum WireGuard protocols, without I/O.
#![forbid(unsafe_code)]
#![allow(dead_code, unused_imports)]

mod crypto;
mod keys;
mod prefix;
mod suite;
mod wire;

pub use keys::{Fingerprint, KeyError, PeerKey, PresharedKey, PrivateKey, PublicKey, SecretText};
pub use prefix::{Prefix, PrefixError};
pub use suite::Suite;
