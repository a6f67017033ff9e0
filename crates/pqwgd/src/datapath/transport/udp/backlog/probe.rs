//! Finds out whose queue it is.
//!
//! Other programs may keep the queue full, and a limit that aims at a short wait would then starve
//! the tunnel. So when no datagram has passed quickly for a while, its limited peers hold back until
//! their own have left. If the next one still waits, the limits are lifted for a time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::SHORT_WAIT;

/// How long the queue may stand before a probe.
const INTERVAL: Duration = Duration::from_millis(500);
/// How long the limits are lifted after each failure in a row. One failure may be chance.
const PAUSES: [Duration; 4] =
    [Duration::ZERO, Duration::from_secs(4), Duration::from_secs(16), Duration::from_secs(30)];

/// A probe for each queue. Uplinks are taken to share one until a datagram overtakes another.
#[derive(Default)]
pub(super) struct Probes {
    shared: Probe,
    overtaken: BTreeMap<u32, Probe>,
    /// When the newest of the samples that have left was sent, and on which uplink.
    newest: (Duration, u32),
}

impl Probes {
    pub(super) fn of(&mut self, uplink: u32) -> &mut Probe {
        self.overtaken.get_mut(&uplink).unwrap_or(&mut self.shared)
    }

    /// A limited peer's datagram has left.
    pub(super) fn note_order(&mut self, uplink: u32, sent_at: Duration, now: Duration) {
        if sent_at >= self.newest.0 {
            self.newest = (sent_at, uplink);
        } else if uplink != self.newest.1 {
            let probe = Probe { starts_at: now + INTERVAL, ..Probe::default() };
            self.overtaken.entry(uplink).or_insert(probe);
        }
    }

    pub(super) fn retain(&mut self, is_in_use: impl Fn(&u32) -> bool) {
        self.overtaken.retain(|uplink, _| is_in_use(uplink));
    }
}

#[derive(Default)]
pub(super) struct Probe {
    starts_at: Duration,
    failures: usize,
    /// The wait before the last failed try. A try shortens the queue, which then fills up again.
    full_delay: Duration,
}

impl Probe {
    pub(super) fn lifts_limits(&self, now: Duration) -> bool {
        self.failures > 1 && now < self.starts_at
    }

    /// Whether a peer whose datagrams last waited for `delay` must hold back.
    pub(super) fn holds(&self, delay: Duration, now: Duration) -> bool {
        (self.starts_at..self.ends_at(delay)).contains(&now)
    }

    /// A peer that had no limit has not held back, so what it sees proves nothing yet.
    pub(super) fn note_new_limit(&mut self, now: Duration) {
        if self.starts_at <= now {
            self.starts_at = now + INTERVAL;
        }
    }

    /// A limited peer's datagram waited for `delay`, and the one before it for `last_delay`.
    pub(super) fn note(&mut self, sent_at: Duration, delay: Duration, last_delay: Duration) {
        if delay < SHORT_WAIT {
            *self = Probe { starts_at: sent_at + delay + INTERVAL, ..Probe::default() };
        } else if sent_at >= self.ends_at(last_delay) {
            self.starts_at = sent_at + delay + PAUSES[self.failures.min(PAUSES.len() - 1)];
            self.failures += 1;
            self.full_delay = last_delay;
        }
    }

    /// The first try ends just before the queue runs empty, so that the link stays busy.
    fn ends_at(&self, delay: Duration) -> Duration {
        let hold = match self.failures {
            0 => delay.saturating_sub(SHORT_WAIT / 2),
            _ => 2 * delay.max(self.full_delay),
        };
        self.starts_at + hold
    }
}
