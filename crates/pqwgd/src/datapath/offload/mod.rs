//! The work that a network card does for its kernel: cutting large packets up, merging small ones,
//! and checksums. It is pure computation on bytes that nobody has vouched for.

mod checksum;
mod coalesce;
mod fragment;
mod headers;
mod mss;
#[cfg(any(fuzzing, test))]
pub(super) mod owned;
mod segment;
#[cfg(test)]
pub(super) mod tests;

pub(super) use checksum::Sum;
pub(super) use coalesce::{Coalescer, Mergeable, Run};
pub(super) use fragment::fragment;
pub(super) use headers::{UdpPacket, addresses};
pub(super) use mss::clamp_mss;
pub(super) use segment::{Slots, segment};

/// What a Linux TUN device says about a packet, and wants to be told: `struct virtio_net_hdr`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct VirtioHeader {
    flags: u8,
    gso_type: u8,
    header_length: u16,
    /// The payload of each segment but the last.
    gso_size: u16,
    /// The checksum covers everything from here,
    checksum_start: u16,
    /// and goes this much further on, where the pseudo-header's sum stands until then.
    checksum_offset: u16,
}

const NEEDS_CHECKSUM: u8 = 1;

const GSO_NONE: u8 = 0;
const GSO_TCP4: u8 = 1;
const GSO_TCP6: u8 = 4;
const GSO_UDP: u8 = 5;
const GSO_ECN: u8 = 0x80;

impl VirtioHeader {
    pub(super) const LEN: usize = 10;

    /// One finished packet.
    pub(super) const NONE: VirtioHeader = VirtioHeader {
        flags: 0,
        gso_type: GSO_NONE,
        header_length: 0,
        gso_size: 0,
        checksum_start: 0,
        checksum_offset: 0,
    };

    pub(super) fn parse(frame: &[u8]) -> Option<VirtioHeader> {
        let bytes: &[u8; Self::LEN] = frame.first_chunk()?;
        let field = |at: usize| u16::from_ne_bytes([bytes[at], bytes[at + 1]]);
        Some(VirtioHeader {
            flags: bytes[0],
            gso_type: bytes[1],
            header_length: field(2),
            gso_size: field(4),
            checksum_start: field(6),
            checksum_offset: field(8),
        })
    }

    /// The payload of each segment, if the packet is to be cut up.
    pub(super) fn segment_size(self) -> Option<usize> {
        (self.gso_type != GSO_NONE).then_some(self.gso_size.into())
    }

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        (bytes[0], bytes[1]) = (self.flags, self.gso_type);
        bytes[2..4].copy_from_slice(&self.header_length.to_ne_bytes());
        bytes[4..6].copy_from_slice(&self.gso_size.to_ne_bytes());
        bytes[6..8].copy_from_slice(&self.checksum_start.to_ne_bytes());
        bytes[8..].copy_from_slice(&self.checksum_offset.to_ne_bytes());
        bytes
    }
}
