//! The test bed keeps its own promises.

use pqwg_tests::{Bridge, Host, Pair, wait_until};

#[test]
#[ignore = "needs root"]
fn a_host_keeps_its_files_and_processes_to_itself() {
    let (host, other) = (Host::new("host"), Host::new("other"));
    for path in ["/etc/pqwg-test-bed", "/run/pqwg-test-bed", "/var/lib/pqwg-test-bed"] {
        host.write(path, "private");
        assert_eq!(host.run(&format!("cat {path}")), "private");
        assert!(!other.exists(path) && !std::path::Path::new(path).exists());
    }

    let orphan = host.run("setsid sleep 600 & echo $!");
    let network = format!("/proc/{}/ns/net", orphan.trim());
    assert!(std::fs::read_link(&network).is_ok());
    let dir = host.dir().to_owned();
    drop(host);
    wait_until("the orphan ends", || std::fs::read_link(&network).is_err());
    assert!(!dir.exists());
}

#[test]
#[ignore = "needs root"]
fn a_bridge_carries_pings_and_a_snapshot_sees_a_new_rule() {
    let (bridge, a, b) = (Bridge::new("lan"), Host::new("a"), Host::new("b"));
    bridge.attach(&a, "eth0", "192.0.2.1/24 2001:db8::1/64");
    bridge.attach(&b, "eth0", "192.0.2.2/24 2001:db8::2/64");
    let before = a.snapshot();
    a.wait_for_ping("192.0.2.2");
    a.wait_for_ping("2001:db8::2");
    a.assert_unchanged(&before);
    a.run("ip rule add fwmark 1 table 1");
    assert_ne!(a.snapshot(), before);
}

#[test]
#[ignore = "needs root"]
fn wireguard_go_carries_traffic_that_a_capture_sees() {
    let pair = Pair::new("wireguard");
    let _a = pair.a.start_wireguard_go("wg0", pair.a_conf());
    let _b = pair.b.start_wireguard_go("wg0", pair.b_conf());
    let capture = pair.b.capture("eth0");
    pair.b.wait_for_ping("10.0.0.1");

    let packets = capture.udp(51820);
    assert!(packets[0].outgoing && packets[0].payload.len() == 148, "{:?}", packets[0]);
    assert!(pair.b.iperf3(&pair.a, "10.0.0.1", "-n 8M").bytes > 0);
}
