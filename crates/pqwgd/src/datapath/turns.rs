//! Lets threads work on batches at once, yet emit each flow in the order that it was read.

use arrayvec::ArrayVec;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::threads::MAX_PACKET_THREADS;

/// A turn usually comes within microseconds, sooner than a sleeping thread could be woken.
const YIELDS_BEFORE_SLEEP: usize = 32;

/// The order of one direction.
#[derive(Default)]
pub(super) struct Turns {
    reading: Mutex<()>,
    line: Mutex<Line>,
    line_moved: Condvar,
}

#[derive(Default)]
struct Line {
    issued: u64,
    /// Tickets not yet returned, oldest first. A thread holds at most one.
    waiting: ArrayVec<(u64, Flows), MAX_PACKET_THREADS>,
}

/// The addresses in a batch, hashed into 64 buckets. A collision only costs a wait.
#[derive(Clone, Copy, Default)]
pub(super) struct Flows(u64);

/// The sole right to read.
pub(super) struct Reading<'t> {
    turns: &'t Turns,
    _guard: MutexGuard<'t, ()>,
}

/// A batch's place in line. Dropping it, also in a panic, lets later batches go.
pub(super) struct Ticket<'t> {
    turns: &'t Turns,
    number: u64,
    flows: Flows,
}

impl Flows {
    pub(super) fn add(&mut self, address: &[u8]) {
        let (words, _) = address.as_chunks();
        let hash = words
            .iter()
            .fold(0u32, |hash, &word| (hash ^ u32::from_be_bytes(word)).wrapping_mul(0x9e37_79b1));
        self.0 |= 1 << (hash >> 26);
    }
}

impl Turns {
    pub(super) fn begin_reading(&self) -> Reading<'_> {
        Reading { turns: self, _guard: self.reading.lock() }
    }
}

impl<'t> Reading<'t> {
    /// Ends the read of a batch that holds `flows`.
    pub(super) fn finish(self, flows: Flows) -> Ticket<'t> {
        let mut line = self.turns.line.lock();
        line.issued += 1;
        let number = line.issued;
        line.waiting.push((number, flows));
        Ticket { turns: self.turns, number, flows }
    }
}

impl Ticket<'_> {
    /// Returns once no earlier batch shares a flow with this one.
    pub(super) fn wait(&self) {
        for _ in 0..YIELDS_BEFORE_SLEEP {
            if self.is_due(&self.turns.line.lock()) {
                return;
            }
            std::thread::yield_now();
        }
        let mut line = self.turns.line.lock();
        self.turns.line_moved.wait_while(&mut line, |line| !self.is_due(line));
    }

    fn is_due(&self, line: &Line) -> bool {
        let mut earlier = line.waiting.iter().take_while(|(number, _)| *number < self.number);
        earlier.all(|(_, flows)| flows.0 & self.flows.0 == 0)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.turns.line.lock().waiting.retain(|(number, _)| *number != self.number);
        self.turns.line_moved.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    fn flows(hosts: &[u8]) -> Flows {
        let mut flows = Flows::default();
        hosts.iter().for_each(|&host| flows.add(&[10, 0, 0, host]));
        flows
    }

    #[test]
    fn a_batch_waits_only_for_earlier_ones_of_its_flows() {
        let turns = Turns::default();
        let is_due = |ticket: &Ticket| ticket.is_due(&turns.line.lock());
        let [first, other, both] =
            [&[1][..], &[2], &[1, 2]].map(|hosts| turns.begin_reading().finish(flows(hosts)));
        assert!(is_due(&first) && is_due(&other) && !is_due(&both));
        drop(other);
        assert!(!is_due(&both));
        drop(first);
        assert!(is_due(&both));
    }

    #[test]
    fn threads_emit_a_flow_in_the_order_read() {
        let (turns, source, emitted) =
            (Turns::default(), AtomicU32::new(0), Mutex::new(Vec::new()));
        let work = || {
            for _ in 0..100 {
                let reading = turns.begin_reading();
                let batch = source.fetch_add(1, Ordering::Relaxed);
                let ticket = reading.finish(flows(&[1]));
                if batch % 3 == 0 {
                    std::thread::sleep(std::time::Duration::from_micros(50));
                }
                ticket.wait();
                emitted.lock().push(batch);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert!(emitted.into_inner().into_iter().eq(0..400));
    }
}
