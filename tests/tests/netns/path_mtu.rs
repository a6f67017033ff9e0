//! A path that drops large datagrams and fragments, and sends no ICMP.

use pqwg_tests::{Download, Host, Keys, TwoHubs, wait_until};

use crate::inspect::peer_status;

#[track_caller]
fn wait_for_mtu(host: &Host, peer: &Keys, target: &str, mtu: usize) {
    wait_until(&format!("{} finds the MTU {mtu}", host.name()), || {
        host.can_ping(&format!("-M dont -s 1392 {target}"));
        peer_status(host, peer)["path_mtu"] == mtu
    });
}

#[test]
#[ignore = "needs root"]
fn all_kinds_of_traffic_fit_in_both_versions_and_when_forwarded() {
    for (endpoint, limit) in [("192.0.2.1:51820", 1232), ("[2001:db8::1]:51820", 1216)] {
        let site = TwoHubs::new("l3-mlkem768");
        let (hub, alice, server) = (&site.hubs[0], &site.alice, &site.server);
        site.narrow_to(1300);
        let _hub = hub.start_pqwgd("wg0", site.hub_conf());
        let _alice = alice.start_pqwgd("wg0", site.alice_conf(endpoint));
        wait_for_mtu(alice, &site.hub_keys, "10.8.0.1", 1300);
        wait_for_mtu(hub, &site.alice_keys, "10.8.0.2", 1300);

        for (address, headers) in [("192.168.1.10", 40), ("fd01::10", 60)] {
            let download = Download::start(alice, server, address);
            download.assert_survives(|| {});
            // Less 12 bytes of timestamps.
            let mss = format!(" mss:{} ", limit - headers - 12);
            assert!(
                [alice, server]
                    .iter()
                    .all(|host| host.run("ss -Hti state established").contains(&mss))
            );
        }
        // Fragments are made, of fragments too, where a router would and where IPv6 has no other way.
        for target in ["-M dont -s 3000 10.8.0.2", "-M do -s 1232 fd08::2"] {
            server.wait_for_ping(target);
        }
        let refusal =
            |target| server.try_run(&format!("ping -c 1 -W 2 -M do -s 1300 {target}")).stdout;
        assert!(refusal("10.8.0.2").contains(&format!("(mtu = {limit})")));
        assert!(refusal("fd08::2").contains("Packet too big: mtu=1280"));
        for target in ["-s 3000 10.8.0.2", "-s 3000 fd08::2"] {
            server.wait_for_ping(target);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn each_direction_has_its_own_limit_which_follows_the_path() {
    let site = TwoHubs::new("pqwg");
    let (hub, alice) = (&site.hubs[0], &site.alice);
    let _hub = hub.start_pqwgd("wg0", site.hub_conf());
    let _alice = alice.start_pqwgd("wg0", site.alice_conf("192.0.2.1:51820"));
    // A router that would fragment does not hide its limit.
    site.router.run("ip route add 192.0.2.1 dev eth0 mtu lock 1377");
    wait_for_mtu(alice, &site.hub_keys, "10.8.0.1", 1377);
    wait_for_mtu(hub, &site.alice_keys, "10.8.0.2", 1480);
    site.router.run("ip route delete 192.0.2.1");
    wait_for_mtu(alice, &site.hub_keys, "10.8.0.1", 1480);
    assert!(peer_status(alice, &site.hub_keys)["packet_limit"].is_null());
}

#[test]
#[ignore = "needs root and wireguard-go"]
fn a_stock_peer_of_a_plain_file_gets_no_probe() {
    let site = TwoHubs::new("wireguard");
    let _hub = site.hubs[0].start_wireguard_go("wg0", site.hub_conf());
    let capture = site.alice.capture("eth0");
    let _alice = site.alice.start_pqwgd("wg0", site.alice_conf("192.0.2.1:51820"));
    site.alice.run("ping -c 3 -w 30 -s 1300 10.8.0.1");
    let sent = capture.udp(51820).into_iter().filter(|packet| packet.outgoing);
    let lengths: Vec<_> = sent.map(|packet| packet.payload.len()).collect();
    assert!(
        lengths.len() >= 4 && lengths.iter().all(|it| [32, 148, 1360].contains(it)),
        "{lengths:?}"
    );
}
