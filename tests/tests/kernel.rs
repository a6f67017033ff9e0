//! Linux's own WireGuard as the peer. `.ci/guest` runs these on Debian's kernel.

#![cfg(target_os = "linux")]

use std::thread;
use std::time::Duration;

use pqwg_tests::{Conf, Host, Pair, Pinger, Process, wait_until};

#[derive(Clone, Copy, PartialEq)]
enum Kernel {
    Responds,
    Initiates,
}

/// Returns the daemon, its host and the kernel's.
fn connect<'p>(pair: &'p Pair, kernel: Kernel, endpoint: &str) -> (Process, &'p Host, &'p Host) {
    let preshared = pair.a.run("wg genpsk");
    let mut sides = [
        (&pair.a, pair.a_conf()),
        (&pair.b, pair.b_conf().set("Endpoint", format!("{endpoint}:51820"))),
    ]
    .map(|(host, conf): (_, Conf)| (host, conf.set("PresharedKey", preshared.trim())));
    if kernel == Kernel::Responds {
        sides.reverse();
    }
    let [(ours, our_conf), (theirs, their_conf)] = sides;
    theirs.start_kernel_wireguard("wg0", their_conf);
    let daemon = ours.start_pqwgd("wg0", our_conf.set_interface("KeyUpdates", "on"));
    pair.b.wait_for_ping("10.0.0.1");
    (daemon, ours, theirs)
}

fn cross_a_rekey(kernel: Kernel, endpoint: &str) {
    let pair = Pair::new("wireguard");
    let (_daemon, _, theirs) = connect(&pair, kernel, endpoint);
    let handshake = || theirs.run("wg show wg0 latest-handshakes");
    let first = handshake();
    thread::sleep(Duration::from_secs(105));
    let pingers = [Pinger::start(&pair.b, "10.0.0.1"), Pinger::start(&pair.a, "fd00::2")];
    assert_eq!(handshake(), first);
    wait_until("they have rekeyed", || handshake() != first);
    thread::sleep(Duration::from_secs(2));
    pingers.into_iter().for_each(Pinger::assert_no_loss);
}

#[test]
#[ignore = "needs root and the kernel's WireGuard"]
fn no_packet_is_lost_when_we_rekey() {
    cross_a_rekey(Kernel::Responds, "192.0.2.1");
}

#[test]
#[ignore = "needs root and the kernel's WireGuard"]
fn no_packet_is_lost_when_it_rekeys() {
    cross_a_rekey(Kernel::Initiates, "[2001:db8::1]");
}

#[test]
#[ignore = "needs root and the kernel's WireGuard"]
fn streams_and_congestion_marks_pass() {
    for (kernel, endpoint) in
        [(Kernel::Responds, "[2001:db8::1]"), (Kernel::Initiates, "192.0.2.1")]
    {
        let pair = Pair::new("wireguard");
        let _running = connect(&pair, kernel, endpoint);
        pair.assert_ecn_passes();
        assert!(pair.b.iperf3(&pair.a, "10.0.0.1", "-n 20M").bytes > 10 << 20);
        assert!(pair.b.iperf3(&pair.a, "fd00::1", "-n 20M -R").bytes > 10 << 20);
    }
}

#[test]
#[ignore = "needs root and the kernel's WireGuard"]
fn control_messages_leave_it_undisturbed() {
    let pair = Pair::new("wireguard");
    let (_daemon, ours, theirs) = connect(&pair, Kernel::Initiates, "192.0.2.1");
    let errors = || -> u32 {
        theirs.read("/sys/class/net/wg0/statistics/rx_frame_errors").trim().parse().unwrap()
    };
    let (pinger, capture) = (Pinger::start(theirs, "10.0.0.1"), theirs.capture("wg0"));
    assert_eq!(errors(), 0);

    ours.run("pqwgd key rotate wg0 --suite l3-mlkem768");
    wait_until("the offer has come and been repeated", || errors() >= 4);
    thread::sleep(Duration::from_secs(20));
    pinger.assert_no_loss();
    assert!(errors() <= 16, "the offers do not back off: {}", errors());
    assert!(capture.packets().iter().all(|it| it.outgoing || it.protocol == 1));
    assert!(ours.run("pqwgd key list wg0").contains("wireguard"));
    assert_eq!(theirs.run("wg show wg0 peers").trim(), pair.a_keys.public);
}
