//! A link inside the process: two bounded queues of packets.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, pin::pin};

use parking_lot::Mutex;
use pqwg_core::Fingerprint;
use tokio::sync::Notify;

use super::{Closed, Frame, Frames, Link, MAX_PACKET, Senders};
use crate::datapath::Fill;
use crate::datapath::offload::{Run, VirtioHeader};
use crate::datapath::wake::PollFlag;

/// Bytes that may wait to be encrypted. The sender can be made to wait, so this is short.
const OUTBOUND_ROOM: usize = 256 << 10;
/// Bytes that may wait for the application. The network cannot be made to wait, so this is long.
const INBOUND_ROOM: usize = 4 << 20;

/// The application's end of a tunnel that has no network interface: IP packets go in and come out
/// here, for a userspace network stack. It needs no privileges.
///
/// Every method takes `&self`, so tasks can share it in an [`Arc`]. Dropping it ends the tunnel, as
/// deleting an interface would.
pub struct PacketChannel(Arc<Queues>);

/// The datapath's end.
pub struct ChannelLink(Arc<Queues>);

struct Queues {
    outbound: Mutex<Queue>,
    /// Raised, under `outbound`'s lock, while that has packets or has ended.
    outbound_ready: PollFlag,
    outbound_room: Notify,
    inbound: Mutex<Inbox>,
    inbound_ready: Notify,
}

/// Packets, each behind its length, in a ring that never grows.
struct Queue {
    bytes: VecDeque<u8>,
    room: usize,
    closed: bool,
    /// It is closed for a flush, which its reader must outlast.
    is_flushing: bool,
}

/// Packets from peers. Where the sender changes, an empty record and its fingerprint come first.
struct Inbox {
    queue: Queue,
    /// The senders at the two ends of the queue.
    newest: Option<Fingerprint>,
    oldest: Option<Fingerprint>,
}

impl PacketChannel {
    /// Sends one IP packet through the tunnel, waiting while the tunnel is busy. If the future is
    /// dropped before it finishes, the packet is not sent. One for an address that no peer has is
    /// dropped, with no ICMP error. [`Tunnel::shutdown`](crate::Tunnel::shutdown) waits for the rest.
    ///
    /// # Errors
    /// [`BrokenPipe`](ErrorKind::BrokenPipe) once the tunnel has stopped, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for an empty packet or one over 65,535 bytes.
    pub async fn send(&self, packet: &[u8]) -> io::Result<()> {
        retry(&self.0.outbound_room, || self.try_send(packet)).await
    }

    /// Like [`send`](Self::send), but fails with [`WouldBlock`](ErrorKind::WouldBlock) instead of
    /// waiting.
    pub fn try_send(&self, packet: &[u8]) -> io::Result<()> {
        if !(1..=MAX_PACKET).contains(&packet.len()) {
            let reason = "an IP packet has 1 to 65,535 bytes";
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        let mut queue = self.0.outbound.lock();
        if queue.closed {
            return Err(stopped());
        }
        let was_empty = queue.bytes.is_empty();
        if !queue.push(packet) {
            return Err(ErrorKind::WouldBlock.into());
        }
        if was_empty {
            self.0.outbound_ready.raise();
        }
        Ok(())
    }

    /// Sends packets that we made ourselves. The tunnel gets as many at once as fit, so that it
    /// can encrypt and send them as a batch.
    #[cfg(feature = "sockets")]
    pub(crate) async fn send_all(&self, packets: impl Iterator<Item = &[u8]>) -> io::Result<()> {
        let mut packets = packets.peekable();
        if packets.peek().is_none() {
            return Ok(());
        }
        let send_what_fits = || {
            let mut queue = self.0.outbound.lock();
            if queue.closed {
                return Err(stopped());
            }
            let was_empty = queue.bytes.is_empty();
            while packets.next_if(|packet| queue.push(packet)).is_some() {}
            if was_empty {
                self.0.outbound_ready.raise();
            }
            if packets.peek().is_some() { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
        };
        retry(&self.0.outbound_room, send_what_fits).await
    }

    /// Whether the tunnel has taken every packet. It sends those that it took before it stops.
    #[cfg(feature = "cli")]
    pub(crate) fn is_drained(&self) -> bool {
        self.0.outbound.lock().bytes.is_empty()
    }

    /// Waits for one IP packet from a peer, copies it into `buffer` and returns its length. Dropping
    /// the future loses no packet.
    ///
    /// Up to 4 MiB of packets wait to be received. Past that, new ones are dropped as on any link.
    ///
    /// # Errors
    /// [`BrokenPipe`](ErrorKind::BrokenPipe) once the tunnel has stopped and no packet is left, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the packet is longer than `buffer`, which drops
    /// it. A peer's MTU may exceed ours; 65,535 bytes always suffice.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        retry(&self.0.inbound_ready, || self.try_recv(buffer)).await
    }

    /// Like [`recv`](Self::recv), but fails with [`WouldBlock`](ErrorKind::WouldBlock) instead of
    /// waiting.
    pub fn try_recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.try_recv_from(buffer).map(|(length, _)| length)
    }

    /// Like [`recv`](Self::recv), and also tells which peer's session the packet came in. That
    /// holds even if its address has gone to another peer since.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, Fingerprint)> {
        retry(&self.0.inbound_ready, || self.try_recv_from(buffer)).await
    }

    /// Like [`recv_from`](Self::recv_from), but fails with [`WouldBlock`](ErrorKind::WouldBlock)
    /// instead of waiting.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, Fingerprint)> {
        let mut inbox = self.0.inbound.lock();
        match inbox.pop(buffer) {
            Some((length, peer)) if length <= buffer.len() => Ok((length, peer)),
            Some((length, _)) => Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("dropped a packet of {length} bytes: the buffer is too short"),
            )),
            None if inbox.queue.closed => Err(stopped()),
            None => Err(ErrorKind::WouldBlock.into()),
        }
    }
}

async fn retry<T>(change: &Notify, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        // Made before the attempt, so that it hears of any change after it.
        let changed = pin!(change.notified());
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => changed.await,
            outcome => return outcome,
        }
    }
}

fn stopped() -> io::Error {
    io::Error::new(ErrorKind::BrokenPipe, "the tunnel has stopped")
}

impl fmt::Debug for PacketChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacketChannel").finish_non_exhaustive()
    }
}

impl Drop for PacketChannel {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl ChannelLink {
    /// Makes the link, and the end that the application holds.
    pub fn pair() -> io::Result<(ChannelLink, PacketChannel)> {
        let queues = Arc::new(Queues {
            outbound: Mutex::new(Queue::new(OUTBOUND_ROOM)),
            outbound_ready: PollFlag::new()?,
            outbound_room: Notify::new(),
            inbound: Mutex::new(Inbox {
                queue: Queue::new(INBOUND_ROOM),
                newest: None,
                oldest: None,
            }),
            inbound_ready: Notify::new(),
        });
        Ok((ChannelLink(queues.clone()), PacketChannel(queues)))
    }
}

impl Link for ChannelLink {
    fn poll_fd(&self) -> BorrowedFd<'_> {
        self.0.outbound_ready.as_fd()
    }

    fn read(&self, frames: &mut Frames) -> Result<Fill, Closed> {
        let mut queue = self.0.outbound.lock();
        let fill = frames.fill(|room| match queue.pop(room) {
            Some(length) => Ok(Some(Frame { virtio: VirtioHeader::NONE, packet: 0..length })),
            None if queue.has_ended() => Err(Closed::Gone),
            None => Ok(None),
        })?;
        if fill != Fill::Empty && queue.bytes.is_empty() && !queue.has_ended() {
            self.0.outbound_ready.lower();
        }
        // Waking senders at half empty lets them refill in one go.
        let has_room = queue.bytes.len() <= OUTBOUND_ROOM / 2;
        drop(queue);
        if has_room {
            self.0.outbound_room.notify_waiters();
        }
        Ok(fill)
    }

    fn wants_senders(&self) -> bool {
        true
    }

    fn write(&self, runs: &mut dyn Iterator<Item = Run>, senders: &Senders) {
        let mut inbox = self.0.inbound.lock();
        for packet in runs.flat_map(Run::packets) {
            if let Some(peer) = senders.of(packet) {
                inbox.push(packet, peer);
            }
        }
        drop(inbox);
        self.0.inbound_ready.notify_waiters();
    }

    /// Applications take all that [`PacketChannel::recv`] gives them as authenticated.
    fn write_icmp_error(&self, _: &[u8]) {}

    fn refuse_more(&self) -> bool {
        let mut queue = self.0.outbound.lock();
        queue.is_flushing |= !queue.closed;
        queue.closed = true;
        self.0.outbound_room.notify_waiters();
        true
    }

    fn has_packets(&self) -> bool {
        !self.0.outbound.lock().bytes.is_empty()
    }
}

impl Drop for ChannelLink {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Queues {
    fn close(&self) {
        self.inbound.lock().queue.closed = true;
        let mut outbound = self.outbound.lock();
        outbound.closed = true;
        if outbound.has_ended() {
            self.outbound_ready.raise();
        }
        drop(outbound);
        self.outbound_room.notify_waiters();
        self.inbound_ready.notify_waiters();
    }
}

impl Inbox {
    fn push(&mut self, packet: &[u8], peer: Fingerprint) {
        if self.newest != Some(peer) {
            let needed = 3 * size_of::<u16>() + peer.as_bytes().len() + packet.len();
            if self.queue.bytes.len() + needed > self.queue.room {
                return;
            }
            self.queue.push(&[]);
            self.queue.push(peer.as_bytes());
            self.newest = Some(peer);
        }
        self.queue.push(packet);
    }

    /// As [`Queue::pop`].
    fn pop(&mut self, buffer: &mut [u8]) -> Option<(usize, Fingerprint)> {
        loop {
            let length = self.queue.pop(buffer)?;
            if length > 0 {
                return Some((length, self.oldest?));
            }
            let mut name = [0; 32];
            self.queue.pop(&mut name)?;
            self.oldest = Some(Fingerprint::from_bytes(name));
        }
    }
}

impl Queue {
    fn new(room: usize) -> Queue {
        Queue { bytes: VecDeque::with_capacity(room), room, closed: false, is_flushing: false }
    }

    fn has_ended(&self) -> bool {
        self.closed && !self.is_flushing
    }

    fn push(&mut self, packet: &[u8]) -> bool {
        let Ok(length) = u16::try_from(packet.len()) else {
            return false;
        };
        let fits = self.bytes.len() + 2 + packet.len() <= self.room;
        if fits {
            self.bytes.extend(&length.to_ne_bytes());
            self.bytes.extend(packet);
        }
        fits
    }

    /// Removes the first packet and returns its length. It is copied only if it fits.
    fn pop(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let mut length = [0; 2];
        self.bytes.read_exact(&mut length).ok()?;
        let length = usize::from(u16::from_ne_bytes(length));
        match buffer.get_mut(..length) {
            Some(packet) => self.bytes.read_exact(packet).ok()?,
            None => drop(self.bytes.drain(..length)),
        }
        if self.bytes.is_empty() {
            // Rewinds the ring, so that light traffic touches few pages.
            self.bytes.clear();
        }
        Some(length)
    }
}
