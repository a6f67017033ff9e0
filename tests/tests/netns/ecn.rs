//! Congestion marks cross the tunnel.

use pqwg_tests::Pair;

#[test]
#[ignore = "needs root"]
fn marks_pass_in_and_out() {
    for endpoint in ["192.0.2.1", "[2001:db8::1]"] {
        let pair = Pair::new("l3-mlkem768");
        let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
        let dialling = pair.b_conf().set("Endpoint", format!("{endpoint}:51820"));
        let _b = pair.b.start_pqwgd("wg0", dialling);
        pair.b.wait_for_ping("10.0.0.1");
        pair.assert_ecn_passes();
    }
}

/// Unlike a ping, these packets are cut up, bundled and merged again.
#[test]
#[ignore = "needs root"]
fn a_tcp_stream_hears_of_congestion() {
    let pair = Pair::new("l3-mlkem768");
    let _daemons = pair.start();
    pair.b.sysctl("net.ipv4.tcp_ecn", 1);
    pair.a.run(
        "nft 'add table ip marks; add chain ip marks in { type filter hook prerouting priority 0; }; \
         add rule ip marks in iifname eth0 ip ecn ect0 numgen inc mod 20 == 0 ip ecn set ce'",
    );
    assert!(pair.b.iperf3(&pair.a, "10.0.0.1", "-n 20M").bytes > 0);

    let counter = |host: &pqwg_tests::Host, name: &str| -> u64 {
        let counters: serde_json::Value = host.run("nstat -asz --json").parse().unwrap();
        counters["kernel"][name].as_u64().unwrap()
    };
    assert!(counter(&pair.b, "TcpExtTCPDeliveredCE") > 0);
    assert_eq!(counter(&pair.a, "IpInHdrErrors") + counter(&pair.a, "TcpInCsumErrors"), 0);
}
