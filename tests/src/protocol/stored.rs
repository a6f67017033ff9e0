//! A configuration that outlasts its device, as an embedder with key updates would keep it.

use pqwg_core::{Change, KeyUpdate, PeerConfig, PrivateKey, PublicKey, Suite};

/// It stands for a disk.
#[derive(Clone, Default)]
pub struct Stored {
    /// The oldest first.
    pub keys: Vec<PrivateKey>,
    /// The suite that peers are offered.
    pub upgrade: Option<Suite>,
    /// The peers.
    pub peers: Vec<PeerConfig>,
}

impl Stored {
    /// All of it, for a device that has just started.
    pub fn whole(&self) -> Change {
        self.peers.iter().cloned().fold(self.interface(), Change::set_peer)
    }

    /// All but the peers.
    pub fn interface(&self) -> Change {
        let change = Change::new().set_key_updates(true).set_upgrade(self.upgrade);
        let newest = Suite::ALL.iter().filter_map(|&suite| self.in_suite(suite).next_back());
        newest
            .cloned()
            .fold(change.set_old_private_keys(self.keys.clone()), Change::set_private_key)
    }

    /// The keys of one suite, the oldest first.
    pub fn in_suite(&self, suite: Suite) -> impl DoubleEndedIterator<Item = &PrivateKey> {
        self.keys.iter().filter(move |key| key.suite() == suite)
    }

    /// Stores `updates`, and returns what to tell the device.
    pub fn save(&mut self, updates: Vec<KeyUpdate>, mut seed: impl FnMut() -> [u8; 32]) -> Change {
        let mut renamed = Vec::new();
        for update in updates {
            match update {
                KeyUpdate::Confirmed { peer, keys, .. }
                | KeyUpdate::Proposed { peer, keys, .. } => {
                    let stored = self.peers.iter_mut().find(|it| it.key.fingerprint() == peer);
                    stored.expect("an update names a stored peer").set_keys(keys.clone());
                    renamed.push((peer, keys));
                }
                KeyUpdate::KeyWanted { suite, .. } if self.in_suite(suite).next().is_none() => {
                    self.keys.push(PrivateKey::from_bytes(suite, seed()));
                }
                _ => {}
            }
        }
        renamed
            .into_iter()
            .fold(self.interface(), |change, (peer, keys)| change.set_peer_keys(peer, keys))
    }

    /// Removes the old keys that no peer needs.
    pub fn retire(&mut self) {
        let public: Vec<PublicKey> = self.keys.iter().map(PrivateKey::public_key).collect();
        let needed: Vec<_> =
            self.peers.iter().flat_map(|it| it.keys().needed_keys(&public)).collect();
        let all = self.clone();
        self.keys.retain(|key| {
            all.in_suite(key.suite()).next_back() == Some(key)
                || needed.contains(&key.public_key().fingerprint())
        });
    }
}
