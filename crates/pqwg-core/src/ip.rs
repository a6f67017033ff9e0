//! The three fields of an inner IP header that routing needs.

use std::net::IpAddr;

pub struct Header {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Of the whole packet, without padding.
    pub len: usize,
}

impl Header {
    /// `None` unless `packet` starts with a whole IPv4 or IPv6 packet.
    pub fn parse(packet: &[u8]) -> Option<Header> {
        fn address<const N: usize>(packet: &[u8], at: usize) -> Option<IpAddr>
        where
            IpAddr: From<[u8; N]>,
        {
            packet.get(at..)?.first_chunk().copied().map(IpAddr::from)
        }
        let length =
            |at: usize| Some(usize::from(u16::from_be_bytes(*packet.get(at..)?.first_chunk()?)));
        let (source, destination, len) = match packet.first()? >> 4 {
            4 => (address::<4>(packet, 12)?, address::<4>(packet, 16)?, length(2)?),
            6 => (address::<16>(packet, 8)?, address::<16>(packet, 24)?, 40 + length(4)?),
            _ => return None,
        };
        (20..=packet.len()).contains(&len).then_some(Header { source, destination, len })
    }
}
