//! Searches the daemon's memory for keys that it has no more use for.
//!
//! The test is never told a session key or an ephemeral key. It tries each run of 32 bytes that looks
//! random against what it has captured.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{self, X25519};
use base64ct::{Base64, Encoding};
use pqwg_core::{PrivateKey, Suite};
use pqwg_tests::protocol::insider::derive;
use pqwg_tests::{Conf, Host, Keys, Packet, Pair, Process, wait_until};

type Key = [u8; 32];
type Memory = Vec<(String, Vec<u8>)>;

#[test]
#[ignore = "needs root"]
fn of_wireguard() {
    none_stays(Suite::WireGuard);
}

#[test]
#[ignore = "needs root"]
fn of_a_hybrid() {
    none_stays(Suite::L3MlKem768);
}

#[test]
#[ignore = "needs root"]
fn of_pq_wireguard() {
    none_stays(Suite::Pqwg);
}

#[test]
#[ignore = "needs root"]
fn after_a_rotation() {
    let pair = Pair::new("wireguard");
    let daemons = [(&pair.a, pair.a_conf()), (&pair.b, pair.b_conf())]
        .map(|(host, conf)| host.start_pqwgd("wg0", conf.set_interface("KeyUpdates", "on")));
    pair.b.wait_for_ping("10.0.0.1");
    // The client's daemon makes its key for the first, which the second then replaces.
    for suite in ["l1-mlkem768", "l3-mlkem768"] {
        let private = |host: &Host| host.run("sed -n 's/^PrivateKey = //p' wg0.conf");
        let old = [&pair.a, &pair.b].map(private);
        pair.a.run(&format!("pqwgd key rotate wg0 --suite {suite}"));
        for ((host, daemon), old) in [&pair.a, &pair.b].into_iter().zip(&daemons).zip(old) {
            wait_until("the old key is retired", || {
                host.try_run("pqwgd key retire wg0").success()
                    && !host.read("wg0.conf").contains(old.trim())
            });
            assert_eq!(places(daemon, &private_secrets(&old), &[]), [""; 0]);
        }
    }
}

fn none_stays(suite: Suite) {
    let pair = Pair::new(suite.name());
    let preshared = Keys::generate("wireguard").private;
    let capture = pair.a.capture("eth0");
    let a = pair.a.start_pqwgd("wg0", pair.a_conf().set("PresharedKey", &preshared));
    let b = pair.b.start_pqwgd("wg0", pair.b_conf().set("PresharedKey", &preshared));
    pair.b.wait_for_ping("10.0.0.1");
    let wire = capture.udp(51820);

    if suite != Suite::Pqwg {
        // After the header: InitHello has one sid, and RespHello two.
        let hello = |from_a| wire.iter().find(|it| it.outgoing == from_a).unwrap();
        for (daemon, public) in [(&b, &hello(false).payload[8..]), (&a, &hello(true).payload[12..])]
        {
            let found = search(&daemon.writable_memory(), |key| public.starts_with(&x25519(key)));
            assert_eq!(found, [""; 0], "an ephemeral key outlived its handshake");
        }
    }

    // Batches take other code than single packets do.
    pair.b.iperf3(&pair.a, "10.0.0.1", "-n 1M --bidir");
    let ping = |from_a| wire.iter().rfind(|it| it.outgoing == from_a && it.payload.len() == 128);
    let sealed = &[ping(false).unwrap(), ping(true).unwrap()];
    for (host, daemon, keys) in [(&pair.a, &a, &pair.a_keys), (&pair.b, &b, &pair.b_keys)] {
        host.write("preshared", &preshared);
        host.write("private", &keys.private);
        host.run("wg set wg0 peer $(wg show wg0 peers) preshared-key preshared");
        if suite == Suite::WireGuard {
            host.run("wg set wg0 private-key private");
        }
        host.run("wg show wg0 dump; pqwgd show --json; pqwgd reload wg0");
        let mut secrets = private_secrets(&keys.private);
        secrets
            .push(("preshared key", Base64::decode_vec(&preshared).unwrap().try_into().unwrap()));
        let live = places(daemon, &secrets, sealed);
        for name in ["private key", "preshared key", "session key"] {
            assert!(live.iter().any(|it| it.starts_with(name)), "the search misses a live {name}");
        }

        let no_peer = Conf::new(&Keys::generate("l1-mlkem768")).set("ListenPort", 51820);
        host.write_conf("wg0", no_peer);
        host.run("pqwgd reload wg0");
        assert_eq!(places(daemon, &secrets, sealed), [""; 0]);
    }
}

fn private_secrets(private: &str) -> Vec<(&'static str, Key)> {
    let private: PrivateKey = private.parse().unwrap();
    let derived = ["x25519", "kem", "kem z"].map(|purpose| (purpose, derive(&private, purpose)));
    derived.into_iter().chain([("private key", *private.expose_bytes())]).collect()
}

/// Where any of these secrets is, in any form, or a key that opens one of these datagrams.
fn places(daemon: &Process, secrets: &[(&str, Key)], sealed: &[&Packet]) -> Vec<String> {
    let memory = daemon.writable_memory();
    let is_session_key = |key: &Key| sealed.iter().any(|datagram| opens(key, &datagram.payload));
    let mut places = search(&memory, is_session_key);
    places.iter_mut().for_each(|place| place.insert_str(0, "session key in "));
    for (name, secret) in secrets {
        // The allocator writes over the start of a freed block, so the second half counts too.
        let forms =
            [secret.to_vec(), Base64::encode_string(secret).into(), hex::encode(secret).into()];
        for (form, bytes) in ["bytes", "base64", "hex"].into_iter().zip(forms) {
            let half = memchr::memmem::Finder::new(&bytes[bytes.len() / 2..]);
            let regions = memory.iter().filter(|(_, bytes)| half.find(bytes).is_some());
            places.extend(regions.map(|(label, _)| format!("{name} as {form} in {label}")));
        }
    }
    places
}

fn search(memory: &Memory, is_wanted: impl Fn(&Key) -> bool) -> Vec<String> {
    let mut places = Vec::new();
    for (label, bytes) in memory {
        // How often each value is among the last 32 bytes, and how many values are.
        let (mut counts, mut distinct) = ([0u8; 256], 0);
        let mut at = 0;
        while at < bytes.len() {
            if counts[0] == 32 && bytes[at..].starts_with(&[0; 4096]) {
                at += 4096;
                continue;
            }
            if at >= 32 {
                counts[usize::from(bytes[at - 32])] -= 1;
                distinct -= u8::from(counts[usize::from(bytes[at - 32])] == 0);
            }
            distinct += u8::from(counts[usize::from(bytes[at])] == 0);
            counts[usize::from(bytes[at])] += 1;
            at += 1;
            // Under one random key in a million has fewer.
            if distinct >= 22 && bytes[..at].last_chunk().is_some_and(&is_wanted) {
                places.push(format!("{label}, {} bytes from its end", bytes.len() - at));
            }
        }
    }
    places
}

fn opens(key: &Key, datagram: &[u8]) -> bool {
    let key = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).unwrap());
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&datagram[8..16]);
    let mut text = datagram[16..].to_vec();
    key.open_in_place(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text).is_ok()
}

fn x25519(secret: &Key) -> Vec<u8> {
    let secret = agreement::PrivateKey::from_private_key(&X25519, secret).unwrap();
    secret.compute_public_key().unwrap().as_ref().to_vec()
}
