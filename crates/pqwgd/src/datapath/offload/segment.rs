//! Turns what the link gave us into finished IP packets, each written straight to where it will be
//! encrypted and checksummed on the way.

use super::checksum::Sum;
use super::headers::*;
use super::{GSO_ECN, GSO_NONE, GSO_TCP4, GSO_TCP6, GSO_UDP, NEEDS_CHECKSUM, VirtioHeader};

/// Somewhere to put packets.
pub trait Slots {
    /// Calls `fill`, at most once, to write a packet of exactly `length` bytes.
    fn push_with(&mut self, length: usize, fill: impl FnOnce(&mut [u8]));
}

/// Does the work that `virtio` leaves to us. TCP packets also come out no longer than `limit`.
/// A packet that does not fit its virtio header is dropped.
pub fn segment(virtio: VirtioHeader, packet: &[u8], limit: Option<usize>, slots: &mut impl Slots) {
    let protocol = match virtio.gso_type & !GSO_ECN {
        GSO_NONE => return single(virtio, packet, limit, slots),
        GSO_TCP4 | GSO_TCP6 => Protocol::Tcp,
        GSO_UDP => Protocol::Udp,
        _ => return,
    };
    // Without `NEEDS_CHECKSUM`, as from a card that merged the packet, the offsets mean nothing.
    let headers = match virtio.flags & NEEDS_CHECKSUM {
        0 => Headers::parse(packet).filter(|headers| headers.protocol == protocol),
        _ => Headers::at(packet, virtio.checksum_start.into(), protocol),
    };
    let Some(headers) = headers.filter(|_| virtio.gso_size > 0) else {
        return;
    };
    let size = usize::from(virtio.gso_size);
    let room = limit.and_then(|limit| room_for_payload(headers, limit));
    cut(headers, packet, room.map_or(size, |room| room.min(size)), slots);
}

fn single(virtio: VirtioHeader, packet: &[u8], limit: Option<usize>, slots: &mut impl Slots) {
    let needs_checksum = virtio.flags & NEEDS_CHECKSUM != 0;
    if let Some(limit) = limit.filter(|&limit| packet.len() > limit)
        && let Some(headers) = Headers::parse(packet)
        && let Some(room) = room_for_payload(headers, limit)
        && may_be_cut(headers, packet)
        // Fresh checksums must not hide damage.
        && (needs_checksum || headers.checksums_are_valid(packet))
    {
        return cut(headers, packet, room, slots);
    }
    if !needs_checksum {
        return slots.push_with(packet.len(), |slot| slot.copy_from_slice(packet));
    }
    let start = usize::from(virtio.checksum_start);
    let field = start + usize::from(virtio.checksum_offset);
    if field + 2 <= packet.len() {
        slots.push_with(packet.len(), |slot| {
            slot[..start].copy_from_slice(&packet[..start]);
            let sum = Sum::of_copy(&mut slot[start..], &packet[start..]);
            slot[field..field + 2].copy_from_slice(&sum.nonzero_checksum());
        });
    }
}

/// Only a stream may be cut where its sender did not ask.
fn room_for_payload(headers: Headers, limit: usize) -> Option<usize> {
    let room = limit.checked_sub(headers.payload)?;
    (headers.protocol == Protocol::Tcp && room > 0).then_some(room)
}

/// Whether the pieces of this TCP segment would mean what it does.
fn may_be_cut(headers: Headers, packet: &[u8]) -> bool {
    let is_plain = |(_, option): (usize, &[u8])| !TCP_SIGNATURES.contains(&option[0]);
    packet[headers.transport + TCP_FLAGS] & (SYN | RST | URG) == 0
        && headers.tcp_options(packet).all(|option| option.is_some_and(is_plain))
}

/// Makes packets with `size` bytes of payload each, and the rest in the last.
fn cut(headers: Headers, packet: &[u8], size: usize, slots: &mut impl Slots) {
    let (template, payload) = packet.split_at(headers.payload);
    let pseudo_header = pseudo_header(headers, packet);
    let count = payload.len().div_ceil(size).max(1);
    for index in 0..count {
        let offset = index * size;
        let piece = &payload[offset..payload.len().min(offset + size)];
        let length = template.len() + piece.len();
        slots.push_with(length, |slot| {
            let (head, body) = slot.split_at_mut(template.len());
            head.copy_from_slice(template);
            if !headers.is_ipv6 {
                put16(head, IPV4_ID, get16(template, IPV4_ID).wrapping_add(index as u16));
            }
            if headers.protocol == Protocol::Tcp {
                advance_tcp(&mut head[headers.transport..], offset, index + 1 == count);
            }
            headers.set_length(head, length);
            head[headers.checksum_field()].fill(0);

            let sum = Sum::of_copy(body, piece)
                + Sum::of_short(&head[headers.transport..])
                + pseudo_header
                + Sum::of_field(headers.transport_length(length));
            head[headers.checksum_field()].copy_from_slice(&match headers.protocol {
                Protocol::Tcp => sum.checksum(),
                Protocol::Udp => sum.nonzero_checksum(),
            });
        });
    }
}

/// The pseudo-header's sum, but for the length.
fn pseudo_header(headers: Headers, packet: &[u8]) -> Sum {
    if headers.transport == if headers.is_ipv6 { IPV6_HEADER } else { IPV4_HEADER } {
        return headers.pseudo_header(packet);
    }
    // A source route hides the final destination, but the kernel left its own sum in the field.
    let less_length = Sum::of_field(!headers.transport_length(packet.len()));
    Sum::of_short(&packet[headers.checksum_field()]) + less_length
}

fn advance_tcp(tcp: &mut [u8], offset: usize, is_last: bool) {
    put32(tcp, TCP_SEQUENCE, get32(tcp, TCP_SEQUENCE).wrapping_add(offset as u32));
    if offset > 0 {
        tcp[TCP_FLAGS] &= !CWR;
    }
    if !is_last {
        tcp[TCP_FLAGS] &= !(FIN | PSH);
    }
}
