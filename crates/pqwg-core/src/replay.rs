//! The window of counters already received, as a ring of words (RFC 6479).

use crate::limits::REJECT_AFTER_MESSAGES;

const WORDS: u64 = 128;
/// One word is always being recycled.
const WINDOW: u64 = (WORDS - 1) * 64;

#[derive(Default)]
pub struct ReplayWindow {
    highest: u64,
    admitted: u64,
    /// Made on first use, so that an unconfirmed session stays small.
    ring: Option<Box<[u64; WORDS as usize]>>,
}

impl ReplayWindow {
    /// True the first time for each counter in the window. Call it only for authentic packets.
    pub fn admit(&mut self, counter: u64) -> bool {
        if counter >= REJECT_AFTER_MESSAGES || self.highest.saturating_sub(counter) > WINDOW {
            return false;
        }
        let ring = self.ring.get_or_insert_with(|| Box::new([0; WORDS as usize]));
        let slot = |word: u64| (word % WORDS) as usize;
        for word in (self.highest / 64 + 1..=counter / 64).take(WORDS as usize) {
            ring[slot(word)] = 0;
        }
        self.highest = self.highest.max(counter);
        let (word, bit) = (&mut ring[slot(counter / 64)], 1 << (counter % 64));
        let fresh = *word & bit == 0;
        *word |= bit;
        self.admitted += u64::from(fresh);
        fresh
    }

    /// The share of the counters so far that never came.
    #[cfg(feature = "boringtun")]
    pub fn loss(&self) -> f32 {
        if self.admitted == 0 {
            0.0
        } else {
            1.0 - self.admitted as f32 / (self.highest + 1) as f32
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_ring_behaves_as_a_set(steps in prop::collection::vec(prop_oneof![-70i64..70, -9000i64..9000], 0..400)) {
            let (mut window, mut seen) = (ReplayWindow::default(), HashSet::new());
            let (mut counter, mut highest) = (0u64, 0u64);
            for step in steps {
                counter = counter.saturating_add_signed(step);
                highest = highest.max(counter);
                prop_assert_eq!(window.admit(counter), highest - counter <= WINDOW && seen.insert(counter));
            }
        }
    }

    #[test]
    fn the_edges_of_the_window_and_of_the_counter() {
        let mut window = ReplayWindow::default();
        assert!(!window.admit(REJECT_AFTER_MESSAGES) && !window.admit(u64::MAX));
        assert!(window.admit(REJECT_AFTER_MESSAGES - 1));
        assert!(window.admit(REJECT_AFTER_MESSAGES - 1 - WINDOW));
        assert!(!window.admit(REJECT_AFTER_MESSAGES - 2 - WINDOW));
    }
}
