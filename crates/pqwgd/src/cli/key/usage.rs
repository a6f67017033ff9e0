//! Which peers use which of our keys, by the file, the running tunnel and the state file together.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::time::SystemTime;

use pqwg_core::{Fingerprint, KeyChange, PeerKey, Prefix, PrivateKey, PublicKey, Suite};

use crate::cli::Outcome;
use crate::cli::sources::Sources;
use crate::config::{Config, Escaped, Interface, Peer, validate};
use crate::{PeerStatus, Status};

pub struct Usage {
    /// `None` if a tunnel could not be asked.
    pub is_running: Option<bool>,
    /// The oldest first.
    pub own: Vec<PublicKey>,
    pub links: Vec<Link>,
    /// The suites in which a hook or `wg` has set a key that the file lacks.
    pub set_elsewhere: Vec<Suite>,
    /// The names of the peers and settings that run otherwise than the file says.
    differing: Vec<String>,
}

pub struct Link {
    /// With its promotion, and with the key of ours that it last used as its `own_key`.
    pub peer: Peer,
    pub key_change: Option<KeyChange>,
}

impl Usage {
    pub fn of(file: &Path, config: &Config) -> Outcome<Usage> {
        let Sources { is_running, status, state, .. } = Sources::of(file)?;
        let mut peers = config.peers.clone();
        // A hook may have set a key that the file lacks.
        let live_keys = || status.iter().flat_map(|status| &status.keys);
        peers.retain(|peer| {
            !validate::is_ourselves(peer, &config.interface)
                && !live_keys().any(|key| key.fingerprint == peer.key.fingerprint())
        });
        state.iter().for_each(|state| state.promotions.apply_to_all(&mut peers));

        let running = status.iter().flat_map(|status| &status.peers);
        let listed: HashSet<_> =
            peers.iter().flat_map(Peer::public_keys).map(PeerKey::fingerprint).collect();
        // Those that `wg` added need a key too.
        let added = running
            .clone()
            .filter(|it| !listed.contains(&it.fingerprint) && it.suite == Suite::WireGuard);
        let own: Vec<_> = config.interface.all_private_keys().map(PrivateKey::public_key).collect();
        let unlisted =
            live_keys().filter(|key| own.iter().all(|it| it.fingerprint() != key.fingerprint));
        let set_elsewhere: Vec<_> = unlisted.map(|key| key.suite).collect();
        let mut differing = Vec::new();
        if let Some(status) = &status {
            let settings = differing_settings(&config.interface, status, &set_elsewhere);
            differing.extend(settings.map(String::from));
            differing.extend(differing_peers(&peers, &status.peers));
        }
        peers.extend(
            added.map(|it| Peer::new(PeerKey::on_demand(it.suite, it.fingerprint, || None))),
        );
        let running: HashMap<_, _> = running.map(|peer| (peer.fingerprint, peer)).collect();

        let link = |mut peer: Peer| {
            let name = peer.key.fingerprint();
            let stored = || state.as_ref()?.own_keys.get(&name).copied();
            let live = running.get(&name);
            let used = live.map_or_else(stored, |live| live.own_key);
            // With key updates on, only the file's word holds after a restart.
            let is_news = |used: &_| {
                !config.interface.key_updates && peer.keys().needed_keys(&own).contains(used)
            };
            peer.own_key = used.filter(is_news).or(peer.own_key);
            Link { peer, key_change: live.and_then(|live| live.key_change) }
        };
        let links = peers.into_iter().map(link).collect();
        Ok(Usage { is_running, own, links, set_elsewhere, differing })
    }

    /// The same, for an edit. That ends in a reload, which must cut nobody off.
    pub fn before_edit(file: &Path, config: &Config) -> Outcome<Usage> {
        let usage = Usage::of(file, config)?;
        if usage.differing.is_empty() {
            return Ok(usage);
        }
        let advice = if config.interface.save_config {
            "`pqwgd restart` saves what `wg set` has changed"
        } else {
            "run `pqwgd reload` first, which undoes whatever `wg set` has changed and the file lacks"
        };
        let caution = if usage.differing.iter().any(|it| it == "PrivateKey") {
            ". Before that, put any private key that peers still use into the file, or they are cut off"
        } else {
            ""
        };
        let (file, peers) = (Escaped(file.display()), first_few(usage.differing));
        Err(format!("{file} differs from what runs, for {peers}; {advice}{caution}").into())
    }

    pub fn newest(&self, suite: Suite) -> Option<Fingerprint> {
        self.own.iter().rfind(|key| key.suite() == suite).map(PublicKey::fingerprint)
    }

    /// The key of ours with which this peer, or the holder of its token, connects.
    pub fn key_of(&self, Link { peer, .. }: &Link) -> Option<Fingerprint> {
        if let Some(invitation) = peer.open_invitation() {
            return Some(invitation.token.hub_key().fingerprint());
        }
        let mut in_suite =
            self.own.iter().filter(|it| it.suite() == peer.key.suite()).map(PublicKey::fingerprint);
        in_suite.clone().find(|&key| Some(key) == peer.own_key).or(in_suite.next())
    }

    pub fn needed_by(&self, Link { peer, .. }: &Link) -> Vec<Fingerprint> {
        let mut needed = match peer.open_invitation() {
            Some(invitation) => self.newest(invitation.token.suite()).into_iter().collect(),
            None => peer.keys().needed_keys(&self.own),
        };
        let open = peer
            .invitation
            .iter()
            .filter(|it| !it.is_used && it.token.expires() > SystemTime::now());
        needed.extend(open.map(|it| it.token.hub_key().fingerprint()));
        needed
    }
}

/// Those that the file gives, and that run with another value.
fn differing_settings(
    file: &Interface,
    live: &Status,
    set_elsewhere: &[Suite],
) -> impl Iterator<Item = &'static str> {
    let is_replaced = set_elsewhere.iter().any(|&suite| file.private_key(suite).is_some());
    // `wg` can also remove this one.
    let classical = file.private_key(Suite::WireGuard).map(|key| key.public_key().fingerprint());
    let is_removed = classical.is_some_and(|key| live.keys.iter().all(|it| it.fingerprint != key));
    let settings = [
        ("PrivateKey", is_replaced || is_removed),
        ("ListenPort", file.listen_port.is_some_and(|port| port != 0 && port != live.listen_port)),
        ("FwMark", file.fwmark.is_some() && file.fwmark != live.fwmark),
    ];
    settings.into_iter().filter_map(|(name, differs)| differs.then_some(name))
}

/// Those that a reload would add, remove, give other addresses, or take a keepalive from.
fn differing_peers(listed: &[Peer], running: &[PeerStatus]) -> Vec<String> {
    let places = listed.iter().enumerate();
    let places: HashMap<Fingerprint, usize> = places
        .flat_map(|(place, it)| it.public_keys().map(move |key| (key.fingerprint(), place)))
        .collect();
    // A prefix that two peers list is routed to only one.
    let routed: HashSet<&Prefix> = running.iter().flat_map(|live| &live.allowed_ips).collect();
    let (mut names, mut absent) = (Vec::new(), BTreeSet::from_iter(0..listed.len()));
    for live in running {
        // The file is written first, so it may be one promotion ahead.
        let place = live.next_key.iter().chain([&live.fingerprint]).find_map(|key| places.get(key));
        let is_listed = place.is_some_and(|place| {
            absent.remove(place);
            let (peer, allowed) =
                (&listed[*place], HashSet::<&Prefix>::from_iter(&listed[*place].allowed_ips));
            live.allowed_ips.iter().all(|it| allowed.contains(it))
                && allowed.is_subset(&routed)
                && (live.persistent_keepalive.is_none() || peer.persistent_keepalive.is_some())
        });
        names.extend((!is_listed).then(|| name_of(&live.name, live.fingerprint)));
    }
    let absent = absent.into_iter().map(|place| &listed[place]);
    names.extend(absent.map(|peer| name_of(&peer.name, peer.key.fingerprint())));
    names
}

impl Link {
    pub fn name(&self) -> String {
        name_of(&self.peer.name, self.peer.key.fingerprint())
    }
}

fn name_of(name: &Option<String>, key: Fingerprint) -> String {
    name.as_ref().map_or(key.to_string(), |it| Escaped(it).to_string())
}

pub fn names(links: &[&Link]) -> String {
    first_few(links.iter().map(|link| link.name()).collect())
}

fn first_few(names: Vec<String>) -> String {
    const NAMED: usize = 20;
    match names.len().saturating_sub(NAMED) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..NAMED].join(", ")),
    }
}
