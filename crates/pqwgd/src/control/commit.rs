//! Making a plan the running configuration.

use pqwg_core::{Change, Fingerprint, Path, PeerConfig, PrivateKey};

use super::plan::PeerUpdate;
use super::{Control, EndpointState, Metadata, Plan, endpoint_address, endpoint_names, probing};
use crate::config::Endpoint;

/// What a commit leaves for the caller to do.
#[derive(Default)]
pub(crate) struct Actions {
    /// For the core, which stops packets while it applies this. So it names only what changed.
    pub change: Change,
    /// Unchanged peers whose keys may load from elsewhere now. The core can have them by and by.
    pub new_loaders: Vec<Fingerprint>,
    /// Names to look up, and for whom.
    pub lookups: Vec<(Fingerprint, Endpoint)>,
    /// Peers that were connected in the last run, to start a handshake with. One that called us
    /// comes with the path that it took.
    pub connect: Vec<(Fingerprint, Option<Path>)>,
    /// Peers that stop running.
    pub removed: Vec<Fingerprint>,
    /// Peers that go on under another key: the new key, and the old.
    pub renamed: Vec<(Fingerprint, Fingerprint)>,
    /// Peers that were left out, because they have our own key.
    pub ignored: Vec<Fingerprint>,
}

impl Control {
    pub fn commit(&mut self, plan: Plan) -> Actions {
        if let Some(former) = &mut self.former {
            let leaving = plan.configured.remove.iter().filter_map(|&it| self.configured.get(it));
            let post_quantum = leaving.filter(|peer| peer.key.suite().is_post_quantum());
            former.extend(post_quantum.map(|peer| peer.key.fingerprint()));
            for peer in &plan.configured.set {
                former.remove(&peer.key.fingerprint());
            }
        }
        let changed = plan.set.iter().map(|it| plan.former_name(it.peer));
        for peer in changed.chain(plan.actions.removed.iter().copied()) {
            if let Some(expires) = self.peer(peer).and_then(|old| old.expires) {
                self.expiries.remove(&(expires, peer));
            }
        }
        if let Some(interface) = plan.interface {
            self.interface = interface;
        }
        if plan.is_whole {
            self.promotions = Default::default();
        }
        self.promotions.extend(plan.promotions);
        self.overlay_key = plan.overlay_key;
        self.configured.apply(plan.configured);
        self.overlay.apply(plan.overlay);

        let mut actions = plan.actions;
        let keys = self.private_keys();
        let mut change = Change::new().retain_private_keys(keys.iter().map(PrivateKey::suite));
        for key in keys {
            change = change.set_private_key(key);
        }
        change = (change.set_old_private_keys(self.interface.old_private_keys.clone()))
            .set_key_updates(self.interface.key_updates)
            .set_upgrade(self.interface.upgrade_to);
        for (name, former) in plan.renamed {
            if let Some(metadata) = self.metadata.remove(&former) {
                self.order.insert(metadata.serial, name);
                self.metadata.insert(name, metadata);
            }
            change = change.set_peer_keys(former, self.peer_config(name).keys());
            actions.renamed.push((name, former));
        }
        for &peer in &actions.removed {
            if let Some(metadata) = self.metadata.remove(&peer) {
                self.order.remove(&metadata.serial);
            }
            change = change.remove_peer(peer);
        }
        for update in &plan.set {
            change = change.set_peer(self.start_or_update(update, &mut actions));
        }
        // The first peers to arrive are the new run's list. Any others have gone.
        if !plan.set.is_empty() {
            self.restored = Default::default();
        }
        Actions { change, ..actions }
    }

    /// A running peer for the core, with no address.
    pub fn peer_config(&self, peer: Fingerprint) -> PeerConfig {
        let known = self.peer(peer).zip(self.metadata.get(&peer));
        let (peer, metadata) = known.expect("a plan names only peers that run after it");
        let mut config = PeerConfig::new(peer.key.clone());
        config.preshared_key = peer.preshared_key.clone();
        config.allowed_ips = peer.allowed_ips.clone();
        config.persistent_keepalive = peer.persistent_keepalive;
        config.set_keys(peer.keys());
        config.has_fixed_endpoint = peer.endpoint.is_some();
        config.endpoints = metadata.resolved.paths(peer);
        config.probing = probing(peer);
        config.invitation = peer.invitation.clone();
        config.disabled = self.refusal(peer).is_some();
        config
    }

    fn start_or_update(&mut self, update: &PeerUpdate, actions: &mut Actions) -> PeerConfig {
        let was_running = self.metadata.contains_key(&update.peer);
        let known = self.metadata.entry(update.peer).or_insert_with(|| {
            self.last_serial += 1;
            self.order.insert(self.last_serial, update.peer);
            Metadata { serial: self.last_serial, ..Metadata::default() }
        });
        let mut metadata = known.clone();
        let peer = self.peer(update.peer).expect("it has just been added");
        if update.has_new_endpoint {
            metadata.has_untried_endpoint = was_running;
            metadata.resolved.keep_names_of(peer);
            update.found.iter().for_each(|(name, found)| _ = metadata.resolved.set(name, found));
            let unknown =
                endpoint_names(peer).filter(|name| metadata.resolved.get(name).is_empty());
            actions.lookups.extend(unknown.map(|name| (update.peer, name.clone())));
        }
        let mut address = update.address;
        if let Some(last) = self.restored.get(&update.peer) {
            // An edit of the peer's `Endpoint` beats the state file, and a list starts from the top.
            let is_plain = !matches!(peer.endpoint, Some(Endpoint::Tcp(_) | Endpoint::List(_)));
            let is_kept = is_plain && !update.is_fresh && last.configured == endpoint_address(peer);
            if is_kept {
                address = Some(last.address);
            }
            metadata.endpoint_state = EndpointState::Restored;
            let is_known = is_kept || peer.endpoint.is_some() && !metadata.resolved.lacks_all(peer);
            if (is_known || address.is_some()) && self.refusal(peer).is_none() {
                let local = last.local.filter(|_| is_kept && peer.endpoint.is_none());
                let path = local.map(|local| Path::new(last.address).via(local, 0));
                actions.connect.push((update.peer, path));
            }
        }
        let expiry = peer.expires.map(|expires| (expires, update.peer));
        self.expiries.extend(expiry);
        self.metadata.insert(update.peer, metadata);
        let mut config = self.peer_config(update.peer);
        config.endpoint = address;
        config
    }
}
