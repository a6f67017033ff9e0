//! The two control messages that measure a path. They need no public-key work, so the packet path
//! deals with them itself.

use super::parts::{self, Part};

const REQUEST: u8 = 10;
const ECHO: u8 = 11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Padding gives its datagram the length that is being tried.
    Request { serial: u32 },
    /// `length` is that of the request's datagram.
    Echo { serial: u32, length: u16 },
}

impl Probe {
    /// The padded length of either, unless it tests a length.
    pub const SHORT_LEN: usize = 16;

    /// A whole transport packet, without padding.
    pub fn encode(self) -> Vec<u8> {
        let message = match self {
            Probe::Request { serial } => [&[REQUEST][..], &serial.to_be_bytes()].concat(),
            Probe::Echo { serial, length } => {
                [&[ECHO][..], &serial.to_be_bytes(), &length.to_be_bytes()].concat()
            }
        };
        parts::split(&message).flat_map(|part| part.to_vec()).collect()
    }

    #[inline]
    pub fn decode(packet: &[u8]) -> Option<Probe> {
        let (&kind, rest) = Part::parse(packet)?.whole_message()?.split_first()?;
        let (serial, rest) = rest.split_first_chunk()?;
        let serial = u32::from_be_bytes(*serial);
        match (kind, rest) {
            (REQUEST, []) => Some(Probe::Request { serial }),
            (ECHO, &[high, low]) => {
                Some(Probe::Echo { serial, length: u16::from_be_bytes([high, low]) })
            }
            _ => None,
        }
    }
}
