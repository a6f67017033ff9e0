//! What is known of the path to one peer that we probe.

use std::time::Duration;

use super::failback::Failback;
use super::liveness::Liveness;
use super::mtu::Mtu;
use super::{Endpoints, Path};
use crate::time::{Moment, earliest};
use crate::wire::TRANSPORT_OVERHEAD;

/// After its last data, a link counts as in use for as long as WireGuard owes a keepalive.
const IN_USE_FOR: Duration = crate::limits::KEEPALIVE_TIMEOUT;

/// An endpoint that has sent only a handshake for this long is doubted, and then ever so often.
const DOUBT_AFTER: Duration = Duration::from_secs(1);
const DOUBT_EVERY: Duration = Duration::from_secs(16);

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
    /// When the endpoint in use answered our handshake, until it sends anything else.
    mute_since: Option<Moment>,
    next_doubt: Moment,
    /// A call that we declined, from another port of the host in use. That may have restarted.
    pub other_port: Option<Path>,
    last_data: Moment,
    idle_from: Moment,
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
        self.note_proof(now);
    }

    pub fn note_proof(&mut self, now: Moment) {
        self.liveness.note_proof(self.last_data, now);
    }

    pub fn await_transport(&mut self, now: Moment) {
        self.mute_since.get_or_insert(now);
    }

    pub fn note_transport(&mut self) {
        self.mute_since = None;
    }

    pub fn is_mute(&self) -> bool {
        self.mute_since.is_some()
    }

    /// The other endpoints are about to be tried, which the next handshake would cut short.
    pub fn begin_doubt(&mut self, now: Moment) {
        self.next_doubt = now + DOUBT_EVERY;
        if !self.liveness.is_lost() {
            self.note_proof(now);
        }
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

    pub fn doubt_deadline(&self) -> Option<Moment> {
        Some(self.next_doubt.max(self.mute_since? + DOUBT_AFTER))
            .filter(|&due| due < self.idle_from)
    }

    pub fn deadline(&self, endpoints: &Endpoints) -> Option<Moment> {
        let trial = earliest([self.trial_deadline(), self.doubt_deadline()]);
        earliest([self.liveness_deadline(endpoints), self.search_deadline(), trial])
    }
}
