//! Unlucky timing and heavy load must neither lose a handshake nor expose a secret.

use super::network::seconds;
use super::*;
use crate::{Change, Failure, Output, PeerConfig, PeerKey};

#[test]
fn the_packet_path_never_touches_the_generator_of_keys() {
    let [mut loaded, calm] = [(); 2].map(|()| Network::pair(Suite::L3MlKem768));
    loaded.overload();
    let init_hello = loaded.init_hello();
    assert_eq!(loaded.pass(&init_hello)[0].kind(), Kind::CookieReply);
    assert_eq!(loaded.hosts[B].device.random::<32>(), calm.hosts[B].device.random::<32>());
}

#[test]
fn erasing_idle_keys_spares_a_handshake_in_progress() {
    for suite in network::KINDS {
        let mut network = Network::connected(suite);
        let erasure = network.peer_of(B, A).state.lock().timers.erase_keys.unwrap();
        network.run_until(erasure - network.delay * 2);
        assert!(network.reaches(A, B), "{suite}");
    }
}

#[test]
fn forged_wireguard_resp_hellos_do_not_displace_the_genuine_one() {
    let (mut network, genuine, forged) = super::floods::forged_resp_hello();
    network.hosts[A].frozen = true;
    network.pass(&[&forged[..], &forged, &genuine].concat());
    (0..100).for_each(|_| network.deliver(&forged[0]));
    assert!(network.drops(A, DropCause::Overloaded) > 80);
    network.thaw(A);
    network.run(0.1);
    assert_eq!(network.hosts[B].received, [b"first"]);
    assert_eq!(network.outcomes(A, Outcome::Refused), 2);
}

#[test]
fn waiting_init_hellos_do_not_starve_our_own_handshakes() {
    let mut network = Network::pair(Suite::WireGuard);
    network.dial(B, A, |_| {});
    let init_hello = network.init_hello();
    network.hosts[B].frozen = true;
    (0..10).for_each(|_| network.deliver(&init_hello[0]));
    network.send(B, A, b"urgent");
    for _ in 0..2 {
        network.hosts[B].device.run_handshake(network.now(B), &mut Output::new());
    }
    let outcomes = [Outcome::Initiated, Outcome::Answered].map(|kind| network.outcomes(B, kind));
    assert_eq!(outcomes, [1, 1]);
}

#[test]
fn an_offline_peer_is_tried_even_if_its_turn_comes_after_the_retries_would_end() {
    let mut network = Network::pair(Suite::WireGuard);
    network.lose(|_| true);
    network.configure(A, B, |peer| peer.persistent_keepalive = Some(seconds(25.0)));
    network.run(30.0);
    // Other offline peers make the line two minutes long.
    let other = network.add_host(key(Suite::WireGuard, 2));
    network.configure(A, other, |_| {});
    let device = &network.hosts[A].device;
    let other = device.find_peer(network.fingerprint(other)).unwrap();
    (0..30_000).for_each(|_| _ = device.work.lock().background.push(other.clone()));
    network.run(6.0);
    network.heal();
    network.run(100.0);
    assert_eq!(network.completed(A), 0);
    network.run(30.0);
    assert!(network.completed(A) > 0);
}

#[test]
fn a_handshake_with_an_offline_peer_after_a_long_pause_gets_its_full_time() {
    let mut network = Network::pair(Suite::WireGuard);
    network.lose(|_| true);
    network.configure(A, B, |peer| peer.persistent_keepalive = Some(seconds(300.0)));
    network.run(310.0);
    network.heal();
    network.run(6.0);
    assert_eq!(network.completed(A), 1);
}

#[test]
fn load_lasts_for_a_second_after_the_pool_empties() {
    let mut network = Network::pair(Suite::L3MlKem768);
    network.overload();
    for (at, expected) in [(2.9, true), (3.1, false)] {
        network.run_until(seconds(at));
        assert_eq!(network.hosts[B].device.is_under_load(network.now(B)), expected);
    }
}

#[test]
fn a_cached_key_never_serves_another_suite() {
    let mut network = Network::connected(Suite::Pqwg);
    let peer = network.fingerprint(B);
    let mut mislabelled = PeerConfig::new(PeerKey::on_demand(Suite::PqwgX25519, peer, || None));
    mislabelled.endpoint = Some(network.hosts[B].address);
    let change = Change::new().set_private_key(key(Suite::PqwgX25519, A)).remove_peer(peer);
    network.apply(A, change.set_peer(mislabelled));
    network.act(A, |device, now, out| device.connect(peer, now, out));
    assert!(network.log.is_empty());
    assert_eq!(network.status(A, B).failure, Some(Failure::KeyUnavailable));
}
