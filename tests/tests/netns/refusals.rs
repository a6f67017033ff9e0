//! A start that can't work says why, shows no secret, and leaves the host as it was.

use std::net::UdpSocket;

use pqwg_tests::{Conf, Host, Keys, Pair};

const START: &str = "pqwgd --config wg0.conf";
const WITHOUT_CAPABILITIES: &str = "setpriv --bounding-set=-all pqwgd --config wg0.conf";

/// Seven lines that would change addresses, routes, rules, DNS and the firewall.
fn demanding(keys: &Keys) -> Conf {
    Conf::new(keys)
        .set("Address", "10.0.0.2/24, fd00::2/64")
        .set("ListenPort", 51820)
        .set("DNS", "10.0.0.1")
        .set("KillSwitch", "on")
        .set("MTU", 1400)
}

#[track_caller]
fn assert_refused(host: &Host, keys: &Keys, command: &str, words: &[&str]) {
    let before = host.snapshot();
    let outcome = host.try_run(&format!("timeout 60 {command}"));
    assert!(outcome.status.code() == Some(1) && outcome.stdout.is_empty(), "{outcome}");
    assert!(words.iter().all(|word| outcome.stderr.contains(word)), "not {words:?}: {outcome}");
    let secret = keys.private.rsplit(':').next().unwrap();
    assert!(!outcome.stderr.contains(&secret[..20]), "{outcome}");
    host.assert_unchanged(&before);
}

#[test]
#[ignore = "needs root"]
fn a_bad_file_or_key_is_named_with_its_line() {
    let Pair { a: _hub, b: host, a_keys: peer, b_keys: keys } = Pair::new("l3-mlkem768");
    assert_refused(&host, &keys, START, &["wg0.conf", "no such file"]);

    let interface = |key, value: &str| demanding(&keys).set(key, value).peer(&peer, "0.0.0.0/0");
    let with_key = |key: &str| {
        demanding(&keys).peer(&Keys { public: key.into(), ..peer.clone() }, "0.0.0.0/0")
    };
    let (suite, encoded) = peer.public.split_once(':').unwrap();
    let out_of_range = format!("{suite}:{}////////{}", &encoded[..48], &encoded[56..]);
    for (conf, words) in [
        (interface("Adress", "10.0.0.3"), ["wg0.conf:8", "Address"]),
        (interface("ListenPort", "70000"), ["wg0.conf:8", "65535"]),
        (interface("PrivateKey", &peer.public), ["wg0.conf:8", "public key"]),
        (interface("PrivateKey", &keys.private[..40]), ["wg0.conf:8", "genkey"]),
        (interface("PrivateKeyFile", "absent.key"), ["wg0.conf:8", "absent.key"]),
        (with_key(&keys.private), ["wg0.conf:10", "private key"]),
        (with_key(&out_of_range), ["wg0.conf:10", "ML-KEM"]),
        (with_key(&Keys::generate("l1-mlkem768").public), ["wg0.conf:", "l1-mlkem768"]),
    ] {
        host.write_conf("wg0", conf);
        assert_refused(&host, &keys, START, &words);
    }
}

#[test]
#[ignore = "needs root"]
fn a_missing_permission_or_resource_is_named() {
    let Pair { a: _hub, b: host, a_keys: peer, b_keys: keys } = Pair::new("l3-mlkem768");
    let conf = demanding(&keys).peer(&peer, "0.0.0.0/0, ::/0").set("Endpoint", "192.0.2.1:51820");
    host.write_conf("wg0", &conf);
    assert_refused(&host, &keys, WITHOUT_CAPABILITIES, &["CAP_NET_ADMIN"]);
    assert_refused(&host, &keys, "setpriv --bounding-set=-all pqwgd wg0", &["CAP_NET_ADMIN"]);

    host.run("chmod 0 wg0.conf");
    assert_refused(&host, &keys, WITHOUT_CAPABILITIES, &["wg0.conf", "denied"]);
    host.run("chmod 600 wg0.conf");

    for address in ["0.0.0.0:51820", "[2001:db8::2]:51820"] {
        let _taken = host.enter(|| UdpSocket::bind(address)).unwrap();
        assert_refused(&host, &keys, START, &["51820", "in use"]);
    }

    for kind in ["link add wg0 type bridge", "tuntap add wg0 mode tap"] {
        host.run(&format!("ip {kind}"));
        assert_refused(&host, &keys, START, &["wg0", "exists"]);
        host.run("ip link delete wg0");
    }

    host.run("mount -r -t tmpfs none /dev/net");
    assert_refused(&host, &keys, START, &["/dev/net/tun"]);
    host.run("umount /dev/net");

    // With every obstacle gone, the same file starts.
    host.start_pqwgd("wg0", conf).stop();
}
