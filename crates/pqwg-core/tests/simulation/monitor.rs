//! The invariants. They are judged from the wire and from deliveries, never from a device's state.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use crate::node::Known;
use pqwg_tests::protocol::fixtures::{Header, Sid};
use pqwg_tests::protocol::fixtures::{inner_address, ip_packet};

const SESSION_LIFETIME: Duration = Duration::from_secs(180);

struct Sent {
    from: usize,
    to: usize,
    /// The node whose address it bears as its source.
    claims: usize,
    len: usize,
    at: Duration,
    delivered: bool,
}

/// How far packets have got from one node to another.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    newest: usize,
    /// When the newest delivered packet was sent.
    pub sent_at: Duration,
}

#[derive(Default)]
pub struct Monitor {
    packets: Vec<Sent>,
    pub progress: HashMap<(usize, usize), Progress>,
    nonces: HashSet<(usize, Sid, u64)>,
    key_streams: HashSet<[u8; 8]>,
    /// When each node sent or received the RespHello that has this sid, on either side.
    births: HashMap<(usize, Sid), Duration>,
    resp_hellos_heard: HashSet<(usize, Sid, u8)>,
    /// A responder's `sid_r`, by `sid_i`.
    answered: HashMap<(usize, Sid), Sid>,
    confirmations_heard: HashSet<(usize, Sid)>,
}

impl Monitor {
    /// Makes a packet like no other.
    pub fn packet(&mut self, [from, to, claims]: [usize; 3], len: usize, at: Duration) -> Vec<u8> {
        self.packets.push(Sent { from, to, claims, len, at, delivered: false });
        self.bytes_of(self.packets.len() - 1)
    }

    pub fn undelivered(&self) -> usize {
        self.packets.iter().filter(|packet| !packet.delivered).count()
    }

    fn bytes_of(&self, number: usize) -> Vec<u8> {
        let Sent { to, claims, len, .. } = self.packets[number];
        let payload = [&(number as u32).to_le_bytes()[..], &vec![number as u8; len]].concat();
        ip_packet(inner_address(claims), inner_address(to), &payload)
    }

    /// `peer` is the peer that the device said it was for.
    pub fn sent(&mut self, node: usize, peer: Option<&Known>, datagram: &[u8], now: Duration) {
        match Header::read(datagram).expect("a device sends only known types") {
            Header::InitHello { suite, .. } => {
                let is_its_own = |peer: &Known| {
                    suite == peer.suite || peer.may_move && peer.suite.can_move_to(suite)
                };
                assert!(peer.is_some_and(is_its_own), "an InitHello in the wrong suite");
            }
            Header::RespHello { sid_r, sid_i, .. } => {
                self.births.extend([((node, sid_r), now), ((node, sid_i), now)]);
                self.answered.insert((node, sid_i), sid_r);
            }
            Header::Transport { receiver, counter } => {
                self.check_nonce(node, receiver, counter, datagram);
                self.check_session(node, peer, receiver, now);
                let confirmed = |&sid_r| self.confirmations_heard.contains(&(node, sid_r));
                let is_confirmed = self.answered.get(&(node, receiver)).is_none_or(confirmed);
                assert!(is_confirmed, "a session was used before it was confirmed");
            }
            Header::InitConf { .. } | Header::CookieReply => {}
        }
    }

    /// Bytes 4 to 12 are the same in all our packets, and a keepalive is only a tag. So equal
    /// ciphertext there betrays an equal key and nonce, even across sessions and directions.
    fn check_nonce(&mut self, node: usize, receiver: Sid, counter: u64, datagram: &[u8]) {
        let key_stream = *datagram[20..].first_chunk().expect("there is a tag at least");
        let is_new = self.nonces.insert((node, receiver, counter));
        assert!(is_new && self.key_streams.insert(key_stream), "a nonce was repeated under a key");
    }

    fn check_session(&self, node: usize, peer: Option<&Known>, sid: Sid, now: Duration) {
        let born = *self.births.get(&(node, sid)).expect("a session came from no handshake");
        assert!(now - born < SESSION_LIFETIME, "an expired key was used, at {:?}", now - born);
        let is_current = peer.is_some_and(|peer| peer.since <= born);
        assert!(is_current, "a session outlived the keys that made it");
    }

    /// A datagram with a valid MAC is about to be given to `node`.
    pub fn arriving(&mut self, node: usize, datagram: &[u8], now: Duration) {
        match Header::read(datagram) {
            Some(Header::RespHello { sid_r, sid_i, index, .. })
                if self.resp_hellos_heard.insert((node, sid_r, index)) =>
            {
                self.births.extend([((node, sid_r), now), ((node, sid_i), now)]);
            }
            Some(Header::InitConf { sid_r, .. } | Header::Transport { receiver: sid_r, .. }) => {
                self.confirmations_heard.insert((node, sid_r));
            }
            _ => {}
        }
    }

    /// `packet` came out of a datagram for `sid`. Returns whether it came in order.
    pub fn delivered(
        &mut self,
        [node, stands_for]: [usize; 2],
        peer: Option<&Known>,
        sid: Sid,
        packet: &[u8],
        now: Duration,
    ) -> bool {
        self.check_session(node, peer, sid, now);
        let number = u32::from_le_bytes(*packet[20..].first_chunk().unwrap()) as usize;
        assert!(packet == self.bytes_of(number), "a packet was altered");
        let sent = &mut self.packets[number];
        let is_its_own = peer.is_some_and(|peer| [sent.from, sent.claims] == [peer.node; 2]);
        assert!(is_its_own && sent.to == stands_for, "a packet was delivered as the wrong peer's");
        assert!(!std::mem::replace(&mut sent.delivered, true), "a packet was delivered twice");

        let progress = self.progress.entry((sent.from, stands_for)).or_default();
        let in_order = number >= progress.newest;
        if in_order {
            *progress = Progress { newest: number, sent_at: sent.at };
        }
        in_order
    }
}
