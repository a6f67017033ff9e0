//! Keys that are made once, and the fields of a datagram that anyone on the path can read.

use std::sync::OnceLock;

use pqwg_core::{PrivateKey, Suite};

pub const KEYS_PER_SUITE: usize = 12;

pub fn index_of(suite: Suite) -> usize {
    Suite::ALL.iter().position(|&other| other == suite).expect("`ALL` lists every suite")
}

/// Clones share their key pair, so each Classic McEliece key is generated once in a process.
pub fn key(suite: Suite, number: usize) -> PrivateKey {
    static KEYS: [[OnceLock<PrivateKey>; KEYS_PER_SUITE]; Suite::ALL.len()] =
        [const { [const { OnceLock::new() }; KEYS_PER_SUITE] }; Suite::ALL.len()];
    let make = || PrivateKey::from_bytes(suite, [number as u8 + 1; 32]);
    KEYS[index_of(suite)][number].get_or_init(make).clone()
}

pub type Sid = [u8; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    InitHello { suite: Suite, index: u8, sid_i: Sid },
    RespHello { suite: Suite, index: u8, sid_r: Sid, sid_i: Sid },
    InitConf { sid_i: Sid, sid_r: Sid },
    CookieReply,
    Transport { receiver: Sid, counter: u64 },
}

impl Header {
    pub fn read(datagram: &[u8]) -> Option<Header> {
        let bytes: &[u8; 16] = datagram.first_chunk()?;
        let [[kind, number, index, _], first, second, _] = *bytes.as_chunks().0 else {
            return None;
        };
        let suite = match kind {
            1 | 2 => Some(Suite::WireGuard),
            _ => Suite::ALL.get(usize::from(number) + 1).copied(),
        };
        Some(match kind {
            1 | 5 => Header::InitHello { suite: suite?, index, sid_i: first },
            2 | 6 => Header::RespHello { suite: suite?, index, sid_r: first, sid_i: second },
            3 => Header::CookieReply,
            4 => Header::Transport {
                receiver: first,
                counter: u64::from_le_bytes(*bytes.last_chunk()?),
            },
            7 => Header::InitConf { sid_i: first, sid_r: second },
            _ => return None,
        })
    }
}
