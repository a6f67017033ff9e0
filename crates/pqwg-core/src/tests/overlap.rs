//! Old and next keys that the owners give by hand.

use super::network::*;
use crate::{Change, ConfigError, DropCause, Event, PeerKeys, PrivateKey, Suite};

fn give_next(network: &mut Network, host: usize, peer: usize, next: &PrivateKey) {
    network.configure(host, peer, |config| config.next_key = Some(next.public_key().into()));
}

/// A second host with A's address in the tunnel.
fn add_double(network: &mut Network, key: PrivateKey) -> usize {
    let double = network.add_host(key);
    network.dial(double, B, |_| {});
    double
}

fn connects(network: &mut Network, host: usize) -> bool {
    let (before, hub) = (network.completed(host), network.link(host).config.key.fingerprint());
    network.act(host, |device, now, out| device.connect(hub, now, out));
    network.run(8.0);
    network.completed(host) > before
}

#[test]
fn suites_never_get_weaker() {
    let moves = |from: Suite| -> String {
        Suite::ALL.iter().map(|&to| if from.can_move_to(to) { 'x' } else { '.' }).collect()
    };
    let expected = [
        "x.xxxxxxx", // wireguard
        ".xx..x..x", // pqwg
        "..x..x..x", // pqwg-x25519
        "...xxxxxx", // l1-mlkem768
        "....xx.xx",
        ".....x..x",
        "......xxx", // l1-mlkem1024
        ".......xx",
        "........x",
    ];
    assert_eq!(Suite::ALL.iter().copied().map(moves).collect::<Vec<_>>(), expected);

    let mut network = Network::pair(Suite::L3MlKem768);
    let mut config = network.peer_config(A);
    config.next_key = Some(key(Suite::L2MlKem1024, 5).public_key().into());
    let outcome =
        network.act(B, |device, now, out| device.apply(Change::new().set_peer(config), now, out));
    assert_eq!(outcome, Err(ConfigError::WeakerNextKey(network.fingerprint(A))));
}

#[test]
fn a_hub_answers_on_four_keys_and_takes_no_fifth() {
    for suite in [Suite::WireGuard, Suite::L3MlKem768] {
        let mut network = Network::connected(suite);
        let old = [B, 5, 6].map(|number| key(suite, number));
        network.apply(
            B,
            Change::new().set_old_private_keys(old.clone()).set_private_key(key(suite, 7)),
        );
        assert_eq!(network.lost_while_talking(0.1), 0);

        for number in [7, B, 6] {
            let mut hub = network.link(A).config;
            hub.key = key(suite, number).public_key().into();
            network.apply(A, Change::new().retain_peers([]).set_peer(hub.clone()));
            assert!(network.reaches(A, B) && network.reaches(B, A));
            assert_eq!(network.link(B).own_key_in_use, Some(hub.key.fingerprint()));
        }
        let five = Change::new().set_old_private_keys(old.into_iter().chain([key(suite, 8)]));
        let outcome = network.act(B, |device, now, out| device.apply(five, now, out));
        assert_eq!(outcome, Err(ConfigError::TooManyKeys(suite)));
    }
}

#[test]
fn pairs_take_turns_and_a_turn_that_passes_is_no_failure() {
    for suite in [Suite::WireGuard, Suite::L3MlKem768] {
        let mut network = Network::pair(suite);
        network.rotate(A, &key(suite, 5));
        give_next(&mut network, A, B, &key(suite, 6));
        network.send(A, B, b"waits");
        network.run(4.1);
        assert_eq!(network.times(A, Kind::InitHello).len(), 4);
        assert_eq!(network.hosts[B].received, [b"waits"]);
        assert!(
            !network.hosts[A].events.iter().any(|it| matches!(it, Event::HandshakeFailed { .. }))
        );
    }
}

#[test]
fn the_first_session_of_a_next_key_ends_the_old_one_and_loses_nothing() {
    for (from, to) in [
        (Suite::WireGuard, Suite::WireGuard),
        (Suite::WireGuard, Suite::L3MlKem768),
        (Suite::Pqwg, Suite::L3MlKem768),
    ] {
        for stores_keys in [true, false] {
            let mut network = Network::connected(from);
            network.hosts[B].stores_keys = stores_keys;
            let (ours, hubs) = (key(to, 5), key(to, 6));
            network.rotate(B, &hubs);
            give_next(&mut network, B, A, &ours);
            assert!(connects(&mut network, A), "the old pair still works");
            let bytes = network.link(B).rx_bytes;

            network.rotate(A, &ours);
            network.dial(A, B, |hub| {
                (hub.next_key, hub.has_fixed_endpoint) = (Some(hubs.public_key().into()), true);
            });
            assert_eq!(network.lost_while_talking(0.2), 0);
            assert!(network.link(B).rx_bytes > bytes);
            assert_eq!(network.link(A).config.key, hubs.public_key().into());
            assert_eq!(network.link(B).config.key == ours.public_key().into(), stores_keys);

            if !stores_keys {
                give_next(&mut network, B, A, &ours);
            }
            let thief = add_double(&mut network, key(from, A));
            assert!(!connects(&mut network, thief) && network.reaches(B, A));
        }
    }
}

#[test]
fn a_handshake_of_the_old_pair_that_crosses_a_promotion_loses_nothing() {
    for suite in [Suite::WireGuard, Suite::L3MlKem768] {
        let mut network = Network::connected(suite);
        let (hubs, client, hub) = (key(suite, 6), network.fingerprint(A), network.fingerprint(B));
        let old =
            network.intercept(|it| it.act(A, |device, now, out| device.connect(hub, now, out)));
        give_next(&mut network, A, B, &hubs);
        network.rotate(B, &hubs);
        network.apply(B, Change::new().set_key_updates(true));
        network.act(B, |device, now, out| device.connect(client, now, out));
        network.run(0.015);
        old.iter().for_each(|datagram| network.deliver(datagram));
        assert_eq!(network.lost_while_talking(0.2), 0);
        assert_eq!(network.link(B).own_key_in_use, Some(hubs.public_key().fingerprint()));
    }
}

#[test]
fn a_stolen_old_key_cannot_lock_out_the_next() {
    let mut network = Network::connected(Suite::WireGuard);
    let next = key(Suite::WireGuard, 5);
    give_next(&mut network, B, A, &next);
    let thief = add_double(&mut network, key(Suite::WireGuard, A));
    network.hosts[thief].epoch += seconds(1e6);
    assert!(connects(&mut network, thief) && !connects(&mut network, A));
    assert!(network.drops(B, DropCause::StaleTimestamp) > 0);

    network.apply(A, Change::new().set_private_key(next));
    assert!(connects(&mut network, A) && !connects(&mut network, thief));
}

#[test]
fn taking_a_next_key_back_ends_its_sessions_and_lets_the_old_key_in() {
    let mut network = Network::connected(Suite::WireGuard);
    network.hosts[B].stores_keys = false;
    let next = key(Suite::WireGuard, 5);
    give_next(&mut network, B, A, &next);
    network.apply(A, Change::new().set_private_key(next.clone()));
    assert!(network.reaches(A, B));

    network.configure(B, A, |_| {});
    assert!(!network.reaches(A, B));
    give_next(&mut network, B, A, &next);
    network.apply(A, Change::new().set_private_key(key(Suite::WireGuard, A)));
    network.run(5.0);
    assert!(network.reaches(A, B));
}

#[test]
fn crossing_handshakes_that_each_promote_the_other_pair_away_lose_nothing() {
    let suite = Suite::L3MlKem768;
    let mut network = Network::pair(suite);
    for (host, peer) in [(A, B), (B, A)] {
        network.rotate(host, &key(suite, 5 + host));
        network.dial(host, peer, |it| it.next_key = Some(key(suite, 5 + peer).public_key().into()));
    }
    network.lose(|_| true);
    network.send(A, B, b"to B");
    network.send(B, A, b"to A");
    network.run(0.5);
    network.heal();
    network.run(1.0);
    assert_eq!([&network.hosts[A].received, &network.hosts[B].received], [&[b"to A"], &[b"to B"]]);
    assert_eq!(network.lost_while_talking(0.2), 0);
}

#[test]
fn a_key_that_replaces_a_stolen_one_starts_with_its_own_timestamps() {
    let mut network = Network::pair(Suite::WireGuard);
    let thief = add_double(&mut network, key(Suite::WireGuard, A));
    network.hosts[thief].epoch += seconds(1e6);
    assert!(connects(&mut network, thief));

    let (old, new) = (network.fingerprint(A), key(Suite::WireGuard, 5));
    network.apply(B, Change::new().set_peer_keys(old, PeerKeys::new(new.public_key())));
    network.apply(A, Change::new().set_private_key(new));
    assert!(connects(&mut network, A));
}

#[test]
fn forgetting_our_recorded_key_lets_a_peer_go_back_to_the_old_one() {
    let mut network = Network::connected(Suite::WireGuard);
    let (hubs, old) = (key(Suite::WireGuard, 5), network.link(A).config);
    network.apply(B, Change::new().set_key_updates(true));
    network.rotate(B, &hubs);
    let mut new = old.clone();
    new.key = hubs.public_key().into();
    network.apply(A, Change::new().retain_peers([]).set_peer(new));
    assert!(connects(&mut network, A));
    assert_eq!(network.link(B).config.own_key, Some(hubs.public_key().fingerprint()));

    network.apply(A, Change::new().retain_peers([]).set_peer(old));
    assert!(!connects(&mut network, A));
    network.configure(B, A, |client| client.own_key = None);
    assert!(connects(&mut network, A));
}
