//! A set of peers in which each prefix has one owner.

use std::collections::{HashMap, HashSet};

use pqwg_core::{Fingerprint, Prefix};

use crate::config::{self, Peer, validate};

#[derive(Default)]
pub(super) struct PeerTable {
    peers: HashMap<Fingerprint, Peer>,
    owners: HashMap<Prefix, Fingerprint>,
    /// The peer that each next key and each guest's key belongs to.
    other_keys: HashMap<Fingerprint, Fingerprint>,
}

/// It names a peer once at most, and whoever loses a prefix is named too.
#[derive(Default)]
pub(super) struct TableChange {
    pub set: Vec<Peer>,
    pub remove: Vec<Fingerprint>,
}

impl TableChange {
    pub fn touched(&self) -> impl Iterator<Item = Fingerprint> {
        self.set.iter().map(|peer| peer.key.fingerprint()).chain(self.remove.iter().copied())
    }
}

impl PeerTable {
    pub fn get(&self, peer: Fingerprint) -> Option<&Peer> {
        self.peers.get(&peer)
    }

    pub fn owner(&self, prefix: Prefix) -> Option<Fingerprint> {
        self.owners.get(&prefix).copied()
    }

    /// The peers as which somebody may call with `key`.
    pub fn holders(&self, key: Fingerprint) -> impl Iterator<Item = Fingerprint> {
        self.get(key).map(|_| key).into_iter().chain(self.other_keys.get(&key).copied())
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = Fingerprint> {
        self.peers.keys().copied()
    }

    /// The peers that have a prefix of the `takers`, as they are once it is taken, but for the `named`.
    pub fn losers_to(&self, takers: &[Peer], named: &HashSet<Fingerprint>) -> Vec<Peer> {
        let taken: HashSet<&Prefix> = takers.iter().flat_map(|peer| &peer.allowed_ips).collect();
        let owners = taken.iter().filter_map(|&&it| self.owner(it));
        let losers: HashSet<_> = owners.filter(|owner| !named.contains(owner)).collect();
        let without_taken = |loser| {
            let mut peer = self.peers[&loser].clone();
            peer.allowed_ips.retain(|prefix| !taken.contains(prefix));
            peer
        };
        losers.into_iter().map(without_taken).collect()
    }

    /// The peers that `change` replaces or removes.
    pub fn replaced_by(&self, change: &TableChange) -> impl Iterator<Item = &Peer> {
        change.touched().filter_map(|peer| self.get(peer))
    }

    /// All peers, as they would be after `change`.
    pub fn after<'a>(&'a self, change: &'a TableChange) -> impl Iterator<Item = &'a Peer> {
        let touched: HashSet<_> = change.touched().collect();
        let kept = self.peers.iter().filter(move |(peer, _)| !touched.contains(peer));
        kept.map(|(_, peer)| peer).chain(&change.set)
    }

    pub fn check_limits(&self, change: &TableChange) -> Result<(), config::Error> {
        let size = |peer: &Peer| peer.allowed_ips.len();
        let peers = self.peers.len() + change.set.len() - self.replaced_by(change).count();
        let prefixes = self.owners.len() + change.set.iter().map(size).sum::<usize>()
            - self.replaced_by(change).map(size).sum::<usize>();
        validate::totals(peers, prefixes)
    }

    pub fn apply(&mut self, change: TableChange) {
        for old in change.touched().filter_map(|peer| self.peers.remove(&peer)) {
            for prefix in &old.allowed_ips {
                self.owners.remove(prefix);
            }
            other_keys(&old).for_each(|key| _ = self.other_keys.remove(&key));
        }
        self.peers.reserve(change.set.len());
        for peer in change.set {
            let fingerprint = peer.key.fingerprint();
            self.owners.extend(peer.allowed_ips.iter().map(|&prefix| (prefix, fingerprint)));
            self.other_keys.extend(other_keys(&peer).map(|key| (key, fingerprint)));
            self.peers.insert(fingerprint, peer);
        }
    }
}

fn other_keys(peer: &Peer) -> impl Iterator<Item = Fingerprint> {
    validate::names_of(peer).filter(|&key| key != peer.key.fingerprint())
}

/// Leaves each prefix with the last peer that lists it, as WireGuard does.
pub(super) fn drop_repeated_prefixes(peers: &mut [Peer]) {
    let mut taken = HashSet::with_capacity(peers.len());
    for peer in peers.iter_mut().rev() {
        peer.allowed_ips.retain(|&prefix| taken.insert(prefix));
    }
}
