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
        self.allows_at(full_at) <= now
    }

    /// When the bucket holds a token.
    pub fn allows_at(&self, full_at: Moment) -> Moment {
        (full_at + self.cost).saturating_sub(self.cost * self.burst)
    }

    /// Takes a token, if there is one.
    pub fn charge(&self, full_at: &mut Moment, now: Moment) {
        *full_at = (now.max(*full_at) + self.cost).min(now + self.cost * self.burst).max(*full_at);
    }

    /// Takes `count` tokens, and owes those that the bucket lacks. Debts do not add up.
    pub fn borrow(&self, full_at: &mut Moment, count: u32, now: Moment) {
        *full_at = (*full_at).clamp(now, now + self.cost * self.burst) + self.cost * count;
    }

    pub fn refund(&self, full_at: &mut Moment, count: u32) {
        *full_at = full_at.saturating_sub(self.cost * count);
    }
}
