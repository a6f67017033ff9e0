//! Reproduces every value of `handshakes.json`, on both sides.

use std::cell::RefCell;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::Value;

use super::*;
use crate::cookie::CookieKey;
use crate::session::Session;
use crate::time::Timestamp;
use crate::wire::{self, Hello, Macs};
use crate::{PresharedKey, PrivateKey};

thread_local!(static TRACE: RefCell<Vec<(String, String)>> = RefCell::default());

pub(super) fn record(chaining_key: &[u8; 32], hash: &[u8; 32]) {
    TRACE.with_borrow_mut(|trace| trace.push((hex::encode(chaining_key), hex::encode(hash))));
}

fn bytes(value: &Value) -> Vec<u8> {
    match value {
        Value::Array(datagrams) => datagrams.iter().flat_map(bytes).collect(),
        _ => hex::decode(value.as_str().unwrap()).unwrap(),
    }
}

/// Zeros for an input that the suite does not use.
fn array<const N: usize>(value: &Value) -> [u8; N] {
    if value.is_null() { [0; N] } else { bytes(value).try_into().unwrap() }
}

fn checked_key(suite: Suite, side: &Value) -> PrivateKey {
    let key = PrivateKey::from_bytes(suite, array(&side["seed"]));
    let public = key.public_key();
    assert_eq!(&*key.expose_text(), side["private_text"]);
    assert_eq!(digest(&SHA256, public.as_bytes()).as_ref(), bytes(&side["public_sha256"]));
    assert_eq!(
        digest(&SHA256, public.to_file().as_bytes()).as_ref(),
        bytes(&side["public_file_sha256"])
    );
    assert_eq!(*public.id(), array(&side["id"]));
    assert_eq!(*public.fingerprint().as_bytes(), array(&side["fingerprint"]));
    if suite.is_post_quantum() {
        assert_eq!(*key.identity().sigma, array(&side["sigma"]));
    }
    key
}

fn check_handshake(case: &Value, key_i: &PrivateKey, key_r: &PrivateKey) -> (Outcome, Outcome) {
    let (suite, random) = (key_i.suite(), &case["random"]);
    let secret = |name: &str| Secret::new(array(&random[name]));
    let (sid_i, sid_r) = (array(&random["sid_i"]), array(&random["sid_r"]));
    let (local_i, local_r) = (key_i.identity(), key_r.identity());
    let (remote_i, remote_r) =
        (Remote::new(&local_i.public).unwrap(), Remote::new(&local_r.public).unwrap());
    let static_dh = local_i.x25519.as_ref().map(|s_i| dh(s_i, &remote_r.x25519.unwrap()).unwrap());
    let psk = PresharedKey::from_bytes(array(&case["psk"]));
    let (static_dh, preshared_key) =
        (static_dh.as_ref(), Some(&psk).filter(|psk| *psk.expose_bytes() != [0; 32]));
    let purpose = Purpose::Session;
    let pair_i = Pair { purpose, local: local_i, remote: &remote_r, static_dh, preshared_key };
    let pair_r = Pair { purpose, local: local_r, remote: &remote_i, static_dh, preshared_key };

    let ephemeral =
        Ephemeral::new(suite, &secret("e_i"), &array(&random["ephemeral_keygen"]).into());
    let to_responder = remote_r.encapsulate(local_i, &secret("r_i"));
    let now = Timestamp(array(&case["now"]));
    let (initiator, hello) = Initiator::start(&pair_i, ephemeral, to_responder, now).unwrap();
    let mut trace_i = TRACE.take();
    let datagrams = Hello::Init.frame(suite, &[sid_i], &hello.body, &wire::mac1_key(&remote_r.id));
    assert_eq!(datagrams, bytes(&case["init_hello"]));
    assert_eq!(*hello.mac_key, array(&case["mac_key"]));

    let checked = Introduced::read(local_r, purpose, &hello.body)
        .unwrap()
        .check(local_r, pair_r.static_dh, pair_r.preshared_key)
        .unwrap();
    assert_eq!((checked.timestamp, &checked.mac_key), (now, &hello.mac_key));
    let coins = ResponderCoins { e_r: secret("e_r"), encaps: secret("ephemeral_encaps") };
    let to_initiator =
        suite.row().to_initiator.and_then(|_| remote_i.encapsulate(local_r, &secret("r_r")));
    let (body, responder) = checked.respond(&pair_r, coins, to_initiator).unwrap();
    let trace_r = TRACE.take();
    assert_eq!(
        Hello::Resp.frame(suite, &[sid_r, sid_i], &body, &hello.mac_key),
        bytes(&case["resp_hello"])
    );

    let initiator = initiator.finish(local_i, &body).ok().unwrap();
    trace_i.append(&mut TRACE.take());
    assert_eq!(initiator.confirmation, responder.confirmation);
    let init_conf = initiator
        .confirmation
        .and_then(|tag| wire::init_conf(suite, sid_i, sid_r, &tag, &hello.mac_key));
    assert_eq!(init_conf.unwrap_or_default(), bytes(&case["init_conf"]));

    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let steps = case["trace"].as_array().unwrap().iter();
    let trace: Vec<_> = steps.map(|step| (text(&step["c"]), text(&step["h"]))).collect();
    assert_eq!((&trace_i, &trace_r), (&trace, &trace));
    (initiator, responder)
}

fn check_packet(packet: &Value, sender: &Session, receiver: &Session) {
    let mut plain = bytes(&packet["plain"]);
    plain.resize(crate::session::padded_len(plain.len(), 1420), 0);
    let counter = packet["counter"].as_u64().unwrap();
    let mut datagram = [&[0; 16], &plain[..], &[0; 16]].concat();
    sender.seal(counter, [&mut datagram[..]].into_iter());
    assert_eq!(datagram, bytes(&packet["datagram"]));
    assert_eq!(receiver.open(&mut [pqwg_aead::Packet { counter, data: &mut datagram[16..] }]), 1);
    assert_eq!(datagram[16..datagram.len() - 16], plain);
}

fn check_cookie(case: &Value, responder: &PrivateKey) {
    let (vector, mut datagrams) = (&case["cookie"], bytes(&case["init_hello"]));
    let (cookie, nonce) = (array(&vector["cookie"]), array(&vector["nonce"]));
    let (key, mac1) =
        (CookieKey::new(responder.public_key().id()), Macs::of_first(&datagrams).mac1());
    let reply = key.seal(&cookie, array(&case["random"]["sid_i"]), nonce, &mac1);
    assert_eq!(reply.to_bytes(), bytes(&vector["reply"]));
    assert_eq!(key.open(&reply, &mac1), Some(cookie));
    wire::set_mac2(&mut datagrams, &cookie);
    let mac2s =
        datagrams.chunks(wire::MAX_DATAGRAM).flat_map(|datagram| &datagram[datagram.len() - 16..]);
    assert_eq!(mac2s.copied().collect::<Vec<u8>>(), bytes(&vector["init_hello_mac2"]));
}

#[test]
fn every_byte_of_the_vectors_is_reproduced() {
    let cases: Vec<Value> =
        serde_json::from_str(include_str!("../../tests/vectors/handshakes.json")).unwrap();
    assert_eq!(cases.len(), 2 * Suite::ALL.len());
    for (&suite, cases) in Suite::ALL.iter().zip(cases.chunks(2)) {
        let (key_i, key_r) = (
            checked_key(suite, &cases[0]["initiator"]),
            checked_key(suite, &cases[0]["responder"]),
        );
        for case in cases {
            assert_eq!(case["suite"], suite.name());
            assert_eq!(
                (&case["initiator"], &case["responder"]),
                (&cases[0]["initiator"], &cases[0]["responder"])
            );
            let (initiator, responder) = check_handshake(case, &key_i, &key_r);
            assert_eq!(*initiator.send_key, array(&case["initiator_sends"]));
            assert_eq!(*responder.send_key, array(&case["responder_sends"]));

            let (sid_i, sid_r) = (array(&case["random"]["sid_i"]), array(&case["random"]["sid_r"]));
            let initiator =
                Session::new(&initiator, (Role::Initiator, 0), sid_i, sid_r, Default::default());
            let responder =
                Session::new(&responder, (Role::Responder, 0), sid_r, sid_i, Default::default());
            check_packet(&case["initiator_packet"], &initiator, &responder);
            check_packet(&case["responder_packet"], &responder, &initiator);
            check_cookie(case, &key_r);
        }
    }
}
