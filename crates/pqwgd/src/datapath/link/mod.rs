//! Where plaintext IP packets come from and go to.

mod channel;
mod senders;
#[cfg(test)]
mod tests;
mod tun;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use arrayvec::ArrayVec;

pub use channel::{ChannelLink, PacketChannel};
pub use senders::Senders;
pub use tun::Tun;

use super::Fill;
use super::offload::{Mergeable, Run, VirtioHeader};
use crate::sys::tun::Framing;

/// The longest IP packet, apart from IPv6's header.
const MAX_PACKET: usize = 65_535;
/// The room that one read needs.
const MAX_FRAME: usize = Framing::MAX_LEN + 40 + MAX_PACKET;
/// A batch ends at this many bytes. One large TCP packet grows to just over one GSO send, so taking
/// three at a time saves a third of the sends; more than that would leave the cache.
const BATCH_BYTES: usize = 160 << 10;
/// It also ends at this many frames, the most that one GSO send takes.
pub const BATCH_FRAMES: usize = 64;

/// The inner side of a tunnel. Several threads call it at once, and no call may wait.
pub trait Link: Send + Sync {
    /// Readable when [`read`](Self::read) has something to say.
    fn poll_fd(&self) -> BorrowedFd<'_>;

    /// Reads a batch, by way of [`Frames::fill`].
    fn read(&self, frames: &mut Frames) -> Result<Fill, Closed>;

    /// The protocols whose packets [`write`](Self::write) takes in merged runs.
    fn mergeable(&self) -> Mergeable {
        Mergeable::NOTHING
    }

    /// Whether [`write`](Self::write) looks at its `senders`, which are otherwise left empty.
    fn wants_senders(&self) -> bool {
        false
    }

    /// Hands packets to the host. A link that is down or full drops them, as a wire would.
    fn write(&self, runs: &mut dyn Iterator<Item = Run>, senders: &Senders);

    /// False for a link that promises only packets from peers.
    fn takes_icmp_errors(&self) -> bool {
        false
    }

    /// Hands the host an error that we made, if it takes them.
    fn write_icmp_error(&self, packet: &[u8]);

    /// Takes no more packets to send, and keeps those that it has. False if it can't.
    fn refuse_more(&self) -> bool {
        false
    }

    /// After [`refuse_more`](Self::refuse_more), whether any are left to read.
    fn has_packets(&self) -> bool {
        false
    }
}

/// Why a link or transport has no more packets to give, ever.
#[derive(Debug)]
pub enum Closed {
    Gone,
    Broken(io::Error),
}

/// One batch, as read from a link.
pub struct Frames {
    buffer: Box<[u8]>,
    frames: ArrayVec<Frame, BATCH_FRAMES>,
}

/// What one read gave.
pub struct Frame {
    /// The work that the host left to us.
    virtio: VirtioHeader,
    packet: Range<usize>,
}

impl Frames {
    pub fn new() -> Frames {
        Frames { buffer: vec![0; BATCH_BYTES + MAX_FRAME].into(), frames: ArrayVec::new() }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (VirtioHeader, &[u8])> {
        self.frames.iter().map(|frame| (frame.virtio, &self.buffer[frame.packet.clone()]))
    }

    /// Replaces the batch. `read` puts one frame into [`MAX_FRAME`] bytes, if one is waiting.
    fn fill(
        &mut self,
        mut read: impl FnMut(&mut [u8]) -> Result<Option<Frame>, Closed>,
    ) -> Result<Fill, Closed> {
        self.frames.clear();
        let mut used = 0;
        while used < BATCH_BYTES && !self.frames.is_full() {
            match read(&mut self.buffer[used..used + MAX_FRAME]) {
                Ok(Some(Frame { virtio, packet })) => {
                    self.frames
                        .push(Frame { virtio, packet: used + packet.start..used + packet.end });
                    used += packet.end;
                }
                // What was read still goes out; a closed link will say so again.
                _ if used > 0 => return Ok(Fill::Partial),
                Ok(None) => return Ok(Fill::Empty),
                Err(closed) => return Err(closed),
            }
        }
        Ok(Fill::Full)
    }
}
