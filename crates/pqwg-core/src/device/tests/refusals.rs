//! Handshakes that fail in silence on the wire, and are counted by their cause.

use super::*;
use crate::handshake::{Ephemeral, Initiator, Pair};
use crate::keys::Identity;
use crate::{Change, PeerConfig, PresharedKey, PublicKey};

/// Points of order 1, 2 and 4, and a second encoding of one, with which X25519 gives zero.
const LOW_ORDER: [[u8; 32]; 4] = {
    let (mut one, mut minus_one, mut p) = ([0; 32], [0xff; 32], [0xff; 32]);
    (one[0], minus_one[0], minus_one[31], p[0], p[31]) = (1, 0xec, 0x7f, 0xed, 0x7f);
    [[0; 32], one, minus_one, p]
};

impl Network {
    #[track_caller]
    fn assert_refuses(&mut self, host: usize, message: &[Datagram], cause: DropCause) {
        let before = self.drops(host, cause);
        self.assert_ignores(host, message, cause.name());
        assert!(self.drops(host, cause) > before, "{:?}", self.hosts[host].device.counters());
    }

    /// An InitHello of A's that is honest, but for the identity that it claims and for `spoil`.
    fn craft(&self, claimed: PublicKey, spoil: impl FnOnce(&mut Ephemeral)) -> Vec<Datagram> {
        let (device, peer) = (&self.hosts[A].device, self.peer_of(A, B));
        let credentials = device.credentials(&peer, 1, || {}).unwrap();
        let remote = device.remote(&credentials.key, || {}).unwrap();
        let (coins, now) = (&mut device.coins(&[]), self.now(A));
        let local = Identity { public: claimed, x25519: None, kem: None, sigma: [0; 32].into() };
        let mut ephemeral = device.ephemeral(&credentials.key, coins, now);
        spoil(&mut ephemeral);
        let (_, hello) = Initiator::start(
            &Pair { local: &local, ..credentials.pair(&remote) },
            ephemeral,
            device.encapsulation((&peer, &credentials, &remote), coins, now),
            device.stamper.lock().next(self.now(A).wall),
        )
        .unwrap();
        let (sent, from, to) = (self.time, self.hosts[A].address, self.hosts[B].address);
        let framed = Hello::Init.frame(
            credentials.suite(),
            &[[1; 4]],
            &hello.body,
            &self.public_mac1_key(B),
        );
        let datagrams = framed.chunks(wire::MAX_DATAGRAM);
        datagrams.map(|bytes| Datagram { sent, from, to, bytes: bytes.to_vec() }).collect()
    }
}

#[test]
fn a_malformed_ml_kem_key() {
    for suite in suites(|suite| matches!(suite.row().ephemeral, Some(EphemeralKem::MlKem(_)))) {
        let mut network = Network::pair(suite);
        let honest = key(suite, A).public_key();
        // The first coefficient becomes q.
        let malformed = network.craft(honest.clone(), |ephemeral| {
            let epk = ephemeral.epk_mut().unwrap();
            (epk[0], epk[1]) = (0x01, epk[1] & 0xf0 | 0x0d);
        });
        network.assert_refuses(B, &malformed, DropCause::MalformedKey);
        assert!(!network.pass(&network.craft(honest, |_| {})).is_empty(), "{suite}");
    }
}

#[test]
fn an_ephemeral_x25519_key_of_low_order() {
    for suite in suites(|suite| suite.row().x25519) {
        for point in LOW_ORDER {
            let mut network = Network::pair(suite);
            let mut message = network.init_hello();
            for (host, mac1_key) in [(B, network.public_mac1_key(B)), (A, network.mac_key())] {
                let mut spoiled = message.clone();
                (0..32).for_each(|at| *body_byte(&mut spoiled, at) = point[at]);
                fix_mac1(&mut spoiled, &mac1_key);
                network.assert_refuses(host, &spoiled, DropCause::ZeroSharedSecret);
                message = network.pass(&message);
            }
        }
    }
}

#[test]
fn a_static_x25519_key_of_low_order() {
    for suite in suites(|suite| suite.row().x25519) {
        let mut network = Network::pair(suite);
        let mut bytes = key(suite, A).public_key().as_bytes().to_vec();
        bytes[..32].copy_from_slice(&LOW_ORDER[1]);
        let weak = PublicKey::from_bytes(suite, &bytes).unwrap();
        let mut config = PeerConfig::new(weak.clone());
        config.endpoint = Some(stranger(1));
        network.apply(B, Change::new().set_peer(config));

        network.assert_refuses(
            B,
            &network.craft(weak.clone(), |_| {}),
            DropCause::ZeroSharedSecret,
        );
        network.act(B, |device, now, out| device.connect(weak.fingerprint(), now, out));
        assert!(network.log.is_empty(), "{suite}");
        assert_eq!(network.drops(B, DropCause::ZeroSharedSecret), 2, "{suite}");
    }
}

#[test]
fn a_wrong_preshared_key() {
    for &suite in Suite::ALL {
        for bytes in [[Some(1), Some(2)], [Some(1), None], [None, Some(2)]] {
            let [ours, theirs] = bytes.map(|byte| Some(PresharedKey::from_bytes([byte?; 32])));
            let mut network = Network::pair(suite);
            network.configure(A, B, |peer| peer.preshared_key = ours);
            network.configure(B, A, |peer| peer.preshared_key = theirs);
            let init_hello = network.init_hello();
            if suite.is_post_quantum() {
                network.assert_refuses(B, &init_hello, DropCause::WrongPresharedKey);
            } else {
                // WireGuard first uses the preshared key in RespHello.
                let resp_hello = network.pass(&init_hello);
                network.assert_refuses(A, &resp_hello, DropCause::WrongPresharedKey);
            }
        }
    }
}

#[test]
fn a_suite_other_than_the_peers() {
    for &suite in Suite::ALL {
        for other in suites(|other| other != suite) {
            // Both sides' keys in the other suite have the same seeds as in this one.
            let (mut network, init_hello) =
                (Network::pair(suite), Network::pair(other).init_hello());
            network.assert_refuses(B, &init_hello, DropCause::WrongSuite);
            network.apply(B, Change::new().set_private_key(key(other, B)));
            network.assert_refuses(B, &init_hello, DropCause::UnknownPeer);
        }
    }
}

/// A WireGuard key is its own fingerprint, so a classical InitHello can name any peer.
#[test]
fn a_classical_init_hello_that_names_a_post_quantum_peer() {
    for suite in suites(Suite::is_post_quantum) {
        let mut network = Network::pair(suite);
        network.apply(B, Change::new().set_private_key(key(Suite::WireGuard, B)));
        let claimed = PublicKey::from_bytes(Suite::WireGuard, network.fingerprint(A).as_bytes());
        let init_hello = Network::pair(Suite::WireGuard).craft(claimed.unwrap(), |_| {});
        network.assert_refuses(B, &init_hello, DropCause::WrongSuite);
    }
}

/// L1 and L2 have RespHellos of one length, and all suites have InitConfs of one length.
#[test]
fn a_message_relabelled_as_another_suite() {
    let mut network = Network::pair(Suite::L2MlKem768);
    let (init_hello, mac_key) = (network.init_hello(), network.mac_key());
    let mut message = network.pass(&init_hello);
    for host in [A, B] {
        let mut relabelled = [message[0].clone()];
        relabelled[0].bytes[1] = Suite::L1MlKem768.row().number.unwrap();
        fix_mac1(&mut relabelled, &mac_key);
        network.assert_refuses(host, &relabelled, DropCause::WrongSuite);
        message = network.pass(&message);
    }
}
