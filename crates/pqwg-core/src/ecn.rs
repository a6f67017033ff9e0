//! Explicit Congestion Notification through the tunnel, by RFC 6040.

/// The ECN field of an IP header.
///
/// Send each [`Transmit`](crate::Transmit) with its field, and [`decapsulate`](Self::decapsulate)
/// each delivered packet with that of its datagram. A caller who does neither still carries
/// every packet, but discards the marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Ecn {
    /// The sender does not understand marks.
    #[default]
    NotEct = 0,
    /// ECT(1): it does.
    Ect1 = 1,
    /// ECT(0): it does.
    Ect0 = 2,
    /// Congestion experienced: the mark.
    Ce = 3,
}

impl Ecn {
    /// Reads the lowest two bits of an IPv4 type of service or an IPv6 traffic class.
    pub fn from_bits(bits: u8) -> Ecn {
        [Ecn::NotEct, Ecn::Ect1, Ecn::Ect0, Ecn::Ce][usize::from(bits & 3)]
    }

    /// The field's value, from 0 to 3.
    pub fn bits(self) -> u8 {
        self as u8
    }

    pub(crate) fn of(packet: &[u8]) -> Ecn {
        match *packet {
            [0x40..0x50, class, ..] => Ecn::from_bits(class),
            [0x60..0x70, class, ..] => Ecn::from_bits(class >> 4),
            _ => Ecn::NotEct,
        }
    }

    /// Carries what routers did to a datagram's field over to the IP packet that was in it.
    ///
    /// The RFC drops a marked datagram whose packet does not understand marks. Like Linux's
    /// WireGuard we deliver it unchanged, since some networks set the bits on everything.
    #[inline]
    pub fn decapsulate(self, packet: &mut [u8]) {
        let inner = match self {
            Ecn::NotEct | Ecn::Ect0 => return,
            Ecn::Ect1 | Ecn::Ce => Ecn::of(packet),
        };
        if matches!(inner, Ecn::NotEct | Ecn::Ce) || packet.len() < 20 {
            return;
        }
        let flipped = inner.bits() ^ self.bits();
        if packet[0] >> 4 == 6 {
            packet[1] ^= flipped << 4;
            return;
        }
        // RFC 1624: the checksum's complement loses the old word and gains the new one.
        let word = |packet: &[u8], at: usize| u16::from_be_bytes([packet[at], packet[at + 1]]);
        let before = word(packet, 0);
        packet[1] ^= flipped;
        let sum = [!before, word(packet, 0)].into_iter().fold(!word(packet, 10), |sum, word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        });
        packet[10..12].copy_from_slice(&(!sum).to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::Ecn::{self, *};
    use crate::Suite;
    use crate::tests::network::*;

    const ALL: [Ecn; 4] = [NotEct, Ect0, Ect1, Ce];

    fn ipv4(ecn: Ecn, id: u16) -> Vec<u8> {
        let mut packet = ip_packet(inner_address(A), inner_address(B), &[7; 12]);
        packet[1] = 0xb8 | ecn.bits();
        packet[4..6].copy_from_slice(&id.to_be_bytes());
        let words = packet[..20].as_chunks().0.iter().map(|&it| u32::from(u16::from_be_bytes(it)));
        let sum = (words.sum::<u32>() - 1) % 0xffff + 1;
        packet[10..12].copy_from_slice(&(!(sum as u16)).to_be_bytes());
        packet
    }

    fn ipv6(ecn: Ecn, _: u16) -> Vec<u8> {
        [&[0x6b, 0x8f | ecn.bits() << 4][..], &[0; 38]].concat()
    }

    #[test]
    fn decapsulation_follows_figure_4_of_the_rfc_but_drops_nothing() {
        let figure = [[NotEct; 4], [Ect0, Ect0, Ect1, Ce], [Ect1, Ect1, Ect1, Ce], [Ce; 4]];
        for (inner, row) in ALL.into_iter().zip(figure) {
            for (outer, expected) in ALL.into_iter().zip(row) {
                for make in [ipv4, ipv6] {
                    let mut packet = make(inner, 1);
                    outer.decapsulate(&mut packet);
                    assert_eq!(packet, make(expected, 1), "{inner:?} in {outer:?}");
                }
            }
        }
    }

    #[test]
    fn every_checksum_stays_right() {
        for id in 0..=u16::MAX {
            for outer in [Ect1, Ce] {
                let mut packet = ipv4(Ect0, id);
                outer.decapsulate(&mut packet);
                assert_eq!(packet, ipv4(outer, id));
            }
        }
    }

    #[test]
    fn a_transmit_holds_datagrams_of_one_field() {
        let packets = [Ect0, Ect0, NotEct, Ce, Ect1].map(|ecn| ipv4(ecn, 1));
        let sent = Network::connected(Suite::WireGuard).act(A, |device, now, out| {
            device.seal(packets.iter().map(Vec::as_slice), now, out);
            out.transmits().map(|it| (it.ecn, it.datagrams().count())).collect::<Vec<_>>()
        });
        assert_eq!(sent, [(Ect0, 2), (NotEct, 1), (Ce, 1), (Ect1, 1)]);
    }
}
