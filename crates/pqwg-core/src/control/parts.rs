//! Cutting a control message into transport packets that fit any path, and joining them again.

use zeroize::Zeroizing;

use crate::crypto::symmetric::hash;
use crate::wire::{MAX_DATAGRAM, TRANSPORT_OVERHEAD};

/// The first byte, whose upper four bits are no IP version.
const MARKER: u8 = 1;
const HEADER_LEN: usize = 8;
const CAPACITY: usize = MAX_DATAGRAM - TRANSPORT_OVERHEAD - HEADER_LEN;
const MAX_LEN: usize = 8 * CAPACITY;

/// A message can hold a preshared key.
pub type Bytes = Zeroizing<Vec<u8>>;

pub fn split(message: &[u8]) -> impl Iterator<Item = Bytes> {
    assert!(message.len() <= MAX_LEN, "every message that we make has a bound");
    let (len, id) = ((message.len() as u16).to_be_bytes(), hash(&[message]));
    let part = move |(body, index)| [&[MARKER, index][..], &len, &id[..4], body].concat().into();
    message.chunks(CAPACITY).zip(0..).map(part)
}

pub struct Part<'a> {
    index: usize,
    /// Of the whole message.
    len: usize,
    id: [u8; 4],
    body: &'a [u8],
}

impl<'a> Part<'a> {
    /// `packet` may end in padding.
    #[inline]
    pub fn parse(packet: &'a [u8]) -> Option<Part<'a>> {
        let (&[MARKER, index, high, low, ref id @ ..], rest) =
            packet.split_first_chunk::<HEADER_LEN>()?
        else {
            return None;
        };
        let (index, len) = (usize::from(index), usize::from(u16::from_be_bytes([high, low])));
        let left = len.checked_sub(index * CAPACITY).filter(|&left| left > 0 && len <= MAX_LEN)?;
        Some(Part { index, len, id: *id, body: rest.get(..left.min(CAPACITY))? })
    }

    /// The message, if this is its only part.
    pub fn whole_message(&self) -> Option<&'a [u8]> {
        (self.len <= CAPACITY).then_some(self.body)
    }
}

/// One long message's parts so far. A repeat has the same id, so it fills the gaps that loss left.
#[derive(Default)]
pub struct Assembly {
    id: [u8; 4],
    message: Bytes,
    /// Bit `i` is set once part `i` has come.
    present: u8,
}

impl Assembly {
    /// Returns the message that `part` completes.
    pub fn add(&mut self, part: &Part) -> Option<Bytes> {
        if let Some(message) = part.whole_message() {
            return Some(message.to_vec().into());
        }
        if (self.id, self.message.len()) != (part.id, part.len) {
            *self = Assembly { id: part.id, message: vec![0; part.len].into(), present: 0 };
        }
        self.message[part.index * CAPACITY..][..part.body.len()].copy_from_slice(part.body);
        self.present |= 1 << part.index;
        let is_complete = self.present.count_ones() as usize == part.len.div_ceil(CAPACITY);
        is_complete.then(|| std::mem::take(self).message)
    }
}
