//! Secrets end when they should, and a copy of a device's memory repeats none.

use super::network::seconds;
use super::*;
use crate::{Change, PresharedKey};

#[test]
fn each_session_is_erased_when_it_dies() {
    let mut network = Network::connected(Suite::WireGuard);
    let hub = network.fingerprint(B);
    network.run(100.0);
    network.act(A, |device, now, out| device.connect(hub, now, out));
    network.run(1.0);
    let sessions = [(A, B), (B, A)].map(|(host, peer)| {
        let peer = network.peer_of(host, peer);
        peer.state.lock().sessions.iter().map(Arc::downgrade).collect::<Vec<_>>()
    });
    for (age, count) in [(179.0, 4), (181.0, 2), (300.0, 0)] {
        network.run_until(seconds(age));
        assert_eq!(sessions.iter().flatten().filter(|it| it.strong_count() > 0).count(), count);
    }
}

#[test]
fn a_new_preshared_key_voids_handshakes_in_both_roles() {
    for (suite, host) in network::KINDS.into_iter().flat_map(|suite| [(suite, A), (suite, B)]) {
        let mut network = Network::pair(suite);
        let init_hello = network.init_hello();
        let mut message = network.pass(&init_hello);
        if host == B {
            message = network.pass(&message);
        }
        network.configure(host, 1 - host, |it| {
            it.preshared_key = Some(PresharedKey::from_bytes([1; 32]))
        });
        network.pass(&message);
        assert_eq!(network.completed(host), 0, "{suite}");
    }
}

/// A hub with two peers, whose every copy has the same memory.
fn snapshot(suite: Suite, device: Device) -> Network {
    let mut network = Network::pair(suite);
    network.hosts[B].device = device;
    network.apply(B, Change::new().set_private_key(key(suite, B)));
    let other = network.add_host(key(suite, 2));
    for peer in [A, other] {
        network.dial(B, peer, |_| {});
        network.dial(peer, B, |_| {});
    }
    network
}

fn dial(network: &mut Network, host: usize, peer: usize) -> Vec<Datagram> {
    let peer = network.fingerprint(peer);
    network.intercept(|it| it.act(host, |device, now, out| device.connect(peer, now, out)))
}

/// The start of the ephemeral key, which comes first in every suite.
fn ephemeral_of(mut message: Vec<Datagram>) -> [u8; 32] {
    std::array::from_fn(|at| *body_byte(&mut message, at))
}

#[test]
fn two_copies_of_a_device_never_give_two_peers_one_ephemeral_key() {
    for (suite, has_spare) in network::KINDS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let [first, second] = [A, 2].map(|peer| {
            let mut network = snapshot(suite, Device::new([0; 32]));
            has_spare.then(|| dial(&mut network, B, A));
            let ours = ephemeral_of(dial(&mut network, B, peer));
            let theirs = dial(&mut network, peer, B);
            [ours, ephemeral_of(network.pass(&theirs))]
        });
        assert!(first[0] != second[0] && first[1] != second[1], "{suite}");
    }
}

#[test]
fn the_systems_entropy_parts_two_copies_that_answer_one_init_hello() {
    let sources: [fn(&mut [u8; 32]); 3] = [|it| it.fill(1), |it| it.fill(1), |it| it.fill(2)];
    let [first, same, other] = sources.map(|fill| {
        let mut network = snapshot(Suite::WireGuard, Device::new([0; 32]).with_entropy(fill));
        let init_hello = dial(&mut network, A, B);
        ephemeral_of(network.pass(&init_hello))
    });
    assert!(first == same && first != other);
}

#[test]
fn a_value_made_ahead_is_dropped_once_a_clock_has_jumped() {
    let [usual, soon, stepped, late] =
        [(0.1, 0.0), (0.2, 0.0), (0.1, 5.0), (200.0, 0.0)].map(|(wait, step)| {
            let mut network = snapshot(Suite::WireGuard, Device::new([0; 32]));
            dial(&mut network, B, A);
            network.time += seconds(wait);
            network.hosts[B].epoch += seconds(step);
            ephemeral_of(dial(&mut network, B, A))
        });
    assert!(usual == soon && usual != stepped && usual != late);
}
