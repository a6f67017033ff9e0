//! The way to a peer: which endpoint to use, whether it answers, and how much fits through it
//! (protocol section 11).
//!
//! | File | Job |
//! |---|---|
//! | `endpoints` | the configured endpoints, and the order in which handshakes try them |
//! | `failback` | when to try those that are preferred to the one in use |
//! | `liveness` | noticing that the one in use no longer answers |
//! | `mtu` | the search for the longest datagram that arrives |
//! | `watch` | all three for one peer, with its round trip |
//!
//! They only decide. In `device/`, `endpoints`, `probes` and `trials` act on it.

mod endpoints;
mod failback;
mod liveness;
mod mtu;
mod watch;

use std::fmt;
use std::net::{IpAddr, SocketAddr};

pub use endpoints::Endpoints;
pub use failback::Failback;
pub use liveness::Verdict;
pub use watch::Watch;

use crate::counters::labels;

/// The two ends of a datagram's way. Give IPv4 addresses as such, never mapped into IPv6.
///
/// A [`SocketAddr`] converts into a UDP path with only the remote end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Path {
    /// The peer's address.
    pub remote: SocketAddr,
    /// The address that the peer dialled, from which replies should leave. A TCP connection has
    /// one only if we accepted it, so a TCP path without one is for us to dial.
    pub local: Option<IpAddr>,
    /// The index of the interface on which its datagram arrived, or zero.
    pub interface: u32,
    /// What carries the datagrams. A device uses TCP only where it was given a TCP path.
    pub protocol: Protocol,
}

labels! {
    /// What carries datagrams between two peers.
    Protocol {
        /// Each is a UDP payload.
        Udp = "udp",
        /// They follow each other in a TCP connection, each behind a 16-bit big-endian length.
        Tcp = "tcp",
    }
}

/// Whether we send a peer probes, which find a dead endpoint within two seconds, the path's MTU
/// and its round trip. A peer's own probes are always answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probing {
    /// Never.
    #[default]
    Off,
    /// Once it has sent a control message, which stock WireGuard never does.
    Reciprocal,
    /// From the first session on. One that never answers is soon asked only hourly.
    On,
}

impl Path {
    /// A UDP path to `remote`, from wherever the system chooses.
    pub fn new(remote: SocketAddr) -> Path {
        Path { remote, local: None, interface: 0, protocol: Protocol::Udp }
    }

    /// The same path, with its local end fixed.
    #[must_use]
    pub fn via(self, local: IpAddr, interface: u32) -> Path {
        Path { local: Some(local), interface, ..self }
    }

    /// The same path, over another protocol.
    #[must_use]
    pub fn over(self, protocol: Protocol) -> Path {
        Path { protocol, ..self }
    }

    pub(crate) fn has_endpoint_of(self, other: Path) -> bool {
        self.remote == other.remote && self.protocol == other.protocol
    }
}

impl From<SocketAddr> for Path {
    fn from(remote: SocketAddr) -> Path {
        Path::new(remote)
    }
}

/// The remote end, after `tcp://` if that is the protocol.
impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            Protocol::Udp => self.remote.fmt(f),
            Protocol::Tcp => write!(f, "tcp://{}", self.remote),
        }
    }
}
