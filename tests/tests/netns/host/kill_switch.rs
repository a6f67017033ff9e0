//! KillSwitch.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use pqwg_tests::{Host, PATIENCE, connect, wait_until};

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

/// What TunnelVision and TunnelCrack's LocalNet have a DHCP client do.
#[test]
#[ignore = "needs root"]
fn routes_and_subnets_that_the_local_network_claims_leak_only_without_it() {
    let [v4, v6] = FAR;
    for claim in [
        format!("ip route add {v4} via 192.0.2.1; ip route add {v6} via 2001:db8:1::1"),
        "ip address add 203.0.113.2/24 dev eth0; ip address add 2001:db8:f::2/64 dev eth0 nodad"
            .into(),
    ] {
        let world = World::new();
        let _daemon = world.start(&world.full_tunnel());
        world.client.run(&claim);
        world.router.run("ip route add 203.0.113.2 dev lan; ip route add 2001:db8:f::2 dev lan; ip address add 2001:db8:f::1 dev lan nodad");
        FAR.iter().for_each(|address| world.client.wait_for_ping(address));
        assert_eq!(world.leaks(), 2, "{claim}");
        world.reload(&world.full_tunnel().set_interface("KillSwitch", "on"));
        assert_eq!(world.leaks(), 0, "{claim}");
    }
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

#[test]
#[ignore = "needs root"]
fn a_saved_ruleset_loads_again_and_does_not_outdate_the_switch() {
    let world = World::new();
    let conf =
        world.full_tunnel().set_interface("KillSwitch", "on").set_interface("Gateway", "nat");
    let daemon = world.start(&conf.clone().set_interface("KillSwitchAllow", "lan, 203.0.113.1"));
    world.client.run("nft add table inet mine; { echo flush ruleset; nft list ruleset; } >saved");
    // The same number of rules, for another address.
    world.reload(&conf.set_interface("KillSwitchAllow", "lan, 203.0.113.2"));
    let reloaded = world.client.run("nft list table inet pqwgd.wg0.killswitch");

    world.client.run("nft -f saved; nft list table inet mine");
    wait_until("the switch is today's", || {
        world.client.run("nft list table inet pqwgd.wg0.killswitch") == reloaded
    });
    world.client.wait_for_ping(FAR[0]);
    daemon.stop();
    assert_eq!(world.client.run("nft list tables"), "table inet mine\n");
}

/// Whether the firewall lets a datagram out.
fn can_send(host: &Host, address: &str, port: u16) -> bool {
    host.enter(|| UdpSocket::bind("[::]:0").unwrap().send_to(b"plain", (address, port)).is_ok())
}

#[test]
#[ignore = "needs root"]
fn allowed_prefixes_go_around_a_full_tunnel_but_not_for_dns() {
    let world = World::new();
    let before = world.client.snapshot();
    let closed = world.full_tunnel().set_interface("KillSwitch", "on");
    let open = (closed.clone())
        .set_interface("KillSwitchAllow", "203.0.113.0/24, 2001:db8:f::/48, 10.0.0.0/8");
    let daemon = world.start(&open);
    assert_eq!(world.leaks(), 2);
    FAR.iter().for_each(|address| world.client.wait_for_ping(address));
    assert_eq!(world.link_to("203.0.114.1"), "wg0");
    for address in FAR {
        assert!(!can_send(&world.client, address, 53) && !can_send(&world.client, address, 853));
    }
    world.reload(&closed);
    assert_eq!(world.leaks(), 0);

    world.reload(&open);
    daemon.kill();
    assert_eq!(world.leaks(), 2);
    assert!(can_send(&world.client, "10.1.0.1", 9) && !can_send(&world.client, "10.0.0.1", 9));
    world.start(&open).stop();
    world.client.assert_unchanged(&before);
}

#[test]
#[ignore = "needs root"]
fn lan_keeps_a_session_from_the_local_network_and_follows_a_move() {
    let world = World::new();
    let (client, desk) = (&world.client, Host::new("desk"));
    client.sysctl("net.ipv4.conf.all.rp_filter", 1);
    connect(
        (client, "lan0", "192.168.1.2/24 fd01::2/64"),
        (&desk, "eth0", "192.168.1.9/24 fd01::9/64"),
    );
    let listener = client.enter(|| TcpListener::bind("192.168.1.2:22")).unwrap();
    let mut session = desk.enter(|| TcpStream::connect("192.168.1.2:22")).unwrap();
    session.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut shell = listener.accept().unwrap().0;

    let conf = (world.full_tunnel().set_interface("KillSwitch", "on"))
        .set_interface("KillSwitchAllow", "lan");
    let _daemon = world.start(&conf);
    shell.write_all(b"$").unwrap();
    session.read_exact(&mut [0]).unwrap();
    client.wait_for_ping("fd01::9");
    assert!(!can_send(client, "192.168.1.9", 53));
    // Attached, but not private.
    assert!(!can_send(client, "192.0.2.1", 9));

    desk.run("ip address add 172.16.0.9/24 dev eth0");
    client.run(
        "ip -4 address flush dev lan0; ip address add 172.16.0.2/24 dev lan0
         ip route add 192.168.1.0/24 via 172.16.0.9",
    );
    client.wait_for_ping("172.16.0.9");
    wait_until("the old network is closed", || !can_send(client, "192.168.1.9", 9));
}
