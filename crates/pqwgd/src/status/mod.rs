//! A snapshot of a running tunnel. It holds no secret.

mod drops;
pub(crate) mod json;
mod key_change;
mod reason;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use pqwg_core::{Fingerprint, KeyChange, Prefix, Protocol, Suite};
use serde::{Deserialize, Serialize};

pub(crate) use drops::{Cause, Dropped, RecentDrop};
pub(crate) use key_change::describe_key_change;
#[cfg(feature = "cli")]
pub(crate) use key_change::key_change_names;
pub use reason::Reason;

/// A tunnel's state at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The tunnel's name.
    pub name: String,
    /// The file that a reload reads, if the tunnel was started from one.
    pub config_file: Option<PathBuf>,
    /// The UDP port in use.
    pub listen_port: u16,
    /// The mark on outgoing datagrams.
    pub fwmark: Option<u32>,
    /// The largest IP packet that the tunnel carries.
    pub mtu: u16,
    /// Whether so many handshakes are waiting that new ones must prove their address first.
    pub under_load: bool,
    /// This side's identities, one for each suite that it serves.
    pub keys: Vec<KeyStatus>,
    /// The earlier ones on which it still answers, the oldest first.
    pub old_keys: Vec<KeyStatus>,
    /// The peers, in the order in which they were added.
    pub peers: Vec<PeerStatus>,
    /// `None` for a tunnel in an application.
    pub(crate) isolation: Option<Isolation>,
    /// Whether the kernel holds one for this interface. Only `show` asks it.
    pub(crate) kill_switch: Option<bool>,
    /// Newest first.
    pub(crate) recent_drops: Vec<RecentDrop>,
}

/// How the daemon has confined the code that reads the network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Isolation {
    pub separate_process: bool,
    pub user: String,
    pub seccomp: bool,
}

/// One of a tunnel's own identities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyStatus {
    /// The key's suite.
    pub suite: Suite,
    /// The name by which peers list this key.
    pub fingerprint: Fingerprint,
}

/// One peer's state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStatus {
    /// The configured name. It is arbitrary text: escape it before it reaches a terminal.
    pub name: Option<String>,
    /// The suite of its key.
    pub suite: Suite,
    /// The fingerprint of its key. In the `wireguard` suite this is the public key.
    pub fingerprint: Fingerprint,
    /// Whether handshakes mix in a preshared key.
    pub has_preshared_key: bool,
    /// Where its datagrams go now.
    pub endpoint: Option<SocketAddr>,
    /// Its `Endpoint` as text, unless that is one UDP address.
    pub endpoint_name: Option<String>,
    /// What carries its datagrams now.
    pub transport: Option<Protocol>,
    /// The MTU of the UDP path to it, if it answers probes. Without a
    /// [`packet_limit`](Self::packet_limit) it may be more, since the tunnel needs no more.
    pub path_mtu: Option<usize>,
    /// The longest packet that fits that path, if it is less than the tunnel's MTU.
    pub packet_limit: Option<usize>,
    /// The time that its answers to probes take, smoothed.
    pub round_trip: Option<Duration>,
    /// The addresses that it may use inside the tunnel.
    pub allowed_ips: Vec<Prefix>,
    /// The interval between keepalives.
    pub persistent_keepalive: Option<Duration>,
    /// Whether a confirmed session can carry data now. It can't once the peer has stopped answering.
    pub connected: bool,
    /// Why not. It is `None` exactly when `connected` is true.
    pub reason: Option<Reason>,
    /// When the latest handshake was confirmed.
    pub last_handshake: Option<SystemTime>,
    /// When something last came that only the peer could have sent.
    pub last_heard: Option<SystemTime>,
    /// From when it is refused.
    pub expires: Option<SystemTime>,
    /// Bytes of UDP payload received from it.
    pub rx_bytes: u64,
    /// Bytes of UDP payload sent to it.
    pub tx_bytes: u64,
    /// The key of ours that it last used, if we have old keys and know which.
    pub own_key: Option<Fingerprint>,
    /// The fingerprint of the key that it will move to.
    pub next_key: Option<Fingerprint>,
    /// How a change of keys stands, if one is wanted or was refused.
    pub(crate) key_change: Option<KeyChange>,
    /// The source and time of its latest call, if the reason is [`Reason::Unconfirmed`].
    pub(crate) unconfirmed_call: Option<(SocketAddr, SystemTime)>,
}

impl Status {
    /// How many peers still use the `wireguard` suite, which a quantum computer could break.
    pub fn classical_peers(&self) -> usize {
        self.peers.iter().filter(|peer| !peer.suite.is_post_quantum()).count()
    }

    /// The peer with this fingerprint.
    pub fn peer(&self, fingerprint: Fingerprint) -> Option<&PeerStatus> {
        self.peers.iter().find(|peer| peer.fingerprint == fingerprint)
    }
}

#[cfg(feature = "cli")]
impl Isolation {
    pub fn is_complete(&self) -> bool {
        self.separate_process && self.user != "root" && self.seccomp
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let process =
            if self.separate_process { "separate process" } else { "no separate process" };
        let filter = if self.seccomp { "seccomp filter" } else { "no system-call filter" };
        write!(f, "{process}, user {}, {filter}", self.user)
    }
}
