//! Why a peer is not connected.

use std::time::SystemTime;

use pqwg_core::Suite;

use crate::config::Peer;

/// Why a peer is not connected. `Display` says it in plain words.
#[derive(Clone, Copy, Debug, derive_more::Display, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Nothing has failed: no packet has needed a session lately, or a handshake has just begun.
    #[display("idle; the next packet starts a handshake")]
    Idle,
    /// We have no address for the peer, so it must call first.
    #[display("no endpoint; waiting for the peer to call")]
    NoEndpoint,
    /// The endpoint's name has no address yet.
    #[display("name not resolved; the lookup is being retried")]
    NameNotResolved,
    /// This side has no private key in the peer's suite.
    #[display("no private key here in this peer's suite")]
    NoPrivateKey,
    /// Our handshakes go unanswered.
    #[display("no reply; the peer is down or out of reach, or else its log says why it refuses us")]
    NoReply,
    /// The peer's public key file is missing or was altered.
    #[display("public key file missing or altered")]
    KeyUnavailable,
    /// The two sides have different preshared keys.
    #[display("wrong preshared key")]
    WrongPresharedKey,
    /// The peer's handshakes are dated before one that we already accepted.
    #[display("stale timestamp; the peer's clock went back")]
    StaleTimestamp,
    /// A reason that this version doesn't know.
    #[display("the handshake failed")]
    Other,
    /// The peer keeps calling, and confirms none of our answers.
    #[display("it called and we answered, but nothing came back")]
    Unconfirmed,
    /// What we send to the peer's endpoint is routed back into this tunnel.
    #[display("routing loop; the route to its endpoint leads back into this tunnel")]
    RoutingLoop,
    /// The peer has `Disabled` set.
    #[display("disabled; `pqwgd peer enable` lets it in again")]
    Disabled,
    /// The time in the peer's `Expires` has come.
    #[display("expired; a later `Expires` lets it in again")]
    Expired,
    /// The peer has an invitation, and no key yet.
    #[display("invited; waiting for `pqwgd join`")]
    Invited,
    /// Its invitation ran out before anybody took it up.
    #[display("its invitation has expired; `pqwgd peer invite --replace` makes another")]
    InvitationExpired,
}

impl Reason {
    const NAMES: &[(Reason, &str)] = &[
        (Reason::Idle, "idle"),
        (Reason::NoEndpoint, "no_endpoint"),
        (Reason::NameNotResolved, "name_not_resolved"),
        (Reason::NoPrivateKey, "no_private_key"),
        (Reason::NoReply, "no_reply"),
        (Reason::KeyUnavailable, "key_unavailable"),
        (Reason::WrongPresharedKey, "wrong_preshared_key"),
        (Reason::StaleTimestamp, "stale_timestamp"),
        (Reason::Unconfirmed, "unconfirmed"),
        (Reason::RoutingLoop, "routing_loop"),
        (Reason::Disabled, "disabled"),
        (Reason::Expired, "expired"),
        (Reason::Invited, "invited"),
        (Reason::InvitationExpired, "invitation_expired"),
    ];

    /// The stable name that JSON uses, such as `no_reply`.
    pub fn name(self) -> &'static str {
        let known = Reason::NAMES.iter().copied().find(|&(reason, _)| reason == self);
        known.map_or("other", |(_, name)| name)
    }

    /// `Display`'s words, and the likely causes where those depend on the peer's suite.
    pub(crate) fn explain(self, suite: Suite) -> String {
        let causes = match self {
            Reason::Unconfirmed if suite.is_post_quantum() => "; the return path seems blocked",
            Reason::Unconfirmed => "; the return path is blocked, or the preshared keys differ",
            _ => "",
        };
        format!("{self}{causes}")
    }

    pub(crate) fn while_invited(peer: &Peer, now: SystemTime) -> Option<Reason> {
        let has_expired = peer.open_invitation()?.token.expires() <= now;
        Some(if has_expired { Reason::InvitationExpired } else { Reason::Invited })
    }

    pub(super) fn from_name(name: &str) -> Reason {
        let known = Reason::NAMES.iter().copied().find(|&(_, known)| known == name);
        known.map_or(Reason::Other, |(reason, _)| reason)
    }
}
