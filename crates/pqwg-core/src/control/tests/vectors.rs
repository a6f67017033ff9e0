//! Reproduces `control.json` from its inputs. `PQWG_WRITE_VECTORS=1` writes the file anew.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::control::exchange::Exchange;
use crate::control::message::Message;
use crate::control::proof::Handshakes;
use crate::control::{NewPair, parts};
use crate::crypto::Secret;
use crate::peer_keys::PairName;
use crate::{ClientSettings, PresharedKey, PrivateKey, Refusal, Suite, Token};

fn parts_of(message: &Message) -> Vec<String> {
    parts::split(&message.encode()).map(|part| hex::encode(&*part)).collect()
}

/// The leader's keys have the seeds 1 and 3, and the follower's 2 and 4, each byte repeated.
fn succession(suite: Suite) -> Value {
    let seeds = [(Suite::WireGuard, 1), (Suite::WireGuard, 2), (suite, 3), (suite, 4)];
    let [x, y, next_x, next_y] =
        seeds.map(|(suite, byte)| PrivateKey::from_bytes(suite, [byte; 32]));
    let name = |key: &PrivateKey| key.public_key().fingerprint();
    let (pair, psk) =
        (PairName { own: name(&x), theirs: name(&y) }, PresharedKey::from_bytes([5; 32]));
    assert!(pair.leads());
    let counting_from = |mut byte: u8| {
        move || {
            byte += 1;
            Secret::new([byte - 1; 32])
        }
    };
    let (mut random_x, mut random_y) = (counting_from(0x20), counting_from(0x10));
    let leader = &mut Handshakes::new(vec![next_x.clone()], (pair, Some(&psk)), &mut random_x);
    let follower = &mut Handshakes::new(vec![next_y.clone()], (pair, Some(&psk)), &mut random_y);
    let (mut leading, mut following) = (Exchange::Idle, Exchange::Idle);

    let answer = following.answer(&next_y.public_key(), next_x.public_key(), follower).unwrap();
    let Message::Answer { key, to, init_hello } = answer.clone() else { panic!() };
    let new_pair = NewPair { own: to, theirs: key };
    let response = leading.respond(new_pair.clone(), &init_hello, leader).unwrap();
    let Message::Response { reference, resp_hello } = &response else { panic!() };
    let tag = following.finish(*reference, resp_hello, follower).unwrap().1.unwrap();
    assert_eq!(leading.confirm(&tag), Some(new_pair));

    let secret = |byte: u8, len: usize| hex::encode(vec![byte; len]);
    json!({
        "suite": suite.name(),
        "leader": { "current": *x.expose_text(), "next": *next_x.expose_text() },
        "follower": { "current": *y.expose_text(), "next": *next_y.expose_text() },
        "psk": secret(5, 32),
        "random": {
            "e_i": secret(0x10, 32),
            "ephemeral_keygen": secret(0x11, 32) + &secret(0x12, 32),
            "r_i": secret(0x13, 32),
            "e_r": secret(0x20, 32),
            "ephemeral_encaps": secret(0x21, 32),
            "r_r": secret(0x22, 32),
        },
        "offer": parts_of(&Message::Offer(next_x.public_key())),
        "answer": parts_of(&answer),
        "response": parts_of(&response),
        "confirmation": parts_of(&Message::Confirmation(tag)),
    })
}

fn invitation() -> Value {
    let hub = PrivateKey::from_bytes(Token::CARRIER, [6; 32]);
    let (endpoints, expires, suite) = ("hub.example.org:51820", 1_800_000_000, Suite::L3MlKem768);
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(expires);
    let token = Token::new(&hub.public_key(), endpoints, suite, time, &[7; 32]).unwrap();
    let settings = ClientSettings {
        addresses: vec!["10.8.0.2".parse().unwrap()],
        routes: vec!["10.8.0.0/24".parse().unwrap(), "::/0".parse().unwrap()],
        name_servers: vec!["10.8.0.1".parse().unwrap()],
        mtu: Some(1400),
        kill_switch: true,
    };
    let proved = PrivateKey::from_bytes(suite, [3; 32]);
    let real = proved.public_key().fingerprint();
    let preshared_key = Some(PresharedKey::from_bytes([8; 32]));
    json!({
        "hub": *hub.expose_text(),
        "endpoints": endpoints,
        "expires": expires,
        "suite": suite.name(),
        "seed": hex::encode([7; 32]),
        "token": *token.expose_text(),
        "guest": *token.secrets().0.expose_text(),
        "guest_psk": hex::encode(token.secrets().1.expose_bytes()),
        "join": parts_of(&Message::Join),
        "proved_by_hub": *proved.expose_text(),
        "psk": hex::encode([8; 32]),
        "welcome": parts_of(&Message::Welcome { hub: real, preshared_key, settings }),
    })
}

#[test]
fn every_byte_of_the_vectors_is_reproduced() {
    let suites = Suite::ALL.iter().filter(|suite| !suite.uses_mceliece());
    let refusal =
        |&why: &Refusal| json!([why.name(), parts_of(&Message::Refusal(Suite::L3MlKem768, why))]);
    let retired = PrivateKey::from_bytes(Suite::WireGuard, [3; 32]).public_key().fingerprint();
    let made = json!({
        "successions": suites.copied().map(succession).collect::<Value>(),
        "invitation": invitation(),
        "ready": parts_of(&Message::Ready),
        "retired": parts_of(&Message::Retired(retired)),
        "refusals": Refusal::ALL.iter().map(refusal).collect::<Value>(),
    });
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vectors/control.json");
    if std::env::var_os("PQWG_WRITE_VECTORS").is_some() {
        std::fs::write(path, format!("{made:#}\n")).unwrap();
    }
    let stored: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(made == stored, "the control messages have changed");
}
