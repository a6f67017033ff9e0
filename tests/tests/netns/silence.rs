//! Bad InitHellos draw no reply, and are counted by cause. They are written here from
//! docs/protocol.md, since the library makes no message that is sound in all but one field.

use std::net::UdpSocket;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{self, UnparsedPublicKey, X25519};
use blake2::digest::{Digest, KeyInit, Mac, consts::U16};
use blake2::{Blake2s256, Blake2sMac};
use pqwg_core::{PrivateKey, PublicKey};
use pqwg_tests::{Conf, Keys, Pair, wait_until};

use crate::inspect::{METRICS, drops, peer_status};

const SUITE: &str = "l1-mlkem768";

type Hash = [u8; 32];

/// The inputs of an InitHello in [`SUITE`].
#[derive(Clone)]
struct Hello {
    suite_number: u8,
    sender: PrivateKey,
    has_zero_x25519_key: bool,
    /// Every byte of the ephemeral ML-KEM key. All zeros pass the modulus check.
    kem_key_byte: u8,
    preshared_key: Hash,
}

#[test]
#[ignore = "needs root"]
fn each_fault_meets_silence_and_has_its_counter() {
    let Pair { a: hub, b: client, a_keys: hub_keys, b_keys: keys } = Pair::new(SUITE);
    let [stronger_hub, stronger] = ["l3-mlkem768"; 2].map(Keys::generate);
    let conf = Conf::new(&hub_keys).set("PrivateKey", &stronger_hub.private);
    let conf = conf.set("ListenPort", 51820).set("Metrics", METRICS);
    let _hub = hub.start_pqwgd("wg0", conf.peer(&keys, "10.0.0.2").peer(&stronger, "10.0.0.3"));

    let socket = client.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let send = |hello: &Hello| {
        for datagram in hello.datagrams(&hub_keys.public.parse().unwrap()) {
            socket.send_to(&datagram, "192.0.2.1:51820").unwrap();
        }
    };
    let capture = hub.capture("eth0");
    let has_replied = || capture.udp(51820).iter().any(|packet| packet.outgoing);

    let sound = Hello {
        suite_number: 2,
        sender: keys.private.parse().unwrap(),
        has_zero_x25519_key: false,
        kem_key_byte: 0,
        preshared_key: [0; 32],
    };
    let downgraded = stronger.private.replace("l3-mlkem768", SUITE).parse().unwrap();
    for (cause, hello) in [
        ("malformed_key", Hello { kem_key_byte: 0xff, ..sound.clone() }),
        ("zero_shared_secret", Hello { has_zero_x25519_key: true, ..sound.clone() }),
        ("wrong_preshared_key", Hello { preshared_key: [7; 32], ..sound.clone() }),
        // The hub has no `l2-mlkem768` key.
        ("wrong_suite", Hello { suite_number: 3, ..sound.clone() }),
        // A peer's own seed is a stranger's in any other suite, even one that the hub serves.
        ("unknown_peer", Hello { sender: downgraded, ..sound.clone() }),
    ] {
        assert_eq!(drops(&hub, cause), 0, "{cause}");
        send(&hello);
        wait_until(&format!("{cause} is counted"), || drops(&hub, cause) > 0);
        assert!(!has_replied(), "{cause}");
    }

    send(&sound);
    wait_until("the sound InitHello is answered", has_replied);
    let status = peer_status(&hub, &keys);
    assert!(status["connected"] == false && status["endpoint"].is_null(), "{status}");
}

impl Hello {
    fn datagrams(&self, hub: &PublicKey) -> Vec<Vec<u8>> {
        let mac_key = hash(&[b"mac1----", &id(hub)]);
        let frame = |(part, index): (&[u8], u8)| {
            let covered = [&[5, self.suite_number, index, 0, 1, 2, 3, 4], part].concat();
            let mac = Blake2sMac::<U16>::new_from_slice(&mac_key).unwrap().chain_update(&covered);
            [&covered[..], &mac.finalize().into_bytes(), &[0; 16]].concat()
        };
        self.body(hub).chunks(1192).zip(0..).map(frame).collect()
    }

    fn body(&self, hub: &PublicKey) -> Vec<u8> {
        let (id_i, id_r) = (id(&self.sender.public_key()), id(hub));
        let chain = hash(&[b"pqwg v1 ", SUITE.as_bytes()]);
        let start = hash(&[&hash(&[&chain, b"Post-quantum WireGuard"]), &id_r]);
        let mut transcript = Transcript { chain, hash: start, key: [0; 32], body: Vec::new() };

        let (ephemeral, base_point) =
            ([7; 32], std::array::from_fn::<u8, 32, _>(|i| [9, 0][i.min(1)]));
        let public = if self.has_zero_x25519_key { [0; 32] } else { dh(&ephemeral, &base_point) };
        let purpose = format!("pqwg v1 {SUITE} x25519");
        transcript.absorb(&public);
        transcript.absorb(&[self.kem_key_byte; 1184]);
        transcript.mix(&dh(&ephemeral, hub.as_bytes()));
        transcript.seal(&id_i);
        transcript.mix(&dh(&kdf(self.sender.expose_bytes(), purpose.as_bytes()).0, hub.as_bytes()));
        transcript.mix(&kdf(&self.preshared_key, &[id_i, id_r].concat()).0);
        transcript.seal(&[0x40, 0, 0, 0, 0x70, 0, 0, 0, 0, 0, 0, 0]);
        transcript.body
    }
}

struct Transcript {
    chain: Hash,
    hash: Hash,
    key: Hash,
    body: Vec<u8>,
}

impl Transcript {
    fn absorb(&mut self, bytes: &[u8]) {
        self.chain = kdf(&self.chain, bytes).0;
        self.append(bytes);
    }

    fn mix(&mut self, secret: &Hash) {
        (self.chain, self.key) = kdf(&self.chain, secret);
    }

    fn seal(&mut self, plain: &[u8]) {
        let key = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &self.key).unwrap());
        let (nonce, mut sealed) = (Nonce::assume_unique_for_key([0; 12]), plain.to_vec());
        key.seal_in_place_append_tag(nonce, Aad::from(self.hash), &mut sealed).unwrap();
        self.append(&sealed);
    }

    fn append(&mut self, bytes: &[u8]) {
        self.hash = hash(&[&self.hash, bytes]);
        self.body.extend(bytes);
    }
}

fn id(key: &PublicKey) -> Hash {
    hash(&[b"pqwg v1 id ", SUITE.as_bytes(), &[0], key.as_bytes()])
}

fn hash(parts: &[&[u8]]) -> Hash {
    Blake2s256::digest(parts.concat()).into()
}

fn kdf(key: &Hash, input: &[u8]) -> (Hash, Hash) {
    let hmac = |key: &Hash, message: &[u8]| {
        let padded = |pad: u8| [key.map(|byte| byte ^ pad), [pad; 32]].concat();
        hash(&[&padded(0x5c), &hash(&[&padded(0x36), message])])
    };
    let extracted = hmac(key, input);
    let first = hmac(&extracted, &[1]);
    (first, hmac(&extracted, &[&first[..], &[2]].concat()))
}

fn dh(secret: &Hash, public: &[u8]) -> Hash {
    let secret = agreement::PrivateKey::from_private_key(&X25519, secret).unwrap();
    let keep = |shared: &[u8]| shared.try_into().map_err(drop);
    agreement::agree(&secret, UnparsedPublicKey::new(&X25519, public), (), keep).unwrap()
}
