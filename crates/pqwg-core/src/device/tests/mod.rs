//! Tests of a device against an attacker, who may hold keys that only the crate can reach.

mod alterations;
mod floods;
mod hostile;
mod lifetimes;
mod properties;
mod races;
mod refusals;
mod resilience;

use std::net::SocketAddr;
use std::ops::Range;

use super::*;
use crate::Suite;
use crate::crypto::kem::{EphemeralKem, StaticKem};
use crate::crypto::symmetric::mac;
use crate::tests::network::{self, A, B, Datagram, Kind, Network, key};
use crate::wire::{self, Hello};
use crate::{DropCause, Outcome};

fn suites(wanted: impl Fn(Suite) -> bool) -> impl Iterator<Item = Suite> {
    Suite::ALL.iter().copied().filter(move |&suite| wanted(suite))
}

fn stranger(port: u16) -> SocketAddr {
    ([203, 0, 113, 1], port).into()
}

fn sent_from(from: SocketAddr, message: &[Datagram]) -> Vec<Datagram> {
    message.iter().map(|datagram| Datagram { from, ..datagram.clone() }).collect()
}

fn fix_mac1(message: &mut [Datagram], key: &[u8; 32]) {
    for Datagram { bytes, .. } in message {
        let covered = bytes.len() - 32;
        let mac1 = mac(key, &bytes[..covered]);
        bytes[covered..][..16].copy_from_slice(&mac1);
    }
}

/// Byte `at` of a message's body, whichever datagram carries it.
fn body_byte(message: &mut [Datagram], at: usize) -> &mut u8 {
    let header_len = if message[0].kind() == Kind::InitHello { 8 } else { 12 };
    let capacity = wire::MAX_DATAGRAM - header_len - 32;
    &mut message[at / capacity].bytes[header_len + at % capacity]
}

/// The fields that this message has in this suite, and their places in its body.
fn fields(hello: Hello, suite: Suite) -> Vec<(&'static str, Range<usize>)> {
    let row = suite.row();
    let lengths = match hello {
        Hello::Init => vec![
            ("e_i", row.x25519_len()),
            ("epk", row.ephemeral.map_or(0, EphemeralKem::public_len)),
            ("ct1", row.to_responder.map_or(0, StaticKem::ciphertext_len)),
            ("identity", 32),
            ("identity's tag", 16),
            ("timestamp", 12),
            ("timestamp's tag", 16),
        ],
        Hello::Resp => vec![
            ("e_r", row.x25519_len()),
            ("ct2", row.ephemeral.map_or(0, EphemeralKem::ciphertext_len)),
            ("ct3", row.to_initiator.map_or(0, StaticKem::ciphertext_len)),
            ("tag", 16),
        ],
    };
    let (mut fields, mut end) = (Vec::new(), 0);
    for (name, len) in lengths.into_iter().filter(|&(_, len)| len > 0) {
        fields.push((name, end..end + len));
        end += len;
    }
    assert_eq!(end, hello.layout(suite).body_len);
    fields
}

/// The handshake, one message at a time, in the attacker's hands.
impl Network {
    /// Has A send a packet, and returns the InitHello that this draws.
    fn init_hello(&mut self) -> Vec<Datagram> {
        self.intercept(|network| network.send(A, B, b"first"))
    }

    /// Delivers a message, and returns the reply.
    fn pass(&mut self, message: &[Datagram]) -> Vec<Datagram> {
        self.intercept(|network| message.iter().for_each(|datagram| network.deliver(datagram)))
    }

    /// Delivers a message that must draw no reply, and must be counted as dropped.
    #[track_caller]
    fn assert_ignores(&mut self, host: usize, message: &[Datagram], what: &str) {
        let suite = self.hosts[host].key.suite();
        let state = |network: &Network| {
            let endpoint = network.status(host, 1 - host).config.endpoint;
            (endpoint, network.completed(host), network.hosts[host].received.len())
        };
        let drops = |network: &Network| -> u64 {
            DropCause::ALL.iter().map(|&cause| network.drops(host, cause)).sum()
        };
        let (state_before, drops_before) = (state(self), drops(self));
        assert!(self.pass(message).is_empty(), "{suite}, {what}: answered");
        assert_eq!(state(self), state_before, "{suite}, {what}");
        assert!(drops(self) > drops_before, "{suite}, {what}: not counted");
    }

    fn peer_of(&self, host: usize, peer: usize) -> Arc<Peer> {
        self.hosts[host].device.find_peer(self.fingerprint(peer)).unwrap()
    }

    /// The mac1 key of InitHellos to `host`.
    fn public_mac1_key(&self, host: usize) -> [u8; 32] {
        wire::mac1_key(self.hosts[host].key.public_key().id())
    }

    /// The mac1 key of the RespHello and the InitConf of A's newest attempt.
    fn mac_key(&self) -> [u8; 32] {
        **self.peer_of(A, B).state.lock().retries.attempts.last().unwrap().mac_key
    }

    fn outcomes(&self, host: usize, outcome: Outcome) -> u64 {
        self.hosts[host].device.counters().handshakes(self.hosts[host].key.suite(), outcome)
    }

    /// Half fills B's reassembly pool.
    fn overload(&mut self) {
        let (suite, to) = (Suite::L3MlKem768, self.hosts[B].address);
        self.apply(B, crate::Change::new().set_private_key(key(suite, B)));
        let mac1_key = wire::mac1_key(key(suite, B).public_key().id());
        let bytes = Hello::Init.frame(suite, &[[0; 4]], &[0; 1192], &mac1_key);
        for from in (1..=512).map(stranger) {
            self.deliver(&Datagram { sent: self.time, from, to, bytes: bytes.clone() });
        }
        assert!(self.hosts[B].device.is_under_load(self.now(B)));
    }
}
