//! Reading and making IP packets.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, TcpPacket, TcpRepr, UdpPacket, UdpRepr, checksum,
};

const HOP_LIMIT: u8 = 64;
pub const UDP_HEADER: usize = 8;

/// The two ends of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// An IP packet whose header has been read.
#[derive(Clone, Copy)]
pub struct Packet<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpProtocol,
    pub fragment: Option<Fragment>,
    pub payload: &'a [u8],
}

/// Where a packet's payload belongs in a longer one.
#[derive(Clone, Copy)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub is_last: bool,
}

/// What an ICMP error says of a TCP segment that we sent.
pub struct Report {
    pub flow: Flow,
    pub sequence: u32,
    pub problem: Problem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    Unreachable,
    TooBig { mtu: usize },
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Packet<'a>> {
        match bytes.first()? >> 4 {
            4 => Self::parse_v4(Ipv4Packet::new_checked(bytes).ok()?),
            6 => Self::parse_v6(Ipv6Packet::new_checked(bytes).ok()?),
            _ => None,
        }
    }

    fn parse_v4(ip: Ipv4Packet<&'a [u8]>) -> Option<Packet<'a>> {
        let (offset, is_last) = (ip.frag_offset().into(), !ip.more_frags());
        let fragment = Fragment { id: ip.ident().into(), offset, is_last };
        ip.verify_checksum().then(|| Packet {
            source: ip.src_addr().into(),
            destination: ip.dst_addr().into(),
            protocol: ip.next_header(),
            fragment: (offset > 0 || !is_last).then_some(fragment),
            payload: ip.payload(),
        })
    }

    fn parse_v6(ip: Ipv6Packet<&'a [u8]>) -> Option<Packet<'a>> {
        let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
        let (protocol, payload) = (ip.next_header(), ip.payload());
        if protocol != IpProtocol::Ipv6Frag {
            return Some(Packet { source, destination, protocol, fragment: None, payload });
        }
        let (&[protocol, _, high, low, id @ ..], payload) = payload.split_first_chunk::<8>()?;
        let offset = usize::from(u16::from_be_bytes([high, low]) & !7);
        let fragment = Some(Fragment { id: u32::from_be_bytes(id), offset, is_last: low & 1 == 0 });
        Some(Packet { source, destination, protocol: protocol.into(), fragment, payload })
    }

    /// The two addresses must be of one IP version.
    pub fn to_bytes(self) -> Vec<u8> {
        let (source, destination) = (self.source.into(), self.destination.into());
        let (mut protocol, mut extension) = (self.protocol, Vec::new());
        if let Some(Fragment { id, offset, is_last }) = self.fragment
            && self.source.is_ipv6()
        {
            extension.extend([protocol.into(), 0]);
            extension.extend((offset as u16 | u16::from(!is_last)).to_be_bytes());
            extension.extend(id.to_be_bytes());
            protocol = IpProtocol::Ipv6Frag;
        }
        let length = extension.len() + self.payload.len();
        let header = IpRepr::new(source, destination, protocol, length, HOP_LIMIT);
        let mut bytes = Vec::with_capacity(header.buffer_len());
        bytes.resize(header.header_len(), 0);
        header.emit(&mut bytes[..], &ChecksumCapabilities::default());
        if let Some(Fragment { id, offset, is_last }) = self.fragment
            && self.source.is_ipv4()
        {
            let mut ip = Ipv4Packet::new_unchecked(&mut bytes[..]);
            ip.set_ident(id as u16);
            ip.set_dont_frag(false);
            ip.set_more_frags(!is_last);
            ip.set_frag_offset(offset as u16);
            ip.fill_checksum();
        }
        bytes.extend(extension);
        bytes.extend(self.payload);
        bytes
    }

    /// The flow of a packet that has arrived.
    fn flow(&self, source_port: u16, destination_port: u16) -> Flow {
        let local = SocketAddr::new(self.destination, destination_port);
        Flow { local, remote: SocketAddr::new(self.source, source_port) }
    }

    pub fn tcp(&self) -> Option<(Flow, TcpRepr<'a>)> {
        let (source, destination) = (self.source.into(), self.destination.into());
        let tcp = TcpPacket::new_checked(self.payload).ok()?;
        let tcp = TcpRepr::parse(&tcp, &source, &destination, &Default::default()).ok()?;
        Some((self.flow(tcp.src_port, tcp.dst_port), tcp))
    }

    pub fn udp(&self) -> Option<(Flow, &'a [u8])> {
        let (source, destination) = (self.source.into(), self.destination.into());
        let udp = UdpPacket::new_checked(self.payload).ok()?;
        let ports = UdpRepr::parse(&udp, &source, &destination, &Default::default()).ok()?;
        Some((self.flow(ports.src_port, ports.dst_port), udp.payload()))
    }

    pub fn is_ping(&self) -> bool {
        matches!(
            (self.protocol, self.payload),
            (IpProtocol::Icmp, [8, ..]) | (IpProtocol::Icmpv6, [128, ..])
        )
    }

    /// Reads an ICMP or ICMPv6 error about TCP. It quotes only the start of our packet.
    pub fn report(&self) -> Option<Report> {
        let (&[kind, code, _, _, a, b, c, d], quoted) = self.payload.split_first_chunk()?;
        let problem = match (self.protocol, kind, code) {
            (IpProtocol::Icmp, 3, 4) => Problem::TooBig { mtu: u16::from_be_bytes([c, d]).into() },
            (IpProtocol::Icmpv6, 2, _) => {
                Problem::TooBig { mtu: u32::from_be_bytes([a, b, c, d]) as usize }
            }
            (IpProtocol::Icmp, 3, _) | (IpProtocol::Icmpv6, 1, _) => Problem::Unreachable,
            _ => return None,
        };
        let mut sum = checksum::data(self.payload);
        let (local, remote, protocol, tcp): (IpAddr, IpAddr, _, _) = if self.source.is_ipv4() {
            let ip = Ipv4Packet::new_unchecked(quoted.get(..20)?);
            let tcp = quoted.get(ip.header_len().into()..)?;
            (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), tcp)
        } else {
            let (source, destination) = (self.source.into(), self.destination.into());
            let length = self.payload.len() as u32;
            let pseudo = checksum::pseudo_header(&source, &destination, self.protocol, length);
            sum = checksum::combine(&[sum, pseudo]);
            let ip = Ipv6Packet::new_unchecked(quoted.get(..40)?);
            (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), &quoted[40..])
        };
        let tcp = TcpPacket::new_unchecked(tcp.get(..8)?);
        let local = SocketAddr::new(local, tcp.src_port());
        let flow = Flow { local, remote: SocketAddr::new(remote, tcp.dst_port()) };
        let sequence = tcp.seq_number().0 as u32;
        (sum == 0xffff && protocol == IpProtocol::Tcp).then_some(Report { flow, sequence, problem })
    }
}

impl Flow {
    /// `segment` in a packet from the remote end, without TCP's checksum.
    pub fn incoming_tcp(self, segment: &TcpRepr) -> Vec<u8> {
        let (source, destination) = (self.remote.ip(), self.local.ip());
        let mut bytes = vec![0; segment.buffer_len()];
        let mut tcp = TcpPacket::new_unchecked(&mut bytes);
        let no_checksum = ChecksumCapabilities::ignored();
        segment.emit(&mut tcp, &source.into(), &destination.into(), &no_checksum);
        let protocol = IpProtocol::Tcp;
        Packet { source, destination, protocol, fragment: None, payload: &bytes }.to_bytes()
    }

    /// `data` behind a UDP header from the local end.
    pub fn outgoing_udp(self, data: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; UDP_HEADER + data.len()];
        UdpRepr { src_port: self.local.port(), dst_port: self.remote.port() }.emit(
            &mut UdpPacket::new_unchecked(&mut bytes),
            &self.local.ip().into(),
            &self.remote.ip().into(),
            data.len(),
            |room| room.copy_from_slice(data),
            &ChecksumCapabilities::default(),
        );
        bytes
    }
}

/// The length of the IP header that we write.
pub fn header_length(address: IpAddr) -> usize {
    if address.is_ipv4() { 20 } else { 40 }
}

/// Whether a packet can come from this address, and go to it alone, over a link.
pub fn is_unicast(address: IpAddr) -> bool {
    let is_broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    !(is_broadcast || address.is_unspecified() || address.is_multicast() || address.is_loopback())
}
