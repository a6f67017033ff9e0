//! Peers whose path cannot carry a full-sized packet in one piece, by what the kernel has learnt
//! from ICMP. That is all we know of peers that answer no probes.
//!
//! Oversized datagrams go out as IP fragments, which is slow and which many paths drop. TCP need not
//! depend on them: we cut its segments anyway, and can cut them shorter. Unlike an ICMP "too big",
//! that also works for IPv6 inside, whose hosts ignore any MTU below 1,280.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::RwLock;
use pqwg_core::Fingerprint;

/// After this long we try full-sized packets again.
const LIFETIME: Duration = Duration::from_secs(60);
/// A transport message's header and tag.
const OVERHEAD: usize = 32;
/// Packets are padded to a multiple of this.
const PADDING: usize = 16;
/// Forged ICMP must not be able to make segments tiny.
pub(super) const MIN_PACKET: usize = 480;
const MAX_PEERS: usize = 4096;

#[derive(Default)]
pub(super) struct NarrowPaths {
    peers: RwLock<HashMap<Fingerprint, Limit>>,
    /// When the last limit ends, in seconds. It spares most packets the look-up.
    last_expiry: AtomicU64,
}

#[derive(Clone, Copy)]
struct Limit {
    packet: usize,
    expiry: Duration,
}

impl NarrowPaths {
    /// Notes that the path to `peer` carries UDP payloads of at most `datagram` bytes.
    pub(super) fn learn(&self, peer: Fingerprint, datagram: usize, now: Duration) {
        let packet = (datagram.saturating_sub(OVERHEAD) / PADDING * PADDING).max(MIN_PACKET);
        let expiry = now + LIFETIME;
        let mut peers = self.peers.write();
        if peers.len() == MAX_PEERS && !peers.contains_key(&peer) {
            peers.retain(|_, limit| now < limit.expiry);
            if peers.len() == MAX_PEERS {
                return;
            }
        }
        let before = peers.insert(peer, Limit { packet, expiry });
        drop(peers);
        self.last_expiry.fetch_max(expiry.as_secs() + 1, Ordering::Relaxed);
        if before.is_none_or(|before| before.packet != packet) {
            tracing::info!(
                %peer,
                "the path carries packets of at most {packet} bytes: \
                 cutting TCP to fit and fragmenting the rest"
            );
        }
    }

    /// The longest packet for the peer that `peer` finds, if its path is narrow.
    pub(super) fn limit(
        &self,
        now: Duration,
        peer: impl FnOnce() -> Option<Fingerprint>,
    ) -> Option<usize> {
        if now.as_secs() >= self.last_expiry.load(Ordering::Relaxed) {
            return None;
        }
        let peer = peer()?;
        let limit = *self.peers.read().get(&peer)?;
        (now < limit.expiry).then_some(limit.packet)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_allows_for_padding_binds_one_peer_and_ends() {
        let (narrow, wide) = (Fingerprint::from_bytes([1; 32]), Fingerprint::from_bytes([2; 32]));
        let (paths, start) = (NarrowPaths::default(), Duration::from_secs(5));
        paths.learn(narrow, 1252, start);
        assert_eq!(paths.limit(start, || Some(narrow)), Some(1216));
        assert_eq!(paths.limit(start, || Some(wide)), None);
        assert_eq!(paths.limit(start + LIFETIME, || Some(narrow)), None);
        paths.learn(narrow, 40, start);
        assert_eq!(paths.limit(start, || Some(narrow)), Some(MIN_PACKET));
    }
}
