//! What is known of the path to one peer that we probe.

use std::time::Duration;

use super::failback::Failback;
use super::liveness::Liveness;
use super::mtu::Mtu;
use super::{Endpoints, Path};
use crate::limits::{KEEPALIVE_DUE_WITHIN, KEEPALIVE_TIMEOUT};
use crate::time::{Moment, earliest};
use crate::wire::TRANSPORT_OVERHEAD;

/// After its last data, a link counts as in use for as long as WireGuard owes a keepalive.
const IN_USE_FOR: Duration = KEEPALIVE_TIMEOUT;

/// An endpoint that has sent only a handshake for this long is doubted, and then ever so often.
const DOUBT_AFTER: Duration = Duration::from_secs(1);
const DOUBT_EVERY: Duration = Duration::from_secs(16);
/// One that may only have nothing to say is doubted ever more seldom, down to this.
const LONGEST_PAUSE_IN_DOUBT: Duration = Duration::from_secs(640);

#[derive(Default)]
pub struct Watch {
    pub liveness: Liveness,
    pub mtu: Mtu,
    pub failback: Failback,
    /// Smoothed. `None` until whoever is at this endpoint has answered a probe.
    pub round_trip: Option<Duration>,
    /// That of the latest probes.
    pub serial: u32,
    /// When those were sent, until one is answered.
    unanswered_since: Option<Moment>,
    heard: Heard,
    /// When the endpoint in use answered our handshake, until it shows that it gets our probes.
    mute_since: Option<Moment>,
    next_doubt: Moment,
    /// A call that we declined, from another port of the host in use. That may have restarted.
    pub other_port: Option<Path>,
    last_data: Moment,
    idle_from: Moment,
}

/// The most that the endpoint in use has sent.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Heard {
    #[default]
    Handshakes,
    /// It may be stock WireGuard, whose silence means nothing.
    Transport,
    Probes,
}

impl Watch {
    pub fn note_data(&mut self, now: Moment) {
        self.last_data = now;
        self.note_use(now);
        self.liveness.note_data(now);
    }

    /// Lets searches and trials go on for a while.
    pub fn note_use(&mut self, now: Moment) {
        self.idle_from = now + IN_USE_FOR;
    }

    /// Returns the serial number for probes that are sent now.
    pub fn begin_probes(&mut self, now: Moment) -> u32 {
        self.serial = self.serial.wrapping_add(1);
        self.unanswered_since = Some(now);
        self.serial
    }

    pub fn note_answer(&mut self, serial: u32, length: usize, now: Moment) {
        if let Some(sent) = self.unanswered_since.take_if(|_| serial == self.serial) {
            let sample = now.saturating_sub(sent);
            self.round_trip = Some(self.round_trip.map_or(sample, |old| (old * 3 + sample) / 4));
        }
        self.mtu.note_answer(serial, length, now);
        self.mute_since = None;
        self.note_proof(now);
    }

    pub fn note_proof(&mut self, now: Moment) {
        self.liveness.note_proof(self.last_data, now);
    }

    pub fn await_transport(&mut self, now: Moment) {
        self.mute_since.get_or_insert(now);
    }

    pub fn note_transport(&mut self) {
        self.heard = self.heard.max(Heard::Transport);
        // After a failure only an echo will do, since the way there may be what is broken.
        if self.round_trip.is_some() {
            self.mute_since = None;
        }
    }

    /// A probe or an echo has come from the endpoint in use.
    pub fn note_probe(&mut self) {
        self.heard = Heard::Probes;
    }

    pub fn speaks_probes(&self) -> bool {
        self.heard == Heard::Probes
    }

    pub fn ignores_probes(&self) -> bool {
        self.heard == Heard::Transport
    }

    pub fn is_mute(&self) -> bool {
        self.mute_since.is_some() && !self.ignores_probes()
    }

    /// Whether the endpoint in use works, or probes will soon say that it does not.
    pub fn is_trusted(&self, now: Moment) -> bool {
        let is_checked = self.round_trip.is_some() && self.liveness.is_checking();
        is_checked || self.liveness.was_heard_lately(now) && !self.liveness.is_lost()
    }

    /// The other endpoints are about to be tried, which the next handshake would cut short.
    pub fn begin_doubt(&mut self, now: Moment) {
        let so_far = self.mute_since.filter(|_| !self.speaks_probes()).map(|since| now - since);
        self.next_doubt =
            now + so_far.unwrap_or_default().clamp(DOUBT_EVERY, LONGEST_PAUSE_IN_DOUBT);
        self.liveness.postpone(now);
    }

    /// Returns the lengths of the search's next round, if it has one.
    pub fn run_search(&mut self, ceiling: Option<usize>, now: Moment) -> Option<Vec<usize>> {
        let round = self.mtu.run(ceiling, self.serial.wrapping_add(1), now);
        // It was found on another path, and nobody here would tell us the new one.
        if self.round_trip.is_none() && self.mtu.is_ignored() {
            self.mtu.limit = None;
        }
        round
    }

    /// Another endpoint is in use.
    pub fn note_move(&mut self, now: Moment) {
        self.heard = Heard::Handshakes;
        self.start_afresh(now);
    }

    /// Another host may answer now, by another way.
    pub fn start_afresh(&mut self, now: Moment) {
        (self.mute_since, self.other_port) = (None, None);
        self.next_doubt = Moment::ZERO;
        self.round_trip = None;
        self.unanswered_since = None;
        self.mtu.start_afresh(now);
    }

    /// The last session has ended.
    pub fn rest(&mut self) {
        self.liveness = Liveness::default();
        self.heard = Heard::Handshakes;
        self.round_trip = None;
        (self.mute_since, self.other_port) = (None, None);
        self.idle_from = Moment::ZERO;
        self.mtu.rest();
    }

    /// The longest IP packet that fits once it is padded, if that is less than the tunnel's MTU.
    pub fn packet_limit(&self) -> Option<usize> {
        let limit = self.mtu.limit.filter(|limit| limit.is_narrow)?;
        Some((limit.datagram - TRANSPORT_OVERHEAD) / 16 * 16)
    }

    /// Only the side that knows where to call can act on a dead path. It spends handshakes on
    /// finding out only if it has somewhere else to go.
    pub fn liveness_deadline(&self, endpoints: &Endpoints) -> Option<Moment> {
        let answers_probes = self.round_trip.is_some();
        let is_checked = if answers_probes { !endpoints.is_empty() } else { endpoints.is_list() };
        is_checked.then(|| self.liveness.deadline(answers_probes))?
    }

    pub fn search_deadline(&self) -> Option<Moment> {
        self.mtu.deadline(self.idle_from)
    }

    pub fn trial_deadline(&self) -> Option<Moment> {
        self.failback.next_trial.filter(|&due| due < self.idle_from)
    }

    /// With no data at stake, an endpoint that may be stock gets the time to send its keepalive.
    pub fn doubt_deadline(&self) -> Option<Moment> {
        let since = self.mute_since.filter(|_| self.is_mute())?;
        let is_urgent = self.speaks_probes() || self.last_data >= since;
        let due = since + if is_urgent { DOUBT_AFTER } else { KEEPALIVE_DUE_WITHIN };
        Some(self.next_doubt.max(due)).filter(|&due| due < self.idle_from)
    }

    pub fn deadline(&self, endpoints: &Endpoints) -> Option<Moment> {
        let trial = earliest([self.trial_deadline(), self.doubt_deadline()]);
        earliest([self.liveness_deadline(endpoints), self.search_deadline(), trial])
    }
}
