//! Packets that wait for a handshake.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Each peer may always hold this much, so that dead peers cannot starve a live one.
const GUARANTEED: usize = 4 << 10;
const PER_PEER: usize = 512 << 10;
const PER_DEVICE: usize = 4 << 20;
/// What a packet costs beside its bytes.
const OVERHEAD: usize = 64;

/// The bytes that all of a device's peers hold.
#[derive(Default)]
pub struct HeldBudget(AtomicUsize);

#[derive(Default)]
pub struct Held {
    packets: VecDeque<Box<[u8]>>,
    cost: usize,
}

impl HeldBudget {
    pub fn is_used(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Makes room by dropping the oldest packets, and returns how many. The newest always stays.
    pub fn push(&mut self, packet: &[u8], budget: &HeldBudget) -> usize {
        let cost = packet.len() + OVERHEAD;
        let limit =
            || if budget.0.load(Relaxed) + cost > PER_DEVICE { GUARANTEED } else { PER_PEER };
        let mut dropped = 0;
        while self.cost + cost > limit()
            && let Some(oldest) = self.packets.pop_front()
        {
            self.cost -= oldest.len() + OVERHEAD;
            budget.0.fetch_sub(oldest.len() + OVERHEAD, Relaxed);
            dropped += 1;
        }
        self.packets.push_back(packet.into());
        self.cost += cost;
        budget.0.fetch_add(cost, Relaxed);
        dropped
    }

    pub fn take(&mut self, budget: &HeldBudget) -> VecDeque<Box<[u8]>> {
        budget.0.fetch_sub(self.cost, Relaxed);
        std::mem::take(self).packets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_peers_fill_the_budget_but_leave_room_for_a_live_one() {
        let budget = HeldBudget::default();
        let mut dead: Vec<Held> = (0..100).map(|_| Held::default()).collect();
        for _ in 0..500 {
            dead.iter_mut().for_each(|held| _ = held.push(&[0; 1400], &budget));
        }
        assert!(budget.0.load(Relaxed) <= PER_DEVICE + 100 * GUARANTEED);

        let mut live = Held::default();
        assert_eq!(live.push(&[1; 1400], &budget) + live.push(&[2; 1400], &budget), 0);
        assert_eq!(live.take(&budget).iter().map(|packet| packet[0]).collect::<Vec<_>>(), [1, 2]);
        dead.iter_mut().for_each(|held| drop(held.take(&budget)));
        assert_eq!(budget.0.load(Relaxed), 0);
    }
}
