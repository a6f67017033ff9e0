//! Calls to one device that overlap, in the orders that shuttle picks.

use std::collections::HashSet;

use pqwg_tests::races::{explore, together};

use super::*;
use crate::tests::network::{inner_address, ip_packet};
use crate::{Change, Event, Now, Output, Path, PresharedKey};

/// One suite that confirms with data, and one with InitConf.
const SUITES: [Suite; 2] = [Suite::WireGuard, Suite::L1MlKem768];

/// One thread's calls to a host's device, and what came of them.
struct Thread<'a> {
    host: usize,
    device: &'a Device,
    now: Now,
    out: Output,
    delivered: usize,
}

/// Starts threads on one host.
fn threads<'a>(network: &'a Network, host: usize) -> impl Fn() -> Thread<'a> + Sync {
    let (device, now) = (&network.hosts[host].device, network.now(host));
    move || Thread { host, device, now, out: Output::new(), delivered: 0 }
}

impl Thread<'_> {
    fn open(mut self, datagrams: &[Datagram]) -> Self {
        for datagram in datagrams {
            let arrival = (Path::new(datagram.from), &mut datagram.bytes.clone()[..]);
            self.device.open([arrival], self.now, &mut self.out, |_, _| self.delivered += 1);
        }
        while self.device.run_handshake(self.now, &mut self.out) {}
        self
    }

    fn send(mut self) -> Self {
        let packet = ip_packet(inner_address(self.host), inner_address(1 - self.host), b"raced");
        self.device.seal([&packet[..]], self.now, &mut self.out);
        self
    }

    fn apply(mut self, change: Change) -> Self {
        self.device.apply(change, self.now, &mut self.out).unwrap();
        self
    }

    fn store_keys(mut self) -> Self {
        for update in self.device.key_updates(self.now, &mut self.out) {
            let KeyUpdate::Confirmed { peer, keys } = update else { panic!("{update:?}") };
            self = self.apply(Change::new().set_peer_keys(peer, keys));
        }
        self
    }
}

/// What all the threads of a race did.
#[derive(Default)]
struct Effects {
    sent: Vec<Datagram>,
    events: Vec<Event>,
    delivered: usize,
}

fn effects(network: &Network, threads: &[Thread]) -> Effects {
    let mut all = Effects::default();
    for thread in threads {
        let (from, to) =
            (network.hosts[thread.host].address, network.hosts[1 - thread.host].address);
        let datagrams = thread.out.transmits().flat_map(|transmit| transmit.datagrams());
        all.sent.extend(datagrams.map(|it| Datagram {
            sent: network.time,
            from,
            to,
            bytes: it.into(),
        }));
        all.events.extend(thread.out.events());
        all.delivered += thread.delivered;
    }
    let data: Vec<_> = all.sent.iter().filter(|it| it.bytes[0] == 4).collect();
    let nonces: HashSet<_> = data.iter().map(|it| &it.bytes[4..16]).collect();
    assert_eq!(nonces.len(), data.len(), "a nonce was repeated");
    all
}

/// A's first handshake, up to and without one flight: 0 is the InitHello, and 2 the confirmation.
fn stopped_before(suite: Suite, flight: usize) -> (Network, Vec<Datagram>) {
    let mut network = Network::pair(suite);
    let hello = network.intercept(|network| network.send(A, B, b"first"));
    let next = (0..flight).fold(hello, |flight, _| network.pass(&flight));
    (network, next)
}

#[test]
fn three_confirmations_make_one_session() {
    for suite in SUITES {
        explore(move || {
            let (mut network, flight) = stopped_before(suite, 2);
            let raced = {
                let (b, data) = (threads(&network, B), &flight[flight.len() - 1..]);
                let [whole, copy] = [&flight[..], data].map(|part| || b().open(part).send());
                effects(&network, &together([&whole, &copy, &copy]))
            };
            assert_eq!(raced.delivered, 1, "a packet was delivered twice, or lost");
            let connections =
                raced.events.iter().filter(|it| matches!(it, Event::Connected { .. }));
            assert_eq!(connections.count(), 1);
            network.pass(&raced.sent);
            assert_eq!(network.hosts[A].received.len(), 3);
        });
    }
}

#[test]
fn a_message_and_its_copy_count_once() {
    for (suite, flight) in SUITES.into_iter().flat_map(|suite| [(suite, 0), (suite, 1)]) {
        explore(move || {
            let (mut network, message) = stopped_before(suite, flight);
            let raced = {
                let receiver = threads(&network, [B, A][flight]);
                let read = || receiver().open(&message);
                effects(&network, &together([&read, &read]))
            };
            let answers = network.hosts[B].device.counters().handshakes(suite, Outcome::Answered);
            assert_eq!(answers, 1, "an InitHello was answered twice");
            raced.sent.iter().for_each(|datagram| network.deliver(datagram));
            network.run(1.0);
            assert_eq!([network.completed(A), network.completed(B)], [1, 1]);
            assert_eq!(network.hosts[B].received, [b"first"]);
        });
    }
}

/// Races each step of a handshake, and a packet, against a change that must end them.
fn no_session_survives(flights: &[usize], change: fn(&Network, Suite, usize) -> Change) {
    for (suite, &flight) in SUITES.into_iter().flat_map(|it| std::iter::repeat(it).zip(flights)) {
        explore(move || {
            let (mut network, message) = stopped_before(suite, flight);
            let host = [B, A, B][flight];
            let peer = network.hosts[host].device.find_peer(network.fingerprint(1 - host)).unwrap();
            let raced = {
                let (thread, change) = (threads(&network, host), change(&network, suite, host));
                let tasks: [&(dyn Fn() -> _ + Sync); 3] =
                    [&|| thread().open(&message), &|| thread().apply(change.clone()), &|| {
                        thread().send()
                    }];
                effects(&network, &together(tasks))
            };
            let received = network.hosts[host].received.len();
            raced.sent.iter().for_each(|datagram| network.deliver(datagram));
            network.send(1 - host, host, b"after");
            network.run(1.0);
            assert!(peer.state.lock().sessions.is_empty(), "a session outlived its keys");
            assert_eq!(network.hosts[host].received.len(), received);
        });
    }
}

#[test]
fn a_removed_peer_keeps_no_session() {
    no_session_survives(&[0, 1, 2], |network, _, host| {
        Change::new().remove_peer(network.fingerprint(1 - host))
    });
}

#[test]
fn a_replaced_private_key_keeps_no_session() {
    no_session_survives(&[0, 1, 2], |_, suite, _| Change::new().set_private_key(key(suite, 7)));
}

/// At later steps the handshake may finish first, and a running session is left alone.
#[test]
fn an_answer_under_an_old_preshared_key_makes_no_session() {
    no_session_survives(&[0], |network, _, host| {
        let mut config = network.peer_config(1 - host);
        config.preshared_key = Some(PresharedKey::from_bytes([9; 32]));
        Change::new().set_peer(config)
    });
}

#[test]
fn a_promotion_loses_no_packet() {
    for suite in SUITES {
        explore(move || {
            let (mut network, next) = (Network::connected(suite), key(suite, 7));
            let old = network.intercept(|network| network.send(A, B, b"old pair"));
            network.configure(B, A, |config| config.next_key = Some(next.public_key().into()));
            let hub = network.fingerprint(B);
            let hello = network.intercept(|network| {
                network.rotate(A, &next);
                network.act(A, |device, now, out| device.connect(hub, now, out));
            });
            let answer = network.pass(&hello);
            let mut new = network.pass(&answer);
            new.extend(network.intercept(|network| network.send(A, B, b"new pair")));

            let raced = {
                let b = threads(&network, B);
                let tasks: [&(dyn Fn() -> _ + Sync); 3] =
                    [&|| b().open(&new).store_keys(), &|| b().open(&old).send(), &|| {
                        b().store_keys()
                    }];
                effects(&network, &together(tasks))
            };
            assert_eq!(raced.delivered, 2);
            assert_eq!(network.link(B).config.key.fingerprint(), next.public_key().fingerprint());
            network.pass(&raced.sent);
            assert_eq!(network.hosts[A].received, [b"raced"]);
            assert_eq!(network.lost_while_talking(0.02), 0);
        });
    }
}
