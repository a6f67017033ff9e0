//! No kind of handshake message buys more than its share of public-key work.

use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::*;
use crate::{Change, Output, PeerKey};

/// A's attempt to reach B, with B's answer and a forgery of it.
pub fn forged_resp_hello() -> (Network, Vec<Datagram>, Vec<Datagram>) {
    let mut network = Network::pair(Suite::WireGuard);
    let init_hello = network.init_hello();
    let genuine = network.pass(&init_hello);
    let mut forged = sent_from(stranger(1), &genuine);
    *body_byte(&mut forged, 0) ^= 1;
    fix_mac1(&mut forged, &network.public_mac1_key(A));
    (network, genuine, forged)
}

#[test]
fn forged_resp_hellos_are_charged_and_leave_the_endpoints_budget_alone() {
    let (mut network, genuine, forged) = forged_resp_hello();
    for _ in 0..14_000 {
        network.deliver(&forged[0]);
        network.run(1.0 / 14_000.0);
    }
    assert!((250..=320).contains(&network.outcomes(A, Outcome::Refused)));
    network.deliver(&genuine[0]);
    assert_eq!(network.completed(A), 1);
}

#[test]
fn the_first_reply_from_the_endpoint_is_read_whoever_has_spent_the_budget() {
    let (mut network, genuine, forged) = forged_resp_hello();
    let now = network.time;
    while network.hosts[A].device.work.lock().admit_further_reply(true, now) {}
    network.deliver(&forged[0]);
    network.deliver(&genuine[0]);
    assert_eq!(network.completed(A), 1);
}

#[test]
fn resp_hellos_and_init_hellos_take_turns() {
    let (mut network, _, forged) = forged_resp_hello();
    let caller = network.add_host(key(Suite::WireGuard, 2));
    network.configure(A, caller, |_| {});
    network.dial(caller, A, |_| {});
    let init_hello = network.intercept(|it| it.send(caller, A, b""));
    network.hosts[A].frozen = true;
    (0..10).for_each(|_| network.deliver(&forged[0]));
    network.deliver(&init_hello[0]);
    for _ in 0..2 {
        network.hosts[A].device.run_handshake(network.now(A), &mut Output::new());
    }
    assert_eq!([Outcome::Refused, Outcome::Answered].map(|it| network.outcomes(A, it)), [1, 1]);
}

/// B has A's McEliece key on demand. Returns how often it was loaded, and what drops it from the cache.
fn with_key_on_demand(suite: Suite) -> (Network, Arc<AtomicUsize>, impl Fn(&Network)) {
    let (mut network, loads) = (Network::pair(suite), Arc::new(AtomicUsize::new(0)));
    let (public, name, count) = (key(suite, A).public_key(), network.fingerprint(A), loads.clone());
    network.apply(B, Change::new().remove_peer(name));
    network.configure(B, A, |peer| {
        peer.key = PeerKey::on_demand(suite, name, move || {
            count.fetch_add(1, Relaxed);
            Some(public.clone())
        });
    });
    (network, loads, move |it: &Network| it.hosts[B].device.work.lock().keys.forget(suite, name))
}

#[test]
fn a_replayed_init_hello_loads_no_key() {
    for suite in [Suite::Pqwg, Suite::PqwgX25519] {
        let (mut network, loads, evict) = with_key_on_demand(suite);
        let stale = network.init_hello();
        network.run(2.0);
        assert_eq!((network.completed(B), loads.load(Relaxed)), (1, 1));
        evict(&network);
        network.pass(&stale);
        assert_eq!((network.drops(B, DropCause::StaleTimestamp), loads.load(Relaxed)), (1, 1));
    }
}

#[test]
fn the_loading_of_keys_is_charged_and_given_back_on_confirmation() {
    for confirms in [false, true] {
        let (mut network, loads, evict) = with_key_on_demand(Suite::Pqwg);
        let hub = network.fingerprint(B);
        for _ in 0..100 {
            evict(&network);
            let mut message =
                network.intercept(|it| it.act(A, |device, now, out| device.connect(hub, now, out)));
            (0..if confirms { 3 } else { 1 }).for_each(|_| message = network.pass(&message));
        }
        assert_eq!(loads.load(Relaxed), if confirms { 100 } else { 32 });
    }
}

#[test]
fn a_peer_that_shakes_hands_without_pause_is_held_to_its_rate() {
    for suite in [Suite::WireGuard, Suite::L1MlKem768] {
        let mut network = Network::pair(suite);
        let hub = network.fingerprint(B);
        for _ in 0..500 {
            let mut message =
                network.intercept(|it| it.act(A, |device, now, out| device.connect(hub, now, out)));
            (0..3).for_each(|_| message = network.pass(&message));
            network.run(0.002);
        }
        assert!((200..=228).contains(&network.completed(B)), "{suite}: {}", network.completed(B));
    }
}

#[test]
fn unconfirmed_init_hellos_do_not_spend_the_rate_of_the_peer_that_they_name() {
    let mut network = Network::pair(Suite::L1MlKem768);
    let hub = network.fingerprint(B);
    for _ in 0..300 {
        let hello =
            network.intercept(|it| it.act(A, |device, now, out| device.connect(hub, now, out)));
        network.pass(&hello);
    }
    assert_eq!(network.outcomes(B, Outcome::Answered), 300);
}

#[test]
fn a_site_full_of_ipv6_sources_gets_one_turn_which_its_subnets_share() {
    let source = |site, subnet| (Ipv6Addr::new(0x2001, 0xdb8, site, subnet, 0, 0, 0, 1), 9).into();
    for (honest_site, turns) in [(2, 2), (1, 1 + 1000)] {
        let mut network = Network::pair(Suite::WireGuard);
        let hello = network.init_hello();
        let mut junk = hello.clone();
        *body_byte(&mut junk, 0) ^= 1;
        fix_mac1(&mut junk, &network.public_mac1_key(B));
        network.hosts[B].frozen = true;
        (0..2000).for_each(|count| network.deliver(&sent_from(source(1, count % 1000), &junk)[0]));
        network.deliver(&sent_from(source(honest_site, 5000), &hello)[0]);

        let (device, now) = (&network.hosts[B].device, network.now(B));
        (0..turns).for_each(|_| _ = device.run_handshake(now, &mut Output::new()));
        assert_eq!(network.outcomes(B, Outcome::Answered), 1);
    }
}

/// B, and an InitHello that makes it try to load a key each time.
fn with_unreadable_key() -> (Network, Vec<Datagram>) {
    let (mut network, suite) = (Network::pair(Suite::Pqwg), Suite::Pqwg);
    let (hello, name) = (network.init_hello(), network.fingerprint(A));
    network.hosts[A].frozen = true;
    network.apply(B, Change::new().remove_peer(name));
    network.configure(B, A, |peer| peer.key = PeerKey::on_demand(suite, name, || None));
    (network, hello)
}

fn is_loaded(network: &Network) -> bool {
    network.hosts[B].device.is_under_load(network.now(B))
}

#[test]
fn a_slow_flood_of_costly_messages_calls_for_cookies() {
    let (mut network, hello) = with_unreadable_key();
    for source in 0..200 {
        network.deliver(&sent_from(([100, 64, 0, source], 9).into(), &hello)[0]);
        network.run(0.01);
    }
    assert!(is_loaded(&network));
}

#[test]
fn load_and_debt_end_soon_after_a_flood() {
    let (mut network, hello) = with_unreadable_key();
    let hello = &sent_from(stranger(1), &hello)[0];
    for _ in 0..600 {
        network.deliver(hello);
        network.run(0.04);
    }
    (0..2100).for_each(|_| network.deliver(hello));
    assert!(is_loaded(&network));
    network.run(6.1);
    assert!(!is_loaded(&network) && !network.has_timer(B));
}

#[test]
fn a_site_full_of_ipv6_sources_does_not_fill_the_reassembly_pool() {
    let mut network = Network::pair(Suite::L3MlKem768);
    let hello = network.init_hello();
    for subnet in 0..513 {
        let source = (Ipv6Addr::new(0x2001, 0xdb8, 1, subnet, 0, 0, 0, 1), 9).into();
        let first = sent_from(source, &hello[..1]);
        // The last finds the pool half full, and answers the cookie reply.
        let reply = sent_from(network.hosts[B].address, &network.pass(&first));
        if let Some(reply) = reply.first() {
            let to = network.hosts[A].address;
            let resent = network.pass(&[Datagram { to, ..reply.clone() }]);
            network.pass(&sent_from(source, &resent[..1]));
        }
    }
    assert_eq!(network.drops(B, DropCause::Incomplete), 513 - 64);
}
