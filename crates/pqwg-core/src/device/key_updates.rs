//! What a change of keys asks of the caller, who has the disk.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Device, Tables, locked::LockedPeer};
use crate::control::enrolment::Enrolment;
use crate::control::{Input, Request};
use crate::{Event, Fingerprint, Now, Output, PeerKeys, Refusal, Suite};

/// Something to store, from [`Device::key_updates`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyUpdate {
    /// A session has moved the link to these keys. They are in force, but a restart would bring the
    /// old ones back. Store them, and only then apply
    /// [`Change::set_peer_keys`](crate::Change::set_peer_keys). Until then, each rekey reports them again.
    #[non_exhaustive]
    Confirmed {
        /// The peer's name until then.
        peer: Fingerprint,
        /// All its keys.
        keys: PeerKeys,
    },
    /// The peer has proved a new key. Store these so that they outlast a crash, and only then apply
    /// [`Change::set_peer_keys`](crate::Change::set_peer_keys). Or else refuse.
    #[non_exhaustive]
    Proposed {
        /// The peer's name until then.
        peer: Fingerprint,
        /// All its keys.
        keys: PeerKeys,
    },
    /// The peer offers a suite in which we have no key. Make one, store it, and only then apply
    /// [`Change::set_private_key`](crate::Change::set_private_key). Or else refuse.
    #[non_exhaustive]
    KeyWanted {
        /// Who asks. Other peers may ask for the same suite, and one key serves them all.
        peer: Fingerprint,
        /// Never one with Classic McEliece.
        suite: Suite,
    },
}

impl Device {
    /// Takes what waits to be stored, with at most one update for each peer.
    ///
    /// Apply or [refuse](Self::refuse_key_update) all of them before you call again. Updates
    /// collect meanwhile, so a large hub can write them in batches. No proposed key is ours, or
    /// another peer's.
    ///
    /// ```
    /// use pqwg_core::{Change, Device, KeyUpdate, Now, Output, Refusal};
    ///
    /// fn save(device: &Device, store: impl Fn(&KeyUpdate) -> bool, now: Now, out: &mut Output) {
    ///     for update in device.key_updates(now, out) {
    ///         let is_stored = store(&update);
    ///         match update {
    ///             KeyUpdate::Confirmed { peer, keys, .. } | KeyUpdate::Proposed { peer, keys, .. }
    ///                 if is_stored =>
    ///             {
    ///                 device.apply(Change::new().set_peer_keys(peer, keys), now, out).unwrap();
    ///             }
    ///             KeyUpdate::Proposed { peer, .. } | KeyUpdate::KeyWanted { peer, .. } => {
    ///                 device.refuse_key_update(peer, Refusal::NotStored, now, out);
    ///             }
    ///             _ => {}
    ///         }
    ///     }
    /// }
    /// ```
    pub fn key_updates(&self, now: Now, out: &mut Output) -> Vec<KeyUpdate> {
        let tables = self.tables.read();
        let (peers, mut claimed) = (std::mem::take(&mut *self.unsaved.lock()), HashSet::new());
        let take = |peer| self.lock(&peer, now, out).take_update(&tables, &mut claimed);
        peers.into_values().filter_map(take).collect()
    }

    /// Turns down a peer's [`KeyUpdate::Proposed`] or [`KeyUpdate::KeyWanted`], and tells it why.
    pub fn refuse_key_update(&self, peer: Fingerprint, why: Refusal, now: Now, out: &mut Output) {
        let holder = self.tables.read().holder_of(peer).cloned();
        if let Some(peer) = holder {
            self.lock(&peer, now, out).give_input(Input::NotGranted(why));
        }
    }
}

impl LockedPeer<'_> {
    /// Tells the caller, if there is something to store.
    pub fn note_unsaved(&mut self) {
        let state = &self.state;
        let has_request = state.channel.as_ref().is_some_and(|it| it.request.is_some());
        if (has_request || state.confirmed.is_some() && state.keys_in_force() != state.keys)
            && self.device.unsaved.lock().insert(self.peer.serial, self.peer.clone()).is_none()
        {
            self.out.report(Event::KeyUpdateWaiting { peer: state.fingerprint() });
        }
    }

    /// `claimed` has the keys that other peers propose in the same batch.
    fn take_update(
        &mut self,
        tables: &Tables,
        claimed: &mut HashSet<Fingerprint>,
    ) -> Option<KeyUpdate> {
        let (peer, keys) = (self.state.fingerprint(), self.state.keys_in_force()?);
        if self.state.keys.as_ref() != Some(&keys) {
            return Some(KeyUpdate::Confirmed { peer, keys });
        }
        let request = self.state.channel.as_mut()?.request.take()?;
        if let Some(Enrolment::Guest(terms)) = self.state.enrolment.as_deref()
            && terms.keys.is_some()
        {
            return None;
        }
        if let Request::MakeKey(suite) = request {
            let is_lacking = tables.keyring.in_suite(suite).next().is_none();
            return is_lacking.then_some(KeyUpdate::KeyWanted { peer, suite });
        }

        let keys = request.applied_to(&keys, &tables.keyring.public)?;
        if let Request::StoreNext(pair) | Request::Bind(pair) = request {
            let key = pair.theirs.fingerprint();
            let is_its_own = |holder| Arc::ptr_eq(holder, self.peer) && !self.state.is_guest();
            if tables.keyring.get(key).is_some()
                || !tables.holder_of(key).is_none_or(is_its_own)
                || !claimed.insert(key)
            {
                self.give_input(Input::NotGranted(Refusal::KeyInUse));
                return None;
            }
        }
        Some(KeyUpdate::Proposed { peer, keys })
    }
}
