//! What a device tells its caller about peers, and about what it drops.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::counters::labels;
use crate::{DropCause, Fingerprint, KeyChange, Suite};

/// Something that happened to a peer, or to a message. Acting on events is optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A handshake was confirmed. Every rekey says so again.
    #[non_exhaustive]
    Connected {
        /// With whom.
        peer: Fingerprint,
    },
    /// An authentic message came from a new address, to which we now send.
    #[non_exhaustive]
    EndpointChanged {
        /// Who moved.
        peer: Fingerprint,
        /// Where to.
        endpoint: SocketAddr,
    },
    /// One attempt failed. After [`Failure::NoReply`] or [`Failure::NoEndpoint`], it is worth
    /// resolving the peer's name again.
    #[non_exhaustive]
    HandshakeFailed {
        /// With whom.
        peer: Fingerprint,
        /// The likely cause.
        reason: Failure,
    },
    /// Attempts have stopped, and waiting packets were dropped. The next packet starts again.
    #[non_exhaustive]
    GaveUp {
        /// On whom.
        peer: Fingerprint,
    },
    /// A peer has had no handshake for 540 s, and its session keys have been erased.
    #[non_exhaustive]
    Expired {
        /// Whose.
        peer: Fingerprint,
    },
    /// An InitHello was refused. Nothing in it is proven. These events are a sample: at most one a
    /// second for a cause and source, and 32 in all.
    #[non_exhaustive]
    HandshakeRefused {
        /// Why.
        cause: DropCause,
        /// Where it came from.
        source: SocketAddr,
        /// Its suite.
        suite: Suite,
        /// The key that it named as its sender's, if it could be read that far.
        caller: Option<Fingerprint>,
    },
    /// Allowed IPs stopped a packet for a single host. These events are sampled like refusals.
    #[non_exhaustive]
    PacketDropped {
        /// [`DropCause::SourceNotAllowed`] or [`DropCause::NoRoute`].
        cause: DropCause,
        /// The peer that sent it, unless it was on its way out.
        peer: Option<Fingerprint>,
        /// Its source address.
        source: IpAddr,
        /// Its destination address.
        destination: IpAddr,
    },
    /// [`Device::key_updates`](crate::Device::key_updates) has something new. Until it is stored, a
    /// change of keys waits, and a promotion would not outlast a restart.
    #[non_exhaustive]
    KeyUpdateWaiting {
        /// For whom.
        peer: Fingerprint,
    },
    /// One side has refused a change of keys, for another reason than last time.
    #[non_exhaustive]
    KeyChangeRefused {
        /// The other side.
        peer: Fingerprint,
        /// [`KeyChange::Refused`] or [`KeyChange::Declined`].
        how: KeyChange,
    },
    /// None of the endpoints that are preferred to the one in use has answered. It is worth
    /// resolving their names again.
    #[non_exhaustive]
    FailbackFailed {
        /// Whose.
        peer: Fingerprint,
    },
    /// Probes have found another [`PeerStatus::packet_limit`](crate::PeerStatus::packet_limit).
    #[non_exhaustive]
    PacketLimitChanged {
        /// Toward whom.
        peer: Fingerprint,
    },
}

labels! {
    /// The likely reason why handshakes with a peer fail.
    ///
    /// It is a hint for people, and decides nothing: whoever knows both public keys can provoke
    /// `WrongPresharedKey`, a replay provokes `StaleTimestamp`, and whoever can forge an InitHello
    /// provokes `Unconfirmed`.
    Failure {
        /// There is no address to send to.
        NoEndpoint = "no_endpoint",
        /// We have no private key in the peer's suite.
        NoPrivateKey = "no_private_key",
        /// Our InitHello went unanswered.
        NoReply = "no_reply",
        /// The peer's public key is missing, altered or unusable.
        KeyUnavailable = "key_unavailable",
        /// The two sides' preshared keys differ. In `wireguard` the initiator sees this, and in
        /// the other suites the responder.
        WrongPresharedKey = "wrong_preshared_key",
        /// The peer's InitHello is older than one that it sent before.
        StaleTimestamp = "stale_timestamp",
        /// The peer keeps calling, and confirms none of our answers. They do not reach it or, in
        /// `wireguard`, the preshared keys differ.
        Unconfirmed = "unconfirmed",
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Failure::NoEndpoint => "no endpoint is known, so the peer must call first",
            Failure::NoPrivateKey => "this interface has no private key in the peer's suite",
            Failure::NoReply => "no reply to our handshakes",
            Failure::KeyUnavailable => {
                "the peer's key file is missing or altered, or its key is unusable"
            }
            Failure::WrongPresharedKey => "wrong preshared key",
            Failure::StaleTimestamp => "stale timestamp: the peer's clock has gone back",
            Failure::Unconfirmed => "the peer called and we answered, but nothing came back",
        })
    }
}
