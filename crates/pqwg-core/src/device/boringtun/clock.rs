//! BoringTun's calls take no time argument, so this one part of the crate reads clocks.

use std::time::{Duration, Instant, SystemTime};

use crate::Now;

/// `Instant` stands still during suspend. The wall clock does not, so its leaps forward are added.
/// One that was only a correction ends a session early, which costs a handshake.
pub struct Clock {
    last_instant: Instant,
    last: Now,
}

impl Clock {
    pub fn new() -> Clock {
        Clock { last_instant: Instant::now(), last: Now::new(Duration::ZERO, SystemTime::now()) }
    }

    pub fn peek(&self) -> Now {
        self.at(Instant::now(), SystemTime::now())
    }

    pub fn read(&mut self) -> Now {
        let instant = Instant::now();
        (self.last, self.last_instant) = (self.at(instant, SystemTime::now()), instant);
        self.last
    }

    fn at(&self, instant: Instant, wall: SystemTime) -> Now {
        let awake = instant.saturating_duration_since(self.last_instant);
        let by_wall = wall.duration_since(self.last.wall).unwrap_or_default();
        let slept = by_wall > awake + Duration::from_secs(1);
        Now::new(self.last.monotonic + if slept { by_wall } else { awake }, wall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suspend_counts_and_a_step_back_does_not() {
        let (clock, second) = (Clock::new(), Duration::from_secs(1));
        let after = |wall| clock.at(clock.last_instant + second, wall).monotonic;
        assert_eq!(after(clock.last.wall + 200 * second), 200 * second);
        assert_eq!(after(clock.last.wall - 200 * second), second);
    }
}
