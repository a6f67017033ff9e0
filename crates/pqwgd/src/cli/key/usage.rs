//! Which peers use which of our keys, by the file, the running tunnel and the state file together.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::SystemTime;

use pqwg_core::{Fingerprint, KeyChange, PeerKey, PrivateKey, PublicKey, Suite};

use crate::cli::Outcome;
use crate::cli::sources::Sources;
use crate::config::{Config, Escaped, Peer, validate};

pub struct Usage {
    /// `None` if a tunnel could not be asked.
    pub is_running: Option<bool>,
    /// The oldest first.
    pub own: Vec<PublicKey>,
    pub links: Vec<Link>,
    /// The last so many of them run, but are not in the file.
    unlisted: usize,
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
        peers.retain(|peer| !validate::is_ourselves(peer, &config.interface));
        state.iter().for_each(|state| state.promotions.apply_to_all(&mut peers));

        let running = status.iter().flat_map(|status| &status.peers);
        let listed: HashSet<_> =
            peers.iter().flat_map(Peer::public_keys).map(PeerKey::fingerprint).collect();
        // Those that `wg` added need a key too.
        let added = running
            .clone()
            .filter(|it| !listed.contains(&it.fingerprint) && it.suite == Suite::WireGuard);
        let unlisted = added.clone().count();
        peers.extend(
            added.map(|it| Peer::new(PeerKey::on_demand(it.suite, it.fingerprint, || None))),
        );
        let running: HashMap<_, _> = running.map(|peer| (peer.fingerprint, peer)).collect();

        let own: Vec<_> = config.interface.all_private_keys().map(PrivateKey::public_key).collect();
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
        Ok(Usage { is_running, own, links, unlisted })
    }

    /// The same, for an edit. That ends in a reload, which must cut nobody off.
    pub fn before_edit(file: &Path, config: &Config) -> Outcome<Usage> {
        let usage = Usage::of(file, config)?;
        let unlisted: Vec<&Link> = usage.links.iter().rev().take(usage.unlisted).collect();
        if unlisted.is_empty() {
            return Ok(usage);
        }
        let advice = if config.interface.save_config {
            "`pqwgd restart` saves them"
        } else {
            "give each a [Peer] section, or drop them with `pqwgd reload`"
        };
        let (file, unlisted) = (Escaped(file.display()), names(&unlisted));
        Err(format!(
            "{file} lacks running peers, which a reload would cut off: {unlisted}; {advice}"
        )
        .into())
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

impl Link {
    pub fn name(&self) -> String {
        self.peer
            .name
            .as_ref()
            .map_or(self.peer.key.fingerprint().to_string(), |it| Escaped(it).to_string())
    }
}

/// The first few of `links`.
pub fn names(links: &[&Link]) -> String {
    const NAMED: usize = 20;
    let names: Vec<String> = links.iter().take(NAMED).map(|link| link.name()).collect();
    match links.len().saturating_sub(NAMED) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}
