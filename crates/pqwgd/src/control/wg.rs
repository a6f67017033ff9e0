//! What `wg` asks for. The whole request is worked out on copies, so it is all or nothing, and a
//! peer that `wg setconf` names again keeps its sessions.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use pqwg_core::{Fingerprint, Prefix, PresharedKey, PrivateKey, PublicKey, Suite};

use super::{Control, Plan, keys_in_use};
use crate::Error;
use crate::config::{self, Endpoint, Interface, Peer, validate};

/// A `set=1` request. `None` leaves a value alone, and `Some(None)` clears it.
#[derive(Debug, Default)]
pub struct Set {
    pub(crate) private_key: Option<Option<PrivateKey>>,
    pub(crate) listen_port: Option<u16>,
    pub(crate) fwmark: Option<Option<u32>>,
    pub(crate) replace_peers: bool,
    pub(crate) peers: Vec<(Fingerprint, PeerSet)>,
}

/// The lines from one `public_key` to the next.
#[derive(Debug, Default)]
pub(crate) struct PeerSet {
    pub remove: bool,
    pub update_only: bool,
    pub preshared_key: Option<Option<PresharedKey>>,
    pub endpoint: Option<SocketAddr>,
    /// The interface that is the endpoint's IPv6 scope, if it came by name.
    pub scope: Option<Box<str>>,
    pub persistent_keepalive: Option<Option<Duration>>,
    pub replace_allowed_ips: bool,
    pub allowed_ips: Vec<PrefixEdit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PrefixEdit {
    Add(Prefix),
    Remove(Prefix),
}

impl Set {
    /// Whether this comes from `wg setconf` or `wg syncconf`, which send all three of these
    /// values, with zero for any that the file leaves out.
    pub(crate) fn is_whole_file(&self) -> bool {
        self.private_key.is_some() && self.listen_port.is_some() && self.fwmark.is_some()
    }

    /// For a request that comes before the first configuration, which would undo it. The key and the
    /// port stay here too. Peers don't, since only the configuration tells their suites.
    pub(crate) fn split_off_for_later(&mut self) -> Set {
        Set {
            private_key: self.private_key.clone(),
            fwmark: self.fwmark.filter(Option::is_some),
            peers: std::mem::take(&mut self.peers),
            ..Set::default()
        }
    }
}

/// The peers that a request has named so far.
struct Drafts<'a> {
    control: &'a Control,
    in_use: &'a dyn Fn(Fingerprint) -> Option<SocketAddr>,
    replace: bool,
    is_whole_file: bool,
    /// Each with the address that it was given; `None` if it was removed.
    peers: HashMap<Fingerprint, Option<(Peer, Option<SocketAddr>)>>,
    order: Vec<Fingerprint>,
    /// Who last asked for each prefix. It leaves its old owner, even one that is named later.
    claims: HashMap<Prefix, Fingerprint>,
}

impl Control {
    pub(super) fn plan_wg(
        &self,
        set: Set,
        in_use: &dyn Fn(Fingerprint) -> Option<SocketAddr>,
    ) -> Result<Plan, Error> {
        let mut plan = self.empty_plan();
        let (replace, is_whole_file) = (set.replace_peers, set.is_whole_file());
        if let Some(key) = set.private_key {
            // `wg` reads a key back clamped, and may hand it in again.
            let configured = self.interface.private_key(Suite::WireGuard);
            let is_configured =
                key.as_ref().map(PrivateKey::public_key) == configured.map(PrivateKey::public_key);
            plan.overlay_key = (!is_configured).then_some(key);
        }
        let (peers, order, claims) = Default::default();
        let mut drafts =
            Drafts { control: self, in_use, replace, is_whole_file, peers, order, claims };

        // As in WireGuard, a peer with our own key is dropped without a word.
        let interface = keys_in_use(&self.interface, &plan.overlay_key);
        let own: Vec<_> =
            interface.all_private_keys().map(|it| it.public_key().fingerprint()).collect();
        for &peer in &own {
            drafts.put(peer, None);
        }
        for (peer, edit) in set.peers.into_iter().filter(|(peer, _)| !own.contains(peer)) {
            drafts.edit(peer, edit)?;
        }
        drafts.finish(plan, &interface)
    }

    /// A fingerprint looks like any X25519 key, so only our own records tell the two apart.
    fn blank_peer(&self, fingerprint: Fingerprint) -> Result<Peer, config::Error> {
        if let Some(known) = self.peer(fingerprint).or(self.configured.get(fingerprint)) {
            let endpoint =
                known.endpoint.clone().filter(|_| self.metadata.contains_key(&fingerprint));
            let (preshared_key, allowed_ips, persistent_keepalive) = Default::default();
            // `wg` knows nothing of the rest, so it must not lift it.
            return Ok(Peer {
                endpoint,
                preshared_key,
                allowed_ips,
                persistent_keepalive,
                ..known.clone()
            });
        }
        let refuse = |cause| validate::about_peer(config::Error::new(cause), fingerprint);
        if self.former.as_ref().is_some_and(|former| former.contains(&fingerprint)) {
            return Err(refuse(
                "this is the fingerprint of a post-quantum peer that was removed; \
                 add it to the configuration file and reload",
            ));
        }
        let key = PublicKey::from_bytes(Suite::WireGuard, fingerprint.as_bytes());
        Ok(Peer::new(key.map_err(|_| refuse("this is not a usable public key"))?))
    }
}

impl Drafts<'_> {
    fn put(&mut self, peer: Fingerprint, draft: Option<(Peer, Option<SocketAddr>)>) {
        if self.peers.insert(peer, draft).is_none() {
            self.order.push(peer);
        }
    }

    fn is_removed(&self, peer: Fingerprint) -> bool {
        self.peers.get(&peer).map_or(self.control.peer(peer).is_none(), Option::is_none)
    }

    fn edit(&mut self, named: Fingerprint, edit: PeerSet) -> Result<(), Error> {
        // Hooks and scripts know a peer by the key that is in the file.
        let fingerprint = self.control.promoted_from(named).unwrap_or(named);
        let is_old_key = fingerprint != named;
        if edit.remove {
            if is_old_key {
                tracing::warn!(
                    "{named} is already refused; to remove its peer, name {fingerprint}"
                );
            }
            self.put(named, None);
            return Ok(());
        }
        if is_old_key && self.is_removed(fingerprint) {
            if self.is_whole_file {
                // `wg syncconf` removed it only because its file lacks the new key.
                let running = self.control.peer(fingerprint).filter(|_| !self.replace);
                self.put(fingerprint, running.map(|peer| (peer.clone(), None)));
            } else if !edit.update_only {
                let cause = "its next key has replaced this one; to go back, take NextPublicKey \
                             out of the file and reload";
                return Err(validate::about_peer(config::Error::new(cause), named).into());
            }
        }
        let existing = match self.peers.get_mut(&fingerprint) {
            Some(draft) => draft.take(),
            None if self.replace => None,
            None => self.control.peer(fingerprint).map(|peer| (peer.clone(), None)),
        };
        let (mut peer, mut address) = match existing {
            Some(existing) => existing,
            None if edit.update_only => return Ok(()),
            None => (self.control.blank_peer(fingerprint)?, None),
        };

        peer.preshared_key = edit.preshared_key.unwrap_or(peer.preshared_key);
        peer.persistent_keepalive = edit.persistent_keepalive.unwrap_or(peer.persistent_keepalive);
        if let Some(given) = edit.endpoint {
            // `wg showconf` prints the address in use: getting it back must not erase a name.
            if address.or_else(|| (self.in_use)(fingerprint)) != Some(given) {
                peer.endpoint = Some(Endpoint::Address(given));
                address = Some(given);
            }
        }
        if edit.replace_allowed_ips {
            peer.allowed_ips.clear();
        }
        self.edit_prefixes(&mut peer, &edit.allowed_ips);
        self.put(fingerprint, Some((peer, address)));
        Ok(())
    }

    fn edit_prefixes(&mut self, peer: &mut Peer, edits: &[PrefixEdit]) {
        if edits.is_empty() {
            return;
        }
        let mut wanted: HashSet<Prefix> = peer.allowed_ips.iter().copied().collect();
        for edit in edits {
            match *edit {
                PrefixEdit::Add(prefix) => {
                    self.claims.insert(prefix, peer.key.fingerprint());
                    wanted.insert(prefix);
                    peer.allowed_ips.push(prefix);
                }
                PrefixEdit::Remove(prefix) => _ = wanted.remove(&prefix),
            }
        }
        // Keeps the first mention of each, in order.
        peer.allowed_ips.retain(|prefix| wanted.remove(prefix));
    }

    fn finish(mut self, mut plan: Plan, interface: &Interface) -> Result<Plan, Error> {
        let control = self.control;
        let affected: Vec<Fingerprint> = if self.replace {
            control.metadata.keys().copied().collect()
        } else {
            self.claims.keys().filter_map(|&prefix| control.owner(prefix)).collect()
        };
        for peer in affected {
            if !self.peers.contains_key(&peer) {
                let kept = control.peer(peer).filter(|_| !self.replace);
                self.put(peer, kept.map(|peer| (peer.clone(), None)));
            }
        }

        for fingerprint in self.order {
            let running = control.peer(fingerprint);
            let Some((mut peer, address)) = self.peers.remove(&fingerprint).flatten() else {
                plan.actions.removed.extend(running.map(|_| fingerprint));
                continue;
            };
            let is_ours = |prefix: &_| self.claims.get(prefix).is_none_or(|by| *by == fingerprint);
            peer.allowed_ips.retain(is_ours);
            if running != Some(&peer) || address.is_some() {
                validate::peer(&peer, interface)?;
                let mut update = control.update_to(&peer);
                update.address = address;
                update.is_fresh = address.is_some();
                plan.set.push(update);
                plan.overlay.set.push(peer);
            }
        }
        plan.overlay.remove.clone_from(&plan.actions.removed);
        let touched: HashSet<_> = plan.overlay.touched().collect();
        let gives_them_up = |peer| touched.contains(&peer) || control.peer(peer).is_none();
        control.check_keys(&plan.overlay.set, gives_them_up)?;
        Ok(plan)
    }
}
