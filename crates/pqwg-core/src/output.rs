//! What a device asks its caller to do.

use std::ops::Range;
use std::time::Duration;

use crate::device::Staged;
use crate::time::{Moment, earliest};
use crate::wire::MAX_DATAGRAM;
use crate::{Ecn, Event, Fingerprint, Path};

/// Datagrams for one path, back to back, within the limits of one UDP GSO send.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transmit<'a> {
    /// Where they go.
    pub path: Path,
    /// The peer whose endpoint that is. `None` in a reply to a source that has proved nothing.
    pub peer: Option<Fingerprint>,
    /// At most 64 datagrams, and at most 65,000 bytes unless it is one datagram.
    pub data: &'a [u8],
    /// The length of each datagram but the last, which may be shorter.
    pub segment_size: usize,
    /// For their IP headers: that of the packets inside.
    pub ecn: Ecn,
    /// It is one datagram that tests the path's MTU. Send it with "don't fragment", whatever the
    /// system believes about the path, or drop it.
    pub is_mtu_probe: bool,
}

impl<'a> Transmit<'a> {
    /// The datagrams one by one, for a socket without GSO.
    pub fn datagrams(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        self.data.chunks(self.segment_size)
    }
}

const MAX_SEGMENTS: usize = 64;
const MAX_TRANSMIT_LEN: usize = 65_000;

struct Span {
    path: Path,
    peer: Option<Fingerprint>,
    bytes: Range<usize>,
    segment_size: usize,
    ecn: Ecn,
    is_mtu_probe: bool,
}

impl Span {
    fn new(path: Path, peer: Option<Fingerprint>, ecn: Ecn, bytes: Range<usize>) -> Span {
        Span { path, peer, segment_size: bytes.len(), bytes, ecn, is_mtu_probe: false }
    }

    fn can_take(&self, datagram: &Range<usize>) -> bool {
        let len = self.bytes.len();
        self.bytes.end == datagram.start
            && datagram.len() <= self.segment_size
            && len.is_multiple_of(self.segment_size)
            && len < MAX_SEGMENTS * self.segment_size
            && len + datagram.len() <= MAX_TRANSMIT_LEN
    }
}

/// Collects the results of calls to a [`Device`](crate::Device).
///
/// Keep one for each thread. Calls append to it; deal with what it holds, then
/// [`clear`](Self::clear) it. It keeps its memory, so that packets need no allocation.
#[derive(Default)]
pub struct Output {
    /// Only grows. Its first `used` bytes hold datagrams.
    buffer: Vec<u8>,
    used: usize,
    spans: Vec<Span>,
    /// The packets that a `Sealer` has yet to seal.
    pub(crate) staged: Vec<Staged>,
    unroutable: Vec<Range<usize>>,
    events: Vec<Event>,
    wants_handshake: bool,
    deadline: Option<Moment>,
}

impl Output {
    /// An empty output.
    pub fn new() -> Output {
        Output::default()
    }

    /// The datagrams to send, in order.
    pub fn transmits(&self) -> impl Iterator<Item = Transmit<'_>> {
        self.spans.iter().map(|span| Transmit {
            path: span.path,
            peer: span.peer,
            data: &self.buffer[span.bytes.clone()],
            segment_size: span.segment_size,
            ecn: span.ecn,
            is_mtu_probe: span.is_mtu_probe,
        })
    }

    /// The IP packets that were dropped because no peer has their destination. An interface
    /// answers these with an ICMP error.
    pub fn unroutable(&self) -> impl Iterator<Item = &[u8]> {
        self.unroutable.iter().map(|packet| &self.buffer[packet.clone()])
    }

    /// What happened, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// Whether work now waits for [`Device::run_handshake`](crate::Device::run_handshake).
    pub fn wants_handshake(&self) -> bool {
        self.wants_handshake
    }

    /// Set when [`Device::handle_timeout`](crate::Device::handle_timeout) is due earlier than the
    /// device last said: the new time, on the monotonic clock.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Forgets everything, and keeps the memory.
    pub fn clear(&mut self) {
        self.used = 0;
        self.spans.clear();
        self.unroutable.clear();
        self.events.clear();
        self.wants_handshake = false;
        self.deadline = None;
    }

    /// Room for `len` bytes, which hold leftovers until they are overwritten.
    pub(crate) fn allocate(&mut self, len: usize) -> Range<usize> {
        let range = self.used..self.used + len;
        self.used = range.end;
        if self.buffer.len() < self.used {
            self.buffer.resize(self.used, 0);
        }
        range
    }

    pub(crate) fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.buffer[range]
    }

    /// Marks an allocated range as a finished datagram. No other bytes are ever sent.
    pub(crate) fn emit(&mut self, path: Path, peer: Fingerprint, ecn: Ecn, bytes: Range<usize>) {
        let peer = Some(peer);
        match self.spans.last_mut() {
            Some(last)
                if last.can_take(&bytes)
                    && last.path == path
                    && last.peer == peer
                    && last.ecn == ecn =>
            {
                last.bytes.end = bytes.end;
            }
            _ => self.spans.push(Span::new(path, peer, ecn, bytes)),
        }
    }

    /// The same for the range that was allocated last, which stays a transmit of its own.
    pub(crate) fn emit_mtu_probe(&mut self, path: Path, peer: Fingerprint, bytes: Range<usize>) {
        self.allocate(1);
        let span = Span::new(path, Some(peer), Ecn::NotEct, bytes);
        self.spans.push(Span { is_mtu_probe: true, ..span });
    }

    /// Sends the datagrams of a handshake message. Each is a transmit of its own, so that a
    /// handshake never depends on an offload.
    pub(crate) fn send(&mut self, path: Path, peer: Option<Fingerprint>, datagrams: &[u8]) {
        for datagram in datagrams.chunks(MAX_DATAGRAM) {
            // The spare byte keeps `emit` from joining the next datagram to this one.
            let start = self.allocate(datagram.len() + 1).start;
            let bytes = start..start + datagram.len();
            self.bytes(bytes.clone()).copy_from_slice(datagram);
            self.spans.push(Span::new(path, peer, Ecn::NotEct, bytes));
        }
    }

    pub(crate) fn mark_unroutable(&mut self, packet: Range<usize>) {
        self.unroutable.push(packet);
    }

    pub(crate) fn report(&mut self, event: Event) {
        self.events.push(event);
    }

    pub(crate) fn request_handshake(&mut self) {
        self.wants_handshake = true;
    }

    pub(crate) fn request_timeout(&mut self, at: Moment) {
        self.deadline = earliest([self.deadline, Some(at)]);
    }
}

impl std::fmt::Debug for Output {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The buffer is left out: it can hold plaintext.
        f.debug_struct("Output")
            .field("transmits", &self.spans.len())
            .field("events", &self.events)
            .field("wants_handshake", &self.wants_handshake)
            .field("deadline", &self.deadline)
            .finish()
    }
}
