//! Post-quantum WireGuard tunnels for tokio programs. The `pqwgd` daemon is built on this API.
//!
//! A [`Builder`] starts a tunnel from a wg-quick file or from [typed values](config::Config), over
//! a TUN device, a descriptor of yours, or a [`PacketChannel`] that needs no privileges. The
//! [`Tunnel`] that it returns changes peers, streams [`Event`]s and reports [`Status`].
//!
//! ```
//! use pqwgd::config::{Config, Peer};
//! use pqwgd::{Suite, Tunnel};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let hub_public_key = pqwgd::generate_key(Suite::default())?.public_key();
//! let mut hub = Peer::new(hub_public_key);
//! hub.endpoint = Some("127.0.0.1:51820".parse()?);
//! hub.allowed_ips.push("10.0.0.0/24".parse()?);
//!
//! let mut config = Config::default();
//! config.interface.private_keys.push(pqwgd::generate_key(Suite::default())?);
//! config.peers.push(hub);
//!
//! let (tunnel, packets) = Tunnel::builder("wg0", config).start_in_process().await?;
//! // `packets.send` and `packets.recv` now carry IP packets to and from the hub.
//! assert_eq!(tunnel.status().await?.classical_peers(), 0);
//! tunnel.shutdown().await?;
//! # Ok(())
//! # }
//! ```
//!
//! The library logs through `tracing`. It never forks, sandboxes or handles signals, and any number
//! of tunnels can share a process. Depend on it with `default-features = false` to leave out the
//! command line. The feature `sockets` adds TCP, UDP and name lookups that need no privileges.
//! To bring your own sockets, threads and clock, use [`pqwg_core`] instead.

#![deny(unsafe_code)]

#[cfg(all(feature = "cli", any(target_os = "android", target_os = "ios")))]
compile_error!("phones have no command line: depend on pqwgd with `default-features = false`");

mod api;
#[cfg(feature = "cli")]
pub mod cli;
pub mod config;
mod control;
mod datapath;
mod error;
// The tests build it too, so that it can't fall behind.
#[cfg(any(fuzzing, all(test, feature = "cli")))]
pub mod fuzzing;
mod host;
mod privileged;
mod runtime;
#[cfg(feature = "sockets")]
pub mod sockets;
mod state;
mod status;
#[allow(unsafe_code)]
mod sys;
mod tunnel;

pub use control::PeerChanges;
pub use datapath::PacketChannel;
pub use error::Error;
pub use pqwg_core::{
    ConfigError, Fingerprint, KeyError, PeerKey, Prefix, PrefixError, PresharedKey, PrivateKey,
    Protocol, PublicKey, SecretText, Suite,
};
pub use runtime::{Ending, Event, Events};
pub use status::{KeyStatus, PeerStatus, Reason, Status};
pub use tunnel::{Builder, Tunnel};
use zeroize::Zeroizing;

const DEFAULT_STATE_DIRECTORY: &str = "/var/lib/pqwgd";

/// Makes a private key from the system's random generator.
///
/// In the two Classic McEliece suites, the first call of [`PrivateKey::public_key`] then takes a
/// good part of a second: keep that off an async thread.
pub fn generate_key(suite: Suite) -> Result<PrivateKey, Error> {
    let mut bytes = random_bytes()?;
    if suite == Suite::WireGuard {
        // Clamped, as `wg genkey` prints them.
        bytes[0] &= 0xf8;
        bytes[31] = bytes[31] & 0x7f | 0x40;
    }
    Ok(PrivateKey::from_ref(suite, &bytes))
}

/// Makes a preshared key from the system's random generator.
pub fn generate_preshared_key() -> Result<PresharedKey, Error> {
    Ok(PresharedKey::from_ref(&*random_bytes()?))
}

/// Boxed, so that returning them leaves no copy.
fn random_bytes() -> Result<Box<Zeroizing<[u8; 32]>>, Error> {
    let mut bytes = Box::new(Zeroizing::new([0; 32]));
    getrandom::fill(&mut bytes[..])
        .map_err(|error| Error::System(std::io::Error::other(format!("random bytes: {error}"))))?;
    Ok(bytes)
}
