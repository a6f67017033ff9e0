//! The initiator's behaviour: when to call, how to retry, and what to do with an answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::work::Job;
use super::{Device, locked::LockedPeer};
use crate::cookie::CookieKey;
use crate::directory::Slot;
use crate::handshake::{InitHello, Initiator, Refused, Remote, Role};
use crate::limits::{MAX_JITTER_MILLIS, REKEY_AFTER_TIME, REKEY_ATTEMPT_TIME, REKEY_TIMEOUT};
use crate::peer::{Attempt, InitConfResends, LocalKey, Next, Peer, Reply};
use crate::session::Session;
use crate::time::Moment;
use crate::wire::{self, CookieReply, Hello, Macs, Part, Sid};
use crate::{DropCause, Event, Failure, Now, Outcome, Output, Path};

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
        if !self.lock(peer, now, out).begin_try() {
            return;
        }
        let started = self.credentials(peer).and_then(|credentials| {
            let (ephemeral, to_responder) =
                (self.ephemeral(peer.suite), self.encapsulation(peer, &credentials));
            let timestamp = self.stamper.lock().next(now.wall);
            Ok((
                Initiator::start(&credentials.pair(), ephemeral, to_responder, timestamp)?,
                credentials,
            ))
        });

        let mut locked = self.lock(peer, now, out);
        match started {
            Ok(((initiator, hello), credentials)) => {
                if locked.state.epoch == credentials.epoch && locked.state.call.ends.is_some() {
                    locked.send_init_hello(initiator, hello, &credentials.remote);
                }
            }
            Err(cause) => {
                self.tally.dropped(cause, 1);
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
        let Some(attempt) = locked.state.call.attempt(sid_i) else { return };
        match result {
            Ok(keys) => {
                let init_conf = keys.confirmation.and_then(|tag| {
                    wire::init_conf(peer.suite, sid_i, sid_r, &tag, &attempt.mac_key)
                });
                let session = Session::new(&keys, Role::Initiator, sid_i, sid_r, received);
                locked.succeed(session, init_conf, path);
            }
            Err(Refused { cause, still_waiting }) => {
                attempt.initiator = still_waiting;
                self.refuse(peer.suite, cause);
                locked.note_refusal(cause);
                locked.read_next_reply(sid_i);
            }
        }
    }
}

impl LockedPeer<'_> {
    /// Starts a handshake, unless one is running.
    pub fn call(&mut self) {
        if self.state.call.is_retrying() || self.state.key.is_none() {
            return;
        }
        self.state.call.tries = 0;
        self.state.call.ends = Some(self.now + REKEY_ATTEMPT_TIME);
        // WireGuard never sends two InitHellos within `REKEY_TIMEOUT`.
        let spaced = self.state.call.last_sent.filter(|_| !self.peer.suite.is_post_quantum());
        self.schedule_try(spaced.map_or(self.now, |last| last + REKEY_TIMEOUT));
    }

    /// Data is waiting, so the call's 90 seconds start anew and it leaves the background.
    pub fn call_urgently(&mut self) {
        self.call();
        self.state.call.ends = Some(self.now + REKEY_ATTEMPT_TIME);
        if self.state.call.next == Next::Background {
            self.queue_try();
        }
    }

    /// Something has changed that may let a handshake through, so earlier tries do not count.
    pub fn call_afresh(&mut self) {
        let call = &mut self.state.call;
        if call.next != Next::Queued {
            (call.next, call.last_sent, call.gave_up) = (Next::Never, None, false);
            self.call();
        }
    }

    fn schedule_try(&mut self, at: Moment) {
        if at > self.now { self.state.call.next = Next::At(at) } else { self.queue_try() }
    }

    fn queue_try(&mut self) {
        let state = &mut *self.state;
        if state.call.went_unanswered() && state.held.is_empty() && !state.is_connected(self.now) {
            state.call.next = Next::Background;
            if !std::mem::replace(&mut state.call.is_in_line, true) {
                self.device.queue(Job::Background(self.peer.clone()), self.out);
            }
        } else {
            state.call.next = Next::Queued;
            self.device.queue(Job::Initiate(self.peer.clone()), self.out);
        }
    }

    /// The peer has come to the head of the background line. True if it still wants its turn.
    pub fn take_background_turn(&mut self) -> bool {
        let call = &mut self.state.call;
        call.is_in_line = false;
        let wanted = call.next == Next::Background;
        if wanted {
            (call.next, call.ends) = (Next::Queued, call.ends.max(Some(self.now + REKEY_TIMEOUT)));
        }
        wanted
    }

    /// Sets the time of the next try. True if this one can go ahead.
    fn begin_try(&mut self) -> bool {
        if self.state.call.next != Next::Queued {
            return false;
        }
        let jitter = u64::from_le_bytes(*self.device.random()) % (MAX_JITTER_MILLIS + 1);
        let patience = self.state.call.begin_try(self.peer.suite) + Duration::from_millis(jitter);
        self.schedule_try(self.now + patience);
        match (&self.state.local, self.state.path) {
            (None, _) => self.report_failure(Failure::NoPrivateKey),
            (_, None) => self.report_failure(Failure::NoEndpoint),
            _ => return true,
        }
        false
    }

    fn send_init_hello(&mut self, initiator: Box<Initiator>, hello: InitHello, remote: &Remote) {
        let suite = self.peer.suite;
        let mut directory = self.device.directory.write();
        let sid = self.device.unused_sid(&directory);
        directory.insert(sid, Slot::Attempt(self.peer.clone()));
        drop(directory);

        let mut datagrams =
            Hello::Init.frame(suite, &[sid], &hello.body, &wire::mac1_key(&remote.id));
        if let Some(cookie) = self.state.fresh_cookie(self.now) {
            wire::set_mac2(&mut datagrams, &cookie);
        }
        self.send_handshake(&datagrams);
        self.device.tally.handshake(suite, Outcome::Initiated);
        (self.state.call.last_sent, self.state.call.awaits_reply) = (Some(self.now), true);

        let attempt = Attempt {
            sid,
            datagrams,
            resent_with_cookie: false,
            cookie_key: CookieKey::new(&remote.id),
            mac_key: Box::new(hello.mac_key),
            resp_hellos: Vec::new(),
            unread: VecDeque::new(),
            initiator: Some(initiator),
        };
        if let Some(oldest) = self.state.call.add(suite, attempt) {
            self.device.directory.write().remove(oldest.sid);
        }
    }

    pub fn receive_resp_hello(
        &mut self,
        sid_i: Sid,
        sid_r: Sid,
        part: &Part,
        path: Path,
    ) -> Result<(), DropCause> {
        if part.suite != self.peer.suite {
            return Err(DropCause::WrongSuite);
        }
        let attempt = self.state.call.attempt(sid_i).ok_or(DropCause::UnknownSession)?;
        if !part.macs.has_valid_mac1(&attempt.mac_key) {
            return Err(DropCause::BadMac1);
        }
        if attempt.initiator.is_none() && part.suite.is_post_quantum() {
            return Err(DropCause::Duplicate);
        }
        if attempt.unread.len() == MAX_UNREAD_REPLIES {
            return Err(DropCause::Overloaded);
        }
        if let Some(body) = attempt.collect(sid_r, part) {
            attempt.unread.push_back(Reply { body, sid_r, path, received: self.now });
            self.read_next_reply(sid_i);
        }
        Ok(())
    }

    /// Queues the attempt's oldest unread RespHello, unless one is being read or `esk` is spent.
    fn read_next_reply(&mut self, sid_i: Sid) {
        if let Some(local) = self.state.local.clone()
            && let Some(attempt) = self.state.call.attempt(sid_i)
            && let Some(reply) = attempt.unread.pop_front_if(|_| attempt.initiator.is_some())
            && let Some(initiator) = attempt.initiator.take()
        {
            let answer = Answer { local, initiator, sid_i, reply };
            self.device.queue(Job::Finish(self.peer.clone(), Box::new(answer)), self.out);
        }
    }

    pub fn receive_cookie_for_attempt(&mut self, reply: &CookieReply) -> Result<(), DropCause> {
        let attempt = self.state.call.attempt(reply.receiver).ok_or(DropCause::UnknownSession)?;
        let mac1 = Macs::of_first(&attempt.datagrams).mac1();
        let cookie = attempt.cookie_key.open(reply, &mac1).ok_or(DropCause::BadHandshake)?;
        // WireGuard keeps the cookie for its next try.
        if self.peer.suite.is_post_quantum()
            && !std::mem::replace(&mut attempt.resent_with_cookie, true)
        {
            let mut datagrams = attempt.datagrams.clone();
            wire::set_mac2(&mut datagrams, &cookie);
            self.send_handshake(&datagrams);
        }
        self.state.cookie = Some((cookie, self.now));
        Ok(())
    }

    fn succeed(&mut self, session: Session, init_conf: Option<Vec<u8>>, path: Path) {
        let sid = session.local_sid;
        // The attempt's sid passes to the session without ever being free.
        self.state.call.attempts.retain(|attempt| attempt.sid != sid);
        self.end_call();
        self.heard_from(path, Hello::Resp.layout(self.peer.suite).wire_len());
        self.install(Arc::new(session), Some(REKEY_AFTER_TIME));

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

    pub fn end_call(&mut self) {
        for attempt in self.state.call.end() {
            self.device.directory.write().remove(attempt.sid);
        }
    }

    pub fn run_call_timers(&mut self) {
        if self.state.call.deadline().is_none() {
            return;
        }
        if self.state.call.ends.is_some_and(|ends| ends <= self.now) {
            if self.state.call.is_retrying() {
                self.state.call.gave_up = true;
                self.drop_held();
                self.out.report(Event::GaveUp { peer: self.peer.fingerprint });
            }
            self.end_call();
        } else if matches!(self.state.call.next, Next::At(next) if next <= self.now) {
            if std::mem::take(&mut self.state.call.awaits_reply) {
                self.device.tally.handshake(self.peer.suite, Outcome::TimedOut);
                self.report_failure(Failure::NoReply);
                let attempts = self.state.call.attempts.iter_mut();
                attempts.flat_map(|attempt| &mut attempt.initiator).for_each(|late| late.shrink());
                // The address that we send from may be what stopped working.
                self.state.forget_local_address();
            }
            self.queue_try();
        }
    }
}
