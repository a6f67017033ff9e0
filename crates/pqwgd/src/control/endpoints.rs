//! From a peer's `Endpoint`, and what its names have resolved to, to the paths that the core tries.

use std::net::SocketAddr;

use pqwg_core::{Fingerprint, Path, Probing};

use super::Control;
use crate::config::{Endpoint, Peer};

/// Of one name. Each takes a turn in every handshake that gets no answer.
const MAX_ADDRESSES: usize = 8;

/// The addresses that a peer's names were last found to have.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resolved(Vec<(Endpoint, Vec<SocketAddr>)>);

impl Resolved {
    pub fn get(&self, name: &Endpoint) -> &[SocketAddr] {
        let known = self.0.iter().find(|(known, _)| known == name);
        known.map_or(&[], |(_, addresses)| addresses)
    }

    /// True if this is news. Another order is not, since name servers rotate their answers.
    pub fn set(&mut self, name: &Endpoint, found: &[SocketAddr]) -> bool {
        let known = self.get(name);
        let is_same = known.len() == found.len().min(MAX_ADDRESSES)
            && known.iter().all(|address| found.contains(address));
        if is_same {
            return false;
        }
        self.0.retain(|(other, _)| other != name);
        self.0.push((name.clone(), found.iter().take(MAX_ADDRESSES).copied().collect()));
        true
    }

    pub(super) fn keep_names_of(&mut self, peer: &Peer) {
        self.0.retain(|(name, _)| endpoint_names(peer).any(|kept| kept == name));
    }

    /// For each item of the peer's `Endpoint`. A name that has not resolved has none.
    pub fn paths(&self, peer: &Peer) -> Vec<Vec<Path>> {
        let paths = |(protocol, place): (_, &Endpoint)| {
            let addresses = match place {
                Endpoint::Address(address) => std::slice::from_ref(address),
                name => self.get(name),
            };
            addresses.iter().map(|&address| Path::new(address).over(protocol)).collect()
        };
        peer.endpoint.iter().flat_map(Endpoint::items).map(paths).collect()
    }

    /// Whether the peer has an `Endpoint`, and yet no address.
    pub fn lacks_all(&self, peer: &Peer) -> bool {
        peer.endpoint.is_some() && self.paths(peer).iter().all(Vec::is_empty)
    }
}

impl Control {
    /// Every address at which a running peer is configured to be.
    pub fn configured_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let paths = self.peers_from(0).flat_map(|(peer, metadata)| metadata.resolved.paths(peer));
        paths.flatten().map(|path| path.remote)
    }

    /// Whether `path` is only still in use because the peer's edited `Endpoint` has not worked.
    /// It says so once.
    pub fn has_outlived_its_endpoint(&mut self, peer: Fingerprint, path: Path) -> bool {
        let Some(metadata) = self.metadata.get_mut(&peer) else { return false };
        let is_edited = std::mem::take(&mut metadata.has_untried_endpoint);
        let is_it = |it: &Path| (it.remote, it.protocol) == (path.remote, path.protocol);
        let paths = self.peer(peer).map(|it| self.metadata[&peer].resolved.paths(it));
        is_edited && !paths.iter().flatten().flatten().any(is_it)
    }

    pub fn is_unresolved(&self, peer: Fingerprint) -> bool {
        let known = self.peer(peer).zip(self.metadata.get(&peer));
        known.is_some_and(|(peer, metadata)| metadata.resolved.lacks_all(peer))
    }
}

/// A peer's `Endpoint`, if that is one UDP address.
pub(crate) fn endpoint_address(peer: &Peer) -> Option<SocketAddr> {
    match peer.endpoint {
        Some(Endpoint::Address(address)) => Some(address),
        _ => None,
    }
}

/// A peer's `Endpoint`, if an address would not say the same: a name, a list, or one with `tcp://`.
pub(crate) fn endpoint_text(peer: &Peer) -> Option<&Endpoint> {
    peer.endpoint.as_ref().filter(|endpoint| !matches!(endpoint, Endpoint::Address(_)))
}

pub(crate) fn endpoint_names(peer: &Peer) -> impl Iterator<Item = &Endpoint> {
    peer.endpoint.iter().flat_map(Endpoint::names)
}

/// A `wireguard` peer may be stock, and is sent nothing new unless a list asks for failover.
pub(crate) fn probing(peer: &Peer) -> Probing {
    let is_list = peer.endpoint.as_ref().is_some_and(|it| it.items().count() > 1);
    if is_list || peer.key.suite().is_post_quantum() { Probing::On } else { Probing::Reciprocal }
}

#[test]
fn another_order_of_a_names_addresses_is_no_news() {
    let [a, b, c] = [1, 2, 3].map(|last| SocketAddr::from(([192, 0, 2, last], 1)));
    let (mut resolved, name) = (Resolved::default(), "hub:1".parse().unwrap());
    assert!(resolved.set(&name, &[a, b]) && !resolved.set(&name, &[b, a]));
    assert_eq!(resolved.get(&name), [a, b]);
    assert!(resolved.set(&name, &[b]) && resolved.set(&name, &[c, b]));
}
