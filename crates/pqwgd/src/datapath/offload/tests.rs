//! Segmenting and coalescing, against packets built the slow and obvious way.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::checksum::Sum;
use super::headers::{ACK, CWR, FIN, PSH, SYN};
use super::owned::{coalesced, segmented, through_coalescer};
use super::*;

/// A packet from host 1 to host 2 of 10.0.0.0/24 or fd00::/64, with a payload yet to be chosen.
#[derive(Clone, Debug)]
pub struct Flow {
    pub is_ipv6: bool,
    pub is_tcp: bool,
    pub port: u16,
    pub id: u16,
    pub sequence: u32,
    pub flags: u8,
    pub options: Vec<u8>,
}

fn slow_sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let add = |sum: u32, word| ((sum + word) & 0xffff) + ((sum + word) >> 16);
    bytes.chunks(2).map(word).fold(0, add) as u16
}

impl Flow {
    pub fn new(is_ipv6: bool, is_tcp: bool) -> Flow {
        Flow {
            is_ipv6,
            is_tcp,
            port: 40_000,
            id: 7,
            sequence: 1000,
            flags: ACK,
            options: Vec::new(),
        }
    }

    fn transport(&self) -> usize {
        if self.is_ipv6 { 40 } else { 20 }
    }

    fn checksum_offset(&self) -> usize {
        if self.is_tcp { 16 } else { 6 }
    }

    fn headers(&self) -> usize {
        self.transport() + if self.is_tcp { 20 + self.options.len() } else { 8 }
    }

    /// With only the pseudo-header's sum in the checksum field, as the kernel leaves it.
    fn unfinished(&self, payload: &[u8]) -> Vec<u8> {
        let length = (self.headers() - self.transport() + payload.len()) as u16;
        let protocol = if self.is_tcp { 6 } else { 17 };
        let (mut packet, mut pseudo_header) = (Vec::new(), Vec::new());
        if self.is_ipv6 {
            for host in [1, 2] {
                pseudo_header.extend((0xfd << 120 | host as u128).to_be_bytes());
            }
            packet.extend([&[0x60, 0, 0, 0][..], &length.to_be_bytes(), &[protocol, 64]].concat());
            packet.extend(&pseudo_header);
        } else {
            pseudo_header.extend([10, 0, 0, 1, 10, 0, 0, 2]);
            packet.extend([[0x45, 0], (length + 20).to_be_bytes(), self.id.to_be_bytes()].concat());
            packet.extend([0x40, 0, 64, protocol, 0, 0]);
            packet.extend(&pseudo_header);
            let checksum = !slow_sum(&packet);
            packet[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
        pseudo_header.extend([[0, protocol], length.to_be_bytes()].concat());
        let seed = slow_sum(&pseudo_header).to_be_bytes();

        packet.extend([self.port.to_be_bytes(), [0, 80]].concat());
        if self.is_tcp {
            packet.extend([self.sequence.to_be_bytes(), [0, 0, 0, 9]].concat());
            packet.extend([(5 + self.options.len() as u8 / 4) << 4, self.flags, 1, 0]);
            packet.extend([&seed[..], &[0, 0], &self.options].concat());
        } else {
            packet.extend([length.to_be_bytes(), seed].concat());
        }
        packet.extend(payload);
        packet
    }

    pub fn packet(&self, payload: &[u8]) -> Vec<u8> {
        let mut packet = self.unfinished(payload);
        let checksum = match !slow_sum(&packet[self.transport()..]) {
            0 if !self.is_tcp => 0xffff,
            checksum => checksum,
        };
        let field = self.transport() + self.checksum_offset();
        packet[field..field + 2].copy_from_slice(&checksum.to_be_bytes());
        packet
    }

    /// What the kernel would hand over.
    pub fn large(&self, payload: &[u8], size: usize) -> (VirtioHeader, Vec<u8>) {
        let virtio = VirtioHeader {
            flags: NEEDS_CHECKSUM,
            gso_type: match (self.is_tcp, self.is_ipv6) {
                (true, false) => GSO_TCP4,
                (true, true) => GSO_TCP6,
                (false, _) => GSO_UDP,
            },
            header_length: self.headers() as u16,
            gso_size: size as u16,
            checksum_start: self.transport() as u16,
            checksum_offset: self.checksum_offset() as u16,
        };
        (virtio, self.unfinished(payload))
    }

    /// What a network card would make of [`large`](Self::large).
    pub fn pieces(&self, payload: &[u8], size: usize) -> Vec<Vec<u8>> {
        let piece = |(index, piece): (usize, &[u8])| {
            let mut flow = self.clone();
            flow.id = flow.id.wrapping_add(index as u16);
            flow.sequence = flow.sequence.wrapping_add((index * size) as u32);
            if index > 0 {
                flow.flags &= !CWR;
            }
            if (index + 1) * size < payload.len() {
                flow.flags &= !(PSH | FIN);
            }
            flow.packet(piece)
        };
        payload.chunks(size).enumerate().map(piece).collect()
    }
}

fn flows() -> impl Strategy<Value = Flow> {
    let flags = prop::sample::select(vec![ACK, ACK | PSH, ACK | PSH | FIN | CWR]);
    let sequence = prop_oneof![any::<u32>(), u32::MAX - 3000..];
    (any::<(bool, bool, u16)>(), sequence, flags, 0..=10usize).prop_map(
        |((is_ipv6, is_tcp, id), sequence, flags, option_words)| Flow {
            id,
            sequence,
            flags,
            options: vec![1; 4 * option_words],
            ..Flow::new(is_ipv6, is_tcp)
        },
    )
}

fn payloads() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 1..4000)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1071),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn sums_match_the_definition(bytes in vec(any::<u8>(), 0..300)) {
        let (expected, mut copy) = (slow_sum(&bytes).to_be_bytes(), vec![0; bytes.len()]);
        prop_assert_eq!(Sum::of(&bytes).to_bytes(), expected);
        prop_assert_eq!(Sum::of_short(&bytes).to_bytes(), expected);
        prop_assert_eq!(Sum::of_copy(&mut copy, &bytes).to_bytes(), expected);
        prop_assert_eq!(copy, bytes);
    }

    #[test]
    fn segments_match_a_network_cards(flow in flows(), payload in payloads(), size in 20..1500usize) {
        let (virtio, packet) = flow.large(&payload, size);
        prop_assert_eq!(VirtioHeader::parse(&virtio.to_bytes()), Some(virtio));
        prop_assert_eq!(segmented(virtio, &packet, None), flow.pieces(&payload, size));

        let checksum_only = VirtioHeader { gso_type: GSO_NONE, ..virtio };
        let finished = segmented(checksum_only, &packet, None);
        prop_assert_eq!(finished, [flow.packet(&payload)]);
    }

    #[test]
    fn a_narrow_path_cuts_tcp_and_nothing_else(
        flow in flows(),
        payload in payloads(),
        limit in 480..1300usize,
    ) {
        let room = if flow.is_tcp { limit - flow.headers() } else { 4000 };
        let (virtio, packet) = flow.large(&payload, 1400);
        let cut = segmented(virtio, &packet, Some(limit));
        prop_assert_eq!(cut, flow.pieces(&payload, room.min(1400)));
        let cut = segmented(VirtioHeader::NONE, &flow.packet(&payload), Some(limit));
        prop_assert_eq!(cut, flow.pieces(&payload, room));
    }

    #[test]
    fn a_stream_merges_back_into_the_kernels_packet(
        mut flow in flows(),
        payload in vec(any::<u8>(), 1501..4000),
        size in 64..1500usize,
    ) {
        flow.flags &= ACK | PSH;
        prop_assert_eq!(coalesced(&flow.pieces(&payload, size)), [flow.large(&payload, size)]);
    }

    /// Whatever is lost, repeated or damaged, each flow's packets come out as they went in.
    #[test]
    fn merging_changes_no_packet_and_no_flows_order(
        streams in vec((flows(), payloads(), 100..600usize), 1..4),
        steps in vec((0..3usize, 0..12u8, any::<usize>()), 0..80),
    ) {
        let mut streams: Vec<_> = (0..).zip(streams).map(|(port, (flow, payload, size))| {
            Flow { port, ..flow }.pieces(&payload, size).into_iter()
        }).collect();
        let mut packets = Vec::new();
        for (stream, fault, place) in steps {
            let Some(mut packet) = streams.get_mut(stream).and_then(Iterator::next) else { continue };
            match fault {
                0 => continue,
                // The kernel numbers IPv4's segments afresh, so a repeat would differ there.
                1 if packet[0] == 0x60 => packets.push(packet.clone()),
                2 => *packet.last_mut().unwrap() ^= 1 << (place % 8),
                _ => {}
            }
            packets.push(packet);
        }
        let port = |packet: &Vec<u8>| packet[if packet[0] == 0x60 { 41 } else { 21 }];
        let without_ids = |mut packets: Vec<Vec<u8>>| {
            for udp4 in packets.iter_mut().filter(|packet| packet[0] == 0x45 && packet[9] == 17) {
                udp4[4..6].fill(0);
                udp4[10..12].fill(0);
            }
            packets.sort_by_key(port);
            packets
        };
        prop_assert_eq!(without_ids(through_coalescer(&packets)), without_ids(packets));
    }

    #[test]
    fn mangled_headers_never_panic(
        flow in flows(),
        options: [u8; 4],
        edits in vec((0..90usize, any::<u8>()), 0..4),
        length in 0..400usize,
    ) {
        let mangle = |bytes: &mut Vec<u8>| {
            edits.iter().for_each(|&(at, byte)| bytes[at] = byte);
            bytes.truncate(length);
        };
        let (virtio, packet) = flow.large(&[5; 200], 50);
        let mut input = [&options[..], &virtio.to_bytes(), &packet].concat();
        mangle(&mut input);
        crate::datapath::fuzzing::run_frame(&input);

        let mut packets = flow.pieces(&[5; 300], 100);
        packets.iter_mut().for_each(mangle);
        prop_assert_eq!(through_coalescer(&packets).len(), packets.len());
    }
}

#[test]
fn the_longest_packet_sums_without_overflow() {
    let bytes = vec![0xff; 65_575];
    assert_eq!(Sum::of(&bytes).to_bytes(), slow_sum(&bytes).to_be_bytes());
}

#[test]
fn a_run_ends_at_64_packets_or_64_kib() {
    let flow = Flow::new(false, true);
    let counts = |size: usize| -> Vec<usize> {
        let writes = coalesced(&flow.pieces(&vec![1; 70 * size], size));
        writes.iter().map(|(_, packet)| (packet.len() - 40) / size).collect()
    };
    assert_eq!(counts(100), [64, 6]);
    assert_eq!(counts(1400), [46, 24]);
}

#[test]
fn a_change_to_any_header_byte_is_kept() {
    for is_ipv6 in [false, true] {
        let flow = Flow { options: vec![1; 12], ..Flow::new(is_ipv6, true) };
        for at in 0..flow.headers() {
            let mut packets = flow.pieces(&[3; 200], 100);
            packets[1][at] ^= 4;
            assert_eq!(through_coalescer(&packets), packets, "byte {at}");
        }
    }
}

#[test]
fn segments_that_must_stay_whole_are_not_cut_for_a_narrow_path() {
    let plain = Flow::new(false, true);
    let md5 = [&[1, 1, 19, 18][..], &[7; 16]].concat();
    let signed = Flow { options: md5, ..plain.clone() }.packet(&[1; 1300]);
    let opening = Flow { flags: SYN, ..plain.clone() }.packet(&[1; 1300]);
    let mut damaged = plain.packet(&[1; 1300]);
    damaged[100] = 2;
    for packet in [signed, opening, damaged] {
        assert_eq!(segmented(VirtioHeader::NONE, &packet, Some(1000)), [packet]);
    }
}

#[test]
fn extension_headers_keep_the_kernels_pseudo_header() {
    let add_header = |mut packet: Vec<u8>| {
        let length = u16::from_be_bytes([packet[4], packet[5]]) + 8;
        packet.splice(4..7, [&length.to_be_bytes()[..], &[60]].concat());
        packet.splice(40..40, [6, 0, 1, 4, 0, 0, 0, 0]);
        packet
    };
    let (flow, payload) = (Flow::new(true, true), [9; 250]);
    let (mut virtio, packet) = flow.large(&payload, 100);
    virtio.checksum_start += 8;
    let expected: Vec<_> = flow.pieces(&payload, 100).into_iter().map(add_header).collect();
    assert_eq!(segmented(virtio, &add_header(packet), None), expected);
}

#[test]
fn a_syn_asks_for_no_more_than_fits_unless_it_is_signed_or_damaged() {
    for (is_ipv6, fits) in [(false, 1192u16), (true, 1172)] {
        let syn = |mss: u16, flags, more: &[u8]| {
            let options = [&[1, 2, 4][..], &mss.to_be_bytes(), &[1, 1, 1], more].concat();
            Flow { flags, options, ..Flow::new(is_ipv6, true) }.packet(b"")
        };
        let clamped = |mut packet: Vec<u8>| {
            clamp_mss(&mut packet, |_| Some(1232));
            packet
        };
        assert_eq!(clamped(syn(1460, SYN | ACK, &[])), syn(fits, SYN | ACK, &[]));
        let mut damaged = syn(1460, SYN, &[]);
        *damaged.last_mut().unwrap() = 0;
        for kept in
            [syn(536, SYN, &[]), syn(1460, ACK, &[]), syn(1460, SYN, &[19, 4, 0, 0]), damaged]
        {
            assert_eq!(clamped(kept.clone()), kept);
        }
    }
}

proptest! {
    #[test]
    fn fragments_of_fragments_fit_and_add_up_to_the_packet(
        is_ipv6: bool,
        payload in vec(any::<u8>(), 1400..4000),
        limit in 480..1400usize,
    ) {
        let packet = Flow::new(is_ipv6, false).packet(&payload);
        let (mut coarse, mut fine) = (Vec::<Vec<u8>>::new(), Vec::<Vec<u8>>::new());
        fragment(&packet, 1400, 77, &mut coarse);
        coarse.iter().for_each(|piece| fragment(piece, limit, 88, &mut fine));
        let mut joined = Vec::<u8>::new();
        for (piece, number) in fine.iter().zip(1..) {
            let word = |at: usize| usize::from(u16::from_be_bytes([piece[at], piece[at + 1]]));
            let (length, id, offset, has_more, data) = if is_ipv6 {
                prop_assert_eq!([piece[6], piece[40]], [44, 17]);
                (40 + word(4), word(46), word(42) & !7, word(42) & 1 == 1, &piece[48..])
            } else {
                prop_assert_eq!(slow_sum(&piece[..20]), 0xffff);
                (word(2), word(4), (word(6) & 0x1fff) * 8, word(6) >> 13 == 1, &piece[20..])
            };
            prop_assert!(piece.len() <= limit);
            prop_assert_eq!((length, id, offset, has_more), (piece.len(), 77, joined.len(), number < fine.len()));
            joined.extend(data);
        }
        prop_assert_eq!(&joined, &packet[if is_ipv6 { 40 } else { 20 }..]);
    }
}
