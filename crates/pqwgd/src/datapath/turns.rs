//! Lets threads work on batches at once, yet emit each peer's packets in the order read.

use arrayvec::ArrayVec;
use parking_lot::{Condvar, Mutex, MutexGuard};
use pqwg_core::Fingerprint;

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

/// The peers of a batch, sorted into 64 buckets. A collision only costs a wait.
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
}

impl Flows {
    const UNKNOWN: Flows = Flows(u64::MAX);

    pub(super) fn add(&mut self, peer: Fingerprint) {
        self.0 |= 1 << (peer.as_bytes()[1] % 64);
    }
}

impl Turns {
    pub(super) fn begin_reading(&self) -> Reading<'_> {
        Reading { turns: self, _guard: self.reading.lock() }
    }
}

impl<'t> Reading<'t> {
    /// Ends the read of a batch.
    pub(super) fn finish(self) -> Ticket<'t> {
        let mut line = self.turns.line.lock();
        line.issued += 1;
        let number = line.issued;
        line.waiting.push((number, Flows::UNKNOWN));
        Ticket { turns: self.turns, number }
    }
}

impl Ticket<'_> {
    /// Says whose packets the batch holds, and returns once no earlier batch may hold any of theirs.
    pub(super) fn wait(&self, flows: Flows) {
        self.declare(flows);
        for _ in 0..YIELDS_BEFORE_SLEEP {
            if self.is_due(&self.turns.line.lock(), flows) {
                return;
            }
            std::thread::yield_now();
        }
        let mut line = self.turns.line.lock();
        self.turns.line_moved.wait_while(&mut line, |line| !self.is_due(line, flows));
    }

    fn declare(&self, flows: Flows) {
        let mut line = self.turns.line.lock();
        if let Some(ours) = line.waiting.iter_mut().find(|(number, _)| *number == self.number) {
            ours.1 = flows;
        }
        drop(line);
        self.turns.line_moved.notify_all();
    }

    fn is_due(&self, line: &Line, flows: Flows) -> bool {
        let mut earlier = line.waiting.iter().take_while(|(number, _)| *number < self.number);
        earlier.all(|(_, theirs)| theirs.0 & flows.0 == 0)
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
        hosts.iter().for_each(|&host| flows.add(Fingerprint::from_bytes([host; 32])));
        flows
    }

    #[test]
    fn a_batch_waits_only_for_earlier_ones_of_its_peers() {
        let turns = Turns::default();
        let is_due = |ticket: &Ticket, hosts| ticket.is_due(&turns.line.lock(), flows(hosts));
        let [first, other, both] = [(); 3].map(|()| turns.begin_reading().finish());
        assert!(!is_due(&other, &[2]), "the first batch could be anyone's");
        first.wait(flows(&[1]));
        other.wait(flows(&[2]));
        drop(other);
        assert!(!is_due(&both, &[1, 2]));
        drop(first);
        assert!(is_due(&both, &[1, 2]));
    }

    #[test]
    fn threads_emit_a_flow_in_the_order_read() {
        let (turns, source, emitted) =
            (Turns::default(), AtomicU32::new(0), Mutex::new(Vec::new()));
        let work = || {
            for _ in 0..100 {
                let reading = turns.begin_reading();
                let batch = source.fetch_add(1, Ordering::Relaxed);
                let ticket = reading.finish();
                if batch % 3 == 0 {
                    std::thread::sleep(std::time::Duration::from_micros(50));
                }
                ticket.wait(flows(&[1]));
                emitted.lock().push(batch);
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
        assert!(emitted.into_inner().into_iter().eq(0..400));
    }
}
