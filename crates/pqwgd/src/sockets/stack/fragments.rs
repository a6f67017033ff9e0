//! Datagrams that are longer than the MTU. smoltcp has no fragments in IPv6, so both versions are
//! done here.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use smoltcp::wire::IpProtocol;

use super::packet::{Fragment, Packet, header_length};

const MAX_INCOMPLETE: usize = 32;
const MAX_PIECES: usize = 128;
/// What fits into an IPv4 packet.
pub const MAX_PAYLOAD: usize = 65_535 - 20;
const TIMEOUT: Duration = Duration::from_secs(15);
const IPV6_FRAGMENT_HEADER: usize = 8;

/// `packet` as packets of at most `mtu` bytes.
pub fn split(packet: Packet, mtu: usize, new_id: impl FnOnce() -> u32) -> Vec<Vec<u8>> {
    let room = mtu - header_length(packet.source);
    if packet.payload.len() <= room {
        return vec![packet.to_bytes()];
    }
    let id = new_id();
    let size = (room - IPV6_FRAGMENT_HEADER) & !7;
    let piece = |(index, payload): (usize, &[u8])| {
        let offset = index * size;
        let is_last = offset + payload.len() == packet.payload.len();
        Packet { fragment: Some(Fragment { id, offset, is_last }), payload, ..packet }.to_bytes()
    };
    packet.payload.chunks(size).enumerate().map(piece).collect()
}

/// The packets of which some fragments have come, the oldest first.
#[derive(Default)]
pub struct Reassembly(VecDeque<Incomplete>);

struct Incomplete {
    key: (IpAddr, IpAddr, IpProtocol, u32),
    expires: Duration,
    /// With their offsets. No two overlap.
    pieces: Vec<(usize, Vec<u8>)>,
    length: Option<usize>,
}

impl Reassembly {
    /// Returns the whole payload, once this is the last piece to come.
    pub fn add(&mut self, packet: &Packet, fragment: Fragment, now: Duration) -> Option<Vec<u8>> {
        let (start, end) = (fragment.offset, fragment.offset + packet.payload.len());
        if end > MAX_PAYLOAD {
            return None;
        }
        self.0.retain(|incomplete| now < incomplete.expires);
        let key = (packet.source, packet.destination, packet.protocol, fragment.id);
        let index = self.0.iter().position(|it| it.key == key).unwrap_or_else(|| {
            if self.0.len() == MAX_INCOMPLETE {
                self.0.pop_front();
            }
            let expires = now + TIMEOUT;
            self.0.push_back(Incomplete { key, expires, pieces: Vec::new(), length: None });
            self.0.len() - 1
        });
        let Incomplete { pieces, length, .. } = &mut self.0[index];
        let overlaps = pieces.iter().any(|(at, piece)| start < at + piece.len() && *at < end);
        if overlaps || pieces.len() == MAX_PIECES {
            return None;
        }
        pieces.push((start, packet.payload.to_vec()));
        pieces.sort_by_key(|&(at, _)| at);
        if fragment.is_last {
            *length = Some(end);
        }
        let follow = |end, (at, piece): &(usize, Vec<u8>)| (*at == end).then(|| end + piece.len());
        if pieces.iter().try_fold(0, follow)? != (*length)? {
            return None;
        }
        Some(self.0.remove(index)?.pieces.into_iter().flat_map(|(_, piece)| piece).collect())
    }
}
