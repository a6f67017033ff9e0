//! What was dropped and why, and how handshakes went.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Suite;
use crate::suite::SUITE_COUNT;

/// Declares an enum whose variants can be listed and have names.
macro_rules! labels {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &'static [$name] = &[$($name::$variant),*];

            /// A stable name in snake case, for metrics and JSON.
            pub fn name(self) -> &'static str {
                match self {
                    $($name::$variant => $label,)*
                }
            }
        }
    };
}
pub(crate) use labels;

labels! {
    /// Why a datagram, a handshake message or a packet was dropped.
    DropCause {
        /// A datagram of no known type, or of the wrong length.
        Malformed = "malformed",
        /// A handshake in a suite for which we have no key, or which is not its peer's.
        WrongSuite = "wrong_suite",
        /// The sender does not know our public key, or the datagram was altered.
        BadMac1 = "bad_mac1",
        /// Under load, an InitHello came without a valid cookie.
        CookieRequired = "cookie_required",
        /// A handshake or control message found no room in its queue, or waited there too long.
        Overloaded = "overloaded",
        /// The rest of an InitHello's datagrams did not come in time.
        Incomplete = "incomplete",
        /// A handshake message or a cookie reply did not authenticate.
        BadHandshake = "bad_handshake",
        /// An ephemeral ML-KEM key failed the modulus check.
        MalformedKey = "malformed_key",
        /// An X25519 result was all zero.
        ZeroSharedSecret = "zero_shared_secret",
        /// An InitHello named a peer that is not configured.
        UnknownPeer = "unknown_peer",
        /// The peer's public key could not be loaded.
        KeyUnavailable = "key_unavailable",
        /// A handshake failed at the step that proves the preshared key.
        WrongPresharedKey = "wrong_preshared_key",
        /// An InitHello was no newer than its peer's last confirmed one.
        StaleTimestamp = "stale_timestamp",
        /// A handshake message had come before.
        Duplicate = "duplicate",
        /// A datagram named no live handshake or session.
        UnknownSession = "unknown_session",
        /// A transport packet did not authenticate.
        BadTag = "bad_tag",
        /// A transport packet had come before, or was older than the replay window.
        Replay = "replay",
        /// An inner packet was not IPv4, IPv6 or a control message that we know.
        NotIp = "not_ip",
        /// A peer sent from an address outside its allowed IPs.
        SourceNotAllowed = "source_not_allowed",
        /// No peer's allowed IPs hold an outgoing packet's destination.
        NoRoute = "no_route",
        /// A packet waited for a handshake, and ran out of room or time.
        NoSession = "no_session",
        /// An InitHello named a disabled peer, or a packet was bound for one.
        Disabled = "disabled",
        /// An InitHello used a known peer's key, in a pair that its link has left or not yet stored.
        WrongKeyPair = "wrong_key_pair",
    }
}

labels! {
    /// What became of a handshake, on our side.
    Outcome {
        /// We sent an InitHello.
        Initiated = "initiated",
        /// We sent a RespHello.
        Answered = "answered",
        /// A session was confirmed, in either role.
        Completed = "completed",
        /// An InitHello of ours got no answer before the next was due.
        TimedOut = "timed_out",
        /// We refused a whole handshake message. Its [`DropCause`] is counted too.
        Refused = "refused",
    }
}

const CAUSES: usize = DropCause::ALL.len();
const OUTCOMES: usize = Outcome::ALL.len();

/// Totals since a [`Device`](crate::Device) was made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counters {
    drops: [u64; CAUSES],
    handshakes: [[u64; OUTCOMES]; SUITE_COUNT],
}

impl Counters {
    /// How many drops had this cause.
    pub fn drops(&self, cause: DropCause) -> u64 {
        self.drops[cause as usize]
    }

    /// How many handshakes of this suite had this outcome.
    pub fn handshakes(&self, suite: Suite, outcome: Outcome) -> u64 {
        self.handshakes[suite as usize][outcome as usize]
    }
}

#[derive(Default)]
pub(crate) struct AtomicCounters {
    drops: [AtomicU64; CAUSES],
    handshakes: [[AtomicU64; OUTCOMES]; SUITE_COUNT],
}

impl AtomicCounters {
    pub fn dropped(&self, cause: DropCause, count: usize) {
        if count > 0 {
            self.drops[cause as usize].fetch_add(count as u64, Relaxed);
        }
    }

    pub fn handshake(&self, suite: Suite, outcome: Outcome) {
        self.handshakes[suite as usize][outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn read(&self) -> Counters {
        let read = |counter: &AtomicU64| counter.load(Relaxed);
        Counters {
            drops: self.drops.each_ref().map(read),
            handshakes: self.handshakes.each_ref().map(|outcomes| outcomes.each_ref().map(read)),
        }
    }
}
