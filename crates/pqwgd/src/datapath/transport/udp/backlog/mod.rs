//! Keeps the queue on this host short, where a shaper or a slow interface would let it grow.
//!
//! The send buffer can't do that: all peers share it, so one dead neighbour or slow peer would use
//! up a small one. Instead the kernel stamps a datagram now and then, as it enters the interface's
//! queue and as it leaves. Once a peer's datagrams have been waiting for a while, the stamps also
//! give the rate at which they leave, and we drop those that would wait longer than [`TARGET`].
//!
//! A peer whose datagrams don't wait, or never leave, is not limited, and limits nobody else. Nor is
//! one whose queue other programs fill: see [`probe`].

mod probe;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use pqwg_core::Fingerprint;

use self::probe::Probes;
use super::send::Message;
use crate::datapath::loops::TRANSPORT_MESSAGE;
use crate::sys::udp::{Milestone, Timestamp};

/// A peer may have this much time's worth of bytes in the queue,
const TARGET: Duration = Duration::from_millis(8);
/// and these. Being the same for all, they move peers that share a queue toward equal shares.
const EXTRA_BYTES: f64 = 4500.0;
/// A datagram that waits less than this found the queue all but empty.
const SHORT_WAIT: Duration = Duration::from_millis(4);
/// Datagrams up to this length, such as ACKs, pings and voice, are never dropped.
const SMALL: usize = 256;
/// The least time and bytes between two samples of a peer,
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
const SAMPLE_BYTES: u64 = 16 << 10;
/// and the least time while its datagrams are waiting.
const WAITING_SAMPLE_INTERVAL: Duration = Duration::from_millis(4);
/// A rate is measured over this time. A queue that clears sooner is only a burst.
const RATE_INTERVAL: Duration = Duration::from_millis(50);
/// A limit ends when for this long it has dropped nothing from a queue that never ran empty.
const LIFETIME: Duration = Duration::from_secs(2);
const MAX_SAMPLES: usize = 1024;
const MAX_PEERS: usize = 4096;

/// What one socket has in the host's queues.
pub(super) struct Backlogs {
    /// Those that were lately sent large datagrams.
    peers: HashMap<Fingerprint, Backlog>,
    next_purge: Duration,
    sampled_at: Duration,
    /// The latest sample, until the kernel says which id it got.
    unnumbered: Option<Sample>,
    newest_id: u32,
    queued: VecDeque<(Timestamp, Sample)>,
    probes: Probes,
}

/// A message whose first datagram the kernel was asked to stamp.
#[derive(Clone, Copy)]
struct Sample {
    peer: Fingerprint,
    sent_at: Duration,
    /// [`Backlog::sent`] just after it.
    position: u64,
}

/// One peer's part of a queue.
#[derive(Default)]
struct Backlog {
    /// The interface on which the peer was last heard. Peers that share it share a queue.
    uplink: u32,
    sent: u64,
    offered_at: Duration,
    /// The position and time of the latest sample.
    sampled: (u64, Duration),
    /// How many bytes were still queued at `estimated_at`.
    queued: f64,
    estimated_at: Duration,
    /// How long the latest sample to leave had waited.
    delay: Duration,
    /// In bytes a second. Nothing is dropped until it is known.
    rate: Option<f64>,
    /// The position and time of the departure from which the next rate is measured.
    rate_start: Option<(u64, Duration)>,
    /// Both since `rate_start`.
    ran_empty: bool,
    has_dropped: bool,
    expiry: Duration,
}

impl Backlogs {
    pub(super) fn new() -> Backlogs {
        Backlogs {
            peers: HashMap::new(),
            next_purge: Duration::ZERO,
            sampled_at: Duration::ZERO,
            unnumbered: None,
            newest_id: u32::MAX,
            queued: VecDeque::with_capacity(MAX_SAMPLES),
            probes: Probes::default(),
        }
    }

    /// The parts of `message` to send: its first datagrams, and its last if that is small. All
    /// messages of one send come with the same `now`.
    pub(super) fn admit<'m>(&mut self, message: Message<'m>, now: Duration) -> [Message<'m>; 2] {
        let (mut head, mut tail) = (message, Message { data: &[], segment_size: None, ..message });
        let size = message.datagram_len();
        let is_bulk = size > SMALL && message.data.starts_with(&TRANSPORT_MESSAGE);
        let Some(peer) = message.peer.filter(|_| is_bulk) else { return [head, tail] };
        // One sample for each send, or the ids could not be told apart.
        let may_sample = self.sampled_at != now;
        if !self.has_place_for(peer, now) {
            return [head, tail];
        }
        let backlog = self.peers.entry(peer).or_default();
        if message.path.interface != 0 {
            backlog.uplink = message.path.interface;
        }

        let room = backlog.room(&mut self.probes, now).map(|room| room.next_multiple_of(size));
        if let Some(room) = room.filter(|&room| room < message.data.len()) {
            head.data = &message.data[..room];
            let short_last = message.data.chunks_exact(size).remainder();
            if short_last.len() <= SMALL {
                tail.data = short_last;
            }
            backlog.has_dropped = true;
        }
        backlog.sent += head.data.len() as u64;
        backlog.queued += head.data.len() as f64;
        backlog.offered_at = now;

        if may_sample && !head.data.is_empty() && backlog.is_due_for_sample(now) {
            backlog.sampled = (backlog.sent, now);
            self.unnumbered = Some(Sample { peer, sent_at: now, position: backlog.sent });
            self.sampled_at = now;
            head.wants_timestamps = true;
        }
        [head, tail]
    }

    fn has_place_for(&mut self, peer: Fingerprint, now: Duration) -> bool {
        if now >= self.next_purge {
            self.next_purge = now + LIFETIME;
            self.peers.retain(|_, backlog| now < backlog.offered_at + LIFETIME);
            let uplinks: HashSet<u32> = self.peers.values().map(|peer| peer.uplink).collect();
            self.probes.retain(|uplink| uplinks.contains(uplink));
        }
        self.peers.len() < MAX_PEERS || self.peers.contains_key(&peer)
    }

    /// Takes a stamp from the kernel. Those of a send should be read before the next send.
    pub(super) fn note(&mut self, stamp: Timestamp, now: Duration) {
        match stamp.stage {
            // Each of several stacked interfaces reports the same id.
            Milestone::Queued if stamp.id.wrapping_sub(self.newest_id).cast_signed() > 0 => {
                self.newest_id = stamp.id;
                if self.queued.len() == MAX_SAMPLES {
                    self.queued.pop_front();
                }
                self.queued.extend(self.unnumbered.take().map(|sample| (stamp, sample)));
            }
            Milestone::Queued => {}
            Milestone::Sent => {
                let index = self.queued.iter().rposition(|(queued, _)| queued.id == stamp.id);
                // The stamps are on the wall clock, which can be set in between.
                if let Some((queued, sample)) = index.and_then(|index| self.queued.remove(index))
                    && let Some(delay) = stamp.time.checked_sub(queued.time)
                    && sample.sent_at + delay <= now
                    && let Some(backlog) = self.peers.get_mut(&sample.peer)
                {
                    backlog.note_departure(sample, delay, &mut self.probes);
                }
            }
        }
    }
}

impl Backlog {
    /// How many more bytes may be queued, if there is a limit.
    fn room(&mut self, probes: &mut Probes, now: Duration) -> Option<usize> {
        let rate = self.rate.filter(|_| now < self.expiry)?;
        let probe = Some(probes.of(self.uplink)).filter(|probe| !probe.lifts_limits(now))?;
        let drained = rate * now.saturating_sub(self.estimated_at).as_secs_f64();
        self.queued = (self.queued - drained).max(0.0);
        self.estimated_at = self.estimated_at.max(now);
        if probe.holds(self.delay, now) {
            return Some(0);
        }
        Some((rate * TARGET.as_secs_f64() + EXTRA_BYTES - self.queued).max(0.0) as usize)
    }

    fn is_due_for_sample(&self, now: Duration) -> bool {
        let (position, time) = self.sampled;
        if self.rate_start.is_some() {
            now >= time + WAITING_SAMPLE_INTERVAL
        } else {
            now >= time + SAMPLE_INTERVAL && self.sent >= position + SAMPLE_BYTES
        }
    }

    fn note_departure(&mut self, sample: Sample, delay: Duration, probes: &mut Probes) {
        let (position, left_at) = (sample.position, sample.sent_at + delay);
        self.queued = self.sent.saturating_sub(position) as f64;
        self.estimated_at = left_at;
        if self.rate.is_some() && sample.sent_at < self.expiry {
            probes.note_order(self.uplink, sample.sent_at, left_at);
            probes.of(self.uplink).note(sample.sent_at, delay, self.delay);
        }
        self.delay = delay;

        // With little of its own behind it, it was waiting for other peers.
        let is_standing = delay >= TARGET && self.queued >= EXTRA_BYTES;
        if sample.sent_at >= self.expiry || (self.rate.is_none() && !is_standing) {
            self.rate = None;
            self.rate_start = None;
            if !is_standing {
                return;
            }
        }
        if self.rate.is_none() {
            self.expiry = left_at + LIFETIME;
        }
        self.ran_empty |= delay < SHORT_WAIT && self.rate.is_some();
        let (start, started_at) = *self.rate_start.get_or_insert((position, left_at));
        let elapsed = left_at.saturating_sub(started_at);
        if elapsed < RATE_INTERVAL {
            return;
        }
        let probe = probes.of(self.uplink);
        if self.rate.is_none() {
            probe.note_new_limit(left_at);
        }
        let measured = position.saturating_sub(start) as f64 / elapsed.as_secs_f64();
        if self.ran_empty {
            // It could have carried more, and may need no limit at all.
            self.rate = Some(measured.max(self.rate.unwrap_or(0.0)));
        } else {
            self.rate = Some(measured);
            if self.has_dropped || probe.lifts_limits(left_at) {
                self.expiry = left_at + LIFETIME;
            }
        }
        self.rate_start = Some((position, left_at));
        self.ran_empty = false;
        self.has_dropped = false;
    }
}
