//! Configuration, as a list of changes.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::{fmt, time::Duration};

use crate::{Fingerprint, Invitation, PeerKey, PeerKeys, Prefix, PresharedKey, PrivateKey, Suite};
use crate::{Path, Probing};

/// A peer's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerConfig {
    /// Its public key, which fixes its suite.
    pub key: PeerKey,
    /// A secret that every handshake must prove. A new one leaves running sessions alone.
    pub preshared_key: Option<PresharedKey>,
    /// Where to reach it, until it is heard from elsewhere.
    pub endpoint: Option<SocketAddr>,
    /// The destinations that we send to it, and the sources that we accept from it.
    pub allowed_ips: Vec<Prefix>,
    /// Sends a keepalive after so long without sending: 1 to 65,535 seconds, or zero for never.
    pub persistent_keepalive: Option<Duration>,
    /// Ends its sessions and refuses new ones. It keeps its allowed IPs, so no other peer gets its
    /// packets, and its last timestamp, so its old handshakes can't be replayed later.
    pub disabled: bool,
    /// See [`PeerKeys::own_key`].
    pub own_key: Option<Fingerprint>,
    /// See [`PeerKeys::next_key`].
    pub next_key: Option<PeerKey>,
    /// See [`PeerKeys::next_own_key`].
    pub next_own_key: Option<Fingerprint>,
    /// Whether our owner has said where to reach it, as a client's has of its hub. Only such a peer
    /// can have us make a key, and is told that we take key updates.
    pub has_fixed_endpoint: bool,
    /// Lets whoever holds a token give this peer its key.
    pub invitation: Option<Box<Invitation>>,
    /// Where it is configured to be, in order of preference, each with the addresses of one name.
    /// They take turns when the address in use stops answering. With [`probing`](Self::probing),
    /// that takes seconds, and the link returns to a preferred one that works again.
    pub endpoints: Vec<Vec<Path>>,
    /// Whether we probe the path to it.
    pub probing: Probing,
}

impl PeerConfig {
    /// A peer with this key and no other setting.
    pub fn new(key: impl Into<PeerKey>) -> PeerConfig {
        PeerConfig {
            key: key.into(),
            preshared_key: None,
            endpoint: None,
            allowed_ips: Vec::new(),
            persistent_keepalive: None,
            disabled: false,
            own_key: None,
            next_key: None,
            next_own_key: None,
            has_fixed_endpoint: false,
            invitation: None,
            endpoints: Vec::new(),
            probing: Probing::Off,
        }
    }

    /// The four settings that a change of keys can alter.
    pub fn keys(&self) -> PeerKeys {
        let PeerConfig { own_key, next_own_key, .. } = *self;
        PeerKeys { key: self.key.clone(), own_key, next_key: self.next_key.clone(), next_own_key }
    }

    /// Replaces those four.
    pub fn set_keys(&mut self, keys: PeerKeys) {
        self.key = keys.key;
        self.own_key = keys.own_key;
        self.next_key = keys.next_key;
        self.next_own_key = keys.next_own_key;
    }
}

/// Steps for [`Device::apply`](crate::Device::apply), which takes all of them in order, or none.
///
/// ```
/// use pqwg_core::{Change, PeerConfig, PrivateKey, Suite};
///
/// # let ours = PrivateKey::from_bytes(Suite::default(), [1; 32]);
/// # let theirs = PrivateKey::from_bytes(Suite::default(), [2; 32]).public_key();
/// let mut peer = PeerConfig::new(theirs);
/// peer.allowed_ips.push("10.0.0.2/32".parse()?);
/// let change = Change::new().set_private_key(ours).set_peer(peer);
/// # Ok::<(), pqwg_core::PrefixError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a change does nothing until it is applied"]
pub struct Change {
    pub(crate) steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub(crate) enum Step {
    SetPrivateKey(PrivateKey),
    RemovePrivateKey(Suite),
    SetOldPrivateKeys(Vec<PrivateKey>),
    SetKeyUpdates(bool),
    SetUpgrade(Option<Suite>),
    SetMtu(u16),
    SetPeer(PeerConfig),
    SetPeerKeys(Fingerprint, PeerKeys),
    RemovePeer(Fingerprint),
    RetainPeers(HashSet<Fingerprint>),
}

impl Change {
    /// A change with no steps.
    pub fn new() -> Change {
        Change::default()
    }

    fn then(mut self, step: Step) -> Change {
        self.steps.push(step);
        self
    }

    /// Sets our key in its suite. The sessions of the key before it end, unless that is among the
    /// [old ones](Self::set_old_private_keys).
    pub fn set_private_key(self, key: PrivateKey) -> Change {
        self.then(Step::SetPrivateKey(key))
    }

    /// Removes our key in this suite, and ends its sessions. Old keys stay.
    pub fn remove_private_key(self, suite: Suite) -> Change {
        self.then(Step::RemovePrivateKey(suite))
    }

    /// Removes our keys in all other suites.
    pub fn retain_private_keys(self, suites: impl IntoIterator<Item = Suite>) -> Change {
        let kept: Vec<Suite> = suites.into_iter().collect();
        Suite::ALL
            .iter()
            .copied()
            .filter(|suite| !kept.contains(suite))
            .fold(self, Change::remove_private_key)
    }

    /// Replaces the earlier keys on which we still answer. List the oldest first.
    pub fn set_old_private_keys(self, keys: impl IntoIterator<Item = PrivateKey>) -> Change {
        self.then(Step::SetOldPrivateKeys(keys.into_iter().collect()))
    }

    /// Lets peers hand us their next keys, and offers each our newest key in its suite. It starts off.
    ///
    /// Turn it on only if you store what [`Device::key_updates`](crate::Device::key_updates) gives.
    pub fn set_key_updates(self, on: bool) -> Change {
        self.then(Step::SetKeyUpdates(on))
    }

    /// With key updates on, offers our newest key in `suite` to each peer that
    /// [can move to it](Suite::can_move_to).
    pub fn set_upgrade(self, suite: Option<Suite>) -> Change {
        self.then(Step::SetUpgrade(suite))
    }

    /// Sets the tunnel's MTU, past which packets are not padded. It starts at 1420.
    pub fn set_mtu(self, mtu: u16) -> Change {
        self.then(Step::SetMtu(mtu))
    }

    /// Adds a peer, or replaces its settings and keeps its sessions.
    ///
    /// Without an endpoint, the peer keeps the one that it has. A prefix that another peer owns
    /// moves to this one. A peer with our own key is ignored, as in WireGuard.
    pub fn set_peer(self, peer: PeerConfig) -> Change {
        self.then(Step::SetPeer(peer))
    }

    /// Replaces a peer's keys, if it is there, and keeps all else. From then on its name is the
    /// fingerprint of [`PeerKeys::key`]. Any other peer of that name is removed.
    pub fn set_peer_keys(self, peer: Fingerprint, keys: PeerKeys) -> Change {
        self.then(Step::SetPeerKeys(peer, keys))
    }

    /// Removes a peer, if it is there.
    pub fn remove_peer(self, peer: Fingerprint) -> Change {
        self.then(Step::RemovePeer(peer))
    }

    /// Removes all other peers.
    pub fn retain_peers(self, peers: impl IntoIterator<Item = Fingerprint>) -> Change {
        self.then(Step::RetainPeers(peers.into_iter().collect()))
    }
}

/// Why a [`Change`] was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigError {
    /// A peer with this fingerprint exists in another suite. A key has only one.
    SuiteConflict(Fingerprint),
    /// This peer's persistent keepalive is neither zero nor from 1 to 65,535 seconds.
    KeepaliveOutOfRange(Fingerprint),
    /// There would be more than [`PrivateKey::MAX_PER_SUITE`] keys in this suite.
    TooManyKeys(Suite),
    /// This peer's next key is in a suite that it [cannot move to](Suite::can_move_to).
    WeakerNextKey(Fingerprint),
    /// This peer's invitation has settings that don't [fit](crate::ClientSettings::fits).
    InvitationTooLarge(Fingerprint),
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ConfigError::SuiteConflict(peer) => {
                write!(f, "peer {peer} already exists in another suite")
            }
            ConfigError::KeepaliveOutOfRange(peer) => {
                write!(f, "the persistent keepalive of peer {peer} must be 1 to 65535 seconds")
            }
            ConfigError::TooManyKeys(suite) => {
                write!(f, "there are more than {} {suite} keys", PrivateKey::MAX_PER_SUITE)
            }
            ConfigError::WeakerNextKey(peer) => {
                write!(f, "the next key of peer {peer} would weaken its link")
            }
            ConfigError::InvitationTooLarge(peer) => {
                write!(f, "the invitation of peer {peer} has too many settings")
            }
        }
    }
}

impl std::error::Error for ConfigError {}
