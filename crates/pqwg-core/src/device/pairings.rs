//! Keeps a peer's pairings in step with its keys and ours, and promotes a pair that is confirmed.

use std::sync::Arc;

use super::locked::LockedPeer;
use crate::DropCause;
use crate::peer::{Pairing, PairingId, Timers};
use crate::peer_keys::PairName;
use crate::session::Session;
use crate::session_index::Answered;
use crate::time::Timestamp;

impl LockedPeer<'_> {
    /// Follows a change of the configuration. The sessions go on if the last one's pair still holds.
    pub fn follow_keys(&mut self) {
        let before = self.state.pairing_ids();
        self.list_pairings();

        let state = &mut *self.state;
        let is_closed = state.disabled
            || state.keys.is_none()
            || state.guest_key() == Some(state.fingerprint());
        let is_listed = |id: &PairingId| state.pairings.iter().any(|pairing| pairing.id == *id);
        let is_cut = match state.sessions.last() {
            Some(last) => !is_listed(&last.pairing),
            None => !before.iter().any(is_listed) && before.len() + state.pairings.len() > 0,
        };
        let has_newer = state.pairings.first().is_some_and(|first| !before.contains(&first.id));

        if std::mem::replace(&mut state.is_closed, is_closed) != is_closed {
            self.drop_held();
            self.start_over();
        } else if is_cut {
            self.start_over();
        } else if has_newer && self.is_moved_by_hand() {
            self.restart_handshake();
        } else if has_newer {
            self.restart_pending_handshake();
        }
    }

    /// Whether only a handshake of ours would bring the newest pair into use before the next rekey.
    fn is_moved_by_hand(&self) -> bool {
        let (state, keyring) = (&self.state, &self.state.keyring);
        let by_hand = state.keys.as_ref().is_some_and(|keys| keys.given_by_hand().is_some());
        state.has_fixed_endpoint
            && state.is_connected(self.now)
            && (by_hand || !keyring.policy.key_updates)
    }

    /// A session of `pairing` has been confirmed.
    pub fn promote(&mut self, pairing: PairingId) {
        let Some(pair) = self.state.pairing(pairing).map(|pairing| pairing.name()) else { return };
        let state = &mut *self.state;
        let current = state.keys.as_ref().and_then(|keys| keys.current(&state.keyring.public));
        let is_another = current.map(PairName::of) != Some(pair) && !state.is_guest();
        state.confirmed = is_another.then(|| Box::new(pair));
        if is_another {
            let mut before = state.pairing_ids();
            self.list_pairings();
            before.retain(|&id| self.state.pairing(id).is_none());
            if !before.is_empty() {
                self.state.promoted_away = before.into();
            }
            self.note_unsaved();
        }
    }

    /// Takes a session of a pair that was promoted away while its handshake was under way. The peer
    /// may send on it until it learns of the promotion, so it receives, but we never send on it.
    pub fn confirm_late(
        &mut self,
        answered: &Answered,
        session: Arc<Session>,
    ) -> Result<Arc<Session>, DropCause> {
        let state = &self.state;
        if state.epoch != answered.epoch
            || state.sessions.is_empty()
            || !state.promoted_away.contains(&answered.pairing)
        {
            return Err(DropCause::WrongKeyPair);
        }
        self.add_session(session.clone(), 1);
        Ok(session)
    }

    fn list_pairings(&mut self) {
        let state = &mut *self.state;
        // Once it is stored or taken back, it must not outvote the owner's later changes.
        if let Some((pair, keys)) = state.confirmed.as_deref().zip(state.keys.as_ref())
            && (keys.current(&state.keyring.public).map(PairName::of) == Some(*pair)
                || keys
                    .next_key
                    .iter()
                    .chain([&keys.key])
                    .all(|it| it.fingerprint() != pair.theirs))
        {
            state.confirmed = None;
        }
        let (keys, keyring) = (state.keys_in_force(), state.keyring.clone());
        let pairs = keys.as_ref().map(|keys| keys.pairs(&keyring.public)).unwrap_or_default();

        let mut old = std::mem::replace(&mut state.pairings, Vec::with_capacity(pairs.len()));
        let (name, mut inherited) = (state.fingerprint(), Timestamp::default());
        if !old.iter().any(|old| pairs.iter().any(|&pair| PairName::of(pair) == old.name())) {
            let of_its_key = old.iter().filter(|old| old.remote.fingerprint() == name);
            inherited =
                of_its_key.map(|old| old.last_timestamp).fold(state.last_timestamp, Ord::max);
            state.last_timestamp = inherited;
        }
        for (own, theirs) in pairs {
            let Some(local) = keyring.get(own.fingerprint()).cloned() else { continue };
            let remote = theirs.clone();
            let same = old.iter_mut().find(|old| old.name() == PairName::of((own, theirs)));
            state.pairings.push(match same {
                // Cloned and not moved, so that the old place is wiped.
                Some(old) => Pairing {
                    local,
                    remote,
                    static_dh: old.static_dh.clone(),
                    spare: old.spare.take(),
                    ..*old
                },
                None => {
                    state.pairings_made = state.pairings_made.wrapping_add(1);
                    let (static_dh, spare, answered) = Default::default();
                    let id = state.pairings_made;
                    let last_timestamp =
                        if remote.fingerprint() == name { inherited } else { Timestamp::default() };
                    Pairing { id, local, remote, static_dh, spare, last_timestamp, answered }
                }
            });
        }
        for gone in old.iter().filter(|old| state.pairings.iter().all(|it| it.remote != old.remote))
        {
            self.device.work.lock().keys.forget(gone.suite(), gone.remote.fingerprint());
        }
    }

    /// Ends its sessions, and calls again if it was being called or is to be kept alive.
    fn start_over(&mut self) {
        self.erase_sessions_unless(|_| false);
        let was_retrying = self.void_handshakes();
        let state = &mut *self.state;
        for pairing in &mut state.pairings {
            (pairing.static_dh, pairing.spare) = (None, None);
        }
        (state.timers, state.failure) = (Timers::default(), None);
        state.unconfirmed = None;
        if !state.is_closed && (was_retrying || state.persistent_keepalive.is_some()) {
            self.anything_sent();
            self.restart_handshake();
        }
    }

    /// No handshake that has begun, in either role, will make a session. True if we were calling.
    pub fn void_handshakes(&mut self) -> bool {
        let was_retrying = self.state.retries.is_retrying();
        self.end_retries();
        for sid in self.state.pairings.iter_mut().filter_map(|pairing| pairing.answered.take()) {
            self.device.session_index.write().remove_answered(sid, self.peer);
        }
        self.state.epoch += 1;
        was_retrying
    }
}
