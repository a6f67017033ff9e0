//! The real `wg` and `wg-quick`.

use pqwg_tests::{Conf, Host, Keys, Pair, Pinger, wait_until};

use crate::inspect::{peer_status, start_with_wg, wg_peer};

const NO_KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

/// What `wg` prints, in every form, with peers and prefixes in a fixed order.
fn view(host: &Host) -> Vec<String> {
    let text = host.run("wg show wg0 dump; wg showconf wg0; wg show all; wg show interfaces");
    let sorted_words = |line: &str| {
        let mut words: Vec<_> = line.split([' ', '\t', ',']).collect();
        words.sort_unstable();
        words.join(" ")
    };
    let mut lines: Vec<_> = text.lines().map(sorted_words).collect();
    lines.sort_unstable();
    lines
}

#[test]
#[ignore = "needs root"]
fn every_command_has_the_effect_that_it_has_on_wireguard_go() {
    let (ours, theirs) = (Host::new("pqwgd"), Host::new("wireguard-go"));
    let [own, next, x, y, z, shared] = ["wireguard"; 6].map(Keys::generate);
    let base = || Conf::new(&own).set("ListenPort", 51820);
    let _daemons = [start_with_wg(&ours, "wg0", base()), theirs.start_wireguard_go("wg0", base())];
    let full = base().set("FwMark", "0x10").peer(&x, "10.1.0.0/16, fd01::/64");
    let full = full.set("PresharedKey", &shared.private).set("Endpoint", "[2001:db8::7]:7");
    for host in [&ours, &theirs] {
        host.write("next.key", &next.private);
        host.write("shared.key", &shared.private);
        host.write("full", full.clone().peer(&y, "0.0.0.0/0").to_string());
        host.write("fewer", base().peer(&y, "10.2.0.0/16").peer(&z, "10.3.0.0/16").to_string());
        host.write("more", format!("[Peer]\nPublicKey = {}\nAllowedIPs = 10.4.0.4", x.public));
        host.write("keyless", "[Interface]\nListenPort = 7");
    }

    let (x, y, z) = (&x.public, &y.public, &z.public);
    for command in [
        format!("set wg0 peer {x} allowed-ips 10.0.0.77/24,fd00::1/48,::/0 peer {y}"),
        format!("set wg0 peer {y} allowed-ips 10.0.0.0/24,10.0.0.0/25 endpoint 192.0.2.7:7"),
        format!("set wg0 peer {y} preshared-key shared.key peer {z} remove"),
        format!("set wg0 peer {y} preshared-key /dev/null allowed-ips ''"),
        format!("set wg0 peer {x} remove peer {y} allowed-ips 10.9.0.0/16 peer {x}"),
        format!("set wg0 peer {x} allowed-ips 10.8.0.0/16 peer {y} allowed-ips 10.8.0.0/16"),
        format!("set wg0 peer {z} persistent-keepalive 65535"),
        format!("set wg0 peer {z} persistent-keepalive off"),
        format!("set wg0 peer {NO_KEY} allowed-ips 10.7.0.0/16"),
        "set wg0 listen-port 4 fwmark 0xffffffff private-key next.key".into(),
        "set wg0 fwmark off".into(),
        // Unlike wireguard-go, pqwgd keeps the endpoint of a peer that `setconf` names again.
        format!("set wg0 peer {y} remove"),
        "setconf wg0 full".into(),
        "addconf wg0 more".into(),
        "syncconf wg0 fewer".into(),
        "syncconf wg0 full".into(),
        "setconf wg0 fewer".into(),
        "set wg0 private-key /dev/null".into(),
        "addconf wg0 full".into(),
        "setconf wg0 keyless".into(),
    ] {
        for host in [&ours, &theirs] {
            host.run(&format!("wg {command}"));
        }
        let (ours, theirs) = (view(&ours), view(&theirs));
        let difference = ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs);
        assert!(ours == theirs, "after wg {command}: {difference:#?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_post_quantum_peer_goes_by_its_fingerprint_and_stays_post_quantum() {
    let pair = Pair::new("l3-mlkem768");
    let (_daemons, hub, peer) = (pair.start(), &pair.a, &pair.b_keys);
    let name = &peer.fingerprint;
    let shown = hub.run("wg show wg0");
    assert!(
        [name, "192.0.2.2:51820", "latest handshake", "received"].iter().all(|w| shown.contains(w))
    );
    let saved = hub.run("wg showconf wg0 | tee saved");
    assert!(saved.contains(&format!("PublicKey = {name}")) && !saved.contains("PrivateKey"));

    let pinger = Pinger::start(&pair.b, "10.0.0.1");
    let guest = Keys::generate("wireguard");
    hub.write("guest", format!("[Peer]\nPublicKey = {}\nAllowedIPs = 10.0.0.9", guest.public));
    for command in ["setconf", "syncconf"] {
        hub.run(&format!("wg addconf wg0 guest; wg set wg0 peer {name} persistent-keepalive 25"));
        assert_eq!(wg_peer(hub, "allowed-ips", &guest).unwrap(), "10.0.0.9/32");
        assert_eq!(wg_peer(hub, "persistent-keepalive", peer).unwrap(), "25");
        hub.run(&format!("wg {command} wg0 saved"));
        assert_eq!(hub.run("wg show wg0 peers").trim(), name);
        assert_eq!(peer_status(hub, peer)["suite"], "l3-mlkem768");
    }
    pinger.assert_no_loss();

    for removal in [format!("set wg0 peer {name} remove"), "setconf wg0 guest".into()] {
        hub.run(&format!("wg {removal}"));
        assert_eq!(wg_peer(hub, "peers", peer), None);
        hub.run("wg setconf wg0 saved");
        assert_eq!(peer_status(hub, peer)["suite"], "l3-mlkem768");
        hub.wait_for_ping("10.0.0.2");
    }
}

/// wg-quick prefers the kernel's WireGuard, so this hides it where there is one.
fn wg_quick(host: &Host, actions: &str) {
    host.run(&format!(
        "mountpoint -q /sys/module || mount -t tmpfs none /sys/module
         ip() {{ [[ $* != 'link add '*' type wireguard' ]] && command ip \"$@\"; }}
         export -f ip
         export WG_QUICK_USERSPACE_IMPLEMENTATION=pqwgd
         for action in {actions}; do wg-quick $action wg0; done"
    ));
}

#[test]
#[ignore = "needs root"]
fn wg_quick_brings_a_full_tunnel_up_and_down() {
    let pair = Pair::new("wireguard");
    let (_hub, client) = (pair.a.start_wireguard_go("wg0", pair.a_conf()), &pair.b);
    // The endpoint lies beyond the default route, so only marked datagrams can reach it.
    pair.a.run("for a in 198.51.100.1 203.0.113.1 2001:db8:7::1; do ip addr add $a dev lo; done");
    client.run("ip route add default via 192.0.2.1");
    // wg-quick never puts this back.
    client.sysctl("net.ipv4.conf.all.src_valid_mark", 1);
    let conf = pair.b_conf().set("AllowedIPs", "0.0.0.0/0, ::/0");
    let conf = conf.set("Endpoint", "198.51.100.1:51820").set_interface("SaveConfig", true);
    client.write("/etc/wireguard/wg0.conf", conf.to_string());
    let (before, guest) = (client.snapshot(), Keys::generate("wireguard"));

    wg_quick(client, "up");
    let capture = client.capture("eth0");
    for target in ["10.0.0.1", "203.0.113.1", "2001:db8:7::1"] {
        client.wait_for_ping(target);
    }
    assert!(
        capture.packets().iter().all(|packet| !packet.source.is_ipv4() || packet.is_udp(51820))
    );
    assert_eq!(client.run("wg show wg0 fwmark"), "0xca6c\n");
    assert_eq!(peer_status(client, &pair.a_keys)["connected"], true);
    client.run(&format!("wg set wg0 peer {} allowed-ips 10.0.0.9", guest.public));

    // `systemctl restart` leaves no time between the two.
    wg_quick(client, "down up");
    assert_eq!(wg_peer(client, "allowed-ips", &guest).unwrap(), "10.0.0.9/32");
    client.wait_for_ping("203.0.113.1");

    wg_quick(client, "down");
    wait_until("the daemon ends", || !client.exists("/var/run/wireguard/wg0.sock"));
    client.assert_unchanged(&before);
}
