//! Noticing that the endpoint in use no longer answers.
//!
//! Data in either direction makes a probe due. Only its answer, or a handshake, shows that both
//! directions work. Without data nothing is due, so an idle link is silent.

use std::time::Duration;

use crate::time::Moment;

const INTERVAL: Duration = Duration::from_secs(1);
const REPEAT_AFTER: Duration = Duration::from_millis(250);
/// So many probes must go unanswered, beside those that two round trips account for.
const FEWEST_PROBES: u32 = 3;
/// While other datagrams still come, loss is the likelier cause, and it takes this many.
const MOST_PROBES: u32 = 10;
/// Where probes are not understood, this much silence is checked with a handshake instead.
const SILENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Liveness {
    state: State,
    last_heard: Option<Moment>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Idle,
    /// Data has passed, the first of it at this time.
    Unproven(Moment),
    Probing {
        sent: u32,
        latest: Moment,
    },
    /// Data still makes a probe due, since the endpoint may be back before the next handshake.
    Lost {
        first_data: Option<Moment>,
    },
}

#[derive(PartialEq, Eq)]
pub enum Verdict {
    SendProbe,
    Lost,
}

impl Liveness {
    pub fn note_data(&mut self, now: Moment) {
        match &mut self.state {
            State::Idle => self.state = State::Unproven(now),
            State::Lost { first_data } => _ = first_data.get_or_insert(now),
            _ => {}
        }
    }

    pub fn note_heard(&mut self, now: Moment) {
        self.last_heard = Some(now);
    }

    /// Both directions work. A stream that only comes in would end unnoticed if it failed right
    /// now, so recent data makes one more probe due.
    pub fn note_proof(&mut self, last_data: Moment, now: Moment) {
        self.state = State::Idle;
        if now < last_data + INTERVAL / 2 {
            self.note_data(now);
        }
    }

    /// Makes a probe due now, and says whether none was under way.
    pub fn probe_now(&mut self, now: Moment) -> bool {
        let is_free = matches!(self.state, State::Idle | State::Unproven(_));
        if is_free {
            self.state = State::Probing { sent: 1, latest: now };
        }
        is_free
    }

    /// Starts the wait for a check again, if there is one.
    pub fn postpone(&mut self, now: Moment) {
        if let State::Unproven(since) = &mut self.state {
            *since = now;
        }
    }

    pub fn is_checking(&self) -> bool {
        matches!(self.state, State::Unproven(_) | State::Probing { .. })
    }

    pub fn lose(&mut self) {
        self.state = State::Lost { first_data: None };
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.state, State::Lost { .. })
    }

    pub fn was_heard_lately(&self, now: Moment) -> bool {
        self.last_heard.is_some_and(|at| now < at + INTERVAL)
    }

    pub fn deadline(&self, answers_probes: bool) -> Option<Moment> {
        match self.state {
            State::Idle => None,
            State::Lost { first_data } => Some(first_data.filter(|_| answers_probes)? + INTERVAL),
            State::Unproven(since) if answers_probes => Some(since + INTERVAL),
            State::Unproven(since) => Some(since.max(self.last_heard.unwrap_or(since)) + SILENCE),
            State::Probing { latest, .. } => Some(latest + REPEAT_AFTER),
        }
    }

    /// For when the deadline has come. `round_trip` is `None` if the peer answers no probes.
    pub fn run(&mut self, round_trip: Option<Duration>, now: Moment) -> Verdict {
        if let State::Lost { first_data } = &mut self.state {
            *first_data = None;
            return Verdict::SendProbe;
        }
        let sent = if let State::Probing { sent, .. } = self.state { sent } else { 0 };
        let is_lost = round_trip.is_none_or(|round_trip| {
            let in_flight = (round_trip * 2).div_duration_f32(REPEAT_AFTER) as u32;
            sent >= MOST_PROBES
                || sent.saturating_sub(in_flight) >= FEWEST_PROBES && !self.was_heard_lately(now)
        });
        if is_lost {
            self.lose();
            return Verdict::Lost;
        }
        self.state = State::Probing { sent: sent + 1, latest: now };
        Verdict::SendProbe
    }
}
