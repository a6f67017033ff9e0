//! Segmenting and coalescing on packets in vectors, for tests and fuzzing.

use std::ops::Range;

use super::{Coalescer, Mergeable, Run, Slots, VirtioHeader, segment};

pub const EVERYTHING: Mergeable = Mergeable { tcp: true, udp: true };

impl Slots for Vec<Vec<u8>> {
    fn push_with(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        let mut slot = vec![0xaa; length];
        fill(&mut slot);
        self.push(slot);
    }
}

pub fn segmented(virtio: VirtioHeader, packet: &[u8], limit: Option<usize>) -> Vec<Vec<u8>> {
    let mut packets = Vec::new();
    segment(virtio, packet, limit, &mut packets);
    packets
}

pub fn lay_out(packets: &[Vec<u8>]) -> (Vec<u8>, Vec<Range<usize>>) {
    let mut end = 0;
    let range = |packet: &Vec<u8>| {
        end += packet.len();
        end - packet.len()..end
    };
    (packets.concat(), packets.iter().map(range).collect())
}

/// The writes that `packets` become.
pub fn coalesced(packets: &[Vec<u8>]) -> Vec<(VirtioHeader, Vec<u8>)> {
    let (buffer, ranges) = lay_out(packets);
    let write = |run: Run| match run.merged_headers() {
        Some((virtio, headers)) => {
            let parts: Vec<_> = std::iter::once(&headers[..]).chain(run.payloads()).collect();
            (virtio, parts.concat())
        }
        None => (VirtioHeader::NONE, run.packets().next().unwrap().to_vec()),
    };
    Coalescer::with_capacity(0).runs(&buffer, &ranges, EVERYTHING).map(write).collect()
}

pub fn through_coalescer(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let writes = coalesced(packets).into_iter();
    writes.flat_map(|(virtio, packet)| segmented(virtio, &packet, None)).collect()
}
