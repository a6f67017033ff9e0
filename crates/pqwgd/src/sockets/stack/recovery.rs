//! Finds lost segments sooner than smoltcp does.
//!
//! smoltcp resends after three duplicate ACKs, and otherwise waits at least a second. It does not
//! read selective ACKs. So it stalls on a second loss in one window, on a loss at the end of a
//! burst, and whenever the receiver merges its ACKs. This watches a connection's segments, and says
//! when to resend (after RFC 6675 and RFC 8985). Congestion control still hears of every repair.

use std::time::Duration;

use smoltcp::wire::TcpSeqNumber as Sequence;

/// A gap this far behind what has arrived is a loss, and not reordering.
const REORDERING_SEGMENTS: usize = 3;
/// Each repair of one segment takes a round trip, so starting again is quicker than more of them.
const MAX_REPAIRS: usize = 6;
/// The new segments that follow a repair leave in one burst.
const MAX_ARRIVALS: usize = 64;
/// After these, smoltcp's timer takes over and backs off.
const MAX_PROBES: u8 = 2;
/// How much later than two round trips an ACK may come from a busy host,
const JITTER: Duration = Duration::from_millis(20);
/// and from one that waits for a second segment.
const DELAYED_ACK: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resend {
    /// The oldest segment that is not acknowledged.
    First,
    /// Everything from there, in slow start.
    All,
}

pub struct Recovery {
    /// The first byte that is not acknowledged.
    pub unacknowledged: Sequence,
    /// The first byte that was never sent.
    pub unsent: Sequence,
    /// The longest segment so far.
    pub segment_size: usize,
    round_trip: Option<Duration>,
    /// The end of the segment that is being timed, and when it left.
    timed: Option<(Sequence, Duration)>,
    /// Since when we have waited for the first segment's ACK.
    waiting_since: Duration,
    is_first_resent: bool,
    /// Since an ACK last advanced.
    probes: u8,
    /// The lowest byte that we know has arrived beyond the gap, and the end of the highest.
    first_arrived: Option<Sequence>,
    end_of_arrived: Option<Sequence>,
    episode: Option<Episode>,
}

/// Lasts from a loss until all that was in flight at the time is acknowledged.
#[derive(Clone, Copy, Default)]
struct Episode {
    end: Sequence,
    repairs: usize,
    has_probed: bool,
    has_counted_arrivals: bool,
    resends_all: bool,
}

impl Recovery {
    pub fn new(first: Sequence) -> Recovery {
        Recovery {
            unacknowledged: first,
            unsent: first,
            segment_size: 536,
            round_trip: None,
            timed: None,
            waiting_since: Duration::ZERO,
            is_first_resent: false,
            probes: 0,
            first_arrived: None,
            end_of_arrived: None,
            episode: None,
        }
    }

    pub fn in_flight(&self) -> usize {
        self.unsent - self.unacknowledged
    }

    /// Whether `sequence` lies in what is in flight, or at its end.
    pub fn covers(&self, sequence: Sequence) -> bool {
        sequence.0.wrapping_sub(self.unacknowledged.0) as u32 as usize <= self.in_flight()
    }

    pub fn on_sent(&mut self, start: Sequence, length: usize, now: Duration) {
        // A keepalive repeats a byte that is acknowledged.
        if length == 0 || !self.covers(start) {
            return;
        }
        self.segment_size = self.segment_size.max(length);
        if start == self.unacknowledged {
            self.waiting_since = now;
        }
        if start == self.unsent {
            self.timed.get_or_insert((start + length, now));
        } else {
            // Its ACK could be for either copy.
            self.timed = None;
            let is_first = start == self.unacknowledged;
            self.is_first_resent |= is_first;
            self.episode().resends_all |= !is_first;
        }
        self.unsent = self.unsent.max(start + length);
    }

    /// `ack` must be [covered](Self::covers).
    pub fn on_ack(&mut self, ack: Sequence, selective: &[Option<(u32, u32)>], now: Duration) {
        if ack > self.unacknowledged {
            self.unacknowledged = ack;
            self.waiting_since = now;
            self.is_first_resent = false;
            self.probes = 0;
            self.first_arrived.take_if(|first| *first <= ack);
            self.end_of_arrived.take_if(|end| *end <= ack);
            self.episode.take_if(|episode| episode.end <= ack);
            if let Some((_, sent)) = self.timed.take_if(|(end, _)| *end <= ack) {
                let sample = now.saturating_sub(sent);
                self.round_trip = Some((7 * self.round_trip.unwrap_or(sample) + sample) / 8);
            }
        }
        for &(start, end) in selective.iter().flatten() {
            let (start, end) = (Sequence(start as i32), Sequence(end as i32));
            if self.covers(start) && self.covers(end) && ack < start && start < end {
                self.first_arrived = Some(self.first_arrived.unwrap_or(start).min(start));
                self.end_of_arrived = Some(self.end_of_arrived.unwrap_or(end).max(end));
            }
        }
    }

    /// When to resend if nothing is heard.
    pub fn probe_at(&self) -> Option<Duration> {
        let round_trip =
            self.round_trip.filter(|_| self.in_flight() > 0 && self.probes < MAX_PROBES)?;
        let is_ack_due = self.probes == 0 && self.in_flight() > self.segment_size;
        let slack = if is_ack_due { JITTER } else { DELAYED_ACK };
        Some(self.waiting_since + 2 * round_trip + slack)
    }

    /// What to resend now. Each loss is told once.
    pub fn take_resend(&mut self, now: Duration) -> Option<Resend> {
        if self.probe_at().is_some_and(|probe| probe <= now) {
            self.probes += 1;
            let episode = self.episode();
            episode.has_probed = !episode.has_probed;
            // A second silence means that more is missing, and that no later segment will show it.
            return Some(if episode.has_probed { Resend::First } else { self.start_again() });
        }
        let end = self.end_of_arrived?;
        let is_lost = end == self.unsent
            || end - self.unacknowledged > REORDERING_SEGMENTS * self.segment_size;
        if !is_lost || self.is_first_resent || self.episode.is_some_and(|it| it.resends_all) {
            return None;
        }
        self.is_first_resent = true;
        let gap = self.first_arrived.map_or(0, |first| first - self.unacknowledged);
        let missing = gap.div_ceil(self.segment_size);
        let episode = self.episode();
        episode.repairs += 1;
        let is_little = episode.repairs + missing <= MAX_REPAIRS;
        Some(if is_little { Resend::First } else { self.start_again() })
    }

    /// How many segments had arrived beyond the gap at an episode's first repair, less the three
    /// that smoltcp assumes. Each makes room for a new one (RFC 5681, 3.2). It is told once.
    pub fn take_arrivals(&mut self) -> usize {
        let is_first_repair = |episode: &&mut Episode| {
            self.is_first_resent && !episode.resends_all && !episode.has_counted_arrivals
        };
        let Some(episode) = self.episode.as_mut().filter(is_first_repair) else { return 0 };
        episode.has_counted_arrivals = true;
        let Some((first, end)) = self.first_arrived.zip(self.end_of_arrived) else { return 0 };
        ((end - first) / self.segment_size).saturating_sub(REORDERING_SEGMENTS).min(MAX_ARRIVALS)
    }

    fn start_again(&mut self) -> Resend {
        self.episode = Some(Episode { end: self.unsent, resends_all: true, ..Episode::default() });
        Resend::All
    }

    fn episode(&mut self) -> &mut Episode {
        self.episode.get_or_insert(Episode { end: self.unsent, ..Episode::default() })
    }
}
