//! The manual's own commands and files, and the limits of the packaged service.

mod page;

use std::net::{IpAddr, UdpSocket};

use page::Page;
use pqwg_tests::{
    Bridge, Conf, Host, Keys, PATIENCE, Ping, connect, wait_until, wireguard_go_path,
};

const GETTING_STARTED: &str = include_str!("../../../docs/getting-started.md");
const RECIPES: &str = include_str!("../../../docs/recipes.md");
const MIGRATION: &str = include_str!("../../../docs/migration.md");
const UNIT: &str = include_str!("../../../packaging/pqwgd@.service");

/// Hosts at 192.0.2.1 and up. The first has the public names that the manual uses.
fn internet<const N: usize>(names: [&str; N]) -> (Bridge, [Host; N]) {
    let (bridge, hosts) = (Bridge::new("internet"), names.map(Host::new));
    for (host, number) in hosts.iter().zip(1..) {
        bridge.attach(host, "eth0", &format!("192.0.2.{number}/24"));
        host.write(
            "/etc/hosts",
            "127.0.0.1 localhost\n192.0.2.1 vpn.example.com east.example.com\n",
        );
        host.sysctl("net.ipv4.ip_forward", 0);
    }
    (bridge, hosts)
}

/// The text from `heading` to the next heading of that level.
fn section(page: &'static str, heading: &str) -> &'static str {
    page.split("\n## ")
        .find(|section| section.starts_with(heading))
        .expect("the page has this section")
}

fn wait_for_status(host: &Host, text: &str) {
    wait_until(&format!("pqwgd show prints {text:?}"), || host.run("pqwgd show").contains(text));
}

#[test]
#[ignore = "needs root"]
fn getting_started() {
    let (_internet, [hub, alice, bob, phone]) = internet(["hub", "alice", "bob", "phone"]);
    let mut page = Page::new(GETTING_STARTED, &[&hub, &alice, &bob]);

    page.follow_through("--config alice.conf");
    // The hub has no endpoint for her, so this works only if she calls unprompted.
    hub.wait_for_ping("10.8.0.2");
    let shown = page.follow_through("pqwgd show");
    assert!(shown.contains("status: connected") && shown.contains("suite: l3-mlkem768"), "{shown}");

    page.follow_through("--qr");
    wait_for_status(&hub, "peers: 3, 2 connected, 1 still classical");
    let _app = phone.start_pqwgd("phone", hub.read("phone.conf"));
    phone.wait_for_ping("10.8.0.1");
    // The stock tools take the phone's file, as the apps do.
    phone.run("wg-quick strip ./phone.conf > stripped && wg syncconf phone stripped");

    page.follow_through("forwarding=1");
    alice.wait_for_ping("10.8.0.3");
    page.follow_through("peer remove");
    wait_for_status(&hub, "peers: 2, 2 connected, 0 classical");
    assert!(!phone.can_ping("10.8.0.1"));
    page.finish();
}

#[test]
#[ignore = "needs root"]
fn site_to_site() {
    let (_internet, [east, west]) = internet(["east", "west"]);
    let desks = [(&east, 1), (&west, 2)].map(|(gateway, site)| {
        let desk = Host::new("desk");
        let [near, far] = [1, 10].map(|host| format!("192.168.{site}.{host}/24"));
        connect((gateway, "lan0", &near), (&desk, "eth0", &far));
        desk.run(&format!("ip route add default via 192.168.{site}.1"));
        desk
    });
    let mut page = Page::new(section(RECIPES, "Site to site"), &[&east, &west]);
    page.follow_through("ping");
    desks[0].wait_for_ping("192.168.2.10");
    assert!(desks[1].iperf3(&desks[0], "192.168.1.10", "-n 2M").bytes > 0);
    page.finish();
}

/// The source of a datagram that `client` sends to the name server in its resolv.conf.
fn seen_by_name_server(client: &Host, server: &Host) -> IpAddr {
    let socket = server.enter(|| UdpSocket::bind("198.51.100.53:53")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    client.run("echo > /dev/udp/$(sed -n 's/^nameserver //p' /etc/resolv.conf | head -1)/53");
    socket.recv_from(&mut [0; 16]).unwrap().1.ip()
}

/// A hub and a client whose default router is also a distant name server.
fn hub_client_and_router() -> (Bridge, [Host; 3]) {
    let (bridge, [hub, alice, router]) = internet(["hub", "alice", "router"]);
    router.run("ip address add 198.51.100.53/32 dev lo");
    for host in [&hub, &alice] {
        host.run("ip route add default via 192.0.2.3");
    }
    (bridge, [hub, alice, router])
}

#[test]
#[ignore = "needs root"]
fn full_tunnel_with_dns_and_kill_switch() {
    let (_internet, [hub, alice, router]) = hub_client_and_router();
    let before = alice.snapshot();
    let mut page = Page::new(section(RECIPES, "Full tunnel"), &[&hub, &alice]);
    page.follow_through("ping");
    assert_eq!(seen_by_name_server(&alice, &router).to_string(), "192.0.2.1");

    page.daemon(&alice).kill();
    assert!(!alice.can_ping("198.51.100.53") && !alice.can_ping("192.0.2.3"));
    alice.start_until_ready(alice.pqwgd().args(["--config", "alice.conf"])).stop();
    alice.wait_for_ping("198.51.100.53");
    alice.assert_unchanged(&before);
    page.finish();
    assert_eq!(hub.run("nft list ruleset"), "");
}

#[test]
#[ignore = "needs root"]
fn upgrade_from_a_running_wireguard_go() {
    let (_internet, [hub, alice, bob]) = internet(["hub", "alice", "bob"]);
    let hub_keys = Keys::generate("wireguard");
    let mut hub_conf =
        Conf::new(&hub_keys).set("Address", "10.8.0.1/24").set("ListenPort", 51820).to_string();
    for (client, name, address) in [(&alice, "Alice", "10.8.0.2"), (&bob, "Bob", "10.8.0.3")] {
        let keys = Keys::generate("wireguard");
        hub_conf +=
            &format!("\n[Peer]\n# {name}\nPublicKey = {}\nAllowedIPs = {address}\n", keys.public);
        let conf = Conf::new(&keys).set("Address", address).peer(&hub_keys, "10.8.0.0/24");
        client
            .write("/etc/wireguard/wg0.conf", conf.set("Endpoint", "192.0.2.1:51820").to_string());
    }
    hub.write("/etc/wireguard/wg0.conf", hub_conf);
    // Where the kernel has WireGuard, wg-quick prefers that, and the page holds just the same.
    let program = wireguard_go_path();
    for host in [&hub, &alice, &bob] {
        host.run(&format!(
            "WG_QUICK_USERSPACE_IMPLEMENTATION={} wg-quick up wg0",
            program.display()
        ));
    }
    alice.wait_for_ping("10.8.0.1");
    bob.wait_for_ping("10.8.0.1");

    let mut page = Page::new(MIGRATION, &[&hub, &alice]);
    page.follow_through("wg-quick down");
    bob.wait_for_ping("10.8.0.1");
    let mut pings = bob.spawn("ping -n -i 0.02 -w 120 10.8.0.1");
    let shown = page.follow_through("pqwgd show");
    assert!(shown.contains("peers: 2, 2 connected, 1 still classical"), "{shown}");
    assert!(shown.contains("name: alice\n  suite: l3-mlkem768\n  status: connected"), "{shown}");

    pings.signal(libc::SIGINT);
    let Ping { sent, received } = Ping::parse(&pings.finish().stdout);
    // The last one may have been under way.
    assert!(received > 0 && sent - received <= 1, "Bob got {received} of {sent}");
    page.finish();
}

fn unit_setting(name: &str) -> Vec<&'static str> {
    let value = UNIT.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.expect("the unit has this setting").split(' ').collect()
}

/// No service manager runs here, so this imposes the unit's capabilities and writable paths itself.
#[test]
#[ignore = "needs root"]
fn the_service_limits_leave_room_for_routes_dns_hooks_and_state() {
    let (_internet, [hub, alice, router]) = hub_client_and_router();
    let mut page = Page::new(section(RECIPES, "Full tunnel"), &[&hub, &alice]);
    page.follow_through("KillSwitch");
    let more = "[Interface]\nSaveConfig = true\nListenPort = 443\nPostUp = nft add table ip mine\n\
                PostDown = nft delete table ip mine\n";
    alice.write("/etc/wireguard/wg0.conf", alice.read("alice.conf") + more);
    let before = alice.snapshot();

    let writable = unit_setting("ReadWritePaths").join(" ").replace(" -", " ");
    let capabilities =
        unit_setting("CapabilityBoundingSet").join(",").to_lowercase().replace("cap_", "+");
    let script = format!(
        "mkdir /var/lib/pqwgd
         for path in {writable} /var/lib/pqwgd; do mount --rbind $path $path; done
         for path in / /etc /var/lib; do mount -o remount,bind,ro $path; done
         exec setpriv --no-new-privs --bounding-set -all,{capabilities} pqwgd --config /etc/wireguard/wg0.conf"
    );
    let mut command = alice.command("unshare");
    let service = alice.start_until_ready(command.args(["--mount", "bash", "-ec", &script]));
    alice.wait_for_ping("10.8.0.1");
    assert_eq!(seen_by_name_server(&alice, &router).to_string(), "192.0.2.1");
    alice.run("pqwgd reload wg0 && wg set wg0 listen-port 444");

    let log = service.stop().stderr;
    assert!(!log.contains("WARN"), "{log}");
    assert!(alice.read("/etc/wireguard/wg0.conf").contains("ListenPort = 444"));
    assert!(alice.exists("/var/lib/pqwgd/wg0.state"));
    alice.assert_unchanged(&before);
}
