//! Turns the `Instant`s of BoringTun's users into the device's time. This one part of the crate
//! reads clocks.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::Now;
use crate::time::Moment;

/// Clones are one clock, so a router and its tunnels agree on the age of a handshake.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<State>>);

#[derive(Clone, Copy)]
struct State {
    /// The instant at which the device's time was zero.
    origin: Instant,
    /// `Instant` stands still during suspend. The wall clock does not, so its leaps forward are
    /// added. One that was only a correction ends a session early, which costs a handshake.
    slept: Duration,
    /// What `Instant::now` gave when `last.wall` was read.
    checked: Instant,
    last: Now,
}

impl Clock {
    pub fn new() -> Clock {
        let (origin, last) = (Instant::now(), Now::new(Duration::ZERO, SystemTime::now()));
        Clock(Arc::new(Mutex::new(State { origin, slept: Duration::ZERO, checked: origin, last })))
    }

    /// Moves the clock on to `instant`.
    pub fn at(&self, instant: Instant) -> Now {
        self.0.lock().advance(instant, (Instant::now(), SystemTime::now()))
    }

    /// The present, without moving the clock.
    pub fn peek(&self) -> Now {
        let mut state = *self.0.lock();
        let instant = Instant::now();
        state.advance(instant, (instant, SystemTime::now()))
    }

    pub fn last(&self) -> Now {
        self.0.lock().last
    }

    pub fn instant_of(&self, moment: Moment) -> Instant {
        let state = self.0.lock();
        state.origin + moment.saturating_sub(state.slept)
    }
}

impl State {
    fn advance(&mut self, instant: Instant, (real, wall): (Instant, SystemTime)) -> Now {
        // The caller may have read its clock before it made the tunnel.
        if self.last.monotonic.is_zero() {
            self.origin = self.origin.min(instant);
        }
        let awake = real.saturating_duration_since(self.checked);
        let by_wall = wall.duration_since(self.last.wall).unwrap_or_default();
        if by_wall > awake + Duration::from_secs(1) {
            self.slept += by_wall - awake;
        }
        let monotonic = instant.saturating_duration_since(self.origin) + self.slept;
        self.checked = real;
        self.last = Now::new(monotonic.max(self.last.monotonic), wall);
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn suspend_counts_and_a_step_back_does_not() {
        let start = *Clock::new().0.lock();
        let later = start.origin + SECOND;
        let after = |wall| { start }.advance(later, (later, wall)).monotonic;
        assert_eq!(after(start.last.wall + 200 * SECOND), 200 * SECOND);
        assert_eq!(after(start.last.wall - 200 * SECOND), SECOND);
    }

    #[test]
    fn a_deadline_comes_nearer_by_the_time_spent_suspended() {
        let clock = Clock::new();
        let start = *clock.0.lock();
        clock.0.lock().advance(start.origin, (start.origin, start.last.wall + 20 * SECOND));
        assert_eq!(clock.instant_of(25 * SECOND), start.origin + 5 * SECOND);
    }

    #[test]
    fn the_first_time_may_be_in_the_past_and_no_later_one_goes_back() {
        let start = Instant::now();
        let clock = Clock::new();
        let times = [0, 2, 1].map(|seconds| clock.at(start + seconds * SECOND).monotonic);
        assert_eq!(times, [0, 2, 2].map(|seconds| seconds * SECOND));
    }
}
