//! What each of our sids names, and the table of answered InitHellos.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use crate::Suite;
use crate::admission::Bill;
use crate::cookie::CookieKey;
use crate::crypto::Secret;
use crate::crypto::symmetric::{Hash, Mac};
use crate::handshake::{Outcome, Role};
use crate::limits::REJECT_AFTER_TIME;
use crate::peer::{PairingId, Peer};
use crate::session::Session;
use crate::time::{Moment, Timestamp};
use crate::wire::Sid;

const MAX_ANSWERED: usize = 65_536;
/// A suffix leaves 256 sids, and some must stay free.
const MAX_ANSWERED_WITH_SUFFIX: usize = 128;

/// An InitHello that we answered. It has changed nothing about its peer, and may never.
pub struct Answered {
    pub peer: Arc<Peer>,
    pub epoch: u64,
    pub pairing: PairingId,
    pub suite: Suite,
    pub sid_i: Sid,
    pub sid_r: Sid,
    pub sent: Moment,
    pub timestamp: Timestamp,
    pub transcript_hash: Hash,
    pub outcome: Outcome,
    pub mac_key: Secret,
    pub our_id_is_greater: bool,
    pub bill: Bill,
    /// In `wireguard`, the initiator may answer our RespHello with a cookie reply.
    pub cookie_reply: Option<(CookieKey, Mac)>,
}

impl Answered {
    pub fn session(&self) -> Arc<Session> {
        Arc::new(Session::new(
            &self.outcome,
            (Role::Responder, self.pairing),
            self.sid_r,
            self.sid_i,
            self.sent,
        ))
    }
}

#[derive(Clone)]
pub enum Slot {
    Attempt(Arc<Peer>),
    Answered(Arc<Answered>),
    Session(Arc<Peer>, Arc<Session>),
}

#[derive(Default)]
pub struct SessionIndex {
    slots: HashMap<Sid, Slot>,
    answered_by_age: BTreeSet<(Moment, Sid)>,
    answered_transcripts: HashSet<Hash>,
    /// If set, the last three bytes of every sid, by which BoringTun's users find a tunnel.
    pub sid_suffix: Option<[u8; 3]>,
}

impl SessionIndex {
    pub fn get(&self, sid: Sid) -> Option<Slot> {
        self.slots.get(&sid).cloned()
    }

    pub fn unused_sid(&self, mut draw: impl FnMut() -> Sid) -> Sid {
        loop {
            let mut sid = draw();
            if let Some(suffix) = &self.sid_suffix {
                sid[1..].copy_from_slice(suffix);
            }
            if !self.slots.contains_key(&sid) {
                return sid;
            }
        }
    }

    pub fn has_answered(&self, transcript_hash: &Hash) -> bool {
        self.answered_transcripts.contains(transcript_hash)
    }

    /// Replaces whatever `sid` named.
    pub fn insert(&mut self, sid: Sid, slot: Slot) {
        self.remove(sid);
        if let Slot::Answered(answered) = &slot {
            let limit =
                if self.sid_suffix.is_some() { MAX_ANSWERED_WITH_SUFFIX } else { MAX_ANSWERED };
            if self.answered_by_age.len() >= limit {
                self.remove_oldest_answered();
            }
            self.answered_by_age.insert((answered.sent, sid));
            self.answered_transcripts.insert(answered.transcript_hash);
        }
        self.slots.insert(sid, slot);
    }

    pub fn remove(&mut self, sid: Sid) {
        if let Some(Slot::Answered(answered)) = self.slots.remove(&sid) {
            self.answered_by_age.remove(&(answered.sent, sid));
            self.answered_transcripts.remove(&answered.transcript_hash);
        }
    }

    /// Removes `sid` only if it names an unconfirmed handshake with `peer`: it may have expired,
    /// and been drawn again.
    pub fn remove_answered(&mut self, sid: Sid, peer: &Arc<Peer>) {
        if matches!(self.slots.get(&sid), Some(Slot::Answered(answered)) if Arc::ptr_eq(&answered.peer, peer))
        {
            self.remove(sid);
        }
    }

    pub fn expire(&mut self, now: Moment) {
        while self.deadline().is_some_and(|expires| expires <= now) {
            self.remove_oldest_answered();
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        Some(self.answered_by_age.first()?.0 + REJECT_AFTER_TIME)
    }

    fn remove_oldest_answered(&mut self) {
        if let Some(&(_, sid)) = self.answered_by_age.first() {
            self.remove(sid);
        }
    }
}
