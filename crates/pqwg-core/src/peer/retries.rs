//! Our attempts to reach a peer, from the first InitHello to success or giving up.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Pairing, PairingId};
use crate::admission::Assembly;
use crate::cookie::CookieKey;
use crate::crypto::Secret;
use crate::handshake::Initiator;
use crate::limits::{EARLY_RETRIES, NEXT_PAIR_AFTER, REKEY_TIMEOUT};
use crate::time::{Moment, earliest};
use crate::wire::{Part, Sid};
use crate::{Path, Suite};

/// A complete RespHello.
pub struct Reply {
    pub body: Vec<u8>,
    pub sid_r: Sid,
    pub path: Path,
    pub received: Moment,
}

/// One InitHello that can still be answered.
pub struct Attempt {
    pub pairing: PairingId,
    pub suite: Suite,
    pub sid: Sid,
    /// Where it was sent.
    pub path: Path,
    /// Kept, because a cookie reply asks for them again.
    pub datagrams: Vec<u8>,
    pub resent_with_cookie: bool,
    /// From elsewhere, and from the address that we dialled.
    pub has_reply: [bool; 2],
    pub cookie_key: CookieKey,
    /// Boxed, so that moves within `attempts` leave no copy.
    pub mac_key: Box<Secret>,
    /// The RespHellos of which some datagrams have come, by `sid_r`.
    pub resp_hellos: Vec<(Sid, Assembly)>,
    /// In `wireguard`, those that came while another, which may be forged, was being read.
    pub unread: VecDeque<Reply>,
    /// `None` while a RespHello is being read.
    pub initiator: Option<Box<Initiator>>,
}

impl Attempt {
    /// Returns the body of the RespHello that `part` completes.
    pub fn collect(&mut self, sid_r: Sid, part: &Part) -> Option<Vec<u8>> {
        /// A responder answers twice only if it restarted, or forgot the first answer.
        const MAX_RESP_HELLOS: usize = 4;
        if self.resp_hellos.iter().all(|(sid, _)| *sid != sid_r) {
            if self.resp_hellos.len() == MAX_RESP_HELLOS {
                self.resp_hellos.remove(0);
            }
            self.resp_hellos.push((sid_r, Assembly::default()));
        }
        self.resp_hellos.iter_mut().find(|(sid, _)| *sid == sid_r)?.1.add(part)
    }
}

/// When the next InitHello is made.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Next {
    #[default]
    Never,
    At(Moment),
    /// As soon as `run_handshake` gets to it.
    Queued,
    /// At its turn in the background line.
    Background,
}

#[derive(Default)]
pub struct Retries {
    pub next: Next,
    /// When the attempts are erased. `None` if no handshake is in progress.
    pub ends: Option<Moment>,
    /// Counts the turns of pairings. In each, one InitHello goes to each path that is tried.
    pub tries: usize,
    /// The pairing whose turn it is, and how long that waits after its last InitHello.
    pub turn: (Option<PairingId>, Duration),
    /// The paths that are left in this turn.
    pub untried: VecDeque<Path>,
    /// These attempts only look for a better endpoint, once. The link does not depend on them.
    pub is_trial: bool,
    /// The sessions that this trial has made.
    pub candidates: Vec<Sid>,
    /// The latest try sent an InitHello.
    pub awaits_reply: bool,
    /// Oldest first.
    pub attempts: Vec<Attempt>,
    /// Outlives the retries, so that `wireguard` can keep its InitHellos apart.
    pub last_sent: Option<Moment>,
    /// Every retry went unanswered, and the peer has been silent since.
    pub gave_up: bool,
    /// The background line holds this peer. That can outlast the retries.
    pub is_in_line: bool,
}

impl Retries {
    pub fn is_retrying(&self) -> bool {
        self.next != Next::Never && !self.is_trial
    }

    pub fn attempt(&mut self, sid: Sid) -> Option<&mut Attempt> {
        self.attempts.iter_mut().find(|attempt| attempt.sid == sid)
    }

    /// Returns the attempt of the same pairing that `attempt` pushes out.
    pub fn add(&mut self, attempt: Attempt, endpoints: usize) -> Option<Attempt> {
        let answerable = if attempt.suite.is_post_quantum() { 4 * endpoints.max(1) } else { 1 };
        let is_alike = |other: &Attempt| other.pairing == attempt.pairing;
        let is_full = self.attempts.iter().filter(|other| is_alike(other)).count() >= answerable;
        let oldest = self.attempts.iter().position(is_alike).filter(|_| is_full);
        let oldest = oldest.map(|place| self.attempts.remove(place));
        self.attempts.push(attempt);
        oldest
    }

    /// How often every pairing has had its turn.
    pub fn rounds(&self, pairings: &[Pairing]) -> usize {
        self.tries / pairings.len().max(1)
    }

    pub fn begin_turn(&mut self, pairings: &[Pairing], paths: Vec<Path>) {
        let (round, pairing) =
            (self.rounds(pairings), pairings.get(self.tries % pairings.len().max(1)));
        self.tries += 1;
        let is_early = pairings.iter().all(|pairing| pairing.suite().is_post_quantum());
        let patience = match EARLY_RETRIES.get(round) {
            _ if !self.has_tried_all(pairings) => NEXT_PAIR_AFTER,
            Some(&early) if is_early && pairing.is_some() => early,
            _ => REKEY_TIMEOUT,
        };
        self.turn = (pairing.map(|pairing| pairing.id), patience);
        self.untried = paths.into();
    }

    /// Whether the latest turn ends a round.
    pub fn has_tried_all(&self, pairings: &[Pairing]) -> bool {
        self.tries.is_multiple_of(pairings.len().max(1))
    }

    pub fn went_unanswered(&self) -> bool {
        self.gave_up || self.tries > 0
    }

    /// Ends the retries, and returns their attempts.
    pub fn end(&mut self) -> Vec<Attempt> {
        (self.next, self.ends, self.awaits_reply) = (Next::Never, None, false);
        self.untried = VecDeque::new();
        (self.is_trial, self.candidates) = (false, Vec::new());
        std::mem::take(&mut self.attempts)
    }

    pub fn deadline(&self) -> Option<Moment> {
        match self.next {
            Next::At(retry) => earliest([Some(retry), self.ends]),
            Next::Never | Next::Queued => self.ends,
            // However long the line is, the peer gets its turn.
            Next::Background => None,
        }
    }
}
