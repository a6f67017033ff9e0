//! Cuts an IP packet into fragments (RFC 791; RFC 8200, 4.5). It may be a fragment already.

use super::Slots;
use super::checksum::Sum;
use super::headers::*;

const MORE_FRAGMENTS: u16 = 0x2000;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const FRAGMENT_HEADER: usize = 8;

/// No fragment is longer than `limit`. `id` is for a packet that has no identification of its own.
/// A damaged packet gives none.
pub fn fragment(packet: &[u8], limit: usize, id: u32, slots: &mut impl Slots) {
    match packet.first() {
        Some(0x45..=0x4f) => _ = ipv4(packet, limit, id as u16, slots),
        Some(0x60..=0x6f) => _ = ipv6(packet, limit, id, slots),
        _ => {}
    }
}

/// The pieces of `payload` that fit beside `headers` bytes: each one's offset, and whether more follow.
fn pieces(
    payload: &[u8],
    (offset, has_more): (usize, bool),
    headers: usize,
    limit: usize,
) -> Option<impl Iterator<Item = (&[u8], u16, bool)>> {
    let size = Some(limit.checked_sub(headers)? / 8 * 8).filter(|&size| size > 0)?;
    let end = u16::try_from(offset + payload.len()).ok()?.into();
    Some(
        payload.chunks(size).zip((offset..).step_by(size)).map(move |(piece, offset)| {
            (piece, offset as u16, has_more || offset + piece.len() < end)
        }),
    )
}

fn ipv4(packet: &[u8], limit: usize, id: u16, slots: &mut impl Slots) -> Option<()> {
    let (header, payload) = packet.split_at_checked(usize::from(packet[0] & 15) * 4)?;
    let payload = payload.get(..usize::from(get16(header, 2)).checked_sub(header.len())?)?;
    let field = get16(header, IPV4_FRAGMENT);
    // A packet that was never to be cut may have any identification (RFC 6864).
    let id = if field == IPV4_DONT_FRAGMENT { id } else { get16(header, IPV4_ID) };
    let place = (usize::from(field << 3), field & MORE_FRAGMENTS != 0);
    for (piece, offset, has_more) in pieces(payload, place, header.len(), limit)? {
        let length = header.len() + piece.len();
        slots.push_with(length, |slot| {
            let (head, body) = slot.split_at_mut(header.len());
            head.copy_from_slice(header);
            body.copy_from_slice(piece);
            put16(head, 2, length as u16);
            put16(head, IPV4_ID, id);
            put16(head, IPV4_FRAGMENT, offset >> 3 | if has_more { MORE_FRAGMENTS } else { 0 });
            put16(head, IPV4_CHECKSUM, 0);
            let checksum = Sum::of_short(head).checksum();
            head[IPV4_CHECKSUM..][..2].copy_from_slice(&checksum);
        });
    }
    Some(())
}

fn ipv6(packet: &[u8], limit: usize, mut id: u32, slots: &mut impl Slots) -> Option<()> {
    let length = IPV6_HEADER + usize::from(get16(packet.get(..IPV6_HEADER)?, 4));
    let packet = packet.get(..length)?;
    // Every fragment repeats the headers that routers read.
    let (mut next_field, mut end) = (6, IPV6_HEADER);
    while matches!(packet[next_field], HOP_BY_HOP | ROUTING) {
        next_field = end;
        end += (usize::from(*packet.get(end + 1)?) + 1) * 8;
    }
    let (headers, mut payload) = packet.split_at_checked(end)?;
    let (mut next, mut place) = (headers[next_field], (0, false));
    if next == FRAGMENT {
        let own = payload.split_off(..FRAGMENT_HEADER)?;
        next = own[0];
        place = (usize::from(get16(own, 2) & !7), own[3] & 1 == 1);
        id = get32(own, 4);
    }
    for (piece, offset, has_more) in pieces(payload, place, end + FRAGMENT_HEADER, limit)? {
        let length = end + FRAGMENT_HEADER + piece.len();
        slots.push_with(length, |slot| {
            let (head, body) = slot.split_at_mut(end + FRAGMENT_HEADER);
            head[..end].copy_from_slice(headers);
            body.copy_from_slice(piece);
            put16(head, 4, (length - IPV6_HEADER) as u16);
            head[next_field] = FRAGMENT;
            head[end..][..2].copy_from_slice(&[next, 0]);
            put16(head, end + 2, offset | u16::from(has_more));
            put32(head, end + 4, id);
        });
    }
    Some(())
}
