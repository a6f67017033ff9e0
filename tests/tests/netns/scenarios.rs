//! What WireGuard's users rely on, set up through `wg` and `ip` wherever those can.

use std::net::UdpSocket;

use pqwg_tests::{Conf, Host, Keys, PATIENCE, Packet, Pair, Process, wait_until};

use crate::inspect::{METRICS, drops, peer_status, start_with_wg, wg_peer};

fn classical_pair() -> (Pair, [Process; 2]) {
    let pair = Pair::new("wireguard");
    let a = start_with_wg(&pair.a, "wg0", pair.a_conf());
    let b = start_with_wg(&pair.b, "wg0", pair.b_conf());
    (pair, [a, b])
}

/// TCP both ways, with `b` as the client.
#[track_caller]
fn assert_streams(a: &Host, b: &Host, address: &str) {
    for direction in ["", "-R"] {
        let stream = b.iperf3(a, address, &format!("-n 6M -i 0.1 {direction}"));
        assert!(stream.bytes > 1 << 20, "{}", stream.report["end"]);
    }
}

#[test]
#[ignore = "needs root"]
fn byte_counters_are_exact() {
    // An 84-byte ping is padded to 96, and gains a header and a tag of 16 each.
    const PINGS: u32 = 10 * 128;
    for (suite, to_responder, to_initiator) in
        [("wireguard", 148, 92), ("l3-mlkem768", 1232 + 1228 + 60, 1232 + 1080)]
    {
        let pair = Pair::new(suite);
        let capture = pair.b.capture("eth0");
        let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
        let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
        assert_eq!(wg_peer(&pair.b, "transfer", &pair.a_keys).unwrap(), "0\t0");
        pair.b.run("for _ in {1..10}; do ping -c 1 -W 30 10.0.0.1; done");
        let (mut up, mut down) = (to_responder + PINGS, to_initiator + PINGS);
        wait_until("both sides have counted every byte", || {
            let is_probe = |it: &Packet| it.payload[0] == 4 && it.payload.len() != 128;
            for probe in capture.udp(51820).into_iter().filter(is_probe) {
                assert_ne!(suite, "wireguard");
                *if probe.outgoing { &mut up } else { &mut down } += probe.payload.len() as u32;
            }
            wg_peer(&pair.b, "transfer", &pair.a_keys).unwrap() == format!("{down}\t{up}")
                && wg_peer(&pair.a, "transfer", &pair.b_keys).unwrap() == format!("{up}\t{down}")
        });
    }
}

#[test]
#[ignore = "needs root"]
fn every_mix_of_families_works_at_every_mtu() {
    let (pair, _daemons) = classical_pair();
    // The usual, jumbo frames, the greatest that UDP can carry, and one that has to be fragmented.
    for (cable, tunnel) in [(1500, 1420), (9000, 8920), (65535, 65440), (1500, 9000)] {
        for host in [&pair.a, &pair.b] {
            host.run(&format!("ip link set eth0 mtu {cable}; ip link set wg0 mtu {tunnel}"));
        }
        for endpoint in ["192.0.2.1:51820", "[2001:db8::1]:51820"] {
            eprintln!("MTU {tunnel} in {cable}, to {endpoint}");
            for (address, headers, direction) in [("10.0.0.1", 28, ""), ("fd00::1", 48, "-R")] {
                pair.b.run(&format!("wg set wg0 peer {} endpoint {endpoint}", pair.a_keys.public));
                pair.b.wait_for_ping(&format!("-M do -s {} {address}", tunnel - headers));
                let stream = pair.b.iperf3(&pair.a, address, &format!("-n 6M -i 0.1 {direction}"));
                assert!(stream.bytes > 1 << 20, "{}", stream.report["end"]);
                assert_eq!(wg_peer(&pair.b, "endpoints", &pair.a_keys).unwrap(), endpoint);
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_may_send_only_from_the_addresses_that_route_to_it() {
    let pair = Pair::new("l3-mlkem768");
    let conf = pair.a_conf().set("AllowedIPs", "10.0.0.128/25, fd00::80/121");
    let _a = pair.a.start_pqwgd("wg0", conf.set_interface("Metrics", METRICS));
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
    let owner = Keys::generate("wireguard").public;
    pair.a.run(&format!("wg set wg0 peer {owner} allowed-ips 10.0.0.130,fd00::82"));

    let listener = pair.a.enter(|| UdpSocket::bind("[::]:7")).unwrap();
    listener.set_read_timeout(Some(PATIENCE)).unwrap();
    // Nobody's address, one that a longer prefix gives to another peer, and one of its own.
    for (sources, target) in [
        (["10.0.0.9", "10.0.0.130", "10.0.0.129"], "10.0.0.1"),
        (["fd00::9", "fd00::82", "fd00::81"], "fd00::1"),
    ] {
        for source in sources {
            pair.b.run(&format!("ip address add {source} dev wg0"));
            let send = || UdpSocket::bind((source, 0))?.send_to(b"hello", (target, 7));
            wait_until("the address is usable", || pair.b.enter(send).is_ok());
        }
        let (_, first_heard) = listener.recv_from(&mut [0; 16]).unwrap();
        assert_eq!(first_heard.ip().to_canonical().to_string(), sources[2]);
    }
    wait_until("the rest are counted", || drops(&pair.a, "source_not_allowed") == 4);
}

#[test]
#[ignore = "needs root"]
fn a_post_quantum_tunnel_runs_inside_a_classical_one() {
    let (pair, _outer) = classical_pair();
    let [a_keys, b_keys] = ["l3-mlkem1024"; 2].map(Keys::generate);
    let a_conf = Conf::new(&a_keys).set("Address", "10.1.0.1/24").set("ListenPort", 7);
    let _a = pair.a.start_pqwgd("wg1", a_conf.set("MTU", 1340).peer(&b_keys, "10.1.0.2"));
    let b_conf = Conf::new(&b_keys).set("Address", "10.1.0.2/24").peer(&a_keys, "10.1.0.1");
    let _b = pair.b.start_pqwgd("wg1", b_conf.set("Endpoint", "[fd00::1]:7"));

    assert_eq!(pair.b.read("/sys/class/net/wg1/mtu"), "1340\n");
    pair.b.wait_for_ping("-M do -s 1312 10.1.0.1");
    assert_streams(&pair.a, &pair.b, "10.1.0.1");
}

#[test]
#[ignore = "needs root"]
fn a_link_moves_to_another_namespace_and_its_socket_stays() {
    for suite in ["wireguard", "l3-mlkem768"] {
        let (pair, container) = (Pair::new(suite), Host::new("container"));
        let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
        let b = match suite {
            "wireguard" => start_with_wg(&pair.b, "wg0", pair.b_conf()),
            _ => pair.b.start_pqwgd("wg0", pair.b_conf()),
        };
        pair.b.run(&format!("ip link set wg0 netns {}", container.netns()));
        // Whatever takes the old name is none of the daemon's business.
        pair.b.run("ip link add wg0 mtu 1300 type bridge");
        container.run("ip link set wg0 name eth0; ip address add 10.0.0.2/24 dev eth0");
        container.run("ip link set eth0 up");
        container.wait_for_ping("10.0.0.1");
        assert_streams(&pair.a, &container, "10.0.0.1");

        pair.b.run("wg set wg0 listen-port 7");
        container.run("ip link set eth0 mtu 4000");
        pair.a.run("ip link set wg0 mtu 4000");
        container.wait_for_ping("-M do -s 3972 10.0.0.1");
        assert_eq!(wg_peer(&pair.a, "endpoints", &pair.b_keys).unwrap(), "192.0.2.2:7");

        container.run("ip link delete eth0");
        let outcome = b.finish();
        assert!(outcome.success() && pair.b.has_link("wg0"), "{outcome}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_port_and_the_key_change_while_it_runs() {
    let (pair, _daemons) = classical_pair();
    pair.b.wait_for_ping("10.0.0.1");

    let taken = pair.b.enter(|| UdpSocket::bind("0.0.0.0:7")).unwrap();
    assert!(pair.b.try_run("wg set wg0 listen-port 7").stderr.contains("in use"));
    assert_eq!(pair.b.run("wg show wg0 listen-port"), "51820\n");
    drop(taken);
    for port in [7, 0, 51820] {
        let in_use = pair.b.run(&format!("wg set wg0 listen-port {port}; wg show wg0 listen-port"));
        pair.b.wait_for_ping("10.0.0.1");
        let endpoint = wg_peer(&pair.a, "endpoints", &pair.b_keys).unwrap();
        assert_eq!(endpoint, format!("192.0.2.2:{}", in_use.trim()));
        assert!(port == 0 || in_use.trim() == port.to_string());
    }
    wait_until("the old port is free", || pair.b.enter(|| UdpSocket::bind("[::]:7")).is_ok());

    let next = Keys::generate("wireguard");
    pair.a.write("next.key", &next.private);
    pair.a.run("wg set wg0 private-key next.key");
    assert_eq!(pair.a.run("wg show wg0 public-key").trim(), next.public);
    assert!(!pair.b.can_ping("10.0.0.1"), "a session outlived its key");
    pair.b.run(&format!(
        "wg set wg0 peer {} remove peer {} allowed-ips 10.0.0.1 endpoint 192.0.2.1:51820",
        pair.a_keys.public, next.public,
    ));
    pair.b.wait_for_ping("10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn one_peer_has_130_000_prefixes() {
    let (pair, _daemons) = classical_pair();
    let halves = (0..65_000u32).map(|i| (i / 256, i % 256));
    let prefixes: Vec<String> = halves
        .flat_map(|(high, low)| {
            [format!("11.{high}.{low}.0/24"), format!("fd11:{:x}:{:x}::/48", high + 1, low + 1)]
        })
        .collect();
    let lines: String = prefixes.iter().map(|prefix| format!("AllowedIPs = {prefix}\n")).collect();
    pair.a.write("many", format!("[Peer]\nPublicKey = {}\n{lines}", pair.b_keys.public));
    pair.a.run("wg addconf wg0 many; ip route add 11.0.0.0/8 dev wg0");

    let listed = wg_peer(&pair.a, "allowed-ips", &pair.b_keys).unwrap();
    assert!(listed.split(' ').eq(&prefixes), "{} are listed", listed.split(' ').count());
    pair.b.run("ip address add 11.253.231.9 dev wg0");
    pair.b.wait_for_ping("-I 11.253.231.9 10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn our_own_key_as_a_peer_is_ignored() {
    // A mesh gives every host the same list of peers.
    for suite in ["wireguard", "l3-mlkem768"] {
        let pair = Pair::new(suite);
        let _a = pair.a.start_pqwgd("wg0", pair.a_conf().peer(&pair.a_keys, "10.0.0.1"));
        let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
        pair.a.run(&format!("wg set wg0 peer {} allowed-ips 10.0.0.2", pair.a_keys.fingerprint));
        assert_eq!(pair.a.run("wg show wg0 peers").trim(), pair.b_keys.fingerprint);
        pair.b.wait_for_ping("10.0.0.1");
    }

    let (pair, _daemons) = classical_pair();
    pair.a.write("b.key", &pair.b_keys.private);
    pair.a.run("wg set wg0 private-key b.key");
    assert_eq!(wg_peer(&pair.a, "peers", &pair.b_keys), None);
    assert!(peer_status(&pair.a, &pair.b_keys).is_null());
}
