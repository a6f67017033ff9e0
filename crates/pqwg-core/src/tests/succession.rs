//! Handing over keys, with real cryptography and timers. `control/tests/model` has all the orders.

use super::network::*;
use crate::{Change, DropCause, Event, KeyChange, PeerConfig, PresharedKey, Refusal, Suite};

#[track_caller]
fn assert_moved(network: &Network, suite: Suite, [a, b]: [usize; 2]) {
    for (host, own, theirs) in [(A, a, b), (B, b, a)] {
        let link = network.link(host);
        assert_eq!(link.config.key, key(suite, theirs).public_key().into());
        assert_eq!(link.config.own_key, Some(key(suite, own).public_key().fingerprint()));
        assert_eq!((link.config.next_key, link.key_change), (None, None));
    }
}

#[test]
fn a_hub_moves_its_client_to_any_stronger_suite_and_no_packet_is_lost() {
    for &from in Suite::ALL {
        for &to in Suite::ALL.iter().filter(|to| from.can_move_to(**to) && !to.uses_mceliece()) {
            let mut network = Network::with_key_updates(from);
            network.rotate(B, &key(to, 5));
            assert_eq!(network.lost_while_talking(0.15), 0, "{from} to {to}");
            assert_moved(&network, to, [A, 5]);
        }
    }
}

#[test]
fn a_client_rotates_an_idle_link_which_is_then_silent_again() {
    let mut network = Network::with_key_updates(Suite::L3MlKem768);
    network.run(600.0);
    network.rotate(A, &key(Suite::L3MlKem768, 5));
    network.run(30.0);
    assert_moved(&network, Suite::L3MlKem768, [5, B]);
    network.log.clear();
    network.run(600.0);
    assert!(network.log.is_empty() && !network.has_timer(A) && !network.has_timer(B));
}

#[test]
fn the_preshared_key_is_kept_and_a_slow_lossy_link_gets_there() {
    let (mut network, psk) =
        (Network::with_key_updates(Suite::WireGuard), Some(PresharedKey::from_bytes([1; 32])));
    network.dial(A, B, |hub| (hub.preshared_key, hub.has_fixed_endpoint) = (psk.clone(), true));
    network.configure(B, A, |client| client.preshared_key = psk.clone());
    network.delay = seconds(0.9);
    let mut dice = pqwg_tests::protocol::dice::Dice(1);
    network.lose(move |_| dice.percent(20));
    network.rotate(B, &key(Suite::L3MlKem1024, 5));
    network.run(60.0);
    assert_moved(&network, Suite::L3MlKem1024, [A, 5]);
    assert_eq!(network.link(A).config.preshared_key, psk);
}

#[test]
fn nothing_goes_on_before_it_is_stored_and_a_failed_write_is_tried_again_at_the_next_rekey() {
    for host in [A, B] {
        let mut network = Network::with_key_updates(Suite::WireGuard);
        network.hosts[host].stores_keys = false;
        network.rotate(B, &key(Suite::WireGuard, 5));
        network.run(5.0);
        assert_eq!(network.link(A).config.key.fingerprint(), network.fingerprint(B));

        let peer = network.fingerprint(1 - host);
        network.act(host, |device, now, out| {
            assert_eq!(device.key_updates(now, out).len(), 1);
            device.refuse_key_update(peer, Refusal::NotStored, now, out);
        });
        network.run(0.5);
        assert_eq!(network.link(host).key_change, Some(KeyChange::Declined(Refusal::NotStored)));
        assert_eq!(network.link(1 - host).key_change, Some(KeyChange::Refused(Refusal::NotStored)));

        network.hosts[host].stores_keys = true;
        assert!((0..125).all(|_| network.reaches(A, B)));
        assert_moved(&network, Suite::WireGuard, [A, 5]);
    }
}

#[test]
fn a_hub_makes_no_key_for_a_client_and_both_say_so() {
    let mut network = Network::with_key_updates(Suite::WireGuard);
    network.rotate(A, &key(Suite::L3MlKem768, 5));
    network.run(100.0);
    assert_eq!(network.link(A).key_change, Some(KeyChange::Refused(Refusal::NoKey)));
    assert_eq!(network.link(B).key_change, Some(KeyChange::Declined(Refusal::NoKey)));
    assert_eq!(network.hosts[B].device.private_keys().len(), 1);
    let is_refusal = |event: &&Event| matches!(event, Event::KeyChangeRefused { .. });
    assert_eq!(network.hosts[A].events.iter().filter(is_refusal).count(), 1);
    assert_eq!(network.times(A, Kind::Data).len(), 2, "one offer, in two parts");
}

#[test]
fn a_key_in_a_stronger_suite_is_offered_only_on_purpose() {
    let mut network = Network::with_key_updates(Suite::WireGuard);
    network.apply(B, Change::new().set_private_key(key(Suite::L3MlKem768, 5)));
    network.run(20.0);
    assert!(network.log.is_empty());
}

#[test]
fn a_peer_that_turns_updates_on_follows_at_once() {
    let mut network = Network::with_key_updates(Suite::WireGuard);
    network.apply(A, Change::new().set_key_updates(false));
    network.rotate(B, &key(Suite::L3MlKem768, 5));
    network.run(20.0);
    assert_eq!(network.link(B).key_change, Some(KeyChange::Refused(Refusal::KeyUpdatesOff)));
    network.apply(A, Change::new().set_key_updates(true));
    network.run(1.0);
    assert_moved(&network, Suite::L3MlKem768, [A, 5]);
}

#[test]
fn offers_to_a_peer_that_ignores_them_back_off_to_hourly() {
    let mut network = Network::connected(Suite::WireGuard);
    // The 42 bytes of an offer are padded to 48.
    let is_offer =
        |datagram: &Datagram| datagram.kind() == Kind::Data && datagram.bytes.len() == 80;
    network.lose(is_offer);
    network.dial(A, B, |hub| hub.persistent_keepalive = Some(seconds(25.0)));
    network.apply(B, Change::new().set_key_updates(true));
    network.rotate(B, &key(Suite::WireGuard, 5));
    network.run(6.0 * 3600.0);
    let offers = network.log.iter().filter(|it| is_offer(it));
    let late = offers.clone().filter(|it| it.sent > seconds(2.0 * 3600.0));
    assert!((3..=4).contains(&late.count()) && offers.count() < 20);
    assert_eq!(network.link(B).key_change, Some(KeyChange::Unanswered));
    network.heal();
    assert!(network.reaches(B, A));
}

#[test]
fn an_offline_peer_follows_when_it_returns_and_its_old_keys_are_then_refused() {
    let mut network = Network::with_key_updates(Suite::WireGuard);
    network.lose(|_| true);
    network.rotate(B, &key(Suite::WireGuard, 5));
    network.run(3600.0);
    network.heal();
    assert!(network.reaches(A, B));
    assert_moved(&network, Suite::WireGuard, [A, 5]);

    network.restart(A);
    network.dial(A, B, |_| {});
    assert!(!network.reaches(A, B));
    assert_eq!(network.drops(B, DropCause::WrongKeyPair), 1);
}

#[test]
fn a_change_on_an_idle_link_outlasts_a_long_outage() {
    for (idle_for, outage) in [(0.0, 200.0), (0.0, 1000.0), (600.0, 1000.0)] {
        let mut network = Network::with_key_updates(Suite::WireGuard);
        network.run(idle_for);
        network.lose(|_| true);
        network.rotate(A, &key(Suite::WireGuard, 5));
        network.run(outage);
        network.heal();
        network.run(60.0);
        assert_moved(&network, Suite::WireGuard, [5, B]);
    }
}

#[test]
fn a_peer_that_is_upgraded_ends_the_back_off_though_its_first_word_is_lost() {
    let mut network = Network::connected(Suite::WireGuard);
    let with_keepalive = |hub: &mut PeerConfig| {
        (hub.persistent_keepalive, hub.has_fixed_endpoint) = (Some(seconds(25.0)), true);
    };
    let is_control = |it: &Datagram| it.kind() == Kind::Data && it.bytes.len() > 32;
    network.dial(A, B, with_keepalive);
    network.apply(B, Change::new().set_key_updates(true));
    network.rotate(B, &key(Suite::WireGuard, 5));
    network.lose(is_control);
    network.run(4500.0);

    network.apply(A, Change::new().set_key_updates(true));
    network.run(1.0);
    network.heal();
    network.run(200.0);
    assert_moved(&network, Suite::WireGuard, [A, 5]);
}

#[test]
fn a_proof_starts_anew_once_both_sides_have_a_new_preshared_key() {
    for (first, second) in [(A, B), (B, A)] {
        let mut network = Network::with_key_updates(Suite::L1MlKem768);
        let set_psk = |network: &mut Network, host| {
            let mut peer = network.link(host).config;
            peer.preshared_key = Some(PresharedKey::from_bytes([1; 32]));
            network.apply(host, Change::new().set_peer(peer));
        };
        set_psk(&mut network, first);
        network.rotate(B, &key(Suite::L1MlKem768, 5));
        network.run(5.0);
        set_psk(&mut network, second);
        assert!((0..130).all(|_| network.reaches(A, B)));
        assert_moved(&network, Suite::L1MlKem768, [A, 5]);
    }
}
