//! Runs the timers that are due.

use std::time::Duration;

use super::{Device, locked::LockedPeer};
use crate::limits::REJECT_AFTER_TIME;
use crate::peer::InitConfResends;
use crate::time::{Moment, earliest};
use crate::{Event, Now, Output};

impl Device {
    /// Runs the timers that are due, and returns when the next one is, on the monotonic clock.
    ///
    /// Any later call can bring that time forward, and then says so in [`Output::deadline`].
    /// Calling early or often does no harm, and idle peers cost nothing.
    pub fn handle_timeout(&self, now: Now, out: &mut Output) -> Option<Duration> {
        self.schedule.lock().woke();
        let next_due = || self.schedule.lock().pop_due(now.monotonic);
        while let Some(peer) = next_due() {
            let mut locked = self.lock(&peer, now, out);
            self.schedule.lock().move_peer(&peer, locked.state.scheduled.take(), None);
            locked.run_timers();
        }

        let mut admission = self.admission.lock();
        if admission.expire(now.monotonic, &self.counters) {
            out.request_handshake();
        }
        let admission_deadline = admission.deadline();
        drop(admission);

        let mut index = self.session_index.write();
        index.expire(now.monotonic);
        let index_deadline = index.deadline();
        drop(index);

        let mut work = self.work.lock();
        if work.background.resume(now.monotonic) {
            out.request_handshake();
        }
        let background_deadline = work.background.deadline();
        drop(work);

        self.schedule.lock().promise(earliest([
            admission_deadline,
            index_deadline,
            background_deadline,
        ]))
    }

    pub(super) fn wake_by(&self, deadline: Option<Moment>, out: &mut Output) {
        if let Some(deadline) = deadline {
            self.schedule.lock().wake_by(deadline, out);
        }
    }
}

impl LockedPeer<'_> {
    /// Leaves no timer that is due.
    fn run_timers(&mut self) {
        let now = self.now;
        let fires = |timer: &mut Option<Moment>| timer.take_if(|at| *at <= now).is_some();

        if fires(&mut self.state.timers.erase_keys) {
            self.erase_sessions_unless(|session| session.is_alive(now));
        }
        if fires(&mut self.state.timers.expiry) {
            self.report(Event::Expired { peer: self.state.fingerprint() });
        }
        self.run_retry_timers();
        self.resend_init_conf();
        if fires(&mut self.state.timers.control) {
            self.repeat_control();
        }
        if fires(&mut self.state.timers.unanswered) {
            self.state.forget_local_address();
            self.request_handshake();
        }
        let owes_keepalive = fires(&mut self.state.timers.keepalive);
        if fires(&mut self.state.timers.persistent_keepalive) {
            self.keep_alive();
        } else if owes_keepalive {
            self.send_keepalive();
        }
        self.run_watch_timers();
    }

    fn resend_init_conf(&mut self) {
        let now = self.now;
        let is_due = |resends: &InitConfResends| resends.deadline().is_some_and(|at| at <= now);
        let Some(mut resends) = self.state.timers.init_conf.take_if(|resends| is_due(resends))
        else {
            return;
        };
        if now < resends.first_sent + REJECT_AFTER_TIME {
            self.send_handshake(&resends.datagram);
        }
        while is_due(&resends) {
            resends.resent += 1;
        }
        self.state.timers.init_conf = resends.deadline().map(|_| resends);
    }
}
