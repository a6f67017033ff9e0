//! Working out a request, on the side. Its cost follows the request's size, not the tunnel's.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use pqwg_core::{ConfigError, Fingerprint, PeerKey, Prefix, PrivateKey, Suite};

use super::commit::Actions;
use super::table::{TableChange, drop_repeated_prefixes};
use super::{Control, PeerChanges, endpoint_address, endpoint_names, keys_in_use, wg};
use crate::Error;
use crate::config::{Config, Endpoint, Interface, Peer, validate};
use crate::host::Settings;
use crate::state::Promotions;

pub(crate) enum Request {
    Configure(Box<Config>),
    Peers(PeerChanges),
    Wg(wg::Set),
}

/// A valid change. It is good until the next commit.
#[derive(Default)]
pub(crate) struct Plan {
    /// What the host must do before the commit. `wg` asks nothing of it.
    pub host: Option<HostChange>,
    /// The new interface, if it is replaced.
    pub interface: Option<Interface>,
    pub(super) overlay_key: Option<Option<PrivateKey>>,
    pub(super) configured: TableChange,
    pub(super) overlay: TableChange,
    /// The peers that start to run, or run differently.
    pub(super) set: Vec<PeerUpdate>,
    /// Those of them that keep their sessions under another key: the new key, and the old.
    pub(super) renamed: HashMap<Fingerprint, Fingerprint>,
    /// They are added to those so far, unless a whole configuration replaces them.
    pub(super) promotions: Promotions,
    pub(super) is_whole: bool,
    /// As far as they are known before the commit.
    pub(super) actions: Actions,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum HostChange {
    /// All that a whole configuration asks for.
    Configuration,
    /// Plain routes come and go.
    Routes { add: Vec<Prefix>, remove: Vec<Prefix> },
    /// Peers changed more than plain routes.
    Settings(Box<Settings>),
}

pub(super) struct PeerUpdate {
    pub peer: Fingerprint,
    /// Given none, the core keeps the address that the peer has roamed to.
    pub address: Option<SocketAddr>,
    /// The address comes from `wg` or a lookup, so it is newer than the state file's.
    pub is_fresh: bool,
    /// Its `Endpoint` differs from before.
    pub has_new_endpoint: bool,
    /// Those of its names that were looked up beforehand.
    pub found: Vec<(Endpoint, Vec<SocketAddr>)>,
}

impl Plan {
    pub(super) fn former_name(&self, peer: Fingerprint) -> Fingerprint {
        self.renamed.get(&peer).copied().unwrap_or(peer)
    }

    /// The addresses that peers are given.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let found = self.set.iter().flat_map(|update| &update.found).flat_map(|(_, found)| found);
        self.endpoints().flat_map(Endpoint::addresses).chain(found.copied())
    }

    pub fn uses_tcp(&self) -> bool {
        self.interface.as_ref().is_some_and(|interface| interface.listen_tcp.is_some())
            || self.endpoints().any(Endpoint::has_tcp)
    }

    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.configured.set.iter().flat_map(|peer| &peer.endpoint)
    }

    /// The endpoint names of the peers that change.
    pub fn names(&self) -> impl Iterator<Item = (Fingerprint, &Endpoint)> {
        let peers = self.configured.set.iter();
        peers.flat_map(|peer| endpoint_names(peer).map(|name| (peer.key.fingerprint(), name)))
    }

    /// Gives peers the addresses that their names were found to have.
    pub fn resolve(&mut self, mut found: HashMap<Fingerprint, Vec<(Endpoint, Vec<SocketAddr>)>>) {
        for update in &mut self.set {
            update.found = found.remove(&update.peer).unwrap_or_default();
            update.is_fresh |= !update.found.is_empty();
        }
    }
}

impl Control {
    /// `in_use` gives a peer's present address. Deriving a McEliece public key is slow, so the
    /// caller does that first.
    pub fn plan(
        &self,
        request: Request,
        in_use: impl Fn(Fingerprint) -> Option<SocketAddr>,
    ) -> Result<Plan, Error> {
        let plan = match request {
            Request::Configure(config) => self.plan_configuration(*config)?,
            Request::Peers(changes) => self.plan_peers(changes)?,
            Request::Wg(set) => self.plan_wg(set, &in_use)?,
        };
        self.configured.check_limits(&plan.configured)?;
        self.overlay.check_limits(&plan.overlay)?;
        Ok(plan)
    }

    /// Undoes all that `wg` did, but for secrets that the configuration is silent about: the hooks
    /// that supplied them don't run again.
    fn plan_configuration(&self, config: Config) -> Result<Plan, Error> {
        validate::config(&config)?;
        let Config { interface, mut peers, .. } = config;
        let mut plan =
            Plan { host: Some(HostChange::Configuration), is_whole: true, ..Plan::default() };
        peers.iter_mut().for_each(|peer| self.apply_promotion(peer, &mut plan));
        if interface.private_key(Suite::WireGuard).is_none() {
            plan.overlay_key = self.overlay_key.clone().filter(Option::is_some);
        }

        // A fleet may share one file of peers, and WireGuard skips our own entry in it.
        let own = keys_in_use(&interface, &plan.overlay_key);
        let ourselves = peers.extract_if(.., |peer| validate::is_ourselves(peer, &own));
        plan.actions.ignored.extend(ourselves.map(|peer| peer.key.fingerprint()));
        drop_repeated_prefixes(&mut peers);

        let listed: HashSet<_> = peers.iter().map(|peer| peer.key.fingerprint()).collect();
        let is_unlisted = |peer: &Fingerprint| !listed.contains(peer);
        for peer in self.metadata.keys().copied().filter(is_unlisted) {
            let next = self.peer(peer).and_then(|it| Some(it.next_key.as_ref()?.fingerprint()));
            // The owner has made its next key its key.
            let is_heir = |next: &_| {
                listed.contains(next)
                    && self.peer(*next).is_none()
                    && !plan.renamed.contains_key(next)
            };
            match next.filter(is_heir) {
                Some(next) => _ = plan.renamed.insert(next, peer),
                None => plan.actions.removed.push(peer),
            }
        }
        plan.configured.remove.extend(self.configured.fingerprints().filter(is_unlisted));
        let mut undone: HashSet<_> = self.overlay.fingerprints().collect();

        for peer in peers {
            self.check_against_running(&peer)?;
            let fingerprint = peer.key.fingerprint();
            let former = plan.former_name(fingerprint);
            let with_secret = self.with_preshared_key_from_wg(&peer, former);
            let to_run = with_secret.as_ref().unwrap_or(&peer);
            let loads_keys = peer.public_keys().any(PeerKey::is_on_demand);
            if self.peer(fingerprint) != Some(to_run) {
                plan.set.push(self.update_of(former, to_run));
            } else if loads_keys {
                plan.actions.new_loaders.push(fingerprint);
            }
            if let Some(with_secret) = with_secret {
                undone.remove(&fingerprint);
                plan.overlay.set.push(with_secret);
            }
            // An unchanged peer keeps the key that the core shares, so it is held only once.
            if self.configured.get(fingerprint) != Some(&peer) || loads_keys {
                plan.configured.set.push(peer);
            }
        }
        plan.overlay.remove.extend(undone);
        plan.interface = Some(interface);
        Ok(plan)
    }

    fn with_preshared_key_from_wg(&self, peer: &Peer, fingerprint: Fingerprint) -> Option<Peer> {
        let key = self.overlay.get(fingerprint)?.preshared_key.as_ref()?;
        let configured = self.configured.get(fingerprint).and_then(|it| it.preshared_key.as_ref());
        (peer.preshared_key.is_none() && configured != Some(key))
            .then(|| Peer { preshared_key: Some(key.clone()), ..peer.clone() })
    }

    pub(super) fn empty_plan(&self) -> Plan {
        Plan { overlay_key: self.overlay_key.clone(), ..Plan::default() }
    }

    pub(super) fn update_to(&self, new: &Peer) -> PeerUpdate {
        self.update_of(new.key.fingerprint(), new)
    }

    /// From what runs under the name `former`.
    pub(super) fn update_of(&self, former: Fingerprint, new: &Peer) -> PeerUpdate {
        let peer = new.key.fingerprint();
        let has_new_endpoint = self.peer(former).is_none_or(|old| old.endpoint != new.endpoint);
        let address = endpoint_address(new).filter(|_| has_new_endpoint);
        PeerUpdate { peer, address, is_fresh: false, has_new_endpoint, found: Vec::new() }
    }

    /// All that the core would refuse, so that a commit cannot fail.
    pub(super) fn check_against_running(&self, new: &Peer) -> Result<(), ConfigError> {
        let peer = new.key.fingerprint();
        let keepalives = Duration::from_secs(1)..=Duration::from_secs(u16::MAX.into());
        if new.persistent_keepalive.is_some_and(|it| !it.is_zero() && !keepalives.contains(&it)) {
            return Err(ConfigError::KeepaliveOutOfRange(peer));
        }
        if self.peer(peer).is_some_and(|old| old.key.suite() != new.key.suite()) {
            return Err(ConfigError::SuiteConflict(peer));
        }
        Ok(())
    }
}
