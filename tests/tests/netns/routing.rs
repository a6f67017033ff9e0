//! Packets that routes lead nowhere, or in a circle.

use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use pqwg_tests::{Conf, Host, Keys, PATIENCE, Pair, Process, wait_until};

#[test]
#[ignore = "needs root"]
fn an_address_that_no_peer_has_is_unreachable() {
    let pair = Pair::new("wireguard");
    pair.a.forward();
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf().set("AllowedIPs", "10.0.0.9, fd00::9"));
    pair.b.wait_for_ping("10.0.0.1");
    // The hub's own packets, and those that it forwards. The odd sizes try the checksums.
    for host in [&pair.a, &pair.b] {
        for (target, error) in
            [("10.0.0.9", "Host Unreachable"), ("fd00::9", "Address unreachable")]
        {
            for size in [57, 1371] {
                let outcome = host.try_run(&format!("ping -n -c 1 -W 30 -s {size} {target}"));
                assert!(outcome.stdout.contains(error), "{outcome}");
            }
            let outcome = host.try_run(&format!("timeout 30 bash -c ': </dev/tcp/{target}/80'"));
            assert!(outcome.stderr.contains("No route to host"), "{outcome}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn unreachable_errors_are_rate_limited() {
    let pair = Pair::new("wireguard");
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
    let socket = pair.a.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let start = Instant::now();
    (0..450).for_each(|_| _ = socket.send_to(b"anyone?", "10.0.0.9:9").unwrap());
    let count = |name: &str| -> u64 {
        pair.a.read(format!("/sys/class/net/wg0/statistics/{name}")).trim().parse().unwrap()
    };
    wait_until("all are read", || count("tx_packets") >= 450 && count("rx_packets") >= 100);
    assert!(count("rx_packets") <= 100 * (start.elapsed().as_secs() + 2));
}

#[test]
#[ignore = "needs root"]
fn packets_that_come_ahead_of_their_peer_draw_no_error() {
    let pair = Pair::new("wireguard");
    let socket = pair.b.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    let has_started = AtomicBool::new(false);
    let daemon = thread::scope(|scope| {
        scope.spawn(|| {
            let deadline = Instant::now() + PATIENCE;
            while !has_started.load(Relaxed) && Instant::now() < deadline {
                let _ = socket.send_to(b"early", "10.0.0.1:9");
                thread::sleep(Duration::from_micros(50));
            }
        });
        let daemon = pair.b.start_pqwgd("wg0", pair.b_conf());
        has_started.store(true, Relaxed);
        daemon
    });
    assert_eq!(pair.b.read("/sys/class/net/wg0/statistics/rx_packets"), "0\n");
    let said = pair.b.run("pqwgd show") + &daemon.log();
    assert!(!said.contains("dropped"), "{said}");
}

/// Starts `wg0` and `wg1` on `b`, each with a peer on `a`, at 192.0.2.1 and at 192.0.2.11.
fn two_tunnels(pair: &Pair, suite: &str) -> [[Process; 2]; 2] {
    pair.a.run("ip address add 192.0.2.11/24 dev eth0");
    [(0, "192.0.2.1"), (1, "192.0.2.11")].map(|(n, endpoint)| {
        let ([a, b], port) = ([suite; 2].map(Keys::generate), 51820 + n);
        let conf = |keys, host: u8| {
            Conf::new(keys).set("Address", format!("10.{n}.0.{host}/24")).set("Table", "off")
        };
        let hub = conf(&a, 1).set("ListenPort", port).peer(&b, "0.0.0.0/0");
        let client =
            conf(&b, 2).peer(&a, "0.0.0.0/0").set("Endpoint", format!("{endpoint}:{port}"));
        let name = format!("wg{n}");
        [pair.a.start_pqwgd(&name, hub), pair.b.start_pqwgd(&name, client)]
    })
}

const THROUGH_EACH_OTHER: &str = "ip route add 192.0.2.1 dev wg1; ip route add 192.0.2.11 dev wg0";

fn bytes_sent(host: &Host) -> u64 {
    let table = host.run("wg show all transfer | cut -f4");
    table.lines().map(|bytes| bytes.parse::<u64>().unwrap()).sum()
}

#[test]
#[ignore = "needs root"]
fn tunnels_routed_through_each_other_are_cut_and_named() {
    for size in [56, 1392] {
        let pair = Pair::new("wireguard");
        let [[_a0, b0], [_a1, b1]] = two_tunnels(&pair, "l1-mlkem768");
        ["10.0.0.1", "10.1.0.1"].iter().for_each(|hub| pair.b.wait_for_ping(hub));
        pair.b.run(THROUGH_EACH_OTHER);
        assert_eq!(pair.b.ping(&format!("-s {size} 10.0.0.1"), 3).received, 0);
        let words = "routed through each other";
        wait_until("the loop is named", || (b0.log() + &b1.log()).contains(words));
        let shown = pair.b.run("pqwgd show");
        assert!(shown.contains(words) && shown.contains("not connected: routing loop"), "{shown}");
        let sent = bytes_sent(&pair.b);
        println!("3 pings of {size} bytes became {sent} bytes");
        assert!(sent < 2_000_000, "{sent} bytes went round");

        pair.b.run("ip route del 192.0.2.1; ip route del 192.0.2.11");
        ["10.0.0.1", "10.1.0.1"].iter().for_each(|hub| pair.b.wait_for_ping(hub));
    }
}

#[test]
#[ignore = "needs root"]
fn a_tunnel_inside_another_is_no_loop() {
    // Both have the same MTU, so the longest packets are fragmented: after probes, inside the inner
    // tunnel, and otherwise outside it.
    for suite in ["l1-mlkem768", "wireguard"] {
        let pair = Pair::new("wireguard");
        let [[_a0, b0], [_a1, b1]] = two_tunnels(&pair, suite);
        pair.b.run("ip route add 192.0.2.11 dev wg0");
        pair.b.wait_for_ping("10.1.0.1");
        let sizes = (0..1392).step_by(128).chain([1392; 40]);
        for size in sizes {
            assert!(pair.b.can_ping(&format!("-M dont -s {size} 10.1.0.1")), "{size} bytes");
        }
        let said = pair.b.run("pqwgd show") + &b0.log() + &b1.log();
        assert!(!said.contains("loop"), "{said}");
    }
}

#[test]
#[ignore = "needs root"]
fn tunnels_that_wait_for_each_other_say_so() {
    let pair = Pair::new("wireguard");
    let [[_a0, b0], [_a1, b1]] = two_tunnels(&pair, "l1-mlkem768");
    pair.b.run(THROUGH_EACH_OTHER);
    assert!(!pair.b.can_ping("10.0.0.1"));
    wait_until("the loop is named", || (b0.log() + &b1.log()).contains("the two form a loop"));
}
