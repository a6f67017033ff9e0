//! Lets threads work on batches at once, yet emit each peer's packets in the order read.

use arrayvec::ArrayVec;
#[cfg(not(test))]
use parking_lot::{Condvar, Mutex, MutexGuard};
use pqwg_core::Fingerprint;
#[cfg(test)]
use pqwg_tests::races::locks::{Condvar, Mutex, MutexGuard};

use super::threads::MAX_PACKET_THREADS;

/// A turn usually comes within microseconds, sooner than a sleeping thread could be woken.
const YIELDS_BEFORE_SLEEP: usize = if cfg!(test) { 1 } else { 32 };

/// The order of one direction.
#[derive(Default)]
pub(super) struct Sequencer {
    reading: Mutex<()>,
    queue: Mutex<Queue>,
    queue_moved: Condvar,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    /// Tickets not yet returned, oldest first. A thread holds at most one.
    waiting: ArrayVec<(u64, PeerSet), MAX_PACKET_THREADS>,
}

/// The peers of a batch, sorted into 64 buckets. A collision only costs a wait.
#[derive(Clone, Copy, Default)]
pub(super) struct PeerSet(u64);

/// The sole right to read.
pub(super) struct Reading<'t> {
    sequencer: &'t Sequencer,
    _guard: MutexGuard<'t, ()>,
}

/// A batch's place in the queue. Dropping it, also in a panic, lets later batches go.
pub(super) struct Ticket<'t> {
    sequencer: &'t Sequencer,
    number: u64,
}

impl PeerSet {
    const UNKNOWN: PeerSet = PeerSet(u64::MAX);

    pub(super) fn add(&mut self, peer: Fingerprint) {
        self.0 |= 1 << (peer.as_bytes()[1] % 64);
    }
}

impl Sequencer {
    pub(super) fn begin_reading(&self) -> Reading<'_> {
        Reading { sequencer: self, _guard: self.reading.lock() }
    }
}

impl<'t> Reading<'t> {
    /// Ends the read of a batch.
    pub(super) fn finish(self) -> Ticket<'t> {
        let mut queue = self.sequencer.queue.lock();
        queue.issued += 1;
        let number = queue.issued;
        queue.waiting.push((number, PeerSet::UNKNOWN));
        Ticket { sequencer: self.sequencer, number }
    }
}

impl Ticket<'_> {
    /// Says whose packets the batch holds, and returns once no earlier batch may hold any of theirs.
    pub(super) fn wait(&self, peers: PeerSet) {
        self.declare(peers);
        for _ in 0..YIELDS_BEFORE_SLEEP {
            if self.is_due(&self.sequencer.queue.lock(), peers) {
                return;
            }
            std::thread::yield_now();
        }
        let mut queue = self.sequencer.queue.lock();
        self.sequencer.queue_moved.wait_while(&mut queue, |queue| !self.is_due(queue, peers));
    }

    fn declare(&self, peers: PeerSet) {
        let mut queue = self.sequencer.queue.lock();
        if let Some(ours) = queue.waiting.iter_mut().find(|(number, _)| *number == self.number) {
            ours.1 = peers;
        }
        drop(queue);
        self.sequencer.queue_moved.notify_all();
    }

    fn is_due(&self, queue: &Queue, peers: PeerSet) -> bool {
        let mut earlier = queue.waiting.iter().take_while(|(number, _)| *number < self.number);
        earlier.all(|(_, theirs)| theirs.0 & peers.0 == 0)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.sequencer.queue.lock().waiting.retain(|(number, _)| *number != self.number);
        self.sequencer.queue_moved.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use pqwg_tests::races::{explore, together};

    use super::*;

    fn peers(hosts: &[u8]) -> PeerSet {
        let mut peers = PeerSet::default();
        hosts.iter().for_each(|&host| peers.add(Fingerprint::from_bytes([host; 32])));
        peers
    }

    #[test]
    fn a_batch_waits_only_for_earlier_ones_of_its_peers() {
        let sequencer = Sequencer::default();
        let is_due = |ticket: &Ticket, hosts| ticket.is_due(&sequencer.queue.lock(), peers(hosts));
        let [first, other, both] = [(); 3].map(|()| sequencer.begin_reading().finish());
        assert!(!is_due(&other, &[2]), "the first batch could be anyone's");
        first.wait(peers(&[1]));
        other.wait(peers(&[2]));
        drop(other);
        assert!(!is_due(&both, &[1, 2]));
        drop(first);
        assert!(is_due(&both, &[1, 2]));
    }

    #[test]
    fn threads_emit_each_peers_batches_in_the_order_read() {
        const BATCHES: [&[u8]; 6] = [&[1], &[2], &[1, 2], &[], &[2], &[1]];
        explore(|| {
            let sequencer = Sequencer::default();
            let (source, emitted) = (Mutex::new(0..BATCHES.len()), Mutex::new(Vec::new()));
            let work = || loop {
                let reading = sequencer.begin_reading();
                let Some(batch) = source.lock().next() else { return };
                let ticket = reading.finish();
                // A batch with nothing to emit gives its ticket back without waiting.
                if !BATCHES[batch].is_empty() {
                    ticket.wait(peers(BATCHES[batch]));
                    emitted.lock().push(batch);
                }
            };
            together([&work, &work, &work]);
            let emitted = emitted.into_inner();
            let of = |peer| emitted.iter().filter(move |&&batch| BATCHES[batch].contains(&peer));
            assert!(of(1).eq(&[0, 2, 5]) && of(2).eq(&[1, 2, 4]), "{emitted:?}");
        });
    }
}
