//! From the network to the link.

use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use pqwg_core::{Now, Output, Protocol};

use super::link::{BATCH_FRAMES, Closed, Senders};
use super::offload::{self, Coalescer};
use super::sequencer::PeerSet;
use super::transport::{MAX_RECEIVED, Received};
use super::{Fill, Sample, Shared, Transport, framing};
use crate::sys::clock;

/// Room for the longest datagram, frame or GRO bundle. The odd cache lines keep the slots' first bytes,
/// which are all that small datagrams use, out of each other's cache sets.
const SLOT: usize = (64 << 10) + 5 * 64;
/// A batch aims at this many bytes, so that it is still in the cache when it is written,
const BATCH_BYTES: usize = 320 << 10;
/// and at this many datagrams.
const BATCH_DATAGRAMS: usize = 256;

/// One thread's datagrams, decrypted where they were received.
pub(super) struct Inbound {
    buffer: Box<[u8]>,
    received: ArrayVec<Received, MAX_RECEIVED>,
    /// How many slots the next read offers, guessed from how full the last ones were.
    slots: usize,
    packets: Vec<Range<usize>>,
    senders: Senders,
    coalescer: Coalescer,
    /// The second and the destination of the latest sample.
    sampled: Option<(u64, IpAddr)>,
}

impl Inbound {
    pub(super) fn new() -> Inbound {
        Inbound {
            buffer: vec![0; MAX_RECEIVED * SLOT].into(),
            received: ArrayVec::new(),
            slots: MAX_RECEIVED,
            packets: Vec::with_capacity(4 * BATCH_DATAGRAMS),
            senders: Senders::default(),
            coalescer: Coalescer::with_capacity(4 * BATCH_DATAGRAMS),
            sampled: None,
        }
    }

    /// Receives, decrypts and delivers one batch from a `source` of the transport.
    ///
    /// A host that forwards or answers a packet puts it into the link's queue during our write, and
    /// that queue is short. So the batch is written in parts, and `after_write` is told the number of
    /// frames in each.
    pub(super) fn carry(
        &mut self,
        shared: &Shared,
        transport: &dyn Transport,
        source: usize,
        out: &mut Output,
        mut after_write: impl FnMut(usize, &mut Output) -> Result<(), Closed>,
    ) -> Result<Fill, Closed> {
        let reading = shared.inbound.begin_reading();
        let slots = self.buffer[..self.slots * SLOT].chunks_exact_mut(SLOT);
        transport.receive(source, slots, &mut self.received).map_err(Closed::Broken)?;
        let fill = match self.received.len() {
            0 => return Ok(Fill::Empty),
            count if count < self.slots => Fill::Partial,
            _ => Fill::Full,
        };
        let ticket = reading.finish();

        let now = clock::now();
        let peers = self.open(shared, now, out);
        shared.dispatch(transport, out);
        if self.packets.is_empty() {
            drop(ticket);
        } else {
            let mut runs =
                self.coalescer.runs(&self.buffer, &self.packets, shared.link.mergeable());
            ticket.wait(peers);
            while runs.len() > BATCH_FRAMES {
                shared.link.write(&mut runs.by_ref().take(BATCH_FRAMES), &self.senders);
                after_write(BATCH_FRAMES, out)?;
            }
            let last_part = runs.len();
            shared.link.write(&mut runs, &self.senders);
            drop((ticket, runs));
            after_write(last_part, out)?;
            self.sample(shared, now.monotonic);
        }
        self.slots = self.next_slots();
        Ok(fill)
    }

    /// Decrypts in place, and notes where in the buffer the packets lie.
    fn open(&mut self, shared: &Shared, now: Now, out: &mut Output) -> PeerSet {
        let mut peers = PeerSet::default();
        let base = self.buffer.as_ptr().addr();
        let slots = self.buffer.chunks_exact_mut(SLOT).zip(&self.received);
        let datagrams = slots.flat_map(|(slot, received)| {
            let mut rest = &mut slot[..received.length];
            let datagrams = std::iter::from_fn(move || match received.path.protocol {
                _ if rest.is_empty() => None,
                Protocol::Tcp => framing::split_off(&mut rest),
                _ => rest.split_off_mut(..received.segment_size.min(rest.len())),
            });
            datagrams.map(|datagram| (received.path, datagram))
        });
        self.packets.clear();
        self.senders.clear();
        let wants_senders = shared.link.wants_senders();
        shared.device.open(datagrams, now, out, |peer, packet| {
            peers.add(peer);
            if wants_senders {
                self.senders.note(packet, peer);
            }
            let start = packet.as_ptr().addr() - base;
            self.received[start / SLOT].ecn.decapsulate(packet);
            offload::clamp_mss(packet, |source| shared.device.packet_limit(source));
            self.packets.push(start..start + packet.len());
        });
        peers
    }

    /// Offers the batch's first packet, so that the owner can ask what the host did with it.
    fn sample(&mut self, shared: &Shared, now: Duration) {
        let first = &self.buffer[self.packets[0].clone()];
        let Some((source, destination)) = offload::addresses(first) else { return };
        let sampled = (now.as_secs(), destination);
        if self.sampled.replace(sampled) != Some(sampled) {
            shared.notices.sample(Sample::Delivered { source, destination }, now);
        }
    }

    fn next_slots(&self) -> usize {
        let (mut bytes, mut datagrams) = (1, 1);
        for received in &self.received {
            bytes += received.length;
            datagrams += received.length / received.segment_size;
        }
        let slots = self.received.len();
        let slots = (slots * BATCH_BYTES / bytes).min(slots * BATCH_DATAGRAMS / datagrams);
        slots.clamp(2, MAX_RECEIVED)
    }
}
