//! Why keys have not changed.

use std::fmt;

use crate::counters::labels;

labels! {
    /// Why one side will not change keys, or enrol the other.
    Refusal {
        // The order gives the byte on the wire.
        /// A reason that this version doesn't know.
        Other = "other",
        /// It does not take key updates.
        KeyUpdatesOff = "key_updates_off",
        /// It has no key in that suite, and makes one only for a peer with a fixed endpoint.
        NoKey = "no_key",
        /// The change would weaken the link, or go back to an older key.
        Weaker = "weaker",
        /// Its owner has already given this link a next key.
        NextKeySet = "next_key_set",
        /// The proof of possession failed.
        BadProof = "bad_proof",
        /// The key is its own, or another peer's.
        KeyInUse = "key_in_use",
        /// It could not store the change.
        NotStored = "not_stored",
        /// Another key has taken up the invitation, or the invited peer has connected.
        InvitationUsed = "invitation_used",
        /// The invitation has expired.
        InvitationExpired = "invitation_expired",
    }
}

/// In words that fit after "the peer refuses: ", or after "this side refuses: ".
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Refusal::Other => "its reason is unknown to this version",
            Refusal::KeyUpdatesOff => "its KeyUpdates is off",
            Refusal::NoKey => {
                "it has no key in that suite, and makes one only for a peer that has an Endpoint"
            }
            Refusal::Weaker => "the change would weaken the link",
            Refusal::NextKeySet => "its owner has already set a NextPublicKey",
            Refusal::BadProof => "the proof of the new key failed",
            Refusal::KeyInUse => "the new key is already in use there",
            Refusal::NotStored => "it cannot store the new keys, and its log says why",
            Refusal::InvitationUsed => "the invitation has been used",
            Refusal::InvitationExpired => "the invitation has expired",
        })
    }
}

/// How a change of one link's keys stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyChange {
    /// It begins with the next session.
    Offline,
    /// The two sides are working on it.
    UnderWay,
    /// The peer answers no control message, like stock WireGuard.
    Unanswered,
    /// The peer has refused.
    Refused(Refusal),
    /// We have refused the peer.
    Declined(Refusal),
}
