//! KillSwitch.

use std::net::UdpSocket;

use pqwg_tests::{Host, connect, wait_until};

use super::{FAR, World};

#[test]
#[ignore = "needs root"]
fn it_holds_through_a_crash_a_failed_start_and_a_restart() {
    let world = World::new();
    let before = world.client.snapshot();
    let conf = world.full_tunnel().set_interface("KillSwitch", "on");
    let daemon = world.start(&conf);
    world.client.wait_for_ping(FAR[0]);

    daemon.kill();
    assert_eq!(world.leaks(), 0);
    world.refuse(&conf.clone().set_interface("PostUp", "false"));
    assert_eq!(world.leaks(), 0);

    let capture = world.client.capture("eth0");
    let _ping = world.client.spawn(&format!("ping -nq -i 0.002 -c 20000 {}", FAR[0]));
    let daemon = world.start(&conf);
    assert_eq!(super::sent_far(&capture), 0);
    daemon.stop();
    world.client.assert_unchanged(&before);
    assert!(world.leaks() >= 2);
}

#[test]
#[ignore = "needs root"]
fn only_dhcp_and_neighbour_discovery_reach_the_local_network() {
    let world = World::new();
    let _daemon = world.start(&world.conf("10.0.0.1").set_interface("KillSwitch", "on"));
    world.client.run("ip neighbour flush all");
    let capture = world.router.capture("lan");
    world.client.enter(|| {
        for (from, to, passes) in [
            (68, "192.0.2.1:67", true),
            (546, "[2001:db8:1::1]:547", true),
            (69, "192.0.2.1:67", false),
            (68, "192.0.2.1:53", false),
            (68, "[2001:db8:1::1]:67", false),
            (0, "198.51.100.1:51820", false),
            (0, "127.0.0.1:9", true),
        ] {
            let sent = UdpSocket::bind(("::", from)).unwrap().send_to(b"plain", to);
            assert_eq!(sent.is_ok(), passes, "from port {from} to {to}");
        }
    });
    // To arrive, it needed a neighbour solicitation first.
    wait_until("DHCPv6 arrives", || !capture.udp(547).is_empty());
}

#[test]
#[ignore = "needs root"]
fn it_covers_forwarded_traffic() {
    let world = World::new();
    let guest = Host::new("guest");
    connect((&guest, "eth0", "172.16.0.2/24"), (&world.client, "guest", "172.16.0.1/24"));
    guest.run("ip route add default via 172.16.0.1");
    world.client.masquerade("!= guest");
    let daemon = world.start(&world.full_tunnel().set_interface("KillSwitch", "on"));
    guest.wait_for_ping(FAR[0]);

    daemon.kill();
    let capture = world.client.capture("eth0");
    assert!(!guest.can_ping(FAR[0]));
    assert_eq!(super::sent_far(&capture), 0);
}

#[test]
#[ignore = "needs root"]
fn a_flushed_ruleset_leaks_nothing_and_the_switch_returns() {
    let world = World::new();
    let mut daemon = world.start(&world.conf("10.0.0.1").set_interface("KillSwitch", "on"));
    daemon.signal(libc::SIGSTOP);
    world.client.run("nft flush ruleset");
    assert_eq!(world.leaks(), 0);
    daemon.signal(libc::SIGCONT);

    wait_until("the switch returns", || world.client.run("nft list tables").contains("killswitch"));
    daemon.kill();
    assert_eq!(world.leaks(), 0);
    // The manual's way out.
    world.client.run("nft delete table inet pqwgd.wg0.killswitch");
    assert_eq!(world.leaks(), 2);
}
