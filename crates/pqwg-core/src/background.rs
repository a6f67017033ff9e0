//! The line of retries that nobody waits for. Its pace keeps thousands of offline peers from
//! taking the CPU from live ones.

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Moment;

/// 250 turns a second,
const SPACING: Duration = Duration::from_millis(4);
/// after a burst of this long's worth.
const BURST: Duration = Duration::from_secs(1);
/// Turns are taken a few at a time, to spare wake-ups.
const PAUSE: Duration = Duration::from_millis(40);

pub struct BackgroundLine<T> {
    line: VecDeque<T>,
    /// Runs ahead of the clock by the turns that were taken in a burst.
    next_turn: Moment,
    paused_until: Option<Moment>,
}

impl<T> Default for BackgroundLine<T> {
    fn default() -> Self {
        BackgroundLine { line: VecDeque::new(), next_turn: Moment::ZERO, paused_until: None }
    }
}

impl<T> BackgroundLine<T> {
    /// True if `pop` is worth calling before the deadline.
    pub fn push(&mut self, waiting: T) -> bool {
        self.line.push_back(waiting);
        self.paused_until.is_none()
    }

    pub fn pop(&mut self, now: Moment) -> Option<T> {
        if self.line.is_empty() || self.paused_until.is_some() {
            return None;
        }
        if self.next_turn >= now + BURST {
            self.paused_until = Some(now + PAUSE);
            return None;
        }
        self.next_turn = self.next_turn.max(now) + SPACING;
        self.line.pop_front()
    }

    /// True if this ends a pause.
    pub fn resume(&mut self, now: Moment) -> bool {
        self.paused_until.take_if(|until| *until <= now).is_some()
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.paused_until
    }
}
