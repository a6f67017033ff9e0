//! Storing what changes of keys ask for, in batches, before the core may go on with it.

use std::collections::HashSet;
use std::mem;
use std::time::Duration;

use pqwg_core::{Device, Fingerprint, KeyChange, KeyUpdate, PrivateKey, Refusal, Suite};

use super::{Calls, Runtime, Throttle};
use crate::config::key_edits::{Conflict, KeyEdits, PeerChange, PeerEdit};
use crate::status::describe_key_change;
use crate::sys::clock;

/// The pause after a rewrite of the file is this long, and several times what the rewrite took. So
/// a fleet moves in a few rewrites, and no peer can keep the disk busy.
const PAUSE: Duration = Duration::from_millis(400);
const PAUSE_PER_TIME_TAKEN: u32 = 4;

#[derive(Default)]
pub(super) struct KeyWrites {
    pub throttle: Throttle,
    /// Invited peers that have connected.
    arrived: HashSet<Fingerprint>,
    /// Why the last write failed, so that the log says it once.
    failure: Option<String>,
}

/// What one round stores.
#[derive(Default)]
struct Batch {
    for_file: KeyEdits,
    /// Promotions while `KeyUpdates` is off.
    for_state: Vec<PeerEdit>,
    /// The peers that wait for an edit of theirs, or for a key in a suite.
    proposers: HashSet<Fingerprint>,
    askers: Vec<(Fingerprint, Suite)>,
}

impl Runtime {
    /// Ends the invitation of a peer that has connected, and notes which of our keys it uses.
    pub(super) fn note_keys_in_use(&mut self, peer: Fingerprint) {
        if self
            .control
            .peer(peer)
            .and_then(|it| it.invitation.as_ref())
            .is_some_and(|it| !it.is_used)
        {
            self.key_writes.arrived.insert(peer);
            self.key_writes.throttle.is_wanted = true;
        }
        if !self.control.interface().old_private_keys.is_empty()
            && let Some(own) = self.device.peer(peer, clock::now()).and_then(|it| it.own_key_in_use)
        {
            self.state_file.note_own_key(peer, own);
        }
    }

    pub(super) fn log_refusal(&self, peer: Fingerprint, how: KeyChange) {
        tracing::warn!(
            peer = self.log_name(peer),
            "no change of keys: {}",
            describe_key_change(how)
        );
    }

    pub(super) fn store_keys(&mut self) {
        let started = clock::monotonic();
        let Batch { for_file: mut edits, for_state, proposers, askers } = self.collect_batch();
        let outcomes = self.write(&edits);

        let of_peers = outcomes.iter().skip(edits.new_keys.len());
        for (PeerEdit { peer, .. }, conflict) in edits.peers.iter().zip(of_peers) {
            let Err(conflict) = conflict else { continue };
            if self.key_writes.failure.is_none() {
                self.log_conflict(*peer, *conflict);
            }
            if proposers.contains(peer) {
                let is_in_use = *conflict == Conflict::KeyInUse;
                self.refuse(*peer, if is_in_use { Refusal::KeyInUse } else { Refusal::NotStored });
            }
        }
        edits.retain_made(&outcomes);
        for (peer, suite) in askers {
            match edits.new_keys.iter().find(|key| key.suite() == suite) {
                Some(_) => tracing::info!(
                    peer = self.log_name(peer),
                    "made the {suite} key that it asked for"
                ),
                None => self.refuse(peer, Refusal::NotStored),
            }
        }

        edits.peers.extend(for_state);
        if !(edits.peers.is_empty() && edits.new_keys.is_empty()) {
            edits.peers.iter().for_each(|edit| self.log_edit(edit));
            self.commit(self.control.plan_key_edits(edits));
        }
        let now = clock::monotonic();
        self.key_writes.throttle.not_before = now + PAUSE + (now - started) * PAUSE_PER_TIME_TAKEN;
    }

    fn collect_batch(&mut self) -> Batch {
        let mut batch = Batch::default();
        for update in self.drive(Device::key_updates) {
            let (peer, keys, is_proposed) = match update {
                KeyUpdate::Confirmed { peer, keys, .. } => (peer, keys, false),
                KeyUpdate::Proposed { peer, keys, .. } => (peer, keys, true),
                KeyUpdate::KeyWanted { peer, suite, .. } => {
                    batch.askers.push((peer, suite));
                    if batch.for_file.new_keys.iter().map(PrivateKey::suite).all(|it| it != suite) {
                        batch.for_file.new_keys.extend(crate::generate_key(suite).ok());
                    }
                    continue;
                }
                _ => continue,
            };
            let is_renamed = keys.next_key.as_ref().is_some_and(|next| *next != keys.key);
            if is_proposed && is_renamed && self.control.has_preshared_key_from_wg(peer) {
                self.log_conflict(peer, Conflict::NamedElsewhere);
                self.refuse(peer, Refusal::NotStored);
                continue;
            }
            let former_next =
                self.control.peer(peer).and_then(|it| Some(it.next_key.as_ref()?.fingerprint()));
            let edit = PeerEdit { peer, change: PeerChange::Keys(keys, former_next) };
            batch.proposers.extend(is_proposed.then_some(peer));
            if is_proposed || self.control.interface().key_updates {
                batch.for_file.peers.push(edit);
            } else {
                batch.for_state.push(edit);
            }
        }
        // A peer has one edit in a batch. Its next session brings it up again.
        let mut arrived = mem::take(&mut self.key_writes.arrived);
        batch
            .for_file
            .peers
            .iter()
            .chain(&batch.for_state)
            .for_each(|it| _ = arrived.remove(&it.peer));
        let ends =
            arrived.into_iter().map(|peer| PeerEdit { peer, change: PeerChange::EndInvitation });
        batch.for_file.peers.extend(ends);
        batch
    }

    fn write(&mut self, edits: &KeyEdits) -> Vec<Result<(), Conflict>> {
        let count = edits.new_keys.len() + edits.peers.len();
        if count == 0 {
            return Vec::new();
        }
        let written = self.wait_for(Calls::Wait, |it| it.store_keys(edits)).flatten();
        let failure = written.as_ref().err().map(ToString::to_string);
        if let Some(why) = failure.as_ref().filter(|_| failure != self.key_writes.failure) {
            tracing::error!("cannot store a change of keys: {why}");
        }
        if failure.is_none() {
            tracing::debug!("rewrote the configuration with {count} changes of keys");
        }
        self.key_writes.failure = failure;
        written.unwrap_or_else(|_| vec![Err(Conflict::FileDiffers); count])
    }

    fn refuse(&self, peer: Fingerprint, why: Refusal) {
        self.drive(|device, now, out| device.refuse_key_update(peer, why, now, out));
    }

    fn log_conflict(&self, peer: Fingerprint, conflict: Conflict) {
        tracing::warn!(peer = self.log_name(peer), "its keys were not stored: {conflict}");
    }

    fn log_edit(&self, PeerEdit { peer, change }: &PeerEdit) {
        let (PeerChange::Keys(keys, _), Some(old)) = (change, self.control.peer(*peer)) else {
            return;
        };
        let (name, suite, key) = (self.log_name(*peer), keys.key.suite(), keys.key.fingerprint());
        if old.open_invitation().is_some() {
            tracing::info!(peer = name, %suite, %key, "has taken up its invitation");
        } else if keys.next_key.is_some() && keys.next_key != old.next_key {
            tracing::debug!(peer = name, "stored the next pair of keys");
        } else {
            let own_key = keys.own_key.map(tracing::field::display);
            tracing::info!(peer = name, %suite, %key, own_key, "the link's keys have changed");
        }
    }
}
