//! Drops that point to a mistake, in the words that the log and `show` share.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

use pqwg_core::{DropCause, Fingerprint, Suite};

/// The latest of the drops that share a cause, a peer and a source address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RecentDrop {
    pub cause: Cause,
    /// For a handshake, the key that it named, which need not be a peer's.
    pub peer: Option<Fingerprint>,
    pub dropped: Dropped,
    pub time: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dropped {
    Handshake { source: SocketAddr, suite: Suite },
    Packet { source: IpAddr, destination: IpAddr },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Core(DropCause),
    /// The host dropped it, after we had delivered it.
    ForwardingOff,
    /// Our own datagram, on its way to the peer that we had sent it to.
    RoutingLoop,
    /// Another tunnel's datagram, with ours inside.
    TunnelLoop,
    /// Another tunnel's handshake, for a peer that does not answer ours.
    NestedHandshake,
}

impl RecentDrop {
    #[cfg(feature = "cli")]
    pub fn verb(&self) -> &'static str {
        match self.dropped {
            Dropped::Handshake { .. } => "refused",
            Dropped::Packet { .. } => "dropped",
        }
    }

    pub fn why(&self) -> &'static str {
        match self.cause {
            Cause::Core(cause) => explain(cause),
            Cause::ForwardingOff if self.dropped.source().is_ipv4() => {
                "it is not for this host, and IPv4 forwarding is off (net.ipv4.ip_forward)"
            }
            Cause::ForwardingOff => {
                "it is not for this host, and IPv6 forwarding is off (net.ipv6.conf.all.forwarding)"
            }
            Cause::RoutingLoop => {
                "routing loop; the route to the peer's endpoint leads into its own tunnel, \
                 so check AllowedIPs, FwMark and the routing rules"
            }
            Cause::TunnelLoop => {
                "routing loop; this tunnel and another are routed through each other, \
                 so give one of their endpoints a route outside both"
            }
            Cause::NestedHandshake => {
                "another tunnel runs through this peer, which does not answer; \
                 if the peer's endpoint is routed through that tunnel, the two form a loop"
            }
        }
    }
}

fn explain(cause: DropCause) -> &'static str {
    match cause {
        DropCause::BadMac1 => "wrong public key; the one that the caller has for us is not ours",
        DropCause::WrongSuite => "wrong suite; we have no key in it, or list the caller in another",
        DropCause::UnknownPeer => "unknown peer; the caller's public key is not among our peers'",
        DropCause::WrongPresharedKey => "wrong preshared key",
        DropCause::WrongKeyPair => {
            "wrong pair of keys; this link has left it, or not yet reached it"
        }
        DropCause::Disabled => "the peer is disabled or has expired",
        DropCause::KeyUnavailable => "the peer's public key file is missing or altered",
        DropCause::StaleTimestamp => "stale timestamp; it came late, or the peer's clock went back",
        DropCause::SourceNotAllowed => {
            "its source is not in the AllowedIPs of the peer that sent it"
        }
        DropCause::NoRoute => "its destination is in no peer's AllowedIPs",
        _ => "it is damaged or forged",
    }
}

impl Dropped {
    pub fn source(self) -> IpAddr {
        match self {
            Dropped::Handshake { source, .. } => source.ip(),
            Dropped::Packet { source, .. } => source,
        }
    }
}

impl fmt::Display for Dropped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dropped::Handshake { source, suite } => {
                write!(f, "a handshake in {suite} from {source}")
            }
            Dropped::Packet { source, destination } => {
                write!(f, "a packet from {source} to {destination}")
            }
        }
    }
}

impl Cause {
    /// The stable name that JSON and the metrics use.
    pub fn name(self) -> &'static str {
        match self {
            Cause::Core(cause) => cause.name(),
            Cause::ForwardingOff => "forwarding_off",
            Cause::RoutingLoop => "routing_loop",
            Cause::TunnelLoop => "tunnel_loop",
            Cause::NestedHandshake => "nested_handshake",
        }
    }

    pub fn all() -> impl Iterator<Item = Cause> {
        use Cause::*;
        let core = DropCause::ALL.iter().copied().map(Core);
        core.chain([ForwardingOff, RoutingLoop, TunnelLoop, NestedHandshake])
    }
}
