//! Endpoint lists, source ports and restarts, from behind a stateful firewall. How soon each
//! recovers is tested on the core's clock, and measured by the stress benchmark.

use pqwg_tests::{Download, TwoHubs, wait_until};
use serde_json::Value;

use crate::inspect::{METRICS, metrics, peer_status};

const SUITE: &str = "l3-mlkem768";
const SERVER: &str = "192.168.1.10";

fn hub_status(site: &TwoHubs) -> Value {
    peer_status(&site.alice, &site.hub_keys)
}

#[track_caller]
fn wait_for_path(site: &TwoHubs, transport: &str, endpoint: &str) {
    wait_until(&format!("the client uses {transport} to {endpoint}"), || {
        let status = hub_status(site);
        status["transport"] == transport && status["endpoint"] == endpoint
    });
}

fn port(site: &TwoHubs) -> String {
    site.alice.run("wg show wg0 listen-port").trim().to_owned()
}

#[test]
#[ignore = "needs root"]
fn one_download_survives_a_dead_hub_blocked_udp_its_return_and_a_narrow_path() {
    let site = TwoHubs::new(SUITE);
    let conf = site.hub_conf().set_interface("ListenTCP", 443).set_interface("Metrics", METRICS);
    let _hubs = site.hubs.each_ref().map(|hub| hub.start_pqwgd("wg0", &conf));
    site.alice.write("/etc/hosts", "192.0.2.2 second.test\n");
    let list = "192.0.2.1:51820, second.test:51820, tcp://second.test:443";
    let alice = site.alice.start_pqwgd("wg0", site.alice_conf(list));
    let download = Download::start(&site.alice, &site.server, SERVER);
    download.assert_survives(|| wait_for_path(&site, "udp", "192.0.2.1:51820"));

    download.assert_survives(|| site.cut_off_first_hub());
    wait_for_path(&site, "udp", "192.0.2.2:51820");
    download.assert_survives(|| site.drop_only(&["meta l4proto udp"]));
    wait_for_path(&site, "tcp", "192.0.2.2:443");
    assert!(metrics(&site.hubs[1]).contains(r#"transport="tcp"} 1"#));
    assert!(site.alice.run("pqwgd show wg0").contains("path: TCP"));
    alice.wait_for_log("tcp://192.0.2.2:443");
    download.assert_survives(|| {
        site.drop_only(&[]);
        wait_for_path(&site, "udp", "192.0.2.2:51820");
    });
    download.assert_survives(|| site.narrow_to(1300));

    let shown = site.hubs[1].run("pqwgd show wg0");
    assert!(
        shown.contains("path: UDP, MTU 1300, which fits packets of 1232 bytes, round trip"),
        "{shown}"
    );
    let page = metrics(&site.hubs[1]);
    let value = |name: &str| {
        let line = page.lines().find(|line| line.starts_with(&format!("pqwg_peer_{name}{{")));
        line.and_then(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).expect(name)
    };
    assert!(value("path_mtu_bytes") == 1300.0 && value("round_trip_seconds") > 0.0);
}

#[test]
#[ignore = "needs root and wireguard-go"]
fn a_list_of_stock_hubs_fails_over_and_back_and_is_saved_as_it_was() {
    let site = TwoHubs::new("wireguard");
    let _hubs = site.hubs.each_ref().map(|hub| hub.start_wireguard_go("wg0", site.hub_conf()));
    let conf = site.alice_conf("192.0.2.1:51820, [2001:db8::2]:51820");
    let alice = site.alice.start_pqwgd("wg0", conf.set_interface("SaveConfig", true));
    let _pings = site.alice.spawn("ping -i 0.2 -c 900 10.8.0.1");
    site.alice.wait_for_ping("10.8.0.1");
    site.drop_only(&["ip daddr 192.0.2.1"]);
    wait_for_path(&site, "udp", "[2001:db8::2]:51820");
    site.alice.wait_for_ping("10.8.0.1");
    site.drop_only(&[]);
    wait_for_path(&site, "udp", "192.0.2.1:51820");
    site.alice.wait_for_ping("10.8.0.1");
    alice.stop();
    assert!(site.alice.read("wg0.conf").contains("= 192.0.2.1:51820, [2001:db8::2]:51820\n"));
}

#[test]
#[ignore = "needs root"]
fn a_dead_address_that_the_hub_roamed_to_gives_way_in_a_plain_file() {
    let site = TwoHubs::new("wireguard");
    let hub = &site.hubs[0];
    site.router.run("nft flush chain inet path state");
    let _hub = hub.start_pqwgd("wg0", site.hub_conf());
    let _alice = site.alice.start_pqwgd("wg0", site.alice_conf("192.0.2.1:51820"));
    site.alice.wait_for_ping("10.8.0.1");
    let before = port(&site);
    let swap = |old, new| {
        hub.run(&format!(
            "ip address delete {old}/24 dev eth0; ip address add {new}/24 dev eth0
             ip route replace default via 192.0.2.254"
        ))
    };
    swap("192.0.2.1", "192.0.2.77");
    hub.wait_for_ping("10.8.0.2");
    wait_for_path(&site, "udp", "192.0.2.77:51820");
    swap("192.0.2.77", "192.0.2.1");
    // So that only the client's own call can bring it back.
    site.router.run("nft add rule inet path state iifname eth0 ct state != established drop");
    site.drop_only(&["udp sport 51820 @th,64,8 1", "ip daddr 192.0.2.77"]);
    site.alice.wait_for_ping("10.8.0.1");
    assert_eq!(port(&site), before, "a plain file keeps its port");
}

#[test]
#[ignore = "needs root"]
fn an_edited_endpoint_that_does_not_answer_is_named_and_traffic_goes_on() {
    let site = TwoHubs::new(SUITE);
    let _hub = site.hubs[0].start_pqwgd("wg0", site.hub_conf());
    let alice = site.alice.start_pqwgd("wg0", site.alice_conf("192.0.2.1:51820"));
    let _pings = site.alice.spawn("ping -i 0.2 -c 900 10.8.0.1");
    site.alice.wait_for_ping("10.8.0.1");
    site.alice.write_conf("wg0", site.alice_conf("192.0.2.2:51820, 192.0.2.2:51821"));
    site.alice.run("pqwgd reload wg0");
    alice.wait_for_log("the new Endpoint does not answer, so traffic stays on");
    site.alice.wait_for_ping("10.8.0.1");

    let _second = site.hubs[1].start_pqwgd("wg0", site.hub_conf());
    wait_for_path(&site, "udp", "192.0.2.2:51820");
    site.alice.wait_for_ping("10.8.0.1");
}

#[test]
#[ignore = "needs root"]
fn a_source_port_that_gets_no_answer_is_replaced_unless_it_is_named() {
    let site = TwoHubs::new(SUITE);
    let _hub = site.hubs[0].start_pqwgd("wg0", site.hub_conf());
    let _alice = site.alice.start_pqwgd("wg0", site.alice_conf("192.0.2.1:51820"));
    site.alice.wait_for_ping("10.8.0.1");
    let first = port(&site);
    site.drop_only(&[&format!("udp sport {first}")]);
    site.alice.wait_for_ping("10.8.0.1");
    wait_until("the first port is closed", || {
        site.alice.run(&format!("ss -Hlun 'sport = {first}'")).is_empty()
    });

    site.alice.run("wg set wg0 listen-port 7000");
    site.drop_only(&["udp sport 7000"]);
    wait_until("handshakes fail", || {
        !site.alice.can_ping("10.8.0.1") && hub_status(&site)["reason"] == "no_reply"
    });
    assert_eq!(port(&site), "7000");
}

#[test]
#[ignore = "needs root"]
fn a_restarted_hub_calls_from_the_address_that_was_dialled_if_it_still_has_that() {
    let site = TwoHubs::new(SUITE);
    let hub = &site.hubs[0];
    hub.run("ip address add 192.0.2.100/24 dev eth0");
    let mut daemon = hub.start_pqwgd("wg0", site.hub_conf());
    let _alice = site.alice.start_pqwgd("wg0", site.alice_conf("192.0.2.100:51820"));
    site.alice.wait_for_ping("10.8.0.1");
    // From here on, the client's own InitHellos get nowhere.
    site.drop_only(&["udp dport 51820 @th,64,8 5"]);
    for is_down_for_long in [false, true] {
        let before = port(&site);
        daemon.stop();
        if is_down_for_long {
            wait_until("the client tries another port", || {
                !site.alice.can_ping("10.8.0.1") && port(&site) != before
            });
        }
        daemon = hub.start_pqwgd("wg0", site.hub_conf());
        site.alice.wait_for_ping("10.8.0.1");
        assert_eq!(hub_status(&site)["endpoint"], "192.0.2.100:51820");
    }

    daemon.stop();
    hub.run("ip address delete 192.0.2.100/24 dev eth0");
    let _daemon = hub.start_pqwgd("wg0", site.hub_conf());
    assert_eq!(peer_status(hub, &site.alice_keys)["reason"], "no_endpoint");
}
