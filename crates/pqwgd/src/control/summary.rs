//! What a plan changes, in words, for whoever asked for a reload.

use std::collections::HashMap;

use pqwg_core::{Fingerprint, Suite};

use super::{Control, Plan};
use crate::config::Peer;

/// How many peers a line names.
const NAMED: usize = 20;

impl Control {
    /// A line for each kind of change. `settings` are those of `[Interface]` that the host found
    /// changed.
    pub fn summarize(&self, plan: &Plan, mut settings: Vec<String>) -> Vec<String> {
        if let Some(new) = &plan.interface {
            let has_changed =
                |&&suite: &&Suite| new.private_key(suite) != self.interface.private_key(suite);
            settings.extend(
                Suite::ALL.iter().filter(has_changed).map(|it| format!("PrivateKey ({it})")),
            );
            if new.old_private_keys != self.interface.old_private_keys {
                settings.push("OldPrivateKey".to_owned());
            }
        }
        let new_peers = plan.configured.set.iter().map(|peer| (peer.key.fingerprint(), peer));
        let new_peers: HashMap<_, _> = new_peers.collect();
        let name = |peer: Fingerprint| {
            let settings: Option<&Peer> = new_peers.get(&peer).copied().or_else(|| self.peer(peer));
            settings.and_then(|it| it.name.clone()).unwrap_or_else(|| peer.to_string())
        };
        let line = |verb: &str, peers: &[Fingerprint]| {
            let names: Vec<String> = peers.iter().take(NAMED).map(|&peer| name(peer)).collect();
            let (count, names) = (peers.len(), names.join(", "));
            match count {
                0 => None,
                1 => Some(format!("{verb} the peer {names}")),
                2..=NAMED => Some(format!("{verb} {count} peers: {names}")),
                _ => Some(format!("{verb} {count} peers: {names} and {} more", count - NAMED)),
            }
        };
        let running = |peer| self.peer(plan.former_name(peer));
        let (changed, added): (Vec<_>, Vec<_>) =
            plan.set.iter().map(|update| update.peer).partition(|&peer| running(peer).is_some());
        let is_disabled = |peer: Option<&Peer>| peer.map(|peer| peer.disabled);
        let (switched, changed): (Vec<_>, Vec<_>) = changed.into_iter().partition(|peer| {
            let new = is_disabled(new_peers.get(peer).copied());
            new.is_some() && new != is_disabled(running(*peer))
        });
        let (disabled, enabled): (Vec<_>, Vec<_>) =
            switched.into_iter().partition(|peer| new_peers[peer].disabled);
        // A peer that got new keys is removed, and then added.
        let lines = [
            (!settings.is_empty()).then(|| format!("changed {}", settings.join(", "))),
            line("removed", &plan.actions.removed),
            line("added", &added),
            line("changed", &changed),
            line("disabled", &disabled),
            line("enabled", &enabled),
        ];
        lines.into_iter().flatten().collect()
    }
}
