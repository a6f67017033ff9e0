//! Changes of keys that the tunnel has made itself.

use pqwg_core::Fingerprint;

use super::table::TableChange;
use super::{Control, Plan};
use crate::config::Peer;
use crate::config::key_edits::{KeyEdits, PeerChange, PeerEdit};

impl Control {
    /// Follows `edits`. The file has them, unless they are promotions and `KeyUpdates` is off.
    pub fn plan_key_edits(&self, edits: KeyEdits) -> Plan {
        let mut plan = self.empty_plan();
        if !edits.new_keys.is_empty() {
            let interface = plan.interface.insert(self.interface.clone());
            interface.private_keys.extend(edits.new_keys);
        }
        for PeerEdit { peer: former, change } in edits.peers {
            let Some(running) = self.peer(former) else { continue };
            let edited = |old: &Peer| {
                let mut new = old.clone();
                change.apply_to(&mut new);
                new
            };
            let new = edited(running);
            let name = new.key.fingerprint();
            if name != former {
                // `wg` has given that key to another peer.
                if self.peer(name).or(self.configured.get(name)).is_some() {
                    continue;
                }
                plan.renamed.insert(name, former);
            }
            if matches!(change, PeerChange::Keys(..)) && !self.interface.key_updates {
                plan.promotions.insert(running);
            }
            plan.set.push(self.update_of(former, &new));
            for (table, TableChange { set, remove }) in
                [(&self.configured, &mut plan.configured), (&self.overlay, &mut plan.overlay)]
            {
                if let Some(old) = table.get(former) {
                    set.push(edited(old));
                    remove.extend((name != former).then_some(former));
                }
            }
        }
        plan
    }

    /// Whether only `wg` has given this peer its preshared key.
    pub fn has_preshared_key_from_wg(&self, peer: Fingerprint) -> bool {
        let running = self.overlay.get(peer).map(|it| &it.preshared_key);
        running
            .is_some_and(|key| self.configured.get(peer).is_some_and(|it| it.preshared_key != *key))
    }

    /// The peer that the configuration has under this `old` key, and that runs under its next.
    pub(super) fn promoted_from(&self, old: Fingerprint) -> Option<Fingerprint> {
        self.promotions.next_key(old).filter(|&next| self.knows(next) && !self.knows(old))
    }

    pub(super) fn apply_promotion(&self, peer: &mut Peer, plan: &mut Plan) {
        if let Some(promoted) = self.promotions.apply(peer) {
            plan.promotions.insert(peer);
            *peer = promoted;
        }
    }
}
