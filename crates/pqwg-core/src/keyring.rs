//! Our private keys, and what we do about changing keys.

use std::sync::Arc;

use crate::change::Step;
use crate::cookie::CookieKey;
use crate::keys::Identity;
use crate::suite::SUITE_COUNT;
use crate::{ConfigError, Fingerprint, PrivateKey, PublicKey, Suite, wire};

/// One of our private keys, with the values that guard datagrams sent to it.
pub struct LocalKey {
    pub private: PrivateKey,
    pub mac1_key: [u8; 32],
    pub cookie_key: CookieKey,
}

impl LocalKey {
    fn new(private: PrivateKey) -> LocalKey {
        let id = *private.identity().public.id();
        LocalKey { private, mac1_key: wire::mac1_key(&id), cookie_key: CookieKey::new(&id) }
    }

    pub fn identity(&self) -> &Identity {
        self.private.identity()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.identity().public.fingerprint()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    pub key_updates: bool,
    pub upgrade_to: Option<Suite>,
}

/// It is replaced as a whole, so a peer or a handshake can keep the one that it began with.
#[derive(Default)]
pub struct Keyring {
    pub current: [Option<PrivateKey>; SUITE_COUNT],
    old: Vec<PrivateKey>,
    pub policy: Policy,
    /// All keys, each once and the oldest first,
    pub local: Vec<Arc<LocalKey>>,
    /// and their public keys in the same order.
    pub public: Vec<PublicKey>,
}

impl Keyring {
    /// The keyrings that `steps` lead through, without this one.
    pub fn after(&self, steps: &[Step]) -> Result<Vec<Keyring>, ConfigError> {
        let (mut current, mut old, mut policy) = (self.current.clone(), &self.old, self.policy);
        // A key that is taken away and given back in one change still loses its sessions.
        let mut throughout = self.current.clone();
        for step in steps {
            match step {
                Step::SetPrivateKey(key) => {
                    throughout[key.suite() as usize].take_if(|kept| kept != key);
                    current[key.suite() as usize] = Some(key.clone());
                }
                Step::RemovePrivateKey(suite) => {
                    (throughout[*suite as usize], current[*suite as usize]) = (None, None);
                }
                Step::SetOldPrivateKeys(keys) => old = keys,
                Step::SetKeyUpdates(on) => policy.key_updates = *on,
                Step::SetUpgrade(suite) => policy.upgrade_to = *suite,
                _ => {}
            }
        }
        let comes_back = |suite: usize| {
            throughout[suite] != current[suite] && current[suite] == self.current[suite]
        };
        let mut keyrings = Vec::new();
        if (0..SUITE_COUNT).any(comes_back) {
            keyrings.push(Keyring::new(throughout, old, policy)?);
        }
        if !keyrings.is_empty()
            || (&current, old, policy) != (&self.current, &self.old, self.policy)
        {
            keyrings.push(Keyring::new(current, old, policy)?);
        }
        Ok(keyrings)
    }

    fn new(
        current: [Option<PrivateKey>; SUITE_COUNT],
        old: &[PrivateKey],
        policy: Policy,
    ) -> Result<Keyring, ConfigError> {
        let (mut local, mut public) = (Vec::new(), Vec::<PublicKey>::new());
        for key in old.iter().chain(current.iter().flatten()).rev() {
            if public.contains(&key.public_key()) {
                continue;
            }
            let in_suite = public.iter().filter(|other| other.suite() == key.suite());
            if in_suite.count() == PrivateKey::MAX_PER_SUITE {
                return Err(ConfigError::TooManyKeys(key.suite()));
            }
            local.insert(0, Arc::new(LocalKey::new(key.clone())));
            public.insert(0, key.public_key());
        }
        Ok(Keyring { current, old: old.to_vec(), policy, local, public })
    }

    pub fn get(&self, key: Fingerprint) -> Option<&Arc<LocalKey>> {
        self.local.iter().find(|local| local.fingerprint() == key)
    }

    /// The newest first.
    pub fn in_suite(&self, suite: Suite) -> impl Iterator<Item = &Arc<LocalKey>> {
        self.local.iter().rev().filter(move |local| local.private.suite() == suite)
    }
}
