//! Puts messages together from their datagrams.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use super::{Origin, SITE_BITS, SOURCE_BITS};
use crate::counters::AtomicCounters;
use crate::limits::REASSEMBLY_TIMEOUT;
use crate::time::Moment;
use crate::wire::{Part, Sid};
use crate::{DropCause, Fingerprint};

const SLOTS: usize = 1024;
/// How many slots the senders in one prefix of each length may have, under load.
const SHARES: [(u32, usize); 2] = [(SOURCE_BITS, 16), (SITE_BITS, 64)];

/// One message's datagrams so far. All must be of the same message type and suite.
#[derive(Default)]
pub struct Assembly {
    body: Vec<u8>,
    /// Bit `i` is set once datagram `i` has come.
    present: u8,
}

impl Assembly {
    /// Returns the body when `part` completes it. The first copy of an index wins.
    pub fn add(&mut self, part: &Part) -> Option<Vec<u8>> {
        if self.has(part) {
            return None;
        }
        self.present |= 1 << part.index;
        self.body.resize(part.layout.body_len, 0);
        self.body[part.index * part.layout.capacity()..][..part.body.len()]
            .copy_from_slice(part.body);
        let complete = self.present.count_ones() as usize == part.layout.datagram_count();
        complete.then(|| std::mem::take(self).body)
    }

    fn has(&self, part: &Part) -> bool {
        self.present >> part.index & 1 == 1
    }
}

/// The source, our key, which fixes the suite, and `sid_i`.
type Message = (SocketAddr, Fingerprint, Sid);
/// Numbers slots from the oldest.
type Serial = u64;

struct Slot {
    message: Message,
    expires: Moment,
    assembly: Assembly,
}

/// The incomplete InitHellos of all sources.
#[derive(Default)]
pub struct Pool {
    slots: BTreeMap<Serial, Slot>,
    by_message: HashMap<Message, Serial>,
    /// For each of `SHARES`.
    by_origin: [BTreeSet<(Origin, Serial)>; 2],
    next_serial: Serial,
}

impl Pool {
    pub fn is_half_full(&self) -> bool {
        self.slots.len() >= SLOTS / 2
    }

    pub fn add(
        &mut self,
        message: Message,
        part: &Part,
        under_load: bool,
        now: Moment,
        counters: &AtomicCounters,
    ) -> Option<Vec<u8>> {
        if part.layout.datagram_count() == 1 {
            return Some(part.body.to_vec());
        }
        self.expire(now, counters);
        let mut assembly = Assembly::default();
        if let Some(&serial) = self.by_message.get(&message) {
            let held = &mut self.slots.get_mut(&serial)?.assembly;
            if held.has(part) {
                return None;
            }
            // Progress renews the slot, for senders that can emit only one datagram a second.
            assembly = std::mem::take(held);
            self.free(serial);
        } else {
            self.make_room(message.0.into(), under_load, counters);
        }
        let body = assembly.add(part);
        if body.is_none() {
            self.occupy(message, assembly, now);
        }
        body
    }

    pub fn expire(&mut self, now: Moment, counters: &AtomicCounters) {
        while self.deadline().is_some_and(|expires| expires <= now) {
            self.evict_oldest(counters);
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        Some(self.slots.first_key_value()?.1.expires)
    }

    fn make_room(&mut self, origin: Origin, under_load: bool, counters: &AtomicCounters) {
        for (share, (bits, limit)) in SHARES.into_iter().enumerate().filter(|_| under_load) {
            let origin = origin.within(bits);
            let newest_first =
                self.by_origin[share].range((origin, 0)..=(origin, Serial::MAX)).rev();
            let excess: Vec<Serial> = newest_first.skip(limit - 1).map(|entry| entry.1).collect();
            counters.dropped(DropCause::Incomplete, excess.len());
            excess.into_iter().for_each(|serial| self.free(serial));
        }
        if self.slots.len() >= SLOTS {
            self.evict_oldest(counters);
        }
    }

    fn occupy(&mut self, message: Message, assembly: Assembly, now: Moment) {
        let serial = self.next_serial;
        self.next_serial += 1;
        self.slots.insert(serial, Slot { message, expires: now + REASSEMBLY_TIMEOUT, assembly });
        self.by_message.insert(message, serial);
        for (slots, (bits, _)) in self.by_origin.iter_mut().zip(SHARES) {
            slots.insert((Origin::from(message.0).within(bits), serial));
        }
    }

    fn evict_oldest(&mut self, counters: &AtomicCounters) {
        if let Some(&oldest) = self.slots.keys().next() {
            self.free(oldest);
            counters.dropped(DropCause::Incomplete, 1);
        }
    }

    fn free(&mut self, serial: Serial) {
        if let Some(Slot { message, .. }) = self.slots.remove(&serial) {
            self.by_message.remove(&message);
            for (slots, (bits, _)) in self.by_origin.iter_mut().zip(SHARES) {
                slots.remove(&(Origin::from(message.0).within(bits), serial));
            }
        }
    }
}
