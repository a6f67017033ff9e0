//! Datagram layouts (protocol section 5). Parsing checks every length, so later code needs none.

use crate::Suite;
use crate::crypto::kem::{EphemeralKem, StaticKem};
use crate::crypto::symmetric::{MAC_LEN, Mac, TAG_LEN, Tag, equal, hash, mac};
use crate::keys::Id;

/// The most that crosses any IPv6 path unfragmented.
pub const MAX_DATAGRAM: usize = 1232;
pub const INIT_CONF_LEN: usize = 12 + TAG_LEN + MACS_LEN;
pub const TRANSPORT_HEADER_LEN: usize = 16;
pub const TRANSPORT_OVERHEAD: usize = TRANSPORT_HEADER_LEN + TAG_LEN;
const COOKIE_REPLY_LEN: usize = 64;
const MACS_LEN: usize = 2 * MAC_LEN;

const WIREGUARD_INIT_HELLO: u8 = 1;
const WIREGUARD_RESP_HELLO: u8 = 2;
const COOKIE_REPLY: u8 = 3;
const TRANSPORT: u8 = 4;
const INIT_HELLO: u8 = 5;
const RESP_HELLO: u8 = 6;
const INIT_CONF: u8 = 7;

/// Names one of its owner's handshakes or sessions.
pub type Sid = [u8; 4];
pub type Cookie = Mac;

/// The two messages that may span datagrams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hello {
    Init,
    Resp,
}

impl Hello {
    pub fn layout(self, suite: Suite) -> Layout {
        let row = suite.row();
        let (header_len, fields_len) = match self {
            Hello::Init => {
                let epk = row.ephemeral.map_or(0, EphemeralKem::public_len);
                let ct1 = row.to_responder.map_or(0, StaticKem::ciphertext_len);
                (8, epk + ct1 + (32 + TAG_LEN) + (12 + TAG_LEN))
            }
            Hello::Resp => {
                let ct2 = row.ephemeral.map_or(0, EphemeralKem::ciphertext_len);
                let ct3 = row.to_initiator.map_or(0, StaticKem::ciphertext_len);
                (12, ct2 + ct3 + TAG_LEN)
            }
        };
        Layout { header_len, body_len: row.x25519_len() + fields_len }
    }

    /// Splits `body` into datagrams, back to back. All but the last have `MAX_DATAGRAM` bytes.
    pub fn frame(self, suite: Suite, sids: &[Sid], body: &[u8], mac1_key: &[u8; 32]) -> Vec<u8> {
        let layout = self.layout(suite);
        let mut datagrams = Vec::with_capacity(layout.wire_len());
        for (part, index) in body.chunks(layout.capacity()).zip(0..) {
            let header = match (self, suite.row().number) {
                (Hello::Init, None) => [WIREGUARD_INIT_HELLO, 0, 0, 0],
                (Hello::Resp, None) => [WIREGUARD_RESP_HELLO, 0, 0, 0],
                (Hello::Init, Some(number)) => [INIT_HELLO, number, index, 0],
                (Hello::Resp, Some(number)) => [RESP_HELLO, number, index, 0],
            };
            append_datagram(&mut datagrams, &[&header, sids.as_flattened(), part], mac1_key);
        }
        datagrams
    }
}

/// How one message of one suite is cut into datagrams.
#[derive(Clone, Copy)]
pub struct Layout {
    header_len: usize,
    pub body_len: usize,
}

impl Layout {
    /// How much of the body a full datagram carries.
    pub fn capacity(self) -> usize {
        MAX_DATAGRAM - self.header_len - MACS_LEN
    }

    pub fn datagram_count(self) -> usize {
        self.body_len.div_ceil(self.capacity())
    }

    pub fn datagram_lens(self) -> impl Iterator<Item = usize> {
        (0..self.body_len).step_by(self.capacity()).map(move |start| {
            self.header_len + self.capacity().min(self.body_len - start) + MACS_LEN
        })
    }

    pub fn wire_len(self) -> usize {
        self.datagram_lens().sum()
    }
}

/// A datagram of a known type and the right length. Nothing in it is authenticated yet.
pub enum Datagram<'a> {
    Transport { receiver: Sid, counter: u64 },
    Handshake(Handshake<'a>),
}

pub enum Handshake<'a> {
    InitHello { sid_i: Sid, part: Part<'a> },
    RespHello { sid_r: Sid, sid_i: Sid, part: Part<'a> },
    InitConf(InitConf<'a>),
    CookieReply(CookieReply),
}

pub struct InitConf<'a> {
    pub suite: Suite,
    pub sid_i: Sid,
    pub sid_r: Sid,
    pub tag: Tag,
    pub macs: Macs<'a>,
}

pub struct CookieReply {
    pub receiver: Sid,
    pub nonce: [u8; 24],
    pub sealed: [u8; 32],
}

/// One datagram's share of an InitHello or a RespHello.
pub struct Part<'a> {
    pub suite: Suite,
    pub layout: Layout,
    pub index: usize,
    pub body: &'a [u8],
    pub macs: Macs<'a>,
}

impl<'a> Datagram<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Datagram<'a>> {
        if field(bytes, 0)? == [TRANSPORT, 0, 0, 0] && bytes.len() >= TRANSPORT_OVERHEAD {
            let (receiver, counter) = (field(bytes, 4)?, u64::from_le_bytes(field(bytes, 8)?));
            return Some(Datagram::Transport { receiver, counter });
        }
        Handshake::parse(bytes).map(Datagram::Handshake)
    }
}

impl<'a> Handshake<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Handshake<'a>> {
        let init_hello = |suite, index| {
            let part = Part::parse(Hello::Init, suite, index, bytes)?;
            Some(Handshake::InitHello { sid_i: field(bytes, 4)?, part })
        };
        let resp_hello = |suite, index| {
            let part = Part::parse(Hello::Resp, suite, index, bytes)?;
            Some(Handshake::RespHello { sid_r: field(bytes, 4)?, sid_i: field(bytes, 8)?, part })
        };
        match field(bytes, 0)? {
            [WIREGUARD_INIT_HELLO, 0, 0, 0] => init_hello(Suite::WireGuard, 0),
            [WIREGUARD_RESP_HELLO, 0, 0, 0] => resp_hello(Suite::WireGuard, 0),
            [INIT_HELLO, number, index, 0] => init_hello(Suite::from_number(number)?, index),
            [RESP_HELLO, number, index, 0] => resp_hello(Suite::from_number(number)?, index),
            [INIT_CONF, number, 0, 0] if bytes.len() == INIT_CONF_LEN => {
                Some(Handshake::InitConf(InitConf {
                    suite: Suite::from_number(number)?,
                    sid_i: field(bytes, 4)?,
                    sid_r: field(bytes, 8)?,
                    tag: field(bytes, 12)?,
                    macs: Macs(bytes),
                }))
            }
            [COOKIE_REPLY, 0, 0, 0] if bytes.len() == COOKIE_REPLY_LEN => {
                Some(Handshake::CookieReply(CookieReply {
                    receiver: field(bytes, 4)?,
                    nonce: field(bytes, 8)?,
                    sealed: field(bytes, 32)?,
                }))
            }
            _ => None,
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

impl<'a> Part<'a> {
    fn parse(hello: Hello, suite: Suite, index: u8, bytes: &'a [u8]) -> Option<Part<'a>> {
        let (layout, index) = (hello.layout(suite), usize::from(index));
        (layout.datagram_lens().nth(index)? == bytes.len()).then(|| {
            let body = &bytes[layout.header_len..bytes.len() - MACS_LEN];
            Part { suite, layout, index, body, macs: Macs(bytes) }
        })
    }
}

/// A whole handshake datagram, which ends in mac1 and mac2.
#[derive(Clone, Copy)]
pub struct Macs<'a>(&'a [u8]);

impl<'a> Macs<'a> {
    /// The first of the datagrams that `Hello::frame` made.
    pub fn of_first(datagrams: &'a [u8]) -> Macs<'a> {
        Macs(&datagrams[..datagrams.len().min(MAX_DATAGRAM)])
    }

    pub fn mac1(self) -> Mac {
        field(self.0, self.0.len() - MACS_LEN).expect("the datagram ends in both MACs")
    }

    pub fn has_valid_mac1(self, key: &[u8; 32]) -> bool {
        equal(&mac(key, &self.0[..self.0.len() - MACS_LEN]), &self.mac1())
    }

    pub fn has_valid_mac2(self, cookie: &Cookie) -> bool {
        let (covered, mac2) = self.0.split_at(self.0.len() - MAC_LEN);
        // Most senders hold no cookie, and their zeros need no hashing.
        mac2 != [0; MAC_LEN] && equal(&mac(cookie, covered), mac2)
    }
}

/// The mac1 key of an InitHello to `id`, and of a `wireguard` RespHello to `id`.
pub fn mac1_key(id: &Id) -> [u8; 32] {
    hash(&[b"mac1----", id])
}

fn append_datagram(datagrams: &mut Vec<u8>, fields: &[&[u8]], mac1_key: &[u8; 32]) {
    let start = datagrams.len();
    fields.iter().for_each(|field| datagrams.extend_from_slice(field));
    let mac1 = mac(mac1_key, &datagrams[start..]);
    datagrams.extend_from_slice([mac1, [0; MAC_LEN]].as_flattened());
}

/// Fills in the mac2 of each of a message's datagrams.
pub fn set_mac2(datagrams: &mut [u8], cookie: &Cookie) {
    for datagram in datagrams.chunks_mut(MAX_DATAGRAM) {
        let (covered, mac2) = datagram.split_at_mut(datagram.len() - MAC_LEN);
        mac2.copy_from_slice(&mac(cookie, covered));
    }
}

/// `None` in `wireguard`, which has no such message.
pub fn init_conf(
    suite: Suite,
    sid_i: Sid,
    sid_r: Sid,
    tag: &Tag,
    mac_key: &[u8; 32],
) -> Option<Vec<u8>> {
    let header = [INIT_CONF, suite.row().number?, 0, 0];
    let mut datagram = Vec::with_capacity(INIT_CONF_LEN);
    append_datagram(&mut datagram, &[&header, &sid_i, &sid_r, tag], mac_key);
    Some(datagram)
}

impl CookieReply {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[COOKIE_REPLY, 0, 0, 0][..], &self.receiver, &self.nonce, &self.sealed].concat()
    }
}

pub fn write_transport_header(header: &mut [u8], receiver: Sid, counter: u64) {
    header[..4].copy_from_slice(&[TRANSPORT, 0, 0, 0]);
    header[4..8].copy_from_slice(&receiver);
    header[8..TRANSPORT_HEADER_LEN].copy_from_slice(&counter.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn datagram_sizes_are_those_of_the_specification() {
        let sizes: [(&[usize], &[usize]); 9] = [
            (&[148], &[92]),
            (&[1168], &[1176]),
            (&[1200], &[1208]),
            (&[1232, 140], &[1180]),
            (&[1232, 1228], &[1180]),
            (&[1232, 1228], &[1232, 1080]),
            (&[1232, 524], &[1232, 472]),
            (&[1232, 1232, 900], &[1232, 472]),
            (&[1232, 1232, 900], &[1232, 1232, 852]),
        ];
        for (suite, (init, resp)) in Suite::ALL.iter().zip(sizes) {
            assert_eq!(suite.init_hello_sizes(), init, "{suite}");
            assert_eq!(suite.resp_hello_sizes(), resp, "{suite}");
        }
    }

    #[test]
    fn the_header_fixes_the_length() {
        let accepted = |header: [u8; 4]| -> Vec<usize> {
            let mut bytes = vec![0; 1300];
            bytes[..4].copy_from_slice(&header);
            (0..1300).filter(|&len| Datagram::parse(&bytes[..len]).is_some()).collect()
        };
        assert_eq!(accepted([1, 0, 0, 0]), [148]);
        assert_eq!(accepted([3, 0, 0, 0]), [64]);
        assert_eq!(accepted([5, 7, 2, 0]), [900]);
        assert_eq!(accepted([6, 4, 1, 0]), [1080]);
        assert_eq!(accepted([7, 0, 0, 0]), [60]);
        assert_eq!(accepted([4, 0, 0, 0])[0], 32);
        for header in
            [[5, 7, 3, 0], [5, 8, 0, 0], [5, 0, 0, 1], [7, 0, 1, 0], [1, 1, 0, 0], [8, 0, 0, 0]]
        {
            assert_eq!(accepted(header), [0; 0]);
        }
    }
}
