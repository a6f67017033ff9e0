//! A peer under its lock, and the changes to it that more than one part of the device makes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Device;
use crate::limits::{REJECT_AFTER_TIME, UNANSWERED_TIMEOUT};
use crate::locks::MutexGuard;
use crate::path::Watch;
use crate::peer::{Peer, PeerState, UnconfirmedCalls};
use crate::session::Session;
use crate::session_index::Slot;
use crate::time::{Moment, earliest};
use crate::{DropCause, Event, Failure, Now, Outcome, Output, Path, Suite};

/// Dropping it reschedules the peer, so no change to a timer can be forgotten.
pub(super) struct LockedPeer<'a> {
    pub device: &'a Device,
    pub peer: &'a Arc<Peer>,
    pub state: MutexGuard<'a, PeerState>,
    pub out: &'a mut Output,
    pub now: Moment,
    clocks: Now,
}

impl Device {
    pub(super) fn lock<'a>(
        &'a self,
        peer: &'a Arc<Peer>,
        now: Now,
        out: &'a mut Output,
    ) -> LockedPeer<'a> {
        LockedPeer {
            device: self,
            peer,
            state: peer.state.lock(),
            out,
            now: now.monotonic,
            clocks: now,
        }
    }
}

impl Drop for LockedPeer<'_> {
    /// A deadline that moved later stays listed at the old time, where it costs one idle check.
    /// So a busy flow, whose timers move with every batch, leaves the schedule alone.
    fn drop(&mut self) {
        if let Some(deadline) = self.state.deadline()
            && self.state.scheduled.is_none_or(|scheduled| deadline < scheduled)
        {
            let mut schedule = self.device.schedule.lock();
            schedule.move_peer(self.peer, self.state.scheduled.replace(deadline), Some(deadline));
            schedule.wake_by(deadline, self.out);
        }
    }
}

impl LockedPeer<'_> {
    /// Sends the datagrams of a handshake message to the peer's endpoint.
    pub fn send_handshake(&mut self, datagrams: &[u8]) {
        if let Some(path) = self.state.path {
            self.send_handshake_by(path, datagrams);
        }
    }

    pub fn send_handshake_by(&mut self, path: Path, datagrams: &[u8]) {
        self.state.tx_bytes += datagrams.len() as u64;
        self.out.send(path, Some(self.state.fingerprint()), datagrams);
    }

    /// The caller knows nothing of guests.
    pub fn report(&mut self, event: Event) {
        if !self.state.is_guest() {
            self.out.report(event);
        }
    }

    pub fn anything_sent(&mut self) {
        let interval = self.state.persistent_keepalive;
        self.state.timers.anything_sent(self.now, interval);
    }

    /// Something that only the peer could make, and that is no replay, came by `path`.
    pub fn heard_from(&mut self, path: Path, bytes: usize) {
        self.state.rx_bytes += bytes as u64;
        self.state.timers.anything_received();
        self.state.last_heard = Some(self.clocks.wall);
        self.state.failure = None;
        self.state.is_silent = false;
        self.state.retries.gave_up = false;
        if let Some(watch) = &mut self.state.watch {
            watch.liveness.note_heard(self.now);
        }
        if self.state.path.replace(path).is_none_or(|old| !old.has_endpoint_of(path)) {
            self.report(Event::EndpointChanged {
                peer: self.state.fingerprint(),
                endpoint: path.remote,
            });
        }
    }

    /// Makes a confirmed session the one that we send on.
    pub fn install(&mut self, session: Arc<Session>, suite: Suite, rekey_after: Option<Duration>) {
        let pairing = session.pairing;
        let is_another_pair =
            self.state.sessions.last().is_some_and(|last| last.pairing != pairing);
        self.add_session(session, 0);
        self.state.rekey_after = rekey_after;
        self.state.last_handshake = Some(self.clocks.wall);
        self.state.unconfirmed = None;
        self.state.timers.session_confirmed(self.now);
        self.device.counters.handshake(suite, Outcome::Completed);
        self.report(Event::Connected { peer: self.state.fingerprint() });
        self.watch_new_session();
        self.promote(pairing);
        self.session_began(is_another_pair);
    }

    /// Notes why a handshake failed, if that is news. Anyone can provoke this, so it is only shown.
    pub fn note_refusal(&mut self, cause: DropCause) {
        let reason = match cause {
            DropCause::KeyUnavailable => Failure::KeyUnavailable,
            DropCause::WrongPresharedKey => Failure::WrongPresharedKey,
            DropCause::StaleTimestamp => Failure::StaleTimestamp,
            _ => return,
        };
        if self.state.failure != Some(reason) {
            self.report_failure(reason);
        }
    }

    /// Notes that we answered an InitHello. It may be forged, so this is only shown.
    pub fn note_answer(&mut self, source: SocketAddr) {
        // This one passed every check, so no earlier refusal explains anything now.
        self.state.failure.take_if(|it| !matches!(it, Failure::NoReply | Failure::NoEndpoint));
        let earlier = self.state.unconfirmed.take();
        let calls = UnconfirmedCalls::after(earlier.as_deref(), source, self.clocks);
        if calls.are_failing() && !earlier.is_some_and(|earlier| earlier.are_failing()) {
            let (peer, reason) = (self.state.fingerprint(), Failure::Unconfirmed);
            self.report(Event::HandshakeFailed { peer, reason });
        }
        self.state.unconfirmed = Some(Box::new(calls));
    }

    /// Notes that an InitHello of ours got no answer in time.
    pub fn note_timeout(&mut self) {
        // A peer that was heard lately is there, and has only missed a rekey.
        self.state.is_silent = self.is_quiet();
        self.state.unconfirmed.take_if(|calls| calls.have_stopped(self.now));
        self.report_failure(Failure::NoReply);
    }

    /// Whether it has not been heard for longer than WireGuard lets data go unanswered.
    pub fn is_quiet(&self) -> bool {
        let silence = self.state.last_heard.and_then(|at| self.clocks.wall.duration_since(at).ok());
        silence.is_none_or(|silence| silence >= UNANSWERED_TIMEOUT)
    }

    pub fn report_failure(&mut self, reason: Failure) {
        // Silence is also the symptom of these two, which say more.
        let explained = matches!(
            self.state.failure,
            Some(Failure::WrongPresharedKey | Failure::StaleTimestamp)
        );
        if !(explained && matches!(reason, Failure::NoReply | Failure::NoEndpoint)) {
            self.state.failure = Some(reason);
        }
        self.report(Event::HandshakeFailed { peer: self.state.fingerprint(), reason });
    }

    /// Lists a session before the last `newer` ones, in place of the first if there is no room.
    pub fn add_session(&mut self, session: Arc<Session>, newer: usize) {
        let mut index = self.device.session_index.write();
        let PeerState { sessions, timers, .. } = &mut *self.state;
        if sessions.is_full() {
            index.remove(sessions.remove(0).local_sid);
        }
        index.insert(session.local_sid, Slot::Session(self.peer.clone(), session.clone()));
        timers.erase_keys = earliest([timers.erase_keys, Some(session.born + REJECT_AFTER_TIME)]);
        sessions.insert(sessions.len() - newer, session);
    }

    /// We send on the last, so no session of another pair or another host may outlive it.
    pub fn erase_sessions_unless(&mut self, is_kept: impl Fn(&Session) -> bool) {
        let PeerState { sessions, timers, channel, .. } = &mut *self.state;
        let ending = sessions.last().filter(|last| !is_kept(last)).map(|last| last.pairing);
        sessions.retain(|session| {
            let may_be_last = |pairing| pairing == session.pairing && !session.is_left();
            let stays = is_kept(session) && ending.is_none_or(may_be_last);
            if !stays {
                self.device.session_index.write().remove(session.local_sid);
            }
            stays
        });
        timers.erase_keys = sessions.iter().map(|session| session.born + REJECT_AFTER_TIME).min();
        if sessions.is_empty() {
            timers.init_conf = None;
            channel.iter_mut().for_each(|channel| channel.clear());
            self.change_limit(Watch::rest);
        }
    }

    pub fn drop_held(&mut self) {
        let dropped = self.state.held.take(&self.device.held).len();
        self.device.counters.dropped(DropCause::NoSession, dropped);
    }
}
