//! Many suites on one port.

use std::thread;

use pqwg_core::Suite;
use pqwg_tests::{Bridge, Conf, Host, Keys, Pair, Pinger, wait_until};

use crate::inspect::{METRICS, drops, peer_status};

fn hub_conf<'a>(keys: impl IntoIterator<Item = &'a Keys>) -> Conf {
    let mut keys = keys.into_iter();
    let conf = Conf::new(keys.next().unwrap()).set("Address", "10.0.0.1/24, fd00::1/64");
    let conf = conf.set("ListenPort", 51820).set("Metrics", METRICS);
    keys.fold(conf, |conf, keys| conf.set("PrivateKey", &keys.private))
}

/// Client `number` is 192.0.2.NUMBER outside, and 10.0.0.NUMBER inside.
fn client_conf(number: usize, keys: &Keys, hub: &Keys) -> Conf {
    let conf = Conf::new(keys).set("Address", format!("10.0.0.{number}/24"));
    conf.peer(hub, "10.0.0.0/24").set("Endpoint", "192.0.2.1:51820")
}

fn attach(lan: &Bridge, name: &str, number: usize) -> Host {
    let host = Host::new(name);
    lan.attach(&host, "eth0", &format!("192.0.2.{number}/24"));
    host
}

#[test]
#[ignore = "needs root"]
fn a_capture_shows_the_papers_three_datagrams() {
    let pair = Pair::new("pqwg");
    let capture = pair.a.capture("eth0");
    let _daemons = pair.start();
    let packets = capture.udp(51820);
    let handshake = packets.iter().filter(|packet| packet.payload[0] != 4);
    let mut seen: Vec<_> = handshake.map(|it| (it.outgoing, it.payload.len())).collect();
    // A machine that stalls for a second repeats a message.
    seen.dedup();
    assert_eq!(seen, [(false, 1168), (true, 1176), (false, 60)]);
}

#[test]
#[ignore = "needs root"]
fn all_nine_pass_traffic_through_one_hub_at_once() {
    let lan = Bridge::new("lan");
    let hub = attach(&lan, "hub", 1);
    hub.forward();
    let generate = || Suite::ALL.iter().map(|suite| Keys::generate(suite.name())).collect();
    let (hub_keys, keys): (Vec<Keys>, Vec<Keys>) = (generate(), generate());
    let add = |conf: Conf, (keys, number): (_, usize)| conf.peer(keys, &format!("10.0.0.{number}"));
    let _hub = hub.start_pqwgd("wg0", keys.iter().zip(10..).fold(hub_conf(&hub_keys), add));

    let start = |(i, suite): (usize, &Suite)| {
        let host = attach(&lan, suite.name(), 10 + i);
        let daemon = host.start_pqwgd("wg0", client_conf(10 + i, &keys[i], &hub_keys[i]));
        (host, daemon)
    };
    let clients: Vec<_> = Suite::ALL.iter().enumerate().map(start).collect();
    thread::scope(|scope| {
        for (client, _) in &clients {
            scope.spawn(|| client.wait_for_ping("10.0.0.1"));
        }
    });

    // Each sends to the next, so every packet arrives in one suite and leaves in another.
    thread::scope(|scope| {
        for (i, (client, _)) in clients.iter().enumerate() {
            let next = (i + 1) % clients.len();
            let (server, address) = (&clients[next].0, format!("10.0.0.{}", 10 + next));
            scope.spawn(move || client.iperf3(server, &address, "-t 2 -b 4M --pacing-timer 20000"));
        }
    });
    for (keys, suite) in keys.iter().zip(Suite::ALL) {
        let status = peer_status(&hub, keys);
        let is_busy = |counter: &str| status[counter].as_u64() > Some(100_000);
        assert!(status["suite"] == suite.name() && status["connected"] == true, "{status}");
        assert!(is_busy("rx_bytes") && is_busy("tx_bytes"), "{status}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_is_upgraded_beside_an_undisturbed_one_and_cannot_go_back() {
    let lan = Bridge::new("lan");
    let [hub, bystander, mover] = [("hub", 1), ("bystander", 2), ("mover", 3)]
        .map(|(name, number)| attach(&lan, name, number));
    let [old_hub, bystander_keys, old] = ["wireguard"; 3].map(Keys::generate);
    let [new_hub, new] = ["l3-mlkem768"; 2].map(Keys::generate);

    let before = hub_conf([&old_hub]).peer(&bystander_keys, "10.0.0.2").peer(&old, "10.0.0.3");
    let _hub = hub.start_pqwgd("wg0", before);
    let _bystander = bystander.start_wireguard_go("wg0", client_conf(2, &bystander_keys, &old_hub));
    let classical = mover.start_pqwgd("wg0", client_conf(3, &old, &old_hub));
    mover.wait_for_ping("10.0.0.1");
    let pinger = Pinger::start(&bystander, "10.0.0.1");
    let handshake = peer_status(&hub, &bystander_keys)["last_handshake"].clone();

    let after = hub_conf([&old_hub, &new_hub]).peer(&bystander_keys, "10.0.0.2");
    hub.write_conf("wg0", after.peer(&new, "10.0.0.3"));
    hub.run("pqwgd reload wg0");
    assert!(!mover.can_ping("10.0.0.1"), "the classical session outlived its key");
    classical.stop();

    let classical = mover.start_pqwgd("wg0", client_conf(3, &old, &old_hub));
    assert!(!mover.can_ping("10.0.0.1"));
    wait_until("the old key is refused", || drops(&hub, "unknown_peer") > 0);
    classical.stop();

    let _upgraded = mover.start_pqwgd("wg0", client_conf(3, &new, &new_hub));
    mover.wait_for_ping("10.0.0.1");
    pinger.assert_no_loss();
    assert_eq!(peer_status(&hub, &bystander_keys)["last_handshake"], handshake);
}
