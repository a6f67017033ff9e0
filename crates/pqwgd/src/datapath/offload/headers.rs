//! Where things are in IP, TCP and UDP headers.

use std::net::{IpAddr, SocketAddr};

use super::checksum::Sum;

pub(super) const IPV4_HEADER: usize = 20;
pub(super) const IPV4_ID: usize = 4;
pub(super) const IPV4_FRAGMENT: usize = 6;
pub(super) const IPV4_DONT_FRAGMENT: u16 = 0x4000;
pub(super) const IPV4_CHECKSUM: usize = 10;
pub(super) const IPV6_HEADER: usize = 40;

pub(super) const TCP_HEADER: usize = 20;
pub(super) const TCP_SEQUENCE: usize = 4;
pub(super) const TCP_FLAGS: usize = 13;
pub(super) const FIN: u8 = 0x01;
pub(super) const SYN: u8 = 0x02;
pub(super) const RST: u8 = 0x04;
pub(super) const PSH: u8 = 0x08;
pub(super) const ACK: u8 = 0x10;
pub(super) const URG: u8 = 0x20;
pub(super) const CWR: u8 = 0x80;
/// The options MD5 and AO, which any change would break.
pub(super) const TCP_SIGNATURES: [u8; 2] = [19, 29];

pub(super) const UDP_LENGTH: usize = 4;
const UDP_HEADER: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Protocol {
    Tcp = 6,
    Udp = 17,
}

/// The layout of a TCP or UDP packet. Every offset lies inside the packet that it was parsed from.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) struct Headers {
    pub is_ipv6: bool,
    pub protocol: Protocol,
    /// Where the TCP or UDP header starts.
    pub transport: usize,
    /// Where it ends.
    pub payload: usize,
}

impl Headers {
    /// For a whole packet with honest lengths, and without IP options or extension headers.
    pub(super) fn parse(packet: &[u8]) -> Option<Headers> {
        let ip: &[u8; IPV4_HEADER] = packet.first_chunk()?;
        let (transport, protocol, length) = match ip[0] {
            0x45 if get16(ip, IPV4_FRAGMENT) & !IPV4_DONT_FRAGMENT == 0 => {
                (IPV4_HEADER, ip[9], usize::from(get16(ip, 2)))
            }
            0x60..0x70 => (IPV6_HEADER, ip[6], IPV6_HEADER + usize::from(get16(ip, 4))),
            _ => return None,
        };
        let protocol = match protocol {
            6 => Protocol::Tcp,
            17 => Protocol::Udp,
            _ => return None,
        };
        let headers = Headers::at(packet, transport, protocol)?;
        let udp_length = usize::from(get16(packet, transport + UDP_LENGTH));
        let is_honest = length == packet.len()
            && (protocol == Protocol::Tcp || udp_length == length - transport);
        is_honest.then_some(headers)
    }

    /// For a packet whose transport header is said to start at `transport`.
    pub(super) fn at(packet: &[u8], transport: usize, protocol: Protocol) -> Option<Headers> {
        let (is_ipv6, ip_header) = match packet.first()? >> 4 {
            4 => (false, IPV4_HEADER),
            6 => (true, IPV6_HEADER),
            _ => return None,
        };
        let length = match protocol {
            Protocol::Udp => UDP_HEADER,
            Protocol::Tcp => Some(usize::from(packet.get(transport + 12)? >> 4) * 4)
                .filter(|&length| length >= TCP_HEADER)?,
        };
        let payload = transport + length;
        (transport >= ip_header && payload <= packet.len()).then_some(Headers {
            is_ipv6,
            protocol,
            transport,
            payload,
        })
    }

    /// Each option of a TCP packet, with its place. A damaged one is `None`, and the last.
    pub(super) fn tcp_options(self, packet: &[u8]) -> impl Iterator<Item = Option<(usize, &[u8])>> {
        const END: u8 = 0;
        const PADDING: u8 = 1;
        let mut rest = &packet[self.transport + TCP_HEADER..self.payload];
        std::iter::from_fn(move || {
            let at = self.payload - rest.len();
            let option = match *rest {
                [] | [END, ..] => return None,
                [PADDING, ..] => rest.split_off(..1),
                [_, length @ 2..=255, ..] => rest.split_off(..rest.len().min(length.into())),
                _ => None,
            };
            if option.is_none() {
                rest = &[];
            }
            Some(option.map(|option| (at, option)))
        })
    }

    /// The source address, then the destination.
    pub(super) fn addresses(self, packet: &[u8]) -> &[u8] {
        &packet[if self.is_ipv6 { 8..40 } else { 12..20 }]
    }

    /// Where the checksum is in the transport header.
    pub(super) fn checksum_offset(self) -> usize {
        match self.protocol {
            Protocol::Tcp => 16,
            Protocol::Udp => 6,
        }
    }

    pub(super) fn checksum_field(self) -> std::ops::Range<usize> {
        let start = self.transport + self.checksum_offset();
        start..start + 2
    }

    /// The pseudo-header's sum, but for the length.
    pub(super) fn pseudo_header(self, packet: &[u8]) -> Sum {
        Sum::of_short(self.addresses(packet)) + Sum::of_field(self.protocol as u16)
    }

    /// The pseudo-header's length field, for a packet of `length` bytes.
    pub(super) fn transport_length(self, length: usize) -> u16 {
        (length - self.transport) as u16
    }

    pub(super) fn checksums_are_valid(self, packet: &[u8]) -> bool {
        let (ip, segment) = packet.split_at(self.transport);
        let length = Sum::of_field(self.transport_length(packet.len()));
        let is_absent = self.protocol == Protocol::Udp && packet[self.checksum_field()] == [0, 0];
        !is_absent
            && (self.is_ipv6 || Sum::of_short(ip).is_valid())
            && (self.pseudo_header(packet) + length + Sum::of(segment)).is_valid()
    }

    /// Makes `headers` describe a packet of `length` bytes, in all but the transport checksum.
    pub(super) fn set_length(self, headers: &mut [u8], length: usize) {
        if self.protocol == Protocol::Udp {
            put16(headers, self.transport + UDP_LENGTH, self.transport_length(length));
        }
        if self.is_ipv6 {
            put16(headers, 4, (length - IPV6_HEADER) as u16);
        } else {
            put16(headers, 2, length as u16);
            put16(headers, IPV4_CHECKSUM, 0);
            let checksum = Sum::of_short(&headers[..self.transport]).checksum();
            headers[IPV4_CHECKSUM..][..2].copy_from_slice(&checksum);
        }
    }
}

/// The source and the destination of an IP packet.
pub fn addresses(packet: &[u8]) -> Option<(IpAddr, IpAddr)> {
    fn pair<const N: usize>(bytes: &[u8]) -> Option<(IpAddr, IpAddr)>
    where
        IpAddr: From<[u8; N]>,
    {
        let (source, rest) = bytes.split_first_chunk()?;
        Some((IpAddr::from(*source), IpAddr::from(*rest.first_chunk()?)))
    }
    match packet.first()? >> 4 {
        4 => pair::<4>(packet.get(12..)?),
        6 => pair::<16>(packet.get(8..)?),
        _ => None,
    }
}

/// A UDP packet, or its first fragment. A later fragment reads as noise.
pub struct UdpPacket<'p> {
    packet: &'p [u8],
    header: &'p [u8; UDP_HEADER],
    pub payload: &'p [u8],
}

impl<'p> UdpPacket<'p> {
    pub fn parse(packet: &'p [u8]) -> Option<UdpPacket<'p>> {
        const UDP: u8 = Protocol::Udp as u8;
        const FRAGMENT: u8 = 44;

        let ip: &[u8; IPV4_HEADER] = packet.first_chunk()?;
        let transport = match (ip[0] >> 4, ip[6]) {
            (4, _) if ip[9] == UDP => usize::from(ip[0] & 15) * 4,
            (6, UDP) => IPV6_HEADER,
            (6, FRAGMENT) if packet.get(IPV6_HEADER) == Some(&UDP) => IPV6_HEADER + 8,
            _ => return None,
        };
        let (header, payload) = packet.get(transport..)?.split_first_chunk()?;
        Some(UdpPacket { packet, header, payload })
    }

    /// The source, then the destination.
    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        let (source, destination) = addresses(self.packet)?;
        Some(((source, get16(self.header, 0)).into(), (destination, get16(self.header, 2)).into()))
    }

    /// The length of the payload in all its fragments.
    pub fn stated_length(&self) -> usize {
        usize::from(get16(self.header, UDP_LENGTH)).saturating_sub(UDP_HEADER)
    }
}

#[inline]
pub(super) fn get16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
pub(super) fn get32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

#[inline]
pub(super) fn put16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

#[inline]
pub(super) fn put32(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
}
