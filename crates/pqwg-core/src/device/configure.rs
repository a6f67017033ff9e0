//! Changes to keys, peers and endpoints.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::{Device, Tables, locked::LockedPeer};
use crate::change::Step;
use crate::control::enrolment::{Enrolment, Terms};
use crate::keyring::Keyring;
use crate::path::Endpoints;
use crate::peer::Peer;
use crate::{
    Change, ConfigError, Fingerprint, Now, Output, Path, PeerConfig, PeerKeys, Prefix, Suite,
};

impl Device {
    /// Takes every step of `change`, or none. Packets see the state before or after, never between.
    ///
    /// A new Classic McEliece private key takes a fraction of a second, while packets flow on.
    pub fn apply(&self, change: Change, now: Now, out: &mut Output) -> Result<(), ConfigError> {
        let tables = self.tables.upgradable_read();
        let keyrings = tables.keyring.after(&change.steps)?;
        tables.check(&change.steps)?;
        let mut tables = crate::locks::RwLockUpgradableReadGuard::upgrade(tables);

        let mut edit = Edit { device: self, tables: &mut tables, now, out };
        keyrings.into_iter().for_each(|keyring| edit.set_keyring(keyring));
        for step in change.steps {
            match step {
                Step::SetMtu(mtu) => self.mtu.store(mtu.into(), Relaxed),
                Step::SetPeer(config) => edit.set_peer(config),
                Step::SetPeerKeys(peer, keys) => edit.set_peer_keys(peer, keys),
                Step::RemovePeer(peer) => edit.remove_peer(peer),
                Step::RetainPeers(kept) => {
                    let others: Vec<_> = edit
                        .tables
                        .peers
                        .keys()
                        .filter(|peer| !kept.contains(peer))
                        .copied()
                        .collect();
                    others.into_iter().for_each(|peer| edit.remove_peer(peer));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Starts a handshake now, whether or not there is a session. Packets do this by themselves.
    pub fn connect(&self, peer: Fingerprint, now: Now, out: &mut Output) {
        if let Some(peer) = self.find_peer(peer) {
            self.lock(&peer, now, out).restart_handshake();
        }
    }

    /// Moves a peer's endpoint, as when its name resolves anew. A running handshake follows at once.
    pub fn set_endpoint(
        &self,
        peer: Fingerprint,
        endpoint: SocketAddr,
        now: Now,
        out: &mut Output,
    ) {
        self.set_path(peer, endpoint.into(), now, out);
    }

    /// The same with a whole path, such as the one by which the peer called before a restart. Its
    /// firewall may let in nothing from our other addresses.
    pub fn set_path(&self, peer: Fingerprint, path: Path, now: Now, out: &mut Output) {
        if let Some(peer) = self.find_peer(peer) {
            self.lock(&peer, now, out).set_path(path);
        }
    }

    /// Follows a change of the host's addresses or routes. Peers with a
    /// [fixed endpoint](PeerConfig::has_fixed_endpoint) lose their local addresses, and the others
    /// are still answered from the one that they dialled. Paths in use are probed again.
    pub fn network_changed(&self, now: Now, out: &mut Output) {
        for peer in self.tables.read().peers.values() {
            let mut locked = self.lock(peer, now, out);
            if locked.state.has_fixed_endpoint {
                locked.state.forget_local_address();
            }
            locked.state.watch.iter_mut().for_each(|watch| watch.mtu.want(now.monotonic));
        }
    }

    /// Stops sending from the local address that this peer dialled, until it is heard from again.
    pub fn forget_local_address(&self, peer: Fingerprint) {
        if let Some(peer) = self.find_peer(peer) {
            peer.state.lock().forget_local_address();
        }
    }

    /// Does [`forget_local_address`](Self::forget_local_address) for all peers, as after a route change.
    pub fn forget_local_addresses(&self) {
        self.tables.read().peers.values().for_each(|peer| peer.state.lock().forget_local_address());
    }

    /// The time in our newest InitHello.
    ///
    /// Peers refuse older ones. Store it, and give it to
    /// [`advance_timestamp`](Self::advance_timestamp) after a restart, in case the clock went back.
    pub fn last_timestamp(&self) -> Option<SystemTime> {
        self.stamper.lock().last()
    }

    /// Makes every InitHello from now on newer than `floor`.
    pub fn advance_timestamp(&self, floor: SystemTime) {
        self.stamper.lock().advance(floor);
    }
}

impl Tables {
    /// Finds whatever would make a step fail, so that the steps themselves cannot.
    fn check(&self, steps: &[Step]) -> Result<(), ConfigError> {
        let keepalives = Duration::from_secs(1)..=Duration::from_secs(65_535);
        // The suite of each peer that an earlier step set or removed.
        let mut changed: HashMap<Fingerprint, Option<Suite>> = HashMap::new();
        for step in steps {
            match step {
                Step::SetPeer(config) => {
                    let (peer, suite) = (config.key.fingerprint(), config.key.suite());
                    if config
                        .persistent_keepalive
                        .is_some_and(|every| !every.is_zero() && !keepalives.contains(&every))
                    {
                        return Err(ConfigError::KeepaliveOutOfRange(peer));
                    }
                    if config.invitation.as_ref().is_some_and(|it| !it.settings.fits()) {
                        return Err(ConfigError::InvitationTooLarge(peer));
                    }
                    check_next_key(&config.keys())?;
                    let running =
                        || Some(self.peers.get(&peer)?.state.lock().keys.as_ref()?.key.suite());
                    let before = changed.insert(peer, Some(suite)).unwrap_or_else(running);
                    if before.is_some_and(|before| before != suite) {
                        return Err(ConfigError::SuiteConflict(peer));
                    }
                }
                Step::SetPeerKeys(peer, keys) => {
                    check_next_key(keys)?;
                    changed.insert(*peer, None);
                    changed.insert(keys.key.fingerprint(), Some(keys.key.suite()));
                }
                Step::RemovePeer(peer) => _ = changed.insert(*peer, None),
                Step::RetainPeers(kept) => {
                    changed.retain(|peer, _| kept.contains(peer));
                    changed.extend(
                        self.peers
                            .keys()
                            .filter(|peer| !kept.contains(peer))
                            .map(|&peer| (peer, None)),
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn is_routed_to(&self, prefix: Prefix, peer: &Arc<Peer>) -> bool {
        self.routes.owner(prefix).is_some_and(|owner| Arc::ptr_eq(owner, peer))
    }

    /// Replaces the prefixes in `owned`, and takes the new ones from whoever has them.
    fn route(&mut self, peer: &Arc<Peer>, owned: &mut Vec<Prefix>, mut wanted: Vec<Prefix>) {
        for &prefix in owned.iter() {
            if self.is_routed_to(prefix, peer) {
                self.routes.remove(prefix);
            }
        }
        // A prefix that was ours a moment ago is a repeat in the list.
        wanted.retain(|&prefix| {
            self.routes
                .insert(prefix, peer.clone())
                .is_none_or(|former| !Arc::ptr_eq(&former, peer))
        });
        wanted.shrink_to_fit();
        *owned = wanted;
    }

    fn new_peer(&mut self) -> Arc<Peer> {
        self.peers_added += 1;
        Arc::new(Peer { serial: self.peers_added, state: Default::default() })
    }

    /// Gives a peer its keys, and lists it by the next one. True if they differ from before.
    fn assign(&mut self, locked: &mut LockedPeer, keys: Option<PeerKeys>) -> bool {
        let next = |keys: &Option<PeerKeys>| Some(keys.as_ref()?.next_key.as_ref()?.fingerprint());
        if let Some(former) = next(&locked.state.keys)
            && self.successors.get(&former).is_some_and(|it| Arc::ptr_eq(it, locked.peer))
        {
            self.successors.remove(&former);
        }
        self.successors.extend(next(&keys).map(|next| (next, locked.peer.clone())));
        let has_changed = locked.state.keys != keys;
        if let Some(keys) =
            keys.as_ref().filter(|it| it.key.fingerprint() != locked.state.fingerprint())
        {
            locked.state.last_timestamp = Default::default();
            locked.state.name = *keys.key.fingerprint().as_bytes();
        }
        locked.state.keyring = keys.as_ref().map_or_else(Arc::default, |_| self.keyring.clone());
        locked.state.keys = keys;
        locked.follow_keys();
        has_changed
    }
}

fn check_next_key(keys: &PeerKeys) -> Result<(), ConfigError> {
    if keys.next_key.as_ref().is_some_and(|next| !keys.key.suite().can_move_to(next.suite())) {
        return Err(ConfigError::WeakerNextKey(keys.key.fingerprint()));
    }
    Ok(())
}

/// One `apply`, under the write lock.
struct Edit<'a> {
    device: &'a Device,
    tables: &'a mut Tables,
    now: Now,
    out: &'a mut Output,
}

impl Edit<'_> {
    fn set_keyring(&mut self, keyring: Keyring) {
        keyring.public.iter().for_each(|own| self.remove_peer(own.fingerprint()));
        self.tables.keyring = Arc::new(keyring);
        let mut peers: Vec<_> =
            self.tables.peers.values().chain(self.tables.guests.values()).collect();
        peers.sort_by_key(|peer| peer.serial);
        for peer in peers {
            let mut locked = self.device.lock(peer, self.now, self.out);
            locked.state.keyring = self.tables.keyring.clone();
            locked.follow_keys();
            locked.keys_configured();
        }
    }

    fn set_peer(&mut self, config: PeerConfig) {
        let fingerprint = config.key.fingerprint();
        if self.tables.keyring.get(fingerprint).is_some() {
            return;
        }
        let peer = self.tables.peers.get(&fingerprint).cloned();
        let peer = peer.unwrap_or_else(|| self.tables.new_peer());
        self.tables.peers.insert(fingerprint, peer.clone());

        let mut locked = self.device.lock(&peer, self.now, self.out);
        let (keys, former_guest) = (config.keys(), locked.state.guest_key());
        locked.state.disabled = config.disabled;
        locked.state.has_fixed_endpoint = config.has_fixed_endpoint;
        locked.state.enrolment = config.invitation.map(|it| Arc::new(Enrolment::Invited(*it)));
        let mut has_new_keys = self.tables.assign(&mut locked, Some(keys));
        self.tables.route(&peer, &mut locked.state.allowed_ips, config.allowed_ips);
        if locked.state.preshared_key != config.preshared_key {
            (locked.state.preshared_key, locked.state.failure) = (config.preshared_key, None);
            // A proof that is under way is bound to the old one.
            locked.state.channel.iter_mut().for_each(|channel| channel.clear());
            has_new_keys = true;
            if locked.void_handshakes() {
                locked.restart_handshake();
            }
        }
        locked.set_probing(config.probing);
        locked.set_endpoints(Endpoints(config.endpoints));
        if let Some(endpoint) = config.endpoint {
            locked.set_path(endpoint.into());
        }
        locked
            .set_persistent_keepalive(config.persistent_keepalive.filter(|every| !every.is_zero()));
        if has_new_keys {
            locked.keys_configured();
        }
        drop(locked);
        self.set_guest(&peer, former_guest);
    }

    fn set_peer_keys(&mut self, former: Fingerprint, keys: PeerKeys) {
        let fingerprint = keys.key.fingerprint();
        if self.tables.keyring.get(fingerprint).is_some() {
            return;
        }
        let Some(peer) = self.tables.peers.remove(&former) else { return };
        self.remove_peer(fingerprint);
        self.tables.peers.insert(fingerprint, peer.clone());
        let mut locked = self.device.lock(&peer, self.now, self.out);
        if self.tables.assign(&mut locked, Some(keys)) {
            locked.keys_configured();
        }
        drop(locked);
        self.set_guest(&peer, None);
    }

    /// Makes the guest of an invited peer follow its settings, and removes any `former` one.
    fn set_guest(&mut self, invited: &Peer, former: Option<Fingerprint>) {
        let state = invited.state.lock();
        let terms = state.invitation().filter(|_| !state.disabled).map(|invitation| Terms {
            invitation: invitation.clone(),
            keys: state.keys.clone().filter(|_| !state.is_closed),
            preshared_key: state.preshared_key.clone(),
        });
        let wanted = state.guest_key().filter(|_| terms.is_some());
        drop(state);
        self.remove_guest(former.filter(|_| former != wanted));
        let Some((fingerprint, terms)) = wanted.zip(terms) else { return };

        let guest = self.tables.guests.get(&fingerprint).cloned();
        let guest = guest.unwrap_or_else(|| self.tables.new_peer());
        self.tables.guests.insert(fingerprint, guest.clone());
        let mut locked = self.device.lock(&guest, self.now, self.out);
        let token = terms.invitation.token.clone();
        locked.state.preshared_key = Some(token.secrets().1.clone());
        locked.state.enrolment = Some(Arc::new(Enrolment::Guest(terms)));
        self.tables.assign(&mut locked, Some(PeerKeys::new(token.guest_key())));
        locked.keys_configured();
    }

    fn remove_peer(&mut self, fingerprint: Fingerprint) {
        let Some(peer) = self.tables.peers.remove(&fingerprint) else { return };
        let guest = peer.state.lock().guest_key();
        self.remove_guest(guest);
        self.erase(&peer);
    }

    fn remove_guest(&mut self, key: Option<Fingerprint>) {
        if let Some(guest) = key.and_then(|key| self.tables.guests.remove(&key)) {
            self.erase(&guest);
        }
    }

    fn erase(&mut self, peer: &Arc<Peer>) {
        let mut locked = self.device.lock(peer, self.now, self.out);
        self.tables.route(peer, &mut locked.state.allowed_ips, Vec::new());
        self.tables.assign(&mut locked, None);
        (locked.state.preshared_key, locked.state.enrolment) = (None, None);
        self.device.unsaved.lock().remove(&peer.serial);
        self.device.schedule.lock().move_peer(peer, locked.state.scheduled.take(), None);
    }
}

impl LockedPeer<'_> {
    pub fn restart_pending_handshake(&mut self) {
        if self.state.retries.is_retrying() {
            self.restart_handshake();
        }
    }

    /// As in WireGuard, turning it on sends a keepalive at once.
    fn set_persistent_keepalive(&mut self, interval: Option<Duration>) {
        let before = std::mem::replace(&mut self.state.persistent_keepalive, interval);
        if before != interval {
            self.state.timers.persistent_keepalive = interval.map(|interval| self.now + interval);
            if before.is_none() {
                self.send_keepalive();
            }
        }
    }
}
