//! Datagrams in a stream, each behind its length in two big-endian bytes. udptunnel and Mullvad's
//! udp-over-tcp frame them in the same way.

pub const PREFIX: usize = 2;
pub const MAX_FRAME: usize = PREFIX + u16::MAX as usize;
/// A keepalive. Whoever sends less speaks another protocol.
const SHORTEST: usize = 32;

/// The whole frames at the start of some bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct Whole {
    pub length: usize,
    pub count: usize,
}

pub fn prefix(datagram: &[u8]) -> Option<[u8; PREFIX]> {
    Some(u16::try_from(datagram.len()).ok()?.to_be_bytes())
}

/// `None` if a frame is too short for any message.
pub fn whole(bytes: &[u8]) -> Option<Whole> {
    let mut whole = Whole { length: 0, count: 0 };
    while let Some((&prefix, rest)) = bytes[whole.length..].split_first_chunk() {
        let length = usize::from(u16::from_be_bytes(prefix));
        if length < SHORTEST {
            return None;
        }
        if length > rest.len() {
            break;
        }
        whole.length += PREFIX + length;
        whole.count += 1;
    }
    Some(whole)
}

/// Takes the first datagram off `frames`.
#[inline]
pub fn split_off<'b>(frames: &mut &'b mut [u8]) -> Option<&'b mut [u8]> {
    let length = u16::from_be_bytes(*frames.split_off_mut(..PREFIX)?.first_chunk()?);
    frames.split_off_mut(..usize::from(length))
}
