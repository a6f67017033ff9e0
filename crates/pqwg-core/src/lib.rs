//! WireGuard and post-quantum WireGuard, without I/O.
//!
//! A [`Device`] is one interface with many peers, each in the [`Suite`] of its key. It opens no
//! socket or file, reads no clock and starts no thread to do its work: you give it packets,
//! datagrams and the time, and it fills an [`Output`] with what to send. For a whole tunnel on
//! tokio, see the `pqwgd` crate.
//!
//! This code has not been audited.
//!
//! # Example
//!
//! Two peers, connected in memory:
//!
//! ```
#![doc = include_str!("../examples/in_memory.rs")]
//! ```
#![forbid(unsafe_code)]

mod admission;
mod background;
mod change;
mod control;
mod cookie;
mod counters;
mod crypto;
mod device;
mod ecn;
mod event;
mod handshake;
mod invitation;
mod ip;
mod key_cache;
mod keyring;
mod keys;
mod limits;
mod output;
mod path;
mod peer;
mod peer_keys;
mod prefix;
mod rate;
mod replay;
mod routes;
mod sampler;
mod schedule;
mod session;
mod session_index;
mod spare;
mod suite;
#[cfg(test)]
mod tests;
mod time;
mod wire;

// The unit tests decide which thread gets a lock next.
#[cfg(not(test))]
use parking_lot as locks;
#[cfg(test)]
use pqwg_tests::races::locks;

pub use change::{Change, ConfigError, PeerConfig};
pub use control::{KeyChange, Refusal};
pub use counters::{Counters, DropCause, Outcome};
#[cfg(feature = "boringtun")]
pub use device::boringtun;
#[cfg(fuzzing)]
pub use device::fuzzing;
pub use device::{Call, Device, KeyUpdate, PeerStatus, Sealer};
pub use ecn::Ecn;
pub use event::{Event, Failure};
pub use invitation::{ClientSettings, Invitation, Join, Token, TokenError, Welcome};
pub use keys::{Fingerprint, KeyError, PeerKey, PresharedKey, PrivateKey, PublicKey, SecretText};
pub use output::{Output, Transmit};
pub use path::{Path, Probing, Protocol};
pub use peer_keys::PeerKeys;
pub use prefix::{Prefix, PrefixError};
pub use suite::Suite;
pub use time::Now;
