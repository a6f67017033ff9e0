//! Adding, updating and removing peers, any number at once.

use std::collections::{HashMap, HashSet};

use pqwg_core::{Fingerprint, Prefix};

use super::table::{TableChange, drop_repeated_prefixes};
use super::{Control, HostChange, Plan, keys_in_use};
use crate::Error;
use crate::config::{self, Peer, validate};
use crate::host::Settings;

/// Changes to peers that [`Tunnel::change_peers`](crate::Tunnel::change_peers) makes all at once,
/// or not at all. Each peer may be named once.
///
/// ```
/// # use pqwgd::{Error, Fingerprint, PeerChanges, Tunnel, config::Peer};
/// # async fn run(tunnel: Tunnel, lost: Fingerprint, new: Peer) -> Result<(), Error> {
/// // The new device may have the address of the lost one.
/// tunnel.change_peers(PeerChanges::new().remove_peer(lost).add_peer(new)).await
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "nothing changes until it is given to `Tunnel::change_peers`"]
pub struct PeerChanges {
    peers: Vec<Peer>,
    /// The indexes of those in `peers` that must be new.
    added: Vec<usize>,
    removed: Vec<Fingerprint>,
}

impl PeerChanges {
    /// No changes yet.
    pub fn new() -> PeerChanges {
        PeerChanges::default()
    }

    /// As [`Tunnel::add_peer`](crate::Tunnel::add_peer). It may have a prefix that another of these
    /// changes frees, but none that another lists.
    pub fn add_peer(mut self, peer: Peer) -> PeerChanges {
        self.added.push(self.peers.len());
        self.set_peer(peer)
    }

    /// As [`Tunnel::set_peer`](crate::Tunnel::set_peer). Of those that list a prefix, the last gets it.
    pub fn set_peer(mut self, peer: Peer) -> PeerChanges {
        self.peers.push(peer);
        self
    }

    /// As [`Tunnel::remove_peer`](crate::Tunnel::remove_peer).
    pub fn remove_peer(mut self, peer: Fingerprint) -> PeerChanges {
        self.removed.push(peer);
        self
    }
}

impl Control {
    pub(super) fn plan_peers(&self, changes: PeerChanges) -> Result<Plan, Error> {
        let PeerChanges { mut peers, added, removed } = changes;
        let mut plan = self.empty_plan();
        let own_keys = keys_in_use(&self.interface, &self.overlay_key);
        for peer in &mut peers {
            validate::peer(peer, &own_keys)?;
            self.apply_promotion(peer, &mut plan);
            self.check_against_running(peer)?;
        }
        if let Some(&unknown) = removed.iter().find(|&&peer| !self.knows(peer)) {
            return Err(Error::UnknownPeer(unknown));
        }
        let named = each_once(peers.iter().map(|it| it.key.fingerprint()).chain(removed.clone()))?;
        self.check_added(&peers, &added, &named)?;
        self.check_keys(&peers, |peer| named.contains(&peer))?;
        drop_repeated_prefixes(&mut peers);

        plan.set = peers.iter().map(|peer| self.update_to(peer)).collect();
        plan.overlay.set = self.overlay.losers_to(&peers, &named);
        plan.configured.set = self.configured.losers_to(&peers, &named);
        plan.overlay.remove.extend(named);
        plan.configured.set.extend(peers);
        plan.configured.remove.clone_from(&removed);
        plan.actions.removed = removed;
        plan.host = Some(self.host_change(&plan.configured));
        Ok(plan)
    }

    /// Whether it runs, or is configured and `wg` has removed it.
    pub(super) fn knows(&self, peer: Fingerprint) -> bool {
        self.peer(peer).or(self.configured.get(peer)).is_some()
    }

    /// The `named` peers give up the prefixes that they have now.
    fn check_added(
        &self,
        peers: &[Peer],
        added: &[usize],
        named: &HashSet<Fingerprint>,
    ) -> Result<(), Error> {
        let mut claims = HashMap::new();
        for peer in added.iter().map(|&index| &peers[index]) {
            let fingerprint = peer.key.fingerprint();
            if self.knows(fingerprint) {
                return Err(Error::PeerExists(fingerprint));
            }
            for &prefix in &peer.allowed_ips {
                let owners = [self.overlay.owner(prefix), self.configured.owner(prefix)];
                if let Some(owner) = owners.into_iter().flatten().find(|it| !named.contains(it)) {
                    return Err(Error::PrefixTaken(prefix, owner));
                }
                claims.insert(prefix, fingerprint);
            }
        }
        for peer in peers {
            let owner = peer.key.fingerprint();
            let is_disputed = |prefix: &&Prefix| claims.get(prefix).is_some_and(|it| *it != owner);
            if let Some(&prefix) = peer.allowed_ips.iter().find(is_disputed) {
                return Err(Error::PrefixTaken(prefix, owner));
            }
        }
        Ok(())
    }

    /// As in a file, no two peers share a key, be it a next, an old or a guest's one. Those that a
    /// peer has now don't count if it `gives_them_up`.
    pub(super) fn check_keys(
        &self,
        peers: &[Peer],
        gives_them_up: impl Fn(Fingerprint) -> bool,
    ) -> Result<(), config::Error> {
        let holders = |key| {
            let tables = self.overlay.holders(key).chain(self.configured.holders(key));
            tables.chain(self.promoted_from(key))
        };
        let with_running = peers.iter().find_map(|peer| {
            let other =
                validate::names_of(peer).flat_map(holders).find(|&it| !gives_them_up(it))?;
            Some((other, peer))
        });
        let with_another = || {
            let (first, second) = validate::repeated_peer(peers)?;
            Some((peers[first].key.fingerprint(), &peers[second]))
        };
        let Some((other, peer)) = with_running.or_else(with_another) else { return Ok(()) };
        let error = config::Error::new(format!(
            "it shares a key with {}; a key, a next key or a token can belong to only one peer",
            validate::short_name(other)
        ));
        Err(validate::about_peer(error, peer.key.fingerprint()))
    }

    fn host_change(&self, change: &TableChange) -> HostChange {
        let replaced = || self.configured.replaced_by(change);
        if replaced().chain(&change.set).any(Settings::needs_full_update) {
            let settings = Settings::new(&self.interface, self.configured.after(change));
            return HostChange::Settings(Box::new(settings));
        }
        let old: HashSet<&Prefix> = replaced().flat_map(|peer| &peer.allowed_ips).collect();
        let new: HashSet<&Prefix> = change.set.iter().flat_map(|peer| &peer.allowed_ips).collect();
        HostChange::Routes {
            add: new.difference(&old).map(|&&prefix| prefix).collect(),
            remove: old.difference(&new).map(|&&prefix| prefix).collect(),
        }
    }
}

fn each_once(
    peers: impl Iterator<Item = Fingerprint>,
) -> Result<HashSet<Fingerprint>, config::Error> {
    let mut named = HashSet::new();
    for peer in peers {
        if !named.insert(peer) {
            let error = config::Error::new("two changes name it; merge them or remove one");
            return Err(validate::about_peer(error, peer));
        }
    }
    Ok(named)
}
