//! Datagrams over TCP.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use pqwg_core::Suite;
use pqwg_tests::{Bridge, Conf, Download, Host, Keys, Pair, Pinger, Process, TwoHubs};
use pqwg_tests::{raise_descriptor_limit, wait_until};

use crate::inspect::peer_status;

const HUB: &str = "192.0.2.1:443";

fn start_hub(pair: &Pair) -> Process {
    pair.a.start_pqwgd("wg0", pair.a_conf().set_interface("ListenTCP", 443))
}

fn connections(host: &Host) -> usize {
    host.run("ss -Htn state established '( sport = 443 )'").lines().count()
}

#[test]
#[ignore = "needs root"]
fn every_suite_connects_in_either_version_and_again_after_a_restart() {
    let mut pair = Pair::new("wireguard");
    let capture = pair.a.capture("eth0");
    for (suite, endpoint) in Suite::ALL.iter().zip([HUB, "[2001:db8::1]:443"].iter().cycle()) {
        [pair.a_keys, pair.b_keys] = [suite.name(); 2].map(Keys::generate);
        let mut hub = start_hub(&pair);
        let client =
            pair.b.start_pqwgd("wg0", pair.b_conf().set("Endpoint", format!("tcp://{endpoint}")));
        pair.b.wait_for_ping("-s 1392 10.0.0.1");
        assert_eq!(peer_status(&pair.a, &pair.b_keys)["transport"], "tcp");
        if *suite == Suite::default() {
            assert!(pair.b.iperf3(&pair.a, "10.0.0.1", "-n 50M --bidir").bytes > 0);
            hub.kill();
            hub = start_hub(&pair);
            // The client has nothing to send, and comes back by itself.
            pair.a.wait_for_ping("10.0.0.2");
        }
        client.stop();
        hub.stop();
    }
    assert!(capture.udp(51820).is_empty());
}

#[test]
#[ignore = "needs root"]
fn a_client_dials_a_stopped_hub_more_often_than_it_makes_handshakes() {
    let pair = Pair::new(Suite::default().name());
    let hub = start_hub(&pair);
    let file = pair.b.write_conf("wg0", pair.b_conf().set("Endpoint", format!("tcp://{HUB}")));
    let client =
        pair.b.start_until_ready(pair.b.pqwgd().args(["-v", "debug", "--config"]).arg(file));
    pair.b.wait_for_ping("10.0.0.1");
    let dials = || {
        let counters = pair.b.run("nstat -asz TcpActiveOpens");
        let words = counters.split_whitespace().skip_while(|&word| word != "TcpActiveOpens");
        words.skip(1).map(|count| count.parse::<usize>().unwrap()).next().unwrap()
    };
    let before = dials();
    hub.kill();
    // All the retries of a handshake are fewer.
    wait_until("it has dialled 25 times", || dials() >= before + 25);
    // It answers no handshake, so no retry can end the dialling first.
    let deaf = pair.a.enter(|| TcpListener::bind(HUB)).unwrap();
    client.wait_for_log("takes connections again");
    drop(deaf);
    let _hub = start_hub(&pair);
    pair.a.wait_for_ping("10.0.0.2");
    assert_eq!(connections(&pair.a), 1);
}

#[test]
#[ignore = "needs root, udptunnel and wireguard-go"]
fn stock_peers_come_through_udptunnel_in_either_role() {
    let (bridge, [ours, relay, stock]) =
        (Bridge::new("switch"), ["ours", "relay", "stock"].map(Host::new));
    for (host, number) in [&ours, &relay, &stock].into_iter().zip(1..) {
        bridge.attach(host, "eth0", &format!("192.0.2.{number}/24"));
    }
    let [our_keys, stock_keys] = ["wireguard"; 2].map(Keys::generate);
    let our_conf = Conf::new(&our_keys).set("Address", "10.0.0.1/24").peer(&stock_keys, "10.0.0.3");
    let stock_conf = Conf::new(&stock_keys).set("Address", "10.0.0.3/24").set("ListenPort", 51820);
    let _stock = stock.start_wireguard_go("wg0", stock_conf.peer(&our_keys, "10.0.0.1"));

    // udptunnel sends from another port than it listens on, and WireGuard would answer to that one.
    relay.run(
        "nft 'add table ip relay; \
         add chain ip relay out { type filter hook output priority 0; }; \
         add rule ip relay out udp dport 51820 udp sport set 51820'",
    );

    let server = relay.spawn("udptunnel -s 443 192.0.2.3/51820");
    wait_until("udptunnel listens", || !relay.run("ss -Htln 'sport = 443'").is_empty());
    let client = ours.start_pqwgd("wg0", our_conf.clone().set("Endpoint", "tcp://192.0.2.2:443"));
    ours.wait_for_ping("-s 1392 10.0.0.3");
    client.stop();
    drop((server, _stock));

    let _hub = ours.start_pqwgd("wg0", our_conf.set_interface("ListenTCP", 443));
    let _relay = relay.spawn("udptunnel -c 192.0.2.1/443 192.0.2.3/51820");
    wait_until("udptunnel has connected", || connections(&ours) == 1);
    let stock_conf = Conf::new(&stock_keys).set("Address", "10.0.0.3/24").set("ListenPort", 51820);
    let _stock = stock.start_wireguard_go(
        "wg1",
        stock_conf.peer(&our_keys, "10.0.0.1").set("Endpoint", "192.0.2.2:51820"),
    );
    // No stream: udptunnel passes on one datagram for each read, and keeps any that came with it.
    stock.wait_for_ping("10.0.0.1");
    for size in (0..=1392).step_by(87) {
        assert!(stock.can_ping(&format!("-s {size} 10.0.0.1")), "{size} bytes");
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_tunnel_and_a_kill_switch_let_only_the_tunnels_connection_out() {
    let site = TwoHubs::new("l3-mlkem768");
    let (hub, alice) = (&site.hubs[0], &site.alice);
    let hub_conf =
        site.hub_conf().set_interface("ListenTCP", 443).set_interface("KillSwitch", "on");
    let _hub = hub.start_pqwgd("wg0", hub_conf);
    let conf = site.alice_conf("tcp://192.0.2.1:443").set("AllowedIPs", "0.0.0.0/0, ::/0");
    alice.sysctl("net.ipv4.conf.all.rp_filter", 1);
    let daemon = alice.start_pqwgd("wg0", conf.set_interface("KillSwitch", "on"));
    let download = Download::start(alice, &site.server, "192.168.1.10");
    assert!(alice.run("pqwgd show wg0").contains("user nobody, seccomp filter"));
    assert!(alice.run("ss -Htnp '( dport = 443 )'").contains("pqwgd-net"));
    download.assert_survives(|| _ = alice.run("wg set wg0 fwmark 77"));

    // A NAT that forgets the connection, and says nothing.
    let local = alice.run("ss -Htn state established '( dport = 443 )' | awk '{ print $3 }'");
    let port = local.trim().parse::<SocketAddr>().unwrap().port();
    download.assert_survives(|| {
        site.drop_only(&[&format!("tcp sport {port}"), &format!("tcp dport {port}")])
    });

    daemon.kill();
    assert!(!alice.try_run("timeout 1 bash -c ': < /dev/tcp/192.0.2.1/443'").success());
}

#[test]
#[ignore = "needs root"]
fn strangers_are_bounded_in_number_time_and_memory_and_shut_nobody_out() {
    raise_descriptor_limit();
    let pair = Pair::new("l3-mlkem768");
    let hub = start_hub(&pair);
    let before = hub.memory();
    let connect = |host: &Host| host.enter(|| TcpStream::connect(HUB)).unwrap();
    // Each leaves the longest frame unfinished.
    let stranger = |mut stream: TcpStream| {
        _ = stream.write_all(&[0xff; 65_000]);
        stream
    };
    let mut patient = connect(&pair.a);
    let strangers: Vec<_> =
        pair.b.enter(|| (0..1500).map(|_| stranger(TcpStream::connect(HUB).unwrap())).collect());
    wait_until("the oldest have made room", || connections(&pair.a) <= 512);
    assert!(hub.peak_memory() < before + (64 << 20));
    patient.set_nonblocking(true).unwrap();
    assert_eq!(
        patient.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock,
        "another site stays"
    );

    let _client = pair.b.start_pqwgd("wg0", pair.b_conf().set("Endpoint", format!("tcp://{HUB}")));
    let pinger = Pinger::start(&pair.b, "10.0.0.1");
    let mut browser = connect(&pair.b);
    browser.write_all(&[0, 1, 2]).unwrap();
    assert_eq!(browser.read(&mut [0]).unwrap_or(0), 0);
    wait_until("only the peer is left", || connections(&pair.a) == 1);
    pinger.assert_no_loss();
    drop(strangers);
}

#[test]
#[ignore = "needs root"]
fn a_stalled_peer_delays_no_other_and_goes_with_its_connection() {
    let (bridge, hosts) = (Bridge::new("switch"), ["hub", "stalled", "other"].map(Host::new));
    let keys = ["l1-mlkem768"; 3].map(Keys::generate);
    for (host, number) in hosts.iter().zip(1..) {
        bridge.attach(host, "eth0", &format!("192.0.2.{number}/24"));
    }
    let hub_conf = Conf::new(&keys[0]).set("Address", "10.0.0.1/24").peer(&keys[2], "10.0.0.3");
    let hub = hosts[0].start_pqwgd("wg0", hub_conf.clone().peer(&keys[1], "10.0.0.2"));
    let reload = |conf: Conf| {
        hosts[0].write_conf("wg0", conf.set_interface("ListenTCP", 443));
        hosts[0].run("pqwgd reload wg0");
    };
    reload(hub_conf.clone().peer(&keys[1], "10.0.0.2"));
    let [stalled, _other] = [1, 2].map(|n| {
        let conf = Conf::new(&keys[n]).set("Address", format!("10.0.0.{}/24", n + 1));
        let daemon = hosts[n].start_pqwgd(
            "wg0",
            conf.peer(&keys[0], "10.0.0.1").set("Endpoint", format!("tcp://{HUB}")),
        );
        hosts[n].wait_for_ping("10.0.0.1");
        daemon
    });
    let socket = hosts[0].enter(|| std::net::UdpSocket::bind("10.0.0.1:0")).unwrap();
    let before = hub.memory();
    stalled.while_stopped(|| {
        for _ in 0..200 {
            (0..200).for_each(|_| _ = socket.send_to(&[0; 1300], "10.0.0.2:9"));
            assert!(hosts[2].can_ping("-W 30 10.0.0.1"));
        }
        assert!(hub.memory() < before + (16 << 20));
    });
    hosts[1].wait_for_ping("10.0.0.1");
    reload(hub_conf);
    stalled.stop();
    wait_until("one connection is left", || connections(&hosts[0]) == 1);
}

#[test]
#[ignore = "needs root"]
fn an_invitation_gives_the_list_and_is_taken_up_over_tcp() {
    let site = TwoHubs::new("wireguard");
    let (hub, alice) = (&site.hubs[0], &site.alice);
    site.drop_only(&["meta l4proto udp"]);
    hub.run("pqwgd init wg0.conf --address 10.8.0.1/24 --endpoint 192.0.2.1,tcp://192.0.2.1:443");
    let _hub = hub.start_until_ready(hub.pqwgd().args(["--config", "wg0.conf"]));
    alice.write("token", hub.run("pqwgd peer invite --config wg0.conf alice"));
    alice.run("pqwgd join wg0.conf < token");
    assert!(alice.read("wg0.conf").contains("Endpoint = 192.0.2.1:51820, tcp://192.0.2.1:443\n"));
    let _alice = alice.start_until_ready(alice.pqwgd().args(["--config", "wg0.conf"]));
    alice.wait_for_ping("10.8.0.1");
    let phone = hub.run("pqwgd peer add --config wg0.conf phone --suite wireguard");
    assert!(phone.contains("Endpoint = 192.0.2.1:51820\n"), "stock WireGuard reads no list");
}
