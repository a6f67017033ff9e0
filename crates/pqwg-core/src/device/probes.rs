//! Sends and answers probes, and acts on what a peer's watch decides.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Device, locked::LockedPeer};
use crate::control::probe::Probe;
use crate::path::{Verdict, Watch};
use crate::rate::Rate;
use crate::session::Session;
use crate::time::Moment;
use crate::wire::TRANSPORT_OVERHEAD;
use crate::{DropCause, Event, Path, Probing, Protocol};

/// A hundred answers a second, after a burst of 128. A whole search takes about fifty.
const ANSWERS: Rate = Rate { cost: Duration::from_millis(10), burst: 128 };
/// The most that UDP carries in IPv4.
const LONGEST_PROBE: usize = 65_507;

impl Device {
    /// The longest IP packet that the path to the peer for `destination` carries, if probes have
    /// found that to be less than the MTU. While no path is so narrow, this costs one load.
    ///
    /// Longer packets are still sent. Make them fit first, as a router would.
    #[inline]
    pub fn packet_limit(&self, destination: IpAddr) -> Option<usize> {
        if self.narrow_paths.load(Relaxed) == 0 {
            return None;
        }
        self.tables.read().routes.lookup(destination)?.state.lock().watch.as_ref()?.packet_limit()
    }
}

impl LockedPeer<'_> {
    pub fn set_probing(&mut self, probing: Probing) {
        if std::mem::replace(&mut self.state.probing, probing) != probing {
            self.change_limit(Watch::rest);
            self.state.watch = None;
            if self.state.is_connected(self.now) {
                self.watch_if(Probing::On);
            }
        }
    }

    /// Starts to watch the path, if the peer has this setting.
    pub fn watch_if(&mut self, probing: Probing) {
        if self.state.probing == probing && self.state.watch.is_none() {
            let watch = self.state.watch.insert(Box::default());
            watch.mtu.want(self.now);
            watch.note_use(self.now);
            self.plan_trials(|_, _| {});
        }
    }

    /// A session was confirmed, which shows that both directions work.
    pub fn watch_new_session(&mut self) {
        let is_first = self.state.sessions.len() == 1;
        let Some(watch) = &mut self.state.watch else { return };
        if watch.liveness.is_lost() && watch.round_trip.is_some() {
            watch.start_afresh(self.now);
        }
        if is_first {
            watch.note_use(self.now);
        }
        watch.mtu.want(self.now);
        watch.note_proof(self.now);
    }

    /// Our handshake has been answered. With a list, more than that must come.
    pub fn await_transport(&mut self) {
        let is_list = self.state.endpoints.is_list();
        if let Some(watch) = self.state.watch.as_mut().filter(|_| is_list) {
            watch.await_transport(self.now);
        }
    }

    /// A datagram with `packet_len` bytes of padded packet held `probe`.
    pub fn receive_probe(
        &mut self,
        probe: Probe,
        packet_len: usize,
        (session, path): (&Session, Path),
    ) -> Result<(), DropCause> {
        // It may be from another hub than the one that an answer would reach.
        if session.is_left() && !self.is_in_use(path) {
            if matches!(probe, Probe::Request { .. }) {
                self.end_split(session);
            }
            return Ok(());
        }
        let (now, is_in_use) = (self.now, self.is_in_use(path));
        if let Some(watch) = self.state.watch.as_mut().filter(|_| is_in_use) {
            watch.note_probe();
        }
        match (probe, &mut self.state.watch) {
            (Probe::Echo { .. }, None) => {}
            (Probe::Echo { serial, length }, Some(watch)) => {
                let was_lost = watch.liveness.is_lost();
                watch.note_answer(serial, length.into(), now);
                // Its tries would go on to the other endpoints.
                if was_lost {
                    self.restart_pending_handshake();
                }
            }
            (Probe::Request { serial }, watch) => {
                // It can be reached again, or has learnt to answer.
                if let Some(watch) = watch.as_mut().filter(|watch| watch.mtu.is_backing_off()) {
                    watch.mtu.start_afresh(now);
                }
                if !ANSWERS.allows(self.state.probe_bucket, now) {
                    return Err(DropCause::Overloaded);
                }
                ANSWERS.charge(&mut self.state.probe_bucket, now);
                let length = u16::try_from(packet_len + TRANSPORT_OVERHEAD).unwrap_or(u16::MAX);
                self.send_probe(Probe::Echo { serial, length }, None);
            }
        }
        Ok(())
    }

    /// A probe does a persistent keepalive's job, and also finds out that an idle link has failed.
    pub fn keep_alive(&mut self) {
        let (now, can_probe) = (self.now, self.can_send() && !self.state.endpoints.is_empty());
        if let Some(watch) = self.state.watch.as_mut().filter(|_| can_probe) {
            watch.note_use(now);
            watch.liveness.note_data(now);
            if watch.round_trip.is_some() && watch.liveness.probe_now(now) {
                return self.send_probes(&[]);
            }
        }
        self.send_keepalive();
    }

    /// Leaves none that is due.
    pub fn run_watch_timers(&mut self) {
        let now = self.now;
        let is_due = |deadline: Option<Moment>| deadline.is_some_and(|at| at <= now);
        if let Some(watch) = &mut self.state.watch
            && is_due(watch.search_deadline())
        {
            self.search();
        }
        let state = &mut *self.state;
        if let Some(watch) = &mut state.watch
            && is_due(watch.liveness_deadline(&state.endpoints))
        {
            match watch.liveness.run(watch.round_trip, now) {
                Verdict::SendProbe => self.send_probes(&[]),
                Verdict::Lost => {
                    state.forget_local_address();
                    self.restart_handshake();
                }
            }
        }
        let state = &mut *self.state;
        if let Some(watch) = &mut state.watch
            && is_due(watch.trial_deadline())
        {
            let has_roamed = state.path.is_some_and(|path| !state.endpoints.contains(path));
            watch.failback.begin_trial(has_roamed, now);
            self.try_preferred();
        }
        if let Some(watch) = &mut self.state.watch
            && is_due(watch.doubt_deadline())
        {
            watch.begin_doubt(now);
            self.try_others();
        }
    }

    fn search(&mut self) {
        let is_udp = self.state.path.is_some_and(|path| path.protocol == Protocol::Udp);
        let longest = self.device.mtu.load(Relaxed) + TRANSPORT_OVERHEAD;
        let (ceiling, now) = (is_udp.then_some(longest.min(LONGEST_PROBE)), self.now);
        let mut round = None;
        let has_changed = self.change_limit(|watch| round = watch.run_search(ceiling, now));
        if has_changed {
            self.report(Event::PacketLimitChanged { peer: self.state.fingerprint() });
        }
        if let Some(lengths) = round {
            self.send_probes(&lengths);
        }
    }

    /// Keeps the device's count of narrow paths right. True if `change` changed the limit.
    pub fn change_limit(&mut self, change: impl FnOnce(&mut Watch)) -> bool {
        let Some(watch) = &mut self.state.watch else { return false };
        let before = watch.packet_limit();
        change(watch);
        let after = watch.packet_limit();
        self.device.narrow_paths.fetch_add(after.is_some().into(), Relaxed);
        self.device.narrow_paths.fetch_sub(before.is_some().into(), Relaxed);
        before != after
    }

    /// Sends a probe for each of these lengths of a datagram, and then a short one.
    pub fn send_probes(&mut self, lengths: &[usize]) {
        let Some(watch) = &mut self.state.watch else { return };
        let probe = Probe::Request { serial: watch.begin_probes(self.now) };
        lengths.iter().for_each(|&length| self.send_probe(probe, Some(length)));
        self.send_probe(probe, None);
    }
}

#[cfg(test)]
impl Device {
    pub(crate) fn narrow_paths(&self) -> usize {
        self.narrow_paths.load(Relaxed)
    }

    pub(crate) fn send_unrouted(
        &self,
        packets: &[Vec<u8>],
        now: crate::Now,
        out: &mut crate::Output,
    ) {
        for peer in self.tables.read().peers.values() {
            self.lock(peer, now, out).send_plain(packets.iter());
        }
    }
}
