//! When to try the endpoints that are preferred to the one in use.
//!
//! A *trial* is one handshake with each, while traffic goes on as before. The first that works is
//! taken. One that then fails again is left alone twice as long each time, so nothing flaps.

use std::time::Duration;

use crate::time::Moment;

/// From leaving an endpoint that failed to the first trial, at first and at most.
const HOLD_DOWN: Duration = Duration::from_secs(10);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(640);
/// A return that lasts this long clears the record.
const STABLE_AFTER: Duration = Duration::from_secs(300);
/// Between trials. A hub whose answers are lost takes calls this far apart as unrelated, and so
/// still shows the peer as connected.
const PAUSE: Duration = Duration::from_secs(16);
/// A hub that loses a floating address goes on from its own, and the next hub has that address
/// within seconds. But a peer may also have moved for good. So that pause starts short, and doubles.
const FIRST_PAUSE_AFTER_ROAMING: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_AFTER_ROAMING: Duration = Duration::from_secs(1024);
/// A peer that moves away again this soon after a return does not want it, and the pause stays.
const UNDONE_WITHIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Failback {
    /// `None` while no endpoint is preferred to the one in use.
    pub next_trial: Option<Moment>,
    pause: Duration,
    last_trial: Moment,
    hold_down: Duration,
    returned: Option<Moment>,
}

impl Failback {
    /// We left an endpoint for a worse one, since it did not answer.
    pub fn failed_over(&mut self, now: Moment) {
        let has_flapped = self.returned.take().is_some_and(|at| now < at + STABLE_AFTER);
        self.hold_down = if has_flapped { self.hold_down * 2 } else { HOLD_DOWN }
            .clamp(HOLD_DOWN, LONGEST_HOLD_DOWN);
        self.next_trial = Some(now + self.hold_down);
        self.pause = PAUSE;
    }

    /// The endpoint in use is no longer the best, though none has failed.
    pub fn displaced(&mut self, now: Moment) {
        if self.returned.is_none_or(|at| now >= at + UNDONE_WITHIN) {
            self.pause = FIRST_PAUSE_AFTER_ROAMING;
        }
        self.pause = self.pause.max(FIRST_PAUSE_AFTER_ROAMING);
        self.next_trial = Some(now.max(self.last_trial + self.pause));
    }

    /// We have moved to a better endpoint.
    pub fn returned(&mut self, now: Moment) {
        self.returned = Some(now);
    }

    pub fn begin_trial(&mut self, has_roamed: bool, now: Moment) {
        self.last_trial = now;
        self.next_trial = Some(now + self.pause);
        let longest = if has_roamed { LONGEST_PAUSE_AFTER_ROAMING } else { PAUSE };
        self.pause = (self.pause * 2).min(longest);
    }
}
