//! Lowers the segment size that a TCP SYN asks for, so that whoever answers it sends what fits.

use std::net::IpAddr;

use super::checksum::Sum;
use super::headers::*;

const MSS: u8 = 2;

/// `limit_to` gives the longest packet that can go back to a source. It is asked only for a SYN.
#[inline]
pub fn clamp_mss(packet: &mut [u8], limit_to: impl FnOnce(IpAddr) -> Option<usize>) {
    const TCP: u8 = Protocol::Tcp as u8;
    let transport = match *packet {
        [0x45, _, _, _, _, _, _, _, _, TCP, ..] => IPV4_HEADER,
        [0x60..0x70, _, _, _, _, _, TCP, ..] => IPV6_HEADER,
        _ => return,
    };
    if packet.get(transport + TCP_FLAGS).is_some_and(|flags| flags & SYN != 0)
        && let Some(limit) = addresses(packet).and_then(|(source, _)| limit_to(source))
    {
        lower(packet, limit);
    }
}

#[cold]
fn lower(packet: &mut [u8], limit: usize) -> Option<()> {
    // A fresh checksum must not hide damage.
    let headers = Headers::parse(packet).filter(|headers| headers.checksums_are_valid(packet))?;
    let mut value = None;
    for option in headers.tcp_options(packet) {
        match option? {
            (at, [MSS, _, _, _]) => value = Some(at + 2),
            (_, [kind, ..]) if TCP_SIGNATURES.contains(kind) => return None,
            _ => {}
        }
    }
    let (at, fits) = (value?, limit.checked_sub(headers.transport + TCP_HEADER)?);
    put16(packet, at, usize::from(get16(packet, at)).min(fits) as u16);
    packet[headers.checksum_field()].fill(0);
    let length = Sum::of_field(headers.transport_length(packet.len()));
    let sum = headers.pseudo_header(packet) + length + Sum::of(&packet[headers.transport..]);
    packet[headers.checksum_field()].copy_from_slice(&sum.checksum());
    Some(())
}
