//! The initiator's behaviour: when to start a handshake, how to retry, and what to do with an answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::inputs::Credentials;
use super::work::Job;
use super::{Device, locked::LockedPeer};
use crate::handshake::{InitHello, Initiator, Refused, Remote, Role};
use crate::keyring::LocalKey;
use crate::limits::{MAX_JITTER_MILLIS, REKEY_AFTER_TIME, REKEY_ATTEMPT_TIME, REKEY_TIMEOUT};
use crate::peer::{Attempt, InitConfResends, Next, PairingId, Peer, Reply};
use crate::session::Session;
use crate::session_index::Slot;
use crate::time::Moment;
use crate::wire::{self, CookieReply, Hello, Macs, Part, Sid};
use crate::{DropCause, Event, Failure, Now, Outcome, Output, Path, Suite};

const MAX_UNREAD_REPLIES: usize = 16;

/// A complete RespHello, with the state that it answers.
pub(super) struct Answer {
    local: Arc<LocalKey>,
    initiator: Box<Initiator>,
    sid_i: Sid,
    reply: Reply,
}

impl Device {
    /// Makes and sends one InitHello.
    pub(super) fn initiate(&self, peer: &Arc<Peer>, now: Now, out: &mut Output) {
        let Some((pairing, path)) = self.lock(peer, now, out).begin_try() else { return };
        let started = self.credentials(peer, pairing, || {}).and_then(|credentials| {
            let remote = self.remote(&credentials.key, || {})?;
            let timestamp = self.stamper.lock().next(now.wall);
            let coins = &mut self.coins(&[&remote.id, &timestamp.0]);
            let ephemeral = self.ephemeral(&credentials.key, coins, now);
            let to_responder = self.encapsulation((peer, &credentials, &remote), coins, now);
            let pair = credentials.pair(&remote);
            Ok((Initiator::start(&pair, ephemeral, to_responder, timestamp)?, credentials, remote))
        });

        let mut locked = self.lock(peer, now, out);
        match started {
            Ok(((initiator, hello), credentials, remote)) => {
                if credentials.pairing_in(&mut locked.state).is_some()
                    && locked.state.retries.ends.is_some()
                {
                    locked.send_init_hello((initiator, hello), path, &credentials, &remote);
                }
            }
            // The keys changed while this try was being made.
            Err(DropCause::WrongKeyPair) => {}
            Err(cause) => {
                self.counters.dropped(cause, 1);
                locked.report_failure(Failure::KeyUnavailable);
            }
        }
    }

    /// Reads one RespHello.
    pub(super) fn finish(&self, peer: &Arc<Peer>, answer: Answer, now: Now, out: &mut Output) {
        let Answer { local, initiator, sid_i, reply } = answer;
        let Reply { body, sid_r, path, received } = reply;
        let result = initiator.finish(local.identity(), &body);

        let mut locked = self.lock(peer, now, out);
        // Success, giving up and a change of keys all erase the attempt.
        let Some(attempt) = locked.state.retries.attempt(sid_i) else { return };
        let (pairing, suite) = (attempt.pairing, attempt.suite);
        match result {
            Ok(keys) => {
                let init_conf = keys
                    .confirmation
                    .and_then(|tag| wire::init_conf(suite, sid_i, sid_r, &tag, &attempt.mac_key));
                let session =
                    Session::new(&keys, (Role::Initiator, pairing), sid_i, sid_r, received);
                if locked.state.pairing(pairing).is_some() {
                    locked.succeed(session, suite, init_conf, path);
                }
            }
            Err(Refused { cause, still_waiting }) => {
                attempt.initiator = still_waiting;
                self.refuse(suite, cause);
                locked.note_refusal(cause);
                locked.read_next_reply(sid_i);
            }
        }
    }
}

impl LockedPeer<'_> {
    /// Starts a handshake, unless one is running.
    pub fn request_handshake(&mut self) {
        if self.state.retries.is_retrying() || self.state.is_closed || self.state.is_guest() {
            return;
        }
        let retries = &mut self.state.retries;
        retries.tries = 0;
        retries.untried.clear();
        retries.is_trial = false;
        retries.ends = Some(self.now + REKEY_ATTEMPT_TIME);
        // WireGuard never sends two InitHellos within `REKEY_TIMEOUT`.
        let is_classical =
            self.state.pairings.first().is_some_and(|it| !it.suite().is_post_quantum());
        let spaced = self.state.retries.last_sent.filter(|_| is_classical);
        self.schedule_try(spaced.map_or(self.now, |last| last + REKEY_TIMEOUT));
    }

    /// Data is waiting, so the 90 seconds of retries start anew, and they leave the background.
    pub fn request_handshake_for_data(&mut self) {
        self.request_handshake();
        self.state.retries.ends = Some(self.now + REKEY_ATTEMPT_TIME);
        if self.state.retries.next == Next::Background {
            self.queue_try();
        }
    }

    /// Something has changed that may let a handshake through, so earlier tries do not count.
    pub fn restart_handshake(&mut self) {
        let retries = &mut self.state.retries;
        retries.tries = 0;
        retries.untried.clear();
        if retries.next != Next::Queued || retries.is_trial {
            (retries.next, retries.last_sent, retries.gave_up) = (Next::Never, None, false);
            self.request_handshake();
        }
    }

    fn schedule_try(&mut self, at: Moment) {
        if at > self.now { self.state.retries.next = Next::At(at) } else { self.queue_try() }
    }

    pub fn queue_try(&mut self) {
        let state = &mut *self.state;
        if state.retries.went_unanswered() && state.held.is_empty() && !state.is_connected(self.now)
        {
            state.retries.next = Next::Background;
            if !std::mem::replace(&mut state.retries.is_in_line, true) {
                self.device.queue(Job::Background(self.peer.clone()), self.out);
            }
        } else {
            state.retries.next = Next::Queued;
            self.device.queue(Job::Initiate(self.peer.clone()), self.out);
        }
    }

    /// The peer has come to the head of the background line. True if it still wants its turn.
    pub fn take_background_turn(&mut self) -> bool {
        let retries = &mut self.state.retries;
        retries.is_in_line = false;
        let wanted = retries.next == Next::Background;
        if wanted {
            (retries.next, retries.ends) =
                (Next::Queued, retries.ends.max(Some(self.now + REKEY_TIMEOUT)));
        }
        wanted
    }

    /// Sets the time of the next try. Returns the pairing and path for this one, if it can go ahead.
    fn begin_try(&mut self) -> Option<(PairingId, Path)> {
        if self.state.retries.next != Next::Queued {
            return None;
        }
        let is_classical = self.state.pairings.iter().any(|it| !it.suite().is_post_quantum());
        if self.state.retries.untried.is_empty() {
            let round = self.state.retries.rounds(&self.state.pairings);
            let paths = self.paths_to_try(round, is_classical);
            let state = &mut *self.state;
            state.retries.begin_turn(&state.pairings, paths);
        }
        let retries = &mut self.state.retries;
        let ((pairing, patience), path) = (retries.turn, retries.untried.pop_front());
        if retries.is_trial {
            retries.ends = retries.ends.max(Some(self.now + REKEY_TIMEOUT));
        }
        if !retries.untried.is_empty() {
            self.schedule_try(self.now + self.head_start(is_classical));
        } else if retries.is_trial {
            retries.next = Next::Never;
        } else {
            let jitter = u64::from_le_bytes(*self.device.random()) % (MAX_JITTER_MILLIS + 1);
            self.schedule_try(self.now + patience + Duration::from_millis(jitter));
        }
        match (pairing, path) {
            (None, _) => self.report_failure(Failure::NoPrivateKey),
            (_, None) => self.report_failure(Failure::NoEndpoint),
            _ => {}
        }
        pairing.zip(path)
    }

    fn send_init_hello(
        &mut self,
        (initiator, hello): (Box<Initiator>, InitHello),
        path: Path,
        credentials: &Credentials,
        remote: &Remote,
    ) {
        let suite = credentials.suite();
        let mut index = self.device.session_index.write();
        let sid = self.device.unused_sid(&index);
        index.insert(sid, Slot::Attempt(self.peer.clone()));
        drop(index);

        let mut datagrams = Hello::Init.frame(suite, &[sid], &hello.body, &remote.mac1_key);
        if let Some(cookie) = self.state.fresh_cookie(self.now) {
            wire::set_mac2(&mut datagrams, &cookie);
        }
        self.send_handshake_by(path, &datagrams);
        self.device.counters.handshake(suite, Outcome::Initiated);
        (self.state.retries.last_sent, self.state.retries.awaits_reply) = (Some(self.now), true);

        let attempt = Attempt {
            pairing: credentials.pairing,
            suite,
            sid,
            path,
            datagrams,
            resent_with_cookie: false,
            has_reply: [false; 2],
            cookie_key: remote.cookie_key,
            mac_key: Box::new(hello.mac_key),
            resp_hellos: Vec::new(),
            unread: VecDeque::new(),
            initiator: Some(initiator),
        };
        let endpoints = self.state.endpoints.paths().count();
        if let Some(oldest) = self.state.retries.add(attempt, endpoints) {
            self.device.session_index.write().remove(oldest.sid);
        }
    }

    pub fn receive_resp_hello(
        &mut self,
        sid_i: Sid,
        sid_r: Sid,
        part: &Part,
        path: Path,
    ) -> Result<(), DropCause> {
        let attempt = self.state.retries.attempt(sid_i).ok_or(DropCause::UnknownSession)?;
        let is_from_endpoint = attempt.path.has_endpoint_of(path);
        if part.suite != attempt.suite {
            return Err(DropCause::WrongSuite);
        }
        if !part.macs.has_valid_mac1(&attempt.mac_key) {
            return Err(DropCause::BadMac1);
        }
        if attempt.initiator.is_none() && part.suite.is_post_quantum() {
            return Err(DropCause::Duplicate);
        }
        // In `wireguard`, whoever has seen our InitHello and knows our public key can get this far.
        if attempt.unread.len() == MAX_UNREAD_REPLIES
            || attempt.has_reply[usize::from(is_from_endpoint)]
                && !self.device.work.lock().admit_further_reply(is_from_endpoint, self.now)
        {
            return Err(DropCause::Overloaded);
        }
        if let Some(body) = attempt.collect(sid_r, part) {
            attempt.has_reply[usize::from(is_from_endpoint)] = true;
            attempt.unread.push_back(Reply { body, sid_r, path, received: self.now });
            self.read_next_reply(sid_i);
        }
        Ok(())
    }

    /// Queues the attempt's oldest unread RespHello, unless one is being read or `esk` is spent.
    fn read_next_reply(&mut self, sid_i: Sid) {
        if let Some(pairing) = self.state.retries.attempt(sid_i).map(|attempt| attempt.pairing)
            && let Some(local) = self.state.pairing(pairing).map(|pairing| pairing.local.clone())
            && let Some(attempt) = self.state.retries.attempt(sid_i)
            && let Some(reply) = attempt.unread.pop_front_if(|_| attempt.initiator.is_some())
            && let Some(initiator) = attempt.initiator.take()
        {
            let answer = Answer { local, initiator, sid_i, reply };
            self.device.queue(Job::Finish(self.peer.clone(), Box::new(answer)), self.out);
        }
    }

    pub fn receive_cookie_for_attempt(&mut self, reply: &CookieReply) -> Result<(), DropCause> {
        let has_list = self.state.endpoints.is_list();
        let attempt =
            self.state.retries.attempt(reply.receiver).ok_or(DropCause::UnknownSession)?;
        let mac1 = Macs::of_first(&attempt.datagrams).mac1();
        let cookie = attempt.cookie_key.open(reply, &mac1).ok_or(DropCause::BadHandshake)?;
        // WireGuard keeps the cookie for its next try, but with a list that goes to another host.
        if (attempt.suite.is_post_quantum() || has_list)
            && !std::mem::replace(&mut attempt.resent_with_cookie, true)
        {
            let (mut datagrams, path) = (attempt.datagrams.clone(), attempt.path);
            wire::set_mac2(&mut datagrams, &cookie);
            self.send_handshake_by(path, &datagrams);
        }
        self.state.cookie = Some((cookie, self.now));
        Ok(())
    }

    fn succeed(&mut self, session: Session, suite: Suite, init_conf: Option<Vec<u8>>, path: Path) {
        let sid = session.local_sid;
        // The attempt's sid passes to the session without ever being free.
        self.state.retries.attempts.retain(|attempt| attempt.sid != sid);
        let bytes = Hello::Resp.layout(suite).wire_len();
        if self.needs_proof(path) {
            self.state.rx_bytes += bytes as u64;
            return self.add_candidate(Arc::new(session), path);
        }
        self.end_retries();
        self.heard_handshake(path, bytes, true);
        self.install(Arc::new(session), suite, Some(REKEY_AFTER_TIME));
        self.await_transport();

        if let Some(datagram) = init_conf {
            self.send_handshake(&datagram);
            self.anything_sent();
            let resends =
                InitConfResends { session: sid, datagram, first_sent: self.now, resent: 0 };
            self.state.timers.init_conf = Some(Box::new(resends));
            self.send_held();
        } else if !self.send_held() {
            self.send_keepalive();
        }
    }

    pub fn end_retries(&mut self) {
        for attempt in self.state.retries.end() {
            self.device.session_index.write().remove(attempt.sid);
        }
    }

    pub fn run_retry_timers(&mut self) {
        if self.state.retries.deadline().is_none() {
            return;
        }
        if self.state.retries.ends.is_some_and(|ends| ends <= self.now) {
            if self.state.retries.is_retrying() {
                self.state.retries.gave_up = true;
                self.drop_held();
                self.report(Event::GaveUp { peer: self.state.fingerprint() });
            } else if self.state.retries.is_trial {
                self.report(Event::FailbackFailed { peer: self.state.fingerprint() });
            }
            self.end_retries();
        } else if matches!(self.state.retries.next, Next::At(next) if next <= self.now) {
            let retries = &mut self.state.retries;
            if retries.untried.is_empty() && std::mem::take(&mut retries.awaits_reply) {
                if let Some(latest) = self.state.retries.attempts.last() {
                    self.device.counters.handshake(latest.suite, Outcome::TimedOut);
                }
                // A peer that does not know our newest key yet has not failed. Nor has one that
                // answers probes, and has lost a datagram or two.
                let (retries, pairings) = (&self.state.retries, &self.state.pairings);
                if retries.has_tried_all(pairings) && !self.keeps_to_path(retries.rounds(pairings))
                {
                    self.note_timeout();
                }
                let attempts = self.state.retries.attempts.iter_mut();
                attempts.flat_map(|attempt| &mut attempt.initiator).for_each(|late| late.shrink());
                // The address that we send from may be what stopped working.
                self.state.forget_local_address();
            }
            self.queue_try();
        }
    }
}
