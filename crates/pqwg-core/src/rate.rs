//! Token buckets.

use std::time::Duration;

use crate::time::Moment;

/// A bucket's size and speed. The bucket itself is kept as the moment at which it is full again.
pub struct Rate {
    pub cost: Duration,
    pub burst: u32,
}

impl Rate {
    pub fn allows(&self, full_at: Moment, now: Moment) -> bool {
        full_at + self.cost <= now + self.cost * self.burst
    }

    pub fn charge(&self, full_at: &mut Moment, now: Moment) {
        *full_at = (now.max(*full_at) + self.cost).min(now + self.cost * self.burst);
    }

    pub fn refund(&self, full_at: &mut Moment) {
        *full_at = full_at.saturating_sub(self.cost);
    }
}
