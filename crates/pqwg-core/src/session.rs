//! A pair of transport keys. Transport is WireGuard's, and never learns the suite.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arrayvec::ArrayVec;
use pqwg_aead::{Key, MAX_BATCH, Packet};

use crate::handshake::{Outcome, Role};
use crate::limits::{REJECT_AFTER_MESSAGES, REJECT_AFTER_TIME, REKEY_AFTER_MESSAGES};
use crate::locks::Mutex;
use crate::peer::PairingId;
use crate::replay::ReplayWindow;
use crate::time::Moment;
use crate::wire::{self, Sid, TRANSPORT_HEADER_LEN};

pub struct Session {
    pub role: Role,
    pub pairing: PairingId,
    pub local_sid: Sid,
    pub remote_sid: Sid,
    /// When RespHello was sent or received.
    pub born: Moment,
    send_key: Key,
    receive_key: Key,
    next_counter: AtomicU64,
    /// Read and written under its peer's lock.
    is_left: AtomicBool,
    pub replay: Mutex<ReplayWindow>,
}

impl Session {
    pub fn new(
        keys: &Outcome,
        (role, pairing): (Role, PairingId),
        local_sid: Sid,
        remote_sid: Sid,
        born: Moment,
    ) -> Session {
        Session {
            role,
            pairing,
            local_sid,
            remote_sid,
            born,
            send_key: Key::new(&keys.send_key),
            receive_key: Key::new(&keys.receive_key),
            next_counter: AtomicU64::new(0),
            is_left: AtomicBool::new(false),
            replay: Mutex::default(),
        }
    }

    pub fn age(&self, now: Moment) -> Duration {
        now.saturating_sub(self.born)
    }

    pub fn is_alive(&self, now: Moment) -> bool {
        self.age(now) < REJECT_AFTER_TIME
    }

    /// Notes that it may belong to another host than the one that we send to now.
    pub fn leave(&self) {
        self.is_left.store(true, Relaxed);
    }

    pub fn come_back(&self) {
        self.is_left.store(false, Relaxed);
    }

    pub fn is_left(&self) -> bool {
        self.is_left.load(Relaxed)
    }

    pub fn is_worn(&self) -> bool {
        self.next_counter.load(Relaxed) >= REKEY_AFTER_MESSAGES
    }

    /// Takes `count` counters in one atomic step, so none is ever given twice. Returns the first.
    pub fn reserve(&self, count: usize) -> Option<u64> {
        let advance =
            |next: u64| next.checked_add(count as u64).filter(|&end| end <= REJECT_AFTER_MESSAGES);
        self.next_counter.fetch_update(Relaxed, Relaxed, advance).ok()
    }

    /// Seals datagrams in place, under reserved counters from `first` on. Each holds room for the
    /// header, then the padded packet, then room for the tag.
    pub fn seal<'a>(&self, first: u64, datagrams: impl Iterator<Item = &'a mut [u8]>) {
        let mut packets = datagrams.zip(first..).map(|(datagram, counter)| {
            let (header, data) = datagram.split_at_mut(TRANSPORT_HEADER_LEN);
            wire::write_transport_header(header, self.remote_sid, counter);
            Packet { counter, data }
        });
        loop {
            let mut batch: ArrayVec<Packet, MAX_BATCH> = packets.by_ref().take(MAX_BATCH).collect();
            if batch.is_empty() {
                return;
            }
            self.send_key.seal(&mut batch);
        }
    }

    /// Decrypts in place. Bit `i` of the result says that packet `i` is authentic.
    pub fn open(&self, packets: &mut [Packet]) -> u64 {
        self.receive_key.open(packets)
    }

    /// Narrows the mask from `open` to the packets that are also new.
    pub fn reject_replays(&self, packets: &[Packet], authentic: u64) -> u64 {
        let mut window = self.replay.lock();
        let fresh = |&i: &usize| authentic >> i & 1 == 1 && window.admit(packets[i].counter);
        (0..packets.len()).filter(fresh).fold(0, |mask, i| mask | 1 << i)
    }
}

/// Padding goes to a multiple of 16, but never past the MTU.
pub fn padded_len(len: usize, mtu: usize) -> usize {
    len.next_multiple_of(16).min(mtu.max(len))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_call_for_a_rekey_and_then_run_out() {
        let keys =
            Outcome { send_key: [1; 32].into(), receive_key: [2; 32].into(), confirmation: None };
        let session = Session::new(&keys, (Role::Responder, 0), [0; 4], [0; 4], Moment::ZERO);
        session.next_counter.store(REKEY_AFTER_MESSAGES - 1, Relaxed);
        assert!(!session.is_worn());
        assert_eq!(session.reserve(1), Some(REKEY_AFTER_MESSAGES - 1));
        assert!(session.is_worn());

        session.next_counter.store(REJECT_AFTER_MESSAGES - 2, Relaxed);
        assert_eq!(session.reserve(3), None);
        assert_eq!(session.reserve(2), Some(REJECT_AFTER_MESSAGES - 2));
        assert_eq!(session.reserve(1), None);
    }

    #[test]
    fn padding_stops_at_the_mtu() {
        let padded = [0, 1, 16, 1408, 1409, 1420, 1421].map(|len| padded_len(len, 1420));
        assert_eq!(padded, [0, 16, 16, 1408, 1420, 1420, 1421]);
    }
}
