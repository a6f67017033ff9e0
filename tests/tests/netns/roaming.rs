//! Clients whose address or port changes, and clients behind a NAT.

use pqwg_tests::{Conf, Host, Keys, Pair, Process, connect, wait_until};

use crate::inspect::{peer_status, wg_peer};

const SUITE: &str = "l3-mlkem768";

/// A client at 192.168.1.2, a router, and a hub at 198.51.100.1. Only the hub has a fixed port.
struct Routed {
    hub: Host,
    router: Host,
    client: Host,
    client_keys: Keys,
    hub_keys: Keys,
}

impl Routed {
    fn new() -> Routed {
        let [hub, router, client] = ["hub", "router", "client"].map(Host::new);
        connect((&hub, "eth0", "198.51.100.1/24"), (&router, "wan", "198.51.100.2/24"));
        connect((&client, "eth0", "192.168.1.2/24"), (&router, "lan", "192.168.1.1/24"));
        client.run("ip route add default via 192.168.1.1 metric 1");
        router.forward();
        let [hub_keys, client_keys] = [SUITE; 2].map(Keys::generate);
        Routed { hub, router, client, client_keys, hub_keys }
    }

    fn start(&self) -> [Process; 2] {
        let hub = Conf::new(&self.hub_keys).set("Address", "10.0.0.1/24").set("ListenPort", 51820);
        let client = Conf::new(&self.client_keys).set("Address", "10.0.0.2/24");
        let client = client.peer(&self.hub_keys, "10.0.0.1").set("Endpoint", "198.51.100.1:51820");
        let hub = self.hub.start_pqwgd("wg0", hub.peer(&self.client_keys, "10.0.0.2"));
        [hub, self.client.start_pqwgd("wg0", client)]
    }

    /// Makes the router a NAT with one outside port, which forgets an idle flow in two seconds.
    fn translate_to(&self, port: u16) {
        self.router.run(&format!(
            "nft 'flush ruleset; add table ip nat; \
             add chain ip nat out {{ type nat hook postrouting priority 100; }}; \
             add rule ip nat out oifname wan meta l4proto udp snat to 198.51.100.2:{port}'"
        ));
        self.router.sysctl("net.netfilter.nf_conntrack_udp_timeout", 2);
        self.router.sysctl("net.netfilter.nf_conntrack_udp_timeout_stream", 2);
    }

    #[track_caller]
    fn assert_seen_at(&self, start: &str) {
        self.client.wait_for_ping("10.0.0.1");
        let status = peer_status(&self.hub, &self.client_keys);
        assert!(status["endpoint"].as_str().unwrap().starts_with(start), "{status}");
    }
}

#[test]
#[ignore = "needs root"]
fn the_endpoint_follows_a_new_address_or_family_without_a_handshake() {
    let pair = Pair::new(SUITE);
    let _daemons = pair.start();
    let capture = pair.a.capture("eth0");
    let dial = format!("wg set wg0 peer {} endpoint", pair.a_keys.fingerprint);
    let swap =
        |old, new| format!("ip address delete {old} dev eth0; ip address add {new} dev eth0");
    for (change, endpoint) in [
        (swap("192.0.2.2/24", "192.0.2.9/24"), "192.0.2.9:51820"),
        (format!("{dial} [2001:db8::1]:51820"), "[2001:db8::2]:51820"),
        (swap("2001:db8::2/64", "2001:db8::9/64"), "[2001:db8::9]:51820"),
        (format!("{dial} 192.0.2.1:51820"), "192.0.2.9:51820"),
    ] {
        pair.b.run(&change);
        pair.b.wait_for_ping("10.0.0.1");
        assert_eq!(wg_peer(&pair.a, "endpoints", &pair.b_keys).unwrap(), endpoint);
    }
    assert!(capture.udp(51820).iter().all(|packet| packet.payload[0] == 4));
}

#[test]
#[ignore = "needs root"]
fn traffic_resumes_when_the_first_uplink_goes_down() {
    let net = Routed::new();
    net.hub.run("ip route add default via 198.51.100.2");
    connect((&net.client, "lte0", "192.168.2.2/24"), (&net.router, "cell", "192.168.2.1/24"));
    net.client.run("ip route add default via 192.168.2.1 metric 2");
    let _daemons = net.start();
    net.assert_seen_at("192.168.1.2:");
    net.client.run("ip link set eth0 down");
    net.assert_seen_at("192.168.2.2:");
}

#[test]
#[ignore = "needs root"]
fn a_nat_may_change_the_port_and_a_keepalive_holds_it_open() {
    let (net, past_the_timeout) = (Routed::new(), std::time::Duration::from_secs(3));
    net.translate_to(1111);
    let _daemons = net.start();
    net.assert_seen_at("198.51.100.2:1111");

    net.translate_to(2222);
    std::thread::sleep(past_the_timeout);
    assert!(!net.hub.can_ping("10.0.0.2"), "the NAT has not forgotten the flow");

    // From here on, the client sends nothing of its own but keepalives.
    net.client.run(&format!("wg set wg0 peer {} persistent-keepalive 1", net.hub_keys.fingerprint));
    let endpoint = || wg_peer(&net.hub, "endpoints", &net.client_keys).unwrap();
    wait_until("the hub learns the new port", || endpoint() == "198.51.100.2:2222");
    std::thread::sleep(past_the_timeout);
    net.hub.wait_for_ping("10.0.0.2");
}
