//! Failover between endpoints, and the way back.

use std::net::SocketAddr;

use super::network::*;
use crate::{Event, Failure, Path, PeerConfig, Probing, Protocol, Suite};

/// A second hub, with the key of B.
pub const C: usize = 2;
const ELSEWHERE: ([u8; 4], u16) = ([203, 0, 113, 9], 7);

/// A lists the first `listed` of B and C. Both hubs answer probes.
pub fn with_hubs(suite: Suite, listed: usize, edit: impl FnOnce(&mut PeerConfig)) -> Network {
    let mut network = hubs_not_yet_called(suite, listed, &[], edit);
    assert!(network.reaches(A, B));
    network
}

/// The same, but those in `stock` ignore probes.
pub fn hubs_not_yet_called(
    suite: Suite,
    listed: usize,
    stock: &[usize],
    edit: impl FnOnce(&mut PeerConfig),
) -> Network {
    let mut network = Network::pair(suite);
    network.add_host(key(suite, B));
    for hub in [B, C] {
        network.hosts[hub].is_stock = stock.contains(&hub);
        let probing = if stock.contains(&hub) { Probing::Off } else { Probing::Reciprocal };
        network.configure(hub, A, |client| client.probing = probing);
    }
    let endpoints = [B, C][..listed].iter().map(|&hub| vec![network.hosts[hub].address.into()]);
    let endpoints = endpoints.collect();
    network.configure(A, B, |hub| {
        hub.endpoints = endpoints;
        hub.probing = Probing::On;
        edit(hub);
    });
    network
}

impl Network {
    pub fn cut_off(&mut self, host: usize) {
        let address = self.hosts[host].address;
        self.lose(move |datagram| datagram.from == address || datagram.to == address);
    }

    pub fn send_as_hub(&mut self, hub: usize) {
        self.send_packet(hub, &ip_packet(inner_address(B), inner_address(A), b"down"));
    }

    pub fn upload_for(&mut self, duration: f64) {
        for _ in 0..(duration * 10.0) as usize {
            self.send(A, B, b"up");
            self.run(0.1);
        }
    }

    /// Uploads until `hub` gets a packet, and says how long that took.
    pub fn time_to_reach(&mut self, hub: usize) -> f64 {
        let (start, before) = (self.time, self.hosts[hub].received.len());
        while self.hosts[hub].received.len() == before && self.time < start + seconds(2000.0) {
            self.upload_for(0.1);
        }
        (self.time - start).as_secs_f64()
    }

    pub fn endpoint(&self) -> SocketAddr {
        self.status(A, B).config.endpoint.unwrap()
    }

    pub fn moves(&self) -> usize {
        let events = self.hosts[A].events.iter();
        events.filter(|event| matches!(event, Event::EndpointChanged { .. })).count()
    }
}

#[test]
fn traffic_moves_to_the_next_endpoint_and_back() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 2, |_| {});
        network.upload_for(20.0);
        network.cut_off(B);
        assert!(network.time_to_reach(C) < 3.0, "{suite}");
        network.upload_for(30.0);
        assert!(
            network.hosts[A].events.iter().any(|it| matches!(it, Event::FailbackFailed { .. }))
        );
        assert_eq!(network.status(A, B).failure, None);

        network.heal();
        let arrived = |it: &Network| it.hosts[B].received.len() + it.hosts[C].received.len();
        let before = arrived(&network);
        network.upload_for(17.0);
        assert_eq!(arrived(&network) - before, 170, "the way back loses nothing");
        assert_eq!((network.endpoint(), network.moves()), (network.hosts[B].address, 2));
    }
}

#[test]
fn an_endpoint_that_passes_only_handshakes_is_left_and_not_returned_to() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 2, |_| {});
        let hub = network.hosts[B].address;
        network.lose(move |it| it.bytes[0] == 4 && (it.to == hub || it.from == hub));
        assert!(network.time_to_reach(C) < 5.0, "{suite}");
        let before = network.hosts[C].received.len();
        network.upload_for(200.0);
        network.run(0.1);
        assert_eq!((network.hosts[C].received.len() - before, network.moves()), (2000, 1));

        network.run(1000.0);
        assert!(network.time_to_reach(C) < 2.0, "{suite}, from rest");
        network.heal();
        assert!(network.time_to_reach(B) < 21.0, "it has failed twice");
    }
}

#[test]
fn a_stream_that_only_comes_in_is_missed_when_it_stops() {
    for packets in 20..32 {
        let mut network = with_hubs(Suite::L3MlKem768, 2, |_| {});
        for _ in 0..packets {
            network.send_as_hub(B);
            network.run(0.1);
        }
        network.cut_off(B);
        network.run(3.0);
        assert_eq!(network.endpoint(), network.hosts[C].address);
    }
}

#[test]
fn a_path_that_works_only_toward_us_is_left() {
    for (passes_handshakes, steps) in [(false, 45), (true, 50)] {
        let mut network = with_hubs(Suite::L3MlKem768, 2, |_| {});
        let hub = network.hosts[B].address;
        network.lose(move |it| it.to == hub && (it.bytes[0] == 4 || !passes_handshakes));
        for _ in 0..steps {
            network.send_as_hub(B);
            network.upload_for(0.1);
        }
        assert!(!network.hosts[C].received.is_empty(), "{passes_handshakes}");
    }
}

#[test]
fn an_idle_link_leaves_an_endpoint_that_never_passed_more_than_handshakes() {
    let keepalive = |hub: &mut PeerConfig| hub.persistent_keepalive = Some(seconds(25.0));
    let mut network = hubs_not_yet_called(Suite::L3MlKem768, 2, &[], keepalive);
    let hub = network.hosts[B].address;
    network.lose(move |it| it.bytes[0] == 4 && (it.to == hub || it.from == hub));
    network.run(40.0);
    assert_eq!(network.endpoint(), network.hosts[C].address);
}

#[test]
fn trials_that_reach_the_hub_in_use_by_a_broken_way_cost_no_packet() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 1, |_| {});
        let working = network.hosts[B].address;
        let broken = second_address(working);
        network.lose(move |it| it.bytes[0] == 4 && it.from == broken);
        network.configure(A, B, |hub| {
            hub.endpoints = vec![vec![broken.into()], vec![working.into()]];
            hub.probing = Probing::On;
        });
        network.hosts[B].received.clear();
        network.upload_for(110.0);
        assert_eq!((network.hosts[B].received.len(), network.moves()), (1100, 0), "{suite}");
    }
}

#[test]
fn a_link_that_recovers_by_itself_calls_no_other_hub_and_reports_no_more() {
    for (suite, tenths) in
        KINDS.into_iter().flat_map(|it| (25..120).step_by(7).map(move |n| (it, n)))
    {
        let mut network = with_hubs(suite, 2, |_| {});
        let talk = |network: &mut Network, tenths| {
            for _ in 0..tenths {
                network.send(A, B, &[7; 1300]);
                network.run(0.1);
            }
        };
        network.lose(|_| true);
        talk(&mut network, tenths);
        network.cut_off(C);
        network.time_to_reach(B);
        talk(&mut network, 15);
        network.hosts[A].events.clear();
        network.log.clear();
        talk(&mut network, 200);
        let other = network.hosts[C].address;
        assert!(network.log.iter().all(|it| it.to != other), "{suite}, {tenths}");
        assert_eq!(network.hosts[A].events, [], "{suite}, {tenths}");
    }
}

#[test]
fn a_working_endpoint_may_miss_a_few_rekeys_but_not_all() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 2, |_| {});
        let hub = network.hosts[B].address;
        network.lose(move |it| it.kind() == Kind::InitHello && it.to == hub);
        network.hosts[A].events.clear();
        network.upload_for(135.0);
        assert_eq!(network.hosts[A].events, [], "{suite}");
        assert!(network.time_to_reach(C) < 15.0, "{suite}");
    }
}

#[test]
fn another_hub_that_is_set_by_hand_is_soon_called() {
    let cases = [(&[][..], false), (&[], true), (&[B, C], false), (&[B, C], true)];
    for (suite, (stock, has_late_packet)) in
        KINDS.into_iter().flat_map(|it| cases.map(|case| (it, case)))
    {
        let mut network = hubs_not_yet_called(suite, 1, stock, |_| {});
        network.upload_for(1.0);
        let address = network.hosts[C].address;
        if has_late_packet {
            network.send_as_hub(B);
        }
        network.configure(A, B, |hub| {
            (hub.endpoint, hub.endpoints) = (Some(address), vec![vec![address.into()]]);
            hub.probing = Probing::On;
        });
        // Only after a hub that answered probes is the next one probed before it is called.
        let limit = if stock.is_empty() { 1.5 } else { 0.3 };
        assert!(network.time_to_reach(C) < limit, "{suite}, {stock:?}, {has_late_packet}");
        network.upload_for(60.0);
        assert_eq!(network.endpoint(), address);
        assert!(network.hosts[C].received.len() >= 600, "{suite}");
    }
}

#[test]
fn a_stale_address_that_is_set_by_hand_gives_way_to_the_peers_next_packet() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 1, |_| {});
        network.upload_for(2.0);
        assert!(network.status(A, B).round_trip.is_some());
        let stale = SocketAddr::from(ELSEWHERE);
        network.configure(A, B, |hub| {
            (hub.endpoint, hub.endpoints) = (Some(stale), vec![vec![stale.into()]]);
            hub.probing = Probing::On;
        });
        assert_eq!(network.status(A, B).round_trip, None, "nobody has answered there");
        network.send_as_hub(B);
        network.run(0.05);
        network.hosts[B].received.clear();
        network.upload_for(60.0);
        assert_eq!(network.hosts[B].received.len(), 600, "{suite}");
        assert!(network.status(A, B).round_trip.is_some());
    }
}

#[test]
fn calls_in_vain_from_a_hub_that_we_left_are_no_failure() {
    let mut network = with_hubs(Suite::L3MlKem768, 2, |_| {});
    let hub = network.hosts[B].address;
    network.lose(move |it| it.to == hub);
    network.time_to_reach(C);
    network.send_as_hub(B);
    network.upload_for(25.0);
    let status = network.status(A, B);
    assert!(status.unconfirmed_call.is_some());
    assert_eq!((status.failure, status.unresponsive), (None, false));
}

#[test]
fn calls_in_vain_from_another_port_of_the_hub_in_use_are_a_failure() {
    let mut network = with_hubs(Suite::L3MlKem768, 2, |_| {});
    network.restart(B);
    network.hosts[B].address.set_port(7);
    let (moved, other) = (network.hosts[B].address, network.hosts[C].address);
    network.lose(move |it| it.to == moved || it.to == other);
    network.dial(B, A, |_| {});
    network.send_as_hub(B);
    network.run(25.0);
    assert_eq!(network.status(A, B).failure, Some(Failure::Unconfirmed));
}

#[test]
fn an_endpoint_that_keeps_failing_is_tried_ever_later() {
    let mut network = with_hubs(Suite::Pqwg, 2, |_| {});
    let mut away = || {
        network.cut_off(B);
        network.time_to_reach(C);
        network.heal();
        network.time_to_reach(B).round()
    };
    assert_eq!([away(), away(), away(), away()], [10.0, 20.0, 40.0, 80.0]);
    network.upload_for(301.0);
    network.cut_off(B);
    network.time_to_reach(C);
    network.heal();
    assert_eq!(network.time_to_reach(B).round(), 10.0, "it has been stable since");
}

#[test]
fn a_hub_that_we_left_does_not_win_us_back() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 2, |_| {});
        network.cut_off(B);
        network.time_to_reach(C);
        network.heal();
        network.time_to_reach(B);
        // Its data goes unanswered, so it calls, and then sends on its new session.
        let (before, calls) = (network.hosts[C].received.len(), network.completed(C));
        for _ in 0..400 {
            network.send_as_hub(C);
            network.upload_for(0.1);
        }
        assert!(network.completed(C) > calls);
        assert_eq!((network.moves(), network.hosts[C].received.len()), (2, before), "{suite}");
        assert_eq!(network.hosts[A].received.len(), 400);
    }
}

#[test]
fn a_floating_address_is_followed_though_its_old_holder_goes_on_answering() {
    for gap in [0.0, 0.5, 3.6] {
        let mut network = with_hubs(Suite::L3MlKem768, 1, |_| {});
        let floating = network.hosts[B].address;
        for (from, to) in [(B, C), (C, B), (B, C)] {
            network.hosts[from].address = ([203, 0, 113, from as u8], 7).into();
            network.send_as_hub(from);
            network.upload_for(gap);
            network.hosts[to].address = floating;
            assert!(network.time_to_reach(to) < 5.0);
            network.send_as_hub(from);
            network.upload_for(3.0);
            assert_eq!(network.endpoint(), floating);
        }
    }
}

#[test]
fn a_peer_that_has_really_moved_is_followed_at_once_and_seldom_looked_for() {
    let mut network = with_hubs(Suite::L3MlKem768, 1, |_| {});
    let configured = std::mem::replace(&mut network.hosts[B].address, ELSEWHERE.into());
    network.send_as_hub(B);
    network.run(0.05);
    assert!(network.time_to_reach(B) < 0.2);
    network.upload_for(600.0);
    let calls = network.log.iter().filter(|it| it.to == configured && it.kind() == Kind::InitHello);
    assert_eq!(calls.filter(|it| it.bytes[2] == 0).count(), 1 + 10);
}

#[test]
fn a_dead_address_gives_way_to_the_configured_one_without_probes_too() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 1, |hub| hub.probing = Probing::Off);
        let configured = std::mem::replace(&mut network.hosts[B].address, ELSEWHERE.into());
        network.send_as_hub(B);
        network.run(0.05);
        network.log.clear();
        network.upload_for(300.0);
        assert!(network.log.iter().all(|it| it.to != configured));
        network.hosts[B].address = configured;
        assert!(network.time_to_reach(B) < 21.0, "{suite}");
    }
}

#[test]
fn two_peers_that_prefer_different_paths_settle_on_one() {
    // Indexes into a host's two addresses, which A lists for B, and B for A.
    let lists: [[&[usize]; 2]; 3] = [[&[0], &[1]], [&[0, 1], &[1]], [&[0, 1], &[1, 0]]];
    for (suite, lists) in KINDS.into_iter().flat_map(|suite| lists.map(|it| (suite, it))) {
        for (head_start, pause) in [(0.0, 0.1), (0.005, 0.1), (0.5, 0.1), (0.0, 3.0), (0.5, 3.0)] {
            let mut network = Network::pair(suite);
            for (host, peer) in [(A, B), (B, A)] {
                let first = network.hosts[peer].address;
                let path = |&which: &usize| vec![[first, second_address(first)][which].into()];
                network.restart(host);
                network.configure(host, peer, |config| {
                    config.endpoints = lists[host].iter().map(path).collect();
                    config.probing = Probing::On;
                });
            }
            network.send(A, B, b"first");
            network.run(head_start);
            let talk = |network: &mut Network, duration: f64| {
                let rounds = (duration / pause) as usize;
                for _ in 0..rounds {
                    network.send(B, A, b"back");
                    network.send(A, B, b"there");
                    network.run(pause);
                }
                rounds
            };
            talk(&mut network, 15.0);
            network.hosts.iter_mut().for_each(|it| (it.events, it.received) = (vec![], vec![]));
            let sent = talk(&mut network, 400.0);

            let case = format!("{suite}, {lists:?}, {head_start}, {pause}");
            let statuses = [network.status(A, B), network.status(B, A)];
            assert_eq!(network.moves(), 0, "{case}");
            assert!(network.hosts.iter().all(|host| host.received.len() == sent), "{case}");
            assert!(
                statuses.iter().all(|it| it.path_mtu.is_some() && it.failure.is_none()),
                "{case}"
            );
        }
    }
}

#[test]
fn a_hub_that_restarts_on_another_port_at_once_is_found() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 1, |_| {});
        network.upload_for(1.05);
        network.restart(B);
        network.hosts[B].address.set_port(7);
        network.dial(B, A, |_| {});
        network.send_as_hub(B);
        assert!(network.time_to_reach(B) < 5.0, "{suite}");
    }
}

#[test]
fn a_slow_first_endpoint_is_not_left_at_a_rekey() {
    let mut network = with_hubs(Suite::L3MlKem768, 2, |_| {});
    network.delay = seconds(0.3);
    network.upload_for(500.0);
    let second = network.hosts[C].address;
    assert!(network.completed(B) > 3 && network.log.iter().all(|it| it.to != second));
}

#[test]
fn a_new_list_takes_over_once_it_answers() {
    let mut network = with_hubs(Suite::L3MlKem768, 1, |_| {});
    let path = Path::new(network.hosts[C].address);
    network.cut_off(C);
    network.configure(A, B, |hub| {
        hub.endpoints = vec![vec![], vec![path]];
        hub.probing = Probing::On;
    });
    assert!(network.time_to_reach(B) < 0.2);
    network.heal();
    assert!(network.time_to_reach(C) < 2.0);
}

#[test]
fn an_idle_link_falls_silent_even_away_from_its_first_endpoint() {
    for suite in KINDS {
        let mut network = with_hubs(suite, 2, |_| {});
        network.cut_off(B);
        network.time_to_reach(C);
        network.run(11.0);
        network.log.clear();
        network.run(1000.0);
        assert!(network.log.is_empty() && !network.has_timer(A) && !network.has_timer(C));
    }
}

#[test]
fn a_persistent_keepalive_finds_a_dead_endpoint_with_one_datagram_each_time() {
    let every = Some(seconds(25.0));
    let mut network = with_hubs(Suite::L3MlKem768, 2, |hub| hub.persistent_keepalive = every);
    network.run(5.0);
    network.log.clear();
    network.run(100.0);
    assert_eq!(network.log.len(), 2 * 4);
    network.cut_off(B);
    network.run(27.0);
    assert_eq!(network.endpoint(), network.hosts[C].address);
}

#[test]
fn a_plain_peer_is_sent_nothing_new() {
    let run = |edit: &dyn Fn(&mut PeerConfig)| {
        let mut network = Network::pair(Suite::WireGuard);
        network.dial(A, B, edit);
        network.send(A, B, &[7; 1400]);
        network.upload_for(200.0);
        network.cut_off(B);
        network.upload_for(100.0);
        network.log.iter().map(|it| (it.sent, it.to, it.bytes.len())).collect::<Vec<_>>()
    };
    let plain = |hub: &mut PeerConfig| {
        hub.endpoints = vec![vec![hub.endpoint.unwrap().into()]];
        hub.probing = Probing::Reciprocal;
    };
    assert!(run(&plain) == run(&|_| {}));
}

#[test]
fn a_connection_keeps_its_local_end_and_a_dialled_address_outlasts_a_change_of_routes() {
    let mut network = Network::pair(Suite::WireGuard);
    let (client, remote) = (network.fingerprint(A), network.hosts[A].address);
    let udp = Path::new(remote).via([192, 0, 2, 100].into(), 0);
    for (path, forgotten) in
        [(udp, Path::new(remote)), (udp.over(Protocol::Tcp), udp.over(Protocol::Tcp))]
    {
        network.act(B, |device, now, out| device.set_path(client, path, now, out));
        network.act(B, |device, now, out| device.network_changed(now, out));
        assert_eq!(network.status(B, A).path, Some(path));
        network.hosts[B].device.forget_local_addresses();
        assert_eq!(network.status(B, A).path, Some(forgotten));
    }
}
