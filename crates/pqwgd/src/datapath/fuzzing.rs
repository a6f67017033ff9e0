//! All that the datapath reads in a packet, for the fuzz target and its seeded twin.

use super::offload::owned::{segmented, through_coalescer};
use super::offload::{self, UdpPacket, VirtioHeader};
use super::{framing, icmp};

/// Takes a path's limit, one byte to damage, and then a frame from the link. Cuts the frame up, and
/// has its packets read as if they came from a peer. Panics if merging them changes or loses one.
pub fn run_frame(input: &[u8]) {
    let Some((&[limit, victim, place, flipped], frame)) = input.split_first_chunk() else { return };
    let Some(virtio) = VirtioHeader::parse(frame) else { return };
    let limit = (limit > 0).then_some(limit.into());
    let mut packets = segmented(virtio, &frame[VirtioHeader::LEN..], limit);
    assert!(packets.iter().all(|packet| packet.len() <= frame.len()));
    packets.truncate(80);
    if let Some(byte) =
        packets.get_mut(usize::from(victim)).and_then(|it| it.get_mut(usize::from(place)))
    {
        *byte ^= flipped;
    }

    for packet in packets.iter().take(2) {
        if let Some(udp) = UdpPacket::parse(packet) {
            std::hint::black_box((udp.addresses(), udp.stated_length()));
        }
        if offload::addresses(packet).is_some() && icmp::may_answer(packet) {
            let error = icmp::unreachable(packet);
            assert!(error.len() <= 1280 && !icmp::may_answer(&error));
        }
        let (mut clamped, mut fragments) = (packet.clone(), Vec::new());
        offload::clamp_mss(&mut clamped, |_| limit);
        offload::fragment(packet, limit.unwrap_or(0), 0, &mut fragments);
        assert!(fragments.iter().all(|fragment| Some(fragment.len()) <= limit));
        if let Some(whole) = framing::whole(&clamped) {
            let mut frames = &mut clamped[..whole.length];
            assert_eq!(std::iter::from_fn(|| framing::split_off(&mut frames)).count(), whole.count);
        }
    }
    assert_eq!(comparable(through_coalescer(&packets)), comparable(packets));
}

/// Flows may overtake each other, and IPv4 packets that can't be fragmented are numbered afresh.
fn comparable(mut packets: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    for packet in packets.iter_mut().filter(|it| it.len() >= 20 && it[0] == 0x45 && it[6] == 0x40) {
        packet[4..6].fill(0);
        packet[10..12].fill(0);
    }
    packets.sort();
    packets
}
