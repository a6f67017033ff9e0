//! Loops that tick, and loops that sleep until the next deadline.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::super::{Tunn, TunnResult, WireGuardError};
use super::{SECOND, key, packet, sent_by, tunn};
use crate::{Outcome, Suite};

/// Two of BoringTun's usual loops, which call again only after `decapsulate`.
struct Loops {
    tunns: [Tunn; 2],
    now: Instant,
    wire: VecDeque<(usize, Vec<u8>)>,
    delivered: usize,
    errors: Vec<WireGuardError>,
}

impl Loops {
    fn new(suite: Suite, keepalive: Option<u16>) -> Loops {
        let (a, b) = (key(suite, 0), key(suite, 1));
        let tunns = [tunn(&a, &b, keepalive, 0), tunn(&b, &a, None, 1)];
        Loops {
            tunns,
            now: Instant::now(),
            wire: VecDeque::new(),
            delivered: 0,
            errors: Vec::new(),
        }
    }

    /// True after `WriteToNetwork`.
    fn call(
        &mut self,
        side: usize,
        call: impl for<'a> FnOnce(&mut Tunn, &'a mut [u8], Instant) -> TunnResult<'a>,
    ) -> bool {
        match call(&mut self.tunns[side], &mut [0; 2048], self.now) {
            TunnResult::WriteToNetwork(datagram) => {
                self.wire.push_back((1 - side, datagram.to_vec()));
                return true;
            }
            // An InitConf is repeated until a packet comes back.
            TunnResult::Done | TunnResult::Err(WireGuardError::UnexpectedPacket) => {}
            TunnResult::Err(error) => self.errors.push(error),
            _ => self.delivered += 1,
        }
        false
    }

    fn settle(&mut self) {
        while let Some((side, mut datagram)) = self.wire.pop_front() {
            while self.call(side, |tunn, dst, now| tunn.decapsulate_at(None, &datagram, dst, now)) {
                datagram.clear();
            }
        }
    }

    fn send(&mut self, side: usize) {
        self.call(side, |tunn, dst, now| tunn.encapsulate_at(&packet(1), dst, now));
        self.settle();
    }

    fn tick(&mut self, after: Duration) {
        self.now += after;
        for side in [0, 1] {
            self.call(side, |tunn, dst, now| tunn.update_timers_at(dst, now));
        }
        self.settle();
    }

    fn count(&self, side: usize, suite: Suite, outcome: Outcome) -> u64 {
        self.tunns[side].device.counters().handshakes(suite, outcome)
    }
}

#[test]
fn a_timer_of_a_second_connects_with_one_handshake() {
    for &suite in Suite::ALL.iter().filter(|suite| !suite.uses_mceliece()) {
        // Real timers run late.
        for period in [SECOND, SECOND * 3 / 2] {
            let mut loops = Loops::new(suite, Some(25));
            suite.init_hello_sizes().iter().for_each(|_| loops.tick(period));
            assert_eq!(loops.count(1, suite, Outcome::Completed), 1, "{suite}");
            (0..10).for_each(|_| loops.tick(period));
            assert_eq!(loops.count(0, suite, Outcome::Initiated), 1, "{suite}");
            assert!(loops.errors.is_empty(), "{:?}", loops.errors);
        }
    }
}

#[test]
fn a_timer_of_a_second_recovers_from_loss_and_rekeys_without_any() {
    let suite = Suite::L3MlKem1024;
    let mut loops = Loops::new(suite, None);
    loops.call(0, |tunn, dst, now| tunn.encapsulate_at(&packet(1), dst, now));
    loops.wire.clear();
    (0..6).for_each(|_| loops.tick(SECOND));
    assert_eq!(loops.delivered, 1);

    for _ in 0..400 {
        loops.send(0);
        loops.send(1);
        loops.tick(SECOND);
    }
    assert_eq!((loops.delivered, loops.count(1, suite, Outcome::Answered)), (801, 4));
    assert!(loops.errors.is_empty(), "{:?}", loops.errors);
}

#[test]
fn a_timer_too_slow_for_an_init_hello_is_told_so() {
    let mut loops = Loops::new(Suite::L3MlKem1024, Some(25));
    (0..4).for_each(|_| loops.tick(2 * SECOND));
    use WireGuardError::IncorrectPacketLength as TooSlow;
    assert!(matches!(loops.errors[..], [TooSlow, TooSlow]), "{:?}", loops.errors);
}

#[test]
fn a_loop_that_sleeps_until_the_deadline_misses_nothing() {
    let suite = Suite::L3MlKem1024;
    let mut loops = Loops::new(suite, Some(25));
    assert_eq!(loops.tunns[1].next_timer_update(), None);
    let (end, mut wakes) = (loops.now + 300 * SECOND, 0);
    while let Some(next) = loops.tunns.iter().flat_map(Tunn::next_timer_update).min()
        && next < end
    {
        loops.tick(next.saturating_duration_since(loops.now));
        wakes += 1;
        assert!(wakes < 60, "the deadline stands still");
    }
    // At the start, and with the keepalives at 125 and 250 s.
    assert_eq!(loops.count(1, suite, Outcome::Completed), 3);
    assert!(loops.tunns[1].time_since_last_handshake().unwrap() <= 50 * SECOND);
    assert!(loops.errors.is_empty(), "{:?}", loops.errors);
}

#[test]
fn a_rekey_that_a_packet_starts_is_due_at_once_and_can_be_drained() {
    let suite = Suite::L3MlKem1024;
    let mut loops = Loops::new(suite, None);
    loops.send(0);
    (0..130).for_each(|_| loops.tick(SECOND));
    let now = loops.now;
    let tunn = &mut loops.tunns[0];

    let sent = sent_by(tunn, |tunn, dst| {
        let result = tunn.encapsulate_at(&packet(1), dst, now);
        assert_eq!(tunn.next_timer_update(), Some(now));
        result
    });
    let sizes: Vec<usize> = sent.iter().map(Vec::len).collect();
    assert_eq!((sizes[0], &sizes[1..]), (52, &suite.init_hello_sizes()[..]));
    assert!(tunn.next_timer_update().unwrap() >= now + SECOND);
}
