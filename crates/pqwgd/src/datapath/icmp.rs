//! The ICMP errors for a packet that no peer can have, or that is too long (RFC 792, 1191, 4443).
//!
//! Each comes from the packet's destination. We know no address of the host's, and the host would refuse a
//! packet from one of its own.

use std::net::IpAddr;

use arrayvec::ArrayVec;

use super::offload::{self, Sum};

pub(super) const ERRORS_PER_SECOND: u64 = 100;

/// The longest error in each version: what every host must accept.
const MAX_IPV4: usize = 576;
const MAX_IPV6: usize = 1280;
const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
const HOP_LIMIT: u8 = 64;
/// The type and the code, then room for the checksum and an unused word.
const HOST_UNREACHABLE: [u8; 8] = [3, 1, 0, 0, 0, 0, 0, 0];
const ADDRESS_UNREACHABLE: [u8; 8] = [1, 3, 0, 0, 0, 0, 0, 0];
/// The type and the code.
const FRAGMENTATION_NEEDED: [u8; 2] = [3, 4];
const PACKET_TOO_BIG: [u8; 2] = [2, 0];

type Packet = ArrayVec<u8, MAX_IPV6>;

/// Whether an error may answer `packet` (RFC 1122, 3.2.2; RFC 4443, 2.4).
pub(super) fn may_answer(packet: &[u8]) -> bool {
    let Some((source, destination)) = offload::addresses(packet) else { return false };
    let Some((protocol, payload)) = upper_layer(packet) else { return false };
    let is_error = match (source, protocol, payload.first()) {
        // All but echo, router discovery and the old queries.
        (IpAddr::V4(_), ICMP, kind) => !matches!(kind, Some(0 | 8..=10 | 13..=18)),
        // 137 is a redirect.
        (IpAddr::V6(_), ICMPV6, kind) => matches!(kind, None | Some(..128 | 137)),
        _ => false,
    };
    !is_error && is_one_host(source) && is_one_host(destination)
}

fn is_one_host(address: IpAddr) -> bool {
    let is_broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
    !(is_broadcast || address.is_multicast() || address.is_unspecified() || address.is_loopback())
}

/// The protocol and what follows the IP headers. `None` for a later fragment, or a damaged packet.
fn upper_layer(packet: &[u8]) -> Option<(u8, &[u8])> {
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    const FRAGMENT: u8 = 44;
    const AUTHENTICATION: u8 = 51;
    const DESTINATION: u8 = 60;

    let ip: &[u8; 20] = packet.first_chunk()?;
    if ip[0] >> 4 == 4 {
        let is_first = u16::from_be_bytes([ip[6], ip[7]]) & 0x1fff == 0;
        let payload = packet.get(usize::from(ip[0] & 15) * 4..)?;
        return is_first.then_some((ip[9], payload));
    }
    let (mut protocol, mut rest) = (ip[6], packet.get(40..)?);
    loop {
        let length = match protocol {
            HOP_BY_HOP | ROUTING | DESTINATION => (usize::from(*rest.get(1)?) + 1) * 8,
            AUTHENTICATION => (usize::from(*rest.get(1)?) + 2) * 4,
            FRAGMENT if matches!(rest, [_, _, 0, ..8, ..]) => 8,
            FRAGMENT => return None,
            _ => return Some((protocol, rest)),
        };
        protocol = rest[0];
        rest = rest.get(length..)?;
    }
}

/// This and the next are for a packet that [`may_answer`] allows.
pub(super) fn unreachable(packet: &[u8]) -> Packet {
    if packet[0] >> 4 == 4 {
        ipv4_error(packet, HOST_UNREACHABLE)
    } else {
        ipv6_error(packet, ADDRESS_UNREACHABLE)
    }
}

pub(super) fn too_big(packet: &[u8], mtu: u16) -> Packet {
    let [high, low] = mtu.to_be_bytes();
    let header = |[kind, code]: [u8; 2]| [kind, code, 0, 0, 0, 0, high, low];
    if packet[0] >> 4 == 4 {
        ipv4_error(packet, header(FRAGMENTATION_NEEDED))
    } else {
        ipv6_error(packet, header(PACKET_TOO_BIG))
    }
}

fn ipv4_error(packet: &[u8], icmp: [u8; 8]) -> Packet {
    let quoted = &packet[..packet.len().min(MAX_IPV4 - 28)];
    let length = (28 + quoted.len() as u16).to_be_bytes();
    let (source, destination) = (&packet[12..16], &packet[16..20]);
    let rest = [0, 0, 0, 0, HOP_LIMIT, ICMP, 0, 0];
    let mut error = join(&[&[0x45, 0], &length, &rest, destination, source, &icmp, quoted]);
    let (ip, icmp) = (Sum::of(&error[..20]), Sum::of(&error[20..]));
    error[10..12].copy_from_slice(&ip.checksum());
    error[22..24].copy_from_slice(&icmp.checksum());
    error
}

fn ipv6_error(packet: &[u8], icmp: [u8; 8]) -> Packet {
    let quoted = &packet[..packet.len().min(MAX_IPV6 - 48)];
    let length = 8 + quoted.len() as u16;
    let (source, destination) = (&packet[8..24], &packet[24..40]);
    let [high, low] = length.to_be_bytes();
    let header = [0x60, 0, 0, 0, high, low, ICMPV6, HOP_LIMIT];
    let mut error = join(&[&header, destination, source, &icmp, quoted]);
    // The addresses are the rest of the pseudo-header.
    let sum = Sum::of_field(length) + Sum::of_field(ICMPV6.into()) + Sum::of(&error[8..]);
    error[42..44].copy_from_slice(&sum.checksum());
    error
}

fn join(parts: &[&[u8]]) -> Packet {
    parts.iter().copied().flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use proptest::prelude::*;

    use super::*;

    const UDP: u8 = 17;

    fn ipv4(source: [u8; 4], destination: [u8; 4], protocol: u8, payload: &[u8]) -> Vec<u8> {
        let [high, low] = (20 + payload.len() as u16).to_be_bytes();
        let header = [0x45, 0, high, low, 0, 0, 0, 0, 64, protocol, 0, 0];
        [&header[..], &source, &destination, payload].concat()
    }

    fn ipv6(source: &str, destination: &str, protocol: u8, payload: &[u8]) -> Vec<u8> {
        let [high, low] = (payload.len() as u16).to_be_bytes();
        let octets = |address: &str| address.parse::<Ipv6Addr>().unwrap().octets();
        let header = [0x60, 0, 0, 0, high, low, protocol, 64];
        [&header[..], &octets(source), &octets(destination), payload].concat()
    }

    #[test]
    fn no_error_answers_an_error_a_group_or_a_later_fragment() {
        let (a, b) = ([10, 0, 0, 1], [10, 0, 0, 9]);
        let fragment = |field: u16| {
            let mut packet = ipv4(a, b, UDP, &[0; 8]);
            packet[6..8].copy_from_slice(&field.to_be_bytes());
            packet
        };
        let v6 = |protocol, payload: &[u8]| ipv6("fd00::1", "fd00::9", protocol, payload);
        let after_options = |kind| v6(60, &[ICMPV6, 0, 1, 4, 0, 0, 0, 0, kind]);
        let v6_fragment = |low| v6(44, &[UDP, 0, 0, low, 0, 0, 0, 1]);
        for (answered, unanswered) in [
            (ipv4(a, b, ICMP, &[8]), ipv4(a, b, ICMP, &[3])),
            (ipv4(a, b, UDP, &[11]), ipv4(a, b, ICMP, &[11])),
            (ipv4(a, b, UDP, &[]), ipv4(a, [224, 0, 0, 251], UDP, &[])),
            (ipv4(a, b, UDP, &[]), ipv4(a, [255; 4], UDP, &[])),
            (ipv4(a, b, UDP, &[]), ipv4([0; 4], b, UDP, &[])),
            (fragment(0x2000), fragment(0x2001)),
            (v6(ICMPV6, &[128]), v6(ICMPV6, &[1])),
            (v6(UDP, &[137]), v6(ICMPV6, &[137])),
            (v6(UDP, &[]), ipv6("fd00::1", "ff02::2", UDP, &[])),
            (v6(UDP, &[]), ipv6("::", "fd00::9", UDP, &[])),
            (after_options(128), after_options(3)),
            (v6_fragment(1), v6_fragment(9)),
        ] {
            assert!(may_answer(&answered), "{answered:?}");
            assert!(!may_answer(&unanswered), "{unanswered:?}");
        }
    }

    #[test]
    fn an_error_quotes_as_much_as_fits() {
        let packet = ipv4([10, 0, 0, 1], [10, 0, 0, 9], UDP, &[7; 1400]);
        assert_eq!(unreachable(&packet)[28..], packet[..MAX_IPV4 - 28]);
        let packet = ipv6("fd00::1", "fd00::9", UDP, &[7; 1380]);
        assert_eq!(unreachable(&packet)[48..], packet[..MAX_IPV6 - 48]);
    }

    proptest! {
        #[test]
        fn any_bytes_draw_at_most_one_error(
            version in prop::sample::select(vec![0x45, 0x40, 0x4f, 0x60]),
            protocol in prop::sample::select(vec![0, 43, 44, 51, 60, ICMPV6]),
            mut packet in prop::collection::vec(any::<u8>(), 8..200),
        ) {
            (packet[0], packet[6], packet[7]) = (version, protocol, 0);
            if may_answer(&packet) {
                let error = unreachable(&packet);
                let (source, destination) = offload::addresses(&packet).unwrap();
                prop_assert_eq!(offload::addresses(&error), Some((destination, source)));
                prop_assert!(!may_answer(&error));
            }
        }
    }
}
