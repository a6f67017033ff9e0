//! The manual's own commands and files, and the limits of the packaged service.

mod hubs;
mod page;

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::thread;

use page::Page;
use pqwg_tests::{
    Bridge, Conf, Host, Keys, PATIENCE, Pinger, connect, wait_until, wireguard_go_path,
};

const GETTING_STARTED: &str = include_str!("../../../docs/getting-started.md");
const RECIPES: &str = include_str!("../../../docs/recipes.md");
const MIGRATION: &str = include_str!("../../../docs/migration.md");
const KEYS: &str = include_str!("../../../docs/keys.md");
const MAINTENANCE: &str = include_str!("../../../docs/maintenance.md");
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

    let shown = page.follow_through("pqwgd show");
    assert!(shown.contains("status: connected") && shown.contains("suite: l3-mlkem768"), "{shown}");

    page.follow_through("--qr");
    wait_for_status(&hub, "peers: 3, 2 connected, 1 still classical");
    let _app = phone.start_pqwgd("phone", hub.read("phone.conf"));
    // The hub has no endpoint for it, so this works only if it calls unprompted.
    hub.wait_for_ping("10.8.0.4");
    // The stock tools take the phone's file, as the apps do.
    phone.run("wg-quick strip ./phone.conf > stripped && wg syncconf phone stripped");

    page.follow_through("pqwgd reload");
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

/// Answers one request on port 80 of `address`, and returns its first line.
fn serve_once(host: &Host, address: &str, head: &'static str) -> thread::JoinHandle<String> {
    let listener = host.enter(|| TcpListener::bind((address, 80))).unwrap();
    thread::spawn(move || {
        let stream = listener.accept().unwrap().0;
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        write!(&stream, "HTTP/1.0 {head}\r\n\r\n").unwrap();
        request[0].clone()
    })
}

#[test]
#[ignore = "needs root, curl, dig and dnsmasq"]
fn captive_portal() {
    let (_internet, [hub, hotel]) = internet(["hub", "hotel"]);
    let alice = Host::new("alice");
    connect((&alice, "wlan0", "192.168.1.2/24"), (&hotel, "lan0", "192.168.1.1/24"));
    alice.run("ip route add default via 192.168.1.1");
    alice.write("/etc/hosts", "192.0.2.1 vpn.example.com\n");
    hub.run("ip address add 198.51.100.53/32 dev lo");
    hotel.run("ip address add 203.0.113.7/32 dev lo; ip address add 203.0.113.8/32 dev lo");
    hotel.masquerade("eth0");
    hotel.forward();
    let _name_server = hotel.spawn(
        "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts \
         --host-record=login.hotel.example,203.0.113.7",
    );
    wait_until("the name server listens", || !hotel.run("ss -Hlun 'sport = 53'").is_empty());
    let redirect = "302 Found\r\nLocation: http://login.hotel.example/";
    let _router = serve_once(&hotel, "192.168.1.1", redirect);
    let portal = serve_once(&hotel, "203.0.113.7", "200 OK");

    let mut tunnel = Page::new(section(RECIPES, "Full tunnel"), &[&hub, &alice]);
    tunnel.follow_through("--config alice.conf");
    let before = (alice.read("alice.conf"), alice.read("/etc/hosts"));
    // The guest's time is up.
    hotel.sysctl("net.ipv4.ip_forward", 0);
    assert!(!alice.can_ping("198.51.100.53"));

    let mut page = Page::new(section(RECIPES, "Captive portal"), &[&alice]);
    assert!(page.follow_through("curl").contains("Location: http://login.hotel.example/"));
    assert_eq!(page.follow_through("dig"), "203.0.113.7\n");
    page.follow_through("curl");
    assert!(portal.join().unwrap().starts_with("GET / "));
    assert!(!alice.can_ping("203.0.113.8"));
    assert!(!alice.try_run("echo >/dev/udp/192.168.1.1/53").success());

    hotel.sysctl("net.ipv4.ip_forward", 1);
    page.follow_through("ping");
    assert!(!alice.can_ping("203.0.113.7") && !alice.can_ping("192.168.1.1"));
    assert_eq!((alice.read("alice.conf"), alice.read("/etc/hosts")), before);
    page.finish();
    tunnel.finish();
}

#[test]
#[ignore = "needs root"]
fn a_contractor_reaches_one_server_for_a_week() {
    let (_internet, [hub, carol]) = internet(["hub", "carol"]);
    let office = Host::new("office");
    connect((&hub, "lan0", "192.168.1.1/24"), (&office, "eth0", "192.168.1.10/24"));
    office.run("ip address add 192.168.1.11/24 dev eth0");
    let mut page = Page::new(section(RECIPES, "A contractor"), &[&hub, &carol]);
    page.follow_through("ping");

    carol.run("sed -i 's|192.168.1.10/32|192.168.1.0/24|' carol.conf; pqwgd reload carol");
    assert!(carol.can_ping("192.168.1.10"));
    assert!(!["192.168.1.11", "192.168.1.1", "10.8.0.1"].iter().any(|it| carol.can_ping(it)));
    let list = "pqwgd peer list --config /etc/wireguard/wg0.conf --json";
    let hours = hub.run(&format!("{list} | jq '(.peers[0].expires - now) / 3600 | round'"));
    assert_eq!(hours, "168\n");
    page.finish();
    assert_eq!(hub.run("nft list ruleset"), "");
}

#[test]
#[ignore = "needs root"]
fn maintenance() {
    let (_internet, [hub, alice, spare]) = internet(["hub", "alice", "spare"]);
    hub.run(
        "pqwgd init /etc/wireguard/wg0.conf --address 10.8.0.1/24 --endpoint vpn.example.com
         pqwgd peer add --config /etc/wireguard/wg0.conf alice --output lost.conf
         pqwgd up wg0",
    );
    let start_alice = |file: &str| {
        alice.write("/etc/wireguard/alice.conf", hub.read(file));
        alice.run("pqwgd down alice; pqwgd up alice");
    };
    start_alice("lost.conf");
    alice.wait_for_ping("10.8.0.1");

    let mut page = Page::new(MAINTENANCE, &[&hub, &alice, &spare]);
    page.follow_through("peer disable");
    assert!(!alice.can_ping("10.8.0.1"));
    page.follow_through("--replace");
    start_alice("lost.conf");
    assert!(!alice.can_ping("10.8.0.1"));
    alice.run("pqwgd down alice; rm /etc/wireguard/alice.conf");
    page.follow_through("pqwgd join");
    alice.run("pqwgd up alice");
    hub.wait_for_ping("10.8.0.2");

    page.follow_through("tar -C /etc -cf");
    spare.run(&format!(
        "base64 -d >wireguard.tar <<< '{}'",
        hub.run("gzip <wireguard.tar | base64")
    ));
    spare.run("mv wireguard.tar wireguard.tar.gz; gunzip wireguard.tar.gz; pqwgd down wg0");
    hub.run("pqwgd down wg0");
    page.follow_through("tar -C /etc -xpf");
    alice.write("/etc/hosts", "192.0.2.3 vpn.example.com\n");
    alice.run("pqwgd down alice; rm /var/lib/pqwgd/alice.state; pqwgd up alice");
    page.follow_through("pqwgd restart");
    alice.wait_for_ping("10.8.0.1");

    hub.run("mount -t tmpfs tmpfs /dev/net; mknod -m 666 /dev/net/tun c 10 200");
    page.follow_through("setpriv");
    assert!(hub.run("pqwgd show wg0").contains("user pqwgd"));
    hub.run("pqwgd down wg0");
    alice.run("pqwgd down alice");
    page.finish();
}

/// A hub and two clients, all on wireguard-go under wg-quick.
fn stock_fleet() -> (Bridge, [Host; 3]) {
    let (bridge, [hub, alice, bob]) = internet(["hub", "alice", "bob"]);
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
    (bridge, [hub, alice, bob])
}

#[test]
#[ignore = "needs root"]
fn upgrade_from_a_running_wireguard_go() {
    let (_internet, [hub, alice, bob]) = stock_fleet();
    let mut page = Page::new(MIGRATION, &[&hub, &alice]);
    page.follow_through("ping");
    bob.wait_for_ping("10.8.0.1");
    let pingers = [&alice, &bob].map(|client| Pinger::start(client, "10.8.0.1"));
    page.follow_through("key rotate");
    wait_for_status(&hub, "peers: 2, 2 connected, 1 still classical");
    wait_for_status(&hub, "it answers no offer");
    wait_for_status(&alice, "suite: l3-mlkem768");
    let listed = page.follow_through("key list");
    assert_eq!(listed.matches("it answers no offer").count(), 1, "{listed}");
    assert!(page.follow_through("key retire").starts_with("Removed the wireguard key"));
    pingers.into_iter().for_each(Pinger::assert_no_loss);
    page.finish();
}

#[test]
#[ignore = "needs root"]
fn a_hubs_classical_key_is_rotated_under_stock_clients() {
    let (_internet, [hub, alice, bob]) = stock_fleet();
    hub.run("wg-quick down wg0; pqwgd up wg0");
    bob.wait_for_ping("10.8.0.1");
    let pinger = Pinger::start(&bob, "10.8.0.1");
    let mut page = Page::new(section(KEYS, "By hand"), &[&hub, &alice]);
    page.follow_through("ping");
    pinger.assert_no_loss();

    // The hub remembers who has moved.
    hub.run("pqwgd restart wg0");
    let listed = page.follow_through("key list");
    assert_eq!(listed.matches("by hand").count(), 1, "{listed}");
    assert!(hub.run("pqwgd key retire wg0").starts_with("Kept"));
    [&alice, &bob].into_iter().for_each(|client| client.wait_for_ping("10.8.0.1"));
    hub.run("pqwgd down wg0");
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
                PostDown = nft delete table ip mine\n\
                # As openresolv does.\nPostUp = cp /etc/resolv.conf /etc/resolv.conf.bak\n";
    alice.write("/etc/wireguard/wg0.conf", alice.read("alice.conf") + more);
    alice.run("chown -R 1000:1000 /etc/wireguard; chmod -R go= /etc/wireguard");
    let check = "setpriv --bounding-set -all pqwgd check --config /etc/wireguard/wg0.conf";
    assert!(alice.try_run(check).stderr.contains("even to root"));
    let before = alice.snapshot();

    let writable = unit_setting("ReadWritePaths").join(" ").replace(" -", " ");
    let capabilities =
        unit_setting("CapabilityBoundingSet").join(",").to_lowercase().replace("cap_", "+");
    let script = format!(
        "mkdir /var/lib/pqwgd
         for path in / /etc /var/lib; do mount -o remount,bind,ro $path; done
         for path in {writable} /var/lib/pqwgd; do
             mount --rbind $path $path; mount -o remount,bind,rw $path
         done
         exec setpriv --no-new-privs --bounding-set -all,{capabilities} pqwgd --config /etc/wireguard/wg0.conf"
    );
    let mut command = alice.command("unshare");
    let service = alice.start_until_ready(command.args(["--mount", "bash", "-ec", &script]));
    alice.wait_for_ping("10.8.0.1");
    assert_eq!(seen_by_name_server(&alice, &router).to_string(), "192.0.2.1");
    alice.run("pqwgd reload wg0 && wg set wg0 listen-port 444");
    alice.run("cd /etc; echo nameserver 127.0.0.1 >new; chmod 644 new; mv new resolv.conf");
    wait_until("it is fixed", || alice.read("/etc/resolv.conf").contains("198.51.100.53"));

    let log = service.stop().stderr;
    assert_eq!(
        log.matches("WARN").count(),
        log.matches("another program rewrote").count(),
        "{log}"
    );
    assert_eq!(alice.run("stat --format '%u %a' /etc/wireguard/wg0.conf"), "1000 600\n");
    assert!(alice.read("/etc/wireguard/wg0.conf").contains("ListenPort = 444"));
    assert!(alice.exists("/var/lib/pqwgd/wg0.state"));
    alice.assert_unchanged(&before);
}
