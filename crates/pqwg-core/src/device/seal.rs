//! The way out: route, reserve counters, encrypt in place.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Device, locked::LockedPeer};
use crate::control::probe::Probe;
use crate::limits::SEND_UNTIL;
use crate::peer::Peer;
use crate::session::{Session, padded_len};
use crate::wire::{TRANSPORT_HEADER_LEN, TRANSPORT_OVERHEAD};
use crate::{DropCause, Ecn, Fingerprint, Now, Output, Path, ip};

impl Device {
    /// Encrypts IP packets for the peers whose allowed IPs hold their destinations.
    ///
    /// A packet for a peer without a session waits, within a bound, and starts a handshake. Give
    /// as many packets at once as you have: a batch is encrypted several times faster.
    pub fn seal<'p>(
        &self,
        packets: impl IntoIterator<Item = &'p [u8]>,
        now: Now,
        out: &mut Output,
    ) {
        let mut sealer = self.sealer(now, out);
        packets.into_iter().for_each(|packet| sealer.push(packet));
    }

    /// Like [`seal`](Self::seal), for a caller who builds packets and would rather not copy them.
    pub fn sealer<'a>(&'a self, now: Now, out: &'a mut Output) -> Sealer<'a> {
        Sealer { device: self, mtu: self.mtu.load(Relaxed), now, out }
    }

    fn seal_staged(&self, mut staged: &[Staged], now: Now, out: &mut Output) {
        while !staged.is_empty() {
            let (peer, count) = self.route_run(staged, out);
            let run;
            (run, staged) = staged.split_at(count);
            match peer {
                Some(peer) => self.seal_run(&peer, run, now, out),
                None => self.drop_unroutable(&run[0], now, out),
            }
        }
    }

    /// The first packet's peer, and how many packets in a row have the same. One without a peer is
    /// a run by itself.
    fn route_run(&self, staged: &[Staged], out: &mut Output) -> (Option<Arc<Peer>>, usize) {
        let tables = self.tables.read();
        let mut destinations =
            staged.iter().map(|one| Some(ip::Header::parse(one.packet(out))?.destination));
        let Some(first) = destinations.next().flatten() else { return (None, 1) };
        let Some(peer) = tables.routes.lookup(first) else { return (None, 1) };
        let same_peer = |next| {
            next == first
                || tables.routes.lookup(next).is_some_and(|other| Arc::ptr_eq(other, peer))
        };
        let followers = destinations.take_while(|next| next.is_some_and(same_peer)).count();
        (Some(peer.clone()), 1 + followers)
    }

    fn drop_unroutable(&self, staged: &Staged, now: Now, out: &mut Output) {
        let Some(header) = ip::Header::parse(staged.packet(out)) else {
            return self.counters.dropped(DropCause::NotIp, 1);
        };
        let start = staged.datagram.start + TRANSPORT_HEADER_LEN;
        out.mark_unroutable(start..start + header.len);
        self.drop_packet(DropCause::NoRoute, None, header, now, out);
    }

    pub(super) fn seal_run(&self, peer: &Arc<Peer>, run: &[Staged], now: Now, out: &mut Output) {
        let mut locked = self.lock(peer, now, out);
        let Some(permit) = locked.permit(run) else {
            return locked.hold(run);
        };
        drop(locked);
        permit.seal(run, out);
    }
}

/// Collects packets in the output's own buffer, and encrypts them there when it is dropped.
pub struct Sealer<'a> {
    device: &'a Device,
    mtu: usize,
    now: Now,
    out: &'a mut Output,
}

impl Sealer<'_> {
    /// Adds a copy of an IP packet.
    pub fn push(&mut self, packet: &[u8]) {
        self.push_with(packet.len(), |slot| slot.copy_from_slice(packet));
    }

    /// Adds an IP packet of `len` bytes. `write` must fill all of its slot, which holds leftovers.
    #[inline]
    pub fn push_with(&mut self, len: usize, write: impl FnOnce(&mut [u8])) {
        let staged = Staged::new(len, self.mtu, self.out, write);
        self.out.staged.push(staged);
    }

    /// Encrypts the packets now.
    pub fn finish(self) {}
}

impl Drop for Sealer<'_> {
    fn drop(&mut self) {
        let mut staged = std::mem::take(&mut self.out.staged);
        self.device.seal_staged(&staged, self.now, self.out);
        staged.clear();
        self.out.staged = staged;
    }
}

impl std::fmt::Debug for Sealer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sealer").field("packets", &self.out.staged.len()).finish_non_exhaustive()
    }
}

/// A padded packet in the output's buffer, with room around it for the header and the tag.
pub(crate) struct Staged {
    datagram: Range<usize>,
    packet_len: usize,
    ecn: Ecn,
}

impl Staged {
    #[inline]
    pub(super) fn new(
        packet_len: usize,
        mtu: usize,
        out: &mut Output,
        write: impl FnOnce(&mut [u8]),
    ) -> Staged {
        let padded_len = padded_len(packet_len, mtu);
        let datagram = out.allocate(padded_len + TRANSPORT_OVERHEAD);
        let padded = &mut out.bytes(datagram.clone())[TRANSPORT_HEADER_LEN..][..padded_len];
        let (packet, padding) = padded.split_at_mut(packet_len);
        write(packet);
        padding.fill(0);
        Staged { datagram, packet_len, ecn: Ecn::of(packet) }
    }

    fn packet<'a>(&self, out: &'a mut Output) -> &'a [u8] {
        &out.bytes(self.datagram.clone())[TRANSPORT_HEADER_LEN..][..self.packet_len]
    }
}

/// The right to send one run of packets. It needs no lock.
struct Permit {
    session: Arc<Session>,
    first_counter: u64,
    path: Path,
    peer: Fingerprint,
}

impl Permit {
    /// The datagrams of a run lie back to back.
    fn seal(self, run: &[Staged], out: &mut Output) {
        let (Some(first), Some(last)) = (run.first(), run.last()) else { return };
        let mut bytes = out.bytes(first.datagram.start..last.datagram.end);
        let datagrams = run
            .iter()
            .map(|one| bytes.split_off_mut(..one.datagram.len()).expect("a run is contiguous"));
        self.session.seal(self.first_counter, datagrams);
        run.iter().for_each(|one| out.emit(self.path, self.peer, one.ecn, one.datagram.clone()));
    }
}

impl LockedPeer<'_> {
    /// Books a run as sent, or gives `None` if it is empty or no session can carry it.
    fn permit(&mut self, run: &[Staged]) -> Option<Permit> {
        let is_data = run.first()?.packet_len > 0;
        let permit = self.permit_without_data(run)?;
        if is_data {
            self.state.timers.data_sent(self.now);
            if let Some(watch) = &mut self.state.watch {
                watch.note_data(self.now);
                let longest = run.iter().map(|one| one.datagram.len()).max();
                watch.mtu.note_sent(longest.unwrap_or(0), self.now);
            }
        }
        Some(permit)
    }

    /// The same for what counts as a keepalive, and so is owed none.
    fn permit_without_data(&mut self, run: &[Staged]) -> Option<Permit> {
        let path = self.state.path?;
        let session =
            self.state.sessions.last().filter(|last| last.age(self.now) < SEND_UNTIL)?.clone();
        let first_counter = session.reserve(run.len())?;

        self.state.tx_bytes += run.iter().map(|one| one.datagram.len() as u64).sum::<u64>();
        self.anything_sent();
        if session.is_worn()
            || self.state.rekey_after.is_some_and(|age| session.age(self.now) >= age)
        {
            self.request_handshake();
        }
        Some(Permit { session, first_counter, path, peer: self.state.fingerprint() })
    }

    fn hold(&mut self, run: &[Staged]) {
        if self.state.keys.is_none() {
            return self.device.counters.dropped(DropCause::NoRoute, run.len());
        }
        if self.state.is_closed {
            return self.device.counters.dropped(DropCause::Disabled, run.len());
        }
        for one in run {
            let dropped = self.state.held.push(one.packet(self.out), &self.device.held);
            self.device.counters.dropped(DropCause::NoSession, dropped);
        }
        self.request_handshake_for_data();
    }

    /// Sends the packets that waited for a session. False if there were none.
    pub fn send_held(&mut self) -> bool {
        let held = self.state.held.take(&self.device.held);
        let run = self.stage(held);
        if run.is_empty() {
            return false;
        }
        match self.permit(&run) {
            Some(permit) => permit.seal(&run, self.out),
            None => self.hold(&run),
        }
        true
    }

    /// Sends packets that need no route, and that are lost without a session.
    pub fn send_plain(&mut self, packets: impl Iterator<Item: AsRef<[u8]>>) {
        let run = self.stage(packets);
        match self.permit(&run) {
            Some(permit) => permit.seal(&run, self.out),
            None => run.iter().for_each(|one| self.out.bytes(one.datagram.clone()).fill(0)),
        }
    }

    /// With a `length`, its datagram has exactly that, and tests the path's MTU.
    pub fn send_probe(&mut self, probe: Probe, length: Option<usize>) {
        let mut packet = probe.encode();
        let padded = length.map_or(Probe::SHORT_LEN, |it| it - TRANSPORT_OVERHEAD);
        packet.resize(padded, 0);
        let run = [Staged::new(padded, 0, self.out, |slot| slot.copy_from_slice(&packet))];
        let Some(permit) = self.permit_without_data(&run) else { return };
        if length.is_none() {
            return permit.seal(&run, self.out);
        }
        let [Staged { datagram, .. }] = run;
        permit.session.seal(permit.first_counter, [self.out.bytes(datagram.clone())].into_iter());
        self.out.emit_mtu_probe(permit.path, permit.peer, datagram);
    }

    /// Sends a short probe on another session and path than those in use.
    pub fn send_probe_on(&mut self, session: Arc<Session>, path: Path) {
        let packet = Probe::Request { serial: 0 }.encode();
        let run = self.stage([packet]);
        let Some(first_counter) = session.reserve(1) else { return };
        self.state.tx_bytes += run[0].datagram.len() as u64;
        Permit { session, first_counter, path, peer: self.state.fingerprint() }
            .seal(&run, self.out);
    }

    fn stage(&mut self, packets: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Staged> {
        let mtu = self.device.mtu.load(Relaxed);
        let mut stage = |packet: &[u8]| {
            Staged::new(packet.len(), mtu, self.out, |slot| slot.copy_from_slice(packet))
        };
        packets.into_iter().map(|packet| stage(packet.as_ref())).collect()
    }

    /// Without a session, a handshake serves the same purpose.
    pub fn send_keepalive(&mut self) {
        let run = [Staged::new(0, 0, self.out, |_| {})];
        match self.permit(&run) {
            Some(permit) => permit.seal(&run, self.out),
            None => {
                self.anything_sent();
                self.request_handshake();
            }
        }
    }
}
