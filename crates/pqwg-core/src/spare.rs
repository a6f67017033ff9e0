//! A one-use value that was made ahead of time.

use std::time::Duration;

use crate::Now;
use crate::limits::REJECT_AFTER_TIME;

/// How far the two clocks may move apart, before we take it for the restore of a snapshot.
const DRIFT: Duration = Duration::from_secs(1);

pub struct Spare<T> {
    pub value: T,
    /// When the handshake before it was made.
    pub since: Now,
}

impl<T> Spare<T> {
    /// `None` if the clocks suggest that another copy of this memory has run meanwhile.
    pub fn unless_stale(self, now: Now) -> Option<T> {
        let age = now.monotonic.saturating_sub(self.since.monotonic);
        let by_wall = now.wall.duration_since(self.since.wall).ok()?;
        (age < REJECT_AFTER_TIME && age.abs_diff(by_wall) < DRIFT).then_some(self.value)
    }
}
