//! What a configuration says, as typed values.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use derive_more::Display;
use pqwg_core::{
    Fingerprint, Invitation, PeerKey, PeerKeys, Prefix, PresharedKey, PrivateKey, PublicKey, Suite,
};

use super::{Address, Endpoint, Warning};

/// A tunnel's configuration: read from a file, or filled in from [`Config::default`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    /// The `[Interface]` section.
    pub interface: Interface,
    /// The `[Peer]` sections in order, those of included files last.
    pub peers: Vec<Peer>,
    pub(super) warnings: Vec<Warning>,
    /// Whether it came from a file or from text. Its owner may have changed it since.
    pub(super) is_parsed: bool,
    /// The `PublicKeyFile` of each classical key that has one. Nothing tells such a key from a
    /// private one, so the normal form shows the path.
    pub(super) classical_key_files: HashMap<Fingerprint, String>,
}

impl Config {
    /// What the file got away with, and its owner should hear about.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// What another process has parsed.
    #[cfg(feature = "cli")]
    pub(crate) fn parsed(interface: Interface, peers: Vec<Peer>) -> Config {
        Config { interface, peers, is_parsed: true, ..Config::default() }
    }
}

/// Our own end of the tunnel. Comparing two takes constant time in their secrets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// `PrivateKey` and `PrivateKeyFile`: at most one key for each suite.
    pub private_keys: Vec<PrivateKey>,
    /// `OldPrivateKey` and `OldPrivateKeyFile`, the oldest first: at most three for each suite.
    pub old_private_keys: Vec<PrivateKey>,
    /// `KeyUpdates`: peers may hand over their next keys, which the tunnel writes into its file.
    /// A tunnel that was not started from a file can store none, and refuses them.
    pub key_updates: bool,
    /// `UpgradeTo`: with `key_updates`, the suite that is offered to each peer that can move to it.
    pub upgrade_to: Option<Suite>,
    /// `ListenPort`. With `None` the system picks a port.
    pub listen_port: Option<u16>,
    /// `ListenTCP`: a TCP port that takes the same datagrams. `off` and 0 are `None`.
    pub listen_tcp: Option<u16>,
    /// `FwMark`, set on the tunnel's own datagrams. `off` and 0 are `None`.
    pub fwmark: Option<u32>,
    /// `Address`.
    pub addresses: Vec<Address>,
    /// The items of `DNS` that are addresses.
    pub dns_servers: Vec<IpAddr>,
    /// The items of `DNS` that are search domains.
    pub dns_search: Vec<String>,
    /// `MTU`. With `None` it follows from the route to the peers.
    pub mtu: Option<u16>,
    /// `Table`.
    pub table: Table,
    /// `PreUp` commands in order, with `%i` not yet replaced.
    pub pre_up: Vec<String>,
    /// `PostUp` commands.
    pub post_up: Vec<String>,
    /// `PreDown` commands.
    pub pre_down: Vec<String>,
    /// `PostDown` commands.
    pub post_down: Vec<String>,
    /// `SaveConfig`: write the live state back to the file on shutdown.
    pub save_config: bool,
    /// `KillSwitch`: let nothing leave outside the tunnel.
    pub kill_switch: bool,
    /// `KillSwitchAllow`: what stays reachable outside the tunnel while `kill_switch` is on.
    pub kill_switch_allow: Vec<Destination>,
    /// `Gateway`: forward the peers' packets. `off` is `None`.
    pub gateway: Option<Gateway>,
    /// `Metrics`: where to serve Prometheus metrics.
    pub metrics: Option<SocketAddr>,
    /// `PublicEndpoint`: what newly enrolled peers are told to dial.
    pub public_endpoint: Option<Endpoint>,
    /// `User`: the name or number of the user that the daemon's network process runs as. With
    /// `None` it is `nobody`. The library stays one process, and ignores it.
    pub user: Option<String>,
}

impl Interface {
    pub(crate) fn private_key(&self, suite: Suite) -> Option<&PrivateKey> {
        self.private_keys.iter().find(|key| key.suite() == suite)
    }

    /// The oldest first.
    pub(crate) fn all_private_keys(&self) -> impl DoubleEndedIterator<Item = &PrivateKey> {
        let old = self.old_private_keys.iter().filter(|old| !self.private_keys.contains(old));
        old.chain(&self.private_keys)
    }

    /// Our public keys in `suite`, the oldest first. Deriving a McEliece key is slow.
    pub(crate) fn public_keys(&self, suite: Suite) -> impl DoubleEndedIterator<Item = PublicKey> {
        self.all_private_keys().filter(move |key| key.suite() == suite).map(PrivateKey::public_key)
    }

    pub(crate) fn holds(&self, suite: Suite, key: Fingerprint) -> bool {
        self.public_keys(suite).any(|own| own.fingerprint() == key)
    }

    pub(crate) fn without_keys(&self) -> Interface {
        Interface { private_keys: Vec::new(), old_private_keys: Vec::new(), ..self.clone() }
    }
}

/// The other end of a tunnel. Comparing two takes constant time in their secrets, and loads no key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// `PublicKey` or `PublicKeyFile`. The key's suite is the peer's suite.
    pub key: PeerKey,
    /// `Name`, for status, logs and metrics. Up to 255 bytes, with no line break or NUL.
    pub name: Option<String>,
    /// `PresharedKey` or `PresharedKeyFile`.
    pub preshared_key: Option<PresharedKey>,
    /// `Endpoint`.
    pub endpoint: Option<Endpoint>,
    /// `AllowedIPs`, with `DisallowedIPs` already cut out.
    pub allowed_ips: Vec<Prefix>,
    /// `PersistentKeepalive`. `off` and 0 are `None`.
    pub persistent_keepalive: Option<Duration>,
    /// `Expires`: the time from which the peer is refused.
    pub expires: Option<SystemTime>,
    /// `Disabled`: the peer is refused, and keeps its allowed IPs.
    pub disabled: bool,
    /// `NextPublicKey` or `NextPublicKeyFile`. The first session with it makes it the peer's key.
    pub next_key: Option<PeerKey>,
    /// `OwnKey`: the oldest of our keys that this peer may use. `None` is our oldest in its suite.
    pub own_key: Option<Fingerprint>,
    /// `NextOwnKey`: the key of ours that goes with `next_key`, where the two sides have agreed.
    pub next_own_key: Option<Fingerprint>,
    /// `Invitation`. Until it is taken up, `key` is the token's guest key.
    pub(crate) invitation: Option<Box<Invitation>>,
}

impl Peer {
    /// A peer with this key and nothing else set.
    pub fn new(key: impl Into<PeerKey>) -> Self {
        Self {
            key: key.into(),
            name: None,
            preshared_key: None,
            endpoint: None,
            allowed_ips: Vec::new(),
            persistent_keepalive: None,
            expires: None,
            disabled: false,
            next_key: None,
            own_key: None,
            next_own_key: None,
            invitation: None,
        }
    }

    pub(crate) fn keys(&self) -> PeerKeys {
        let mut keys = PeerKeys::new(self.key.clone());
        keys.own_key = self.own_key;
        keys.next_key = self.next_key.clone();
        keys.next_own_key = self.next_own_key;
        keys
    }

    pub(crate) fn set_keys(&mut self, keys: PeerKeys) {
        self.key = keys.key;
        self.own_key = keys.own_key;
        self.next_key = keys.next_key;
        self.next_own_key = keys.next_own_key;
    }

    /// Its key, and then any next one.
    pub(crate) fn public_keys(&self) -> impl Iterator<Item = &PeerKey> {
        [&self.key].into_iter().chain(&self.next_key)
    }

    /// Its invitation, if no key has taken that up.
    pub(crate) fn open_invitation(&self) -> Option<&Invitation> {
        self.invitation
            .as_deref()
            .filter(|it| it.token.guest_key().fingerprint() == self.key.fingerprint())
    }

    /// That of its key, or of the key that it is invited to bring.
    pub(crate) fn suite(&self) -> Suite {
        self.open_invitation().map_or(self.key.suite(), |invitation| invitation.token.suite())
    }

    pub(crate) fn has_expired(&self, now: SystemTime) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }
}

/// Something that a kill switch may leave reachable.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// The private networks to which the host is directly attached at the time.
    #[display("lan")]
    Lan,
    /// These addresses, on whichever network the host is.
    Prefix(Prefix),
}

/// How a host forwards its peers' packets.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Gateway {
    /// Between peers, and to and from the host's networks.
    Route,
    /// The same, and what goes from a peer to another link takes the host's address there.
    Nat,
}

/// The routing table that gets the routes for the peers' allowed IPs.
#[derive(Clone, Debug, Default, Display, PartialEq, Eq)]
#[display(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Table {
    /// The main table, with policy routing for a default route.
    #[default]
    Auto,
    /// No routes are added.
    Off,
    /// The table with this number.
    Id(u32),
    /// The table with this name, such as `main` or an entry of iproute2's `rt_tables`.
    Name(String),
}
