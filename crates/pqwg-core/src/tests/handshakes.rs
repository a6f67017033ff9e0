//! Handshakes that are lost, late, reordered or crossed.

use crate::{Change, Failure, Outcome, PeerKey, Suite};

use super::network::*;

#[test]
fn one_hub_serves_all_nine_suites_at_once() {
    let mut net = Network::new();
    let hub = net.add_host(key(Suite::WireGuard, A));
    let clients: Vec<usize> = Suite::ALL.iter().map(|&suite| net.add_host(key(suite, B))).collect();
    for (&suite, &client) in Suite::ALL.iter().zip(&clients) {
        net.hosts[hub].key = key(suite, A);
        net.apply(hub, Change::new().set_private_key(key(suite, A)));
        net.configure(hub, client, |_| {});
        net.dial(client, hub, |_| {});
        net.send(client, hub, suite.name().as_bytes());
    }
    net.run(1.0);
    assert_eq!(net.hosts[hub].received.len(), 9);
    for (&suite, &client) in Suite::ALL.iter().zip(&clients) {
        assert!(net.reaches(hub, client));
        let sizes = |kind| -> Vec<usize> {
            let address = net.hosts[client].address;
            let ours = net
                .log
                .iter()
                .filter(|sent| sent.kind() == kind && [sent.from, sent.to].contains(&address));
            ours.map(|sent| sent.bytes.len()).collect()
        };
        assert_eq!(sizes(Kind::InitHello), suite.init_hello_sizes());
        assert_eq!(sizes(Kind::RespHello), suite.resp_hello_sizes());
        assert_eq!(sizes(Kind::InitConf).first(), suite.is_post_quantum().then_some(&60));
    }
}

#[test]
fn losing_any_one_datagram_loses_no_data() {
    for &suite in Suite::ALL {
        let datagrams = suite.init_hello_sizes().len() + suite.resp_hello_sizes().len();
        for lost in 1..=datagrams + usize::from(suite.is_post_quantum()) {
            let (mut net, mut count) = (Network::pair(suite), 0);
            net.lose(move |_| {
                count += 1;
                count == lost
            });
            net.send(A, B, b"held");
            net.run(if suite.is_post_quantum() { 1.5 } else { 5.5 });
            assert_eq!(net.hosts[B].received, [b"held"], "{suite} without datagram {lost}");
        }
    }
}

#[test]
fn datagrams_are_reassembled_in_any_order_and_with_duplicates() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut net = Network::pair(Suite::L3MlKem1024);
        let mut message = net.intercept(|net| net.send(A, B, b"held"));
        for _hello in 0..2 {
            assert_eq!(message.len(), 3);
            let repeated = [order[0], order[0], order[1], order[0], order[2], order[2]];
            message = net
                .intercept(|net| repeated.iter().for_each(|&index| net.deliver(&message[index])));
        }
        message.iter().for_each(|datagram| net.deliver(datagram));
        assert_eq!(net.hosts[B].received, [b"held"]);
    }
}

#[test]
fn an_incomplete_message_is_forgotten_after_two_seconds() {
    for (wait, replies) in [(1.9, 2), (2.1, 0)] {
        let mut net = Network::pair(Suite::L3MlKem768);
        net.lose(|_| true);
        let hello = net.intercept(|net| net.send(A, B, b"held"));
        net.deliver(&hello[0]);
        net.run(wait);
        assert_eq!(net.intercept(|net| net.deliver(&hello[1])).len(), replies);
    }
}

#[test]
fn a_new_datagram_renews_an_incomplete_message_and_a_copy_does_not() {
    for (second, replies) in [(1, 3), (0, 0)] {
        let mut net = Network::pair(Suite::L3MlKem1024);
        net.lose(|_| true);
        let hello = net.intercept(|net| net.send(A, B, b"held"));
        for index in [0, second] {
            net.deliver(&hello[index]);
            net.run(1.9);
        }
        let rest = |net: &mut Network| hello[1..].iter().for_each(|part| net.deliver(part));
        assert_eq!(net.intercept(rest).len(), replies);
    }
}

#[test]
fn init_conf_is_resent_at_1_3_and_7_seconds_until_a_packet_comes() {
    let mut net = Network::pair(Suite::L2MlKem768);
    net.lose(|sent| sent.kind() == Kind::InitConf);
    let b = net.fingerprint(B);
    net.act(A, |device, now, out| device.connect(b, now, out));
    net.run(30.0);
    assert_eq!(net.times(A, Kind::InitConf), [0.02, 1.02, 3.02, 7.02]);
    assert!(!net.status(B, A).connected && net.status(B, A).config.endpoint.is_none());

    let mut net = Network::pair(Suite::L2MlKem768);
    net.lose(|sent| sent.kind() == Kind::InitConf && sent.sent < seconds(1.0));
    net.send(B, A, b"only the responder has data");
    net.act(A, |device, now, out| device.connect(b, now, out));
    net.run(30.0);
    assert_eq!(net.times(A, Kind::InitConf), [0.02, 1.02]);
    assert_eq!(net.hosts[A].received.len(), 1);
}

#[test]
fn the_newest_four_attempts_stay_answerable() {
    let mut net = Network::pair(Suite::L3MlKem768);
    net.delay = seconds(5.9);
    net.send(A, B, b"held");
    net.run(18.0);
    assert_eq!(net.times(A, Kind::InitHello).len(), 4);
    assert_eq!(net.hosts[B].received, [b"held"]);
    assert_eq!((net.completed(A), net.completed(B)), (1, 1));

    let mut net = Network::pair(Suite::L3MlKem768);
    net.delay = seconds(11.0);
    net.send(A, B, b"held");
    net.run(80.0);
    assert_eq!(net.completed(A), 0);
}

#[test]
fn crossing_handshakes_both_finish_and_one_side_rekeys() {
    for suite in KINDS {
        let mut net = Network::pair(suite);
        net.dial(B, A, |_| {});
        net.send(B, A, b"crossing");
        assert!(net.reaches(A, B));
        assert_eq!((net.completed(A), net.completed(B), net.hosts[A].received.len()), (2, 2, 1));
        for _ in 0..100 {
            assert!(net.reaches(A, B) && net.reaches(B, A));
        }
        assert_eq!(net.completed(A), 3, "{suite}");
        assert!(
            net.log
                .iter()
                .filter(|sent| sent.kind() == Kind::InitHello)
                .all(|sent| sent.sent < seconds(140.0))
        );
    }
}

#[test]
fn either_side_may_restart() {
    for suite in KINDS {
        let mut net = Network::connected(suite);
        net.restart(A);
        net.dial(A, B, |_| {});
        assert!(net.reaches(A, B) && net.reaches(B, A));

        net.restart(B);
        net.configure(B, A, |_| {});
        assert!(!net.reaches(A, B));
        net.run(15.0);
        assert!(net.reaches(A, B) && net.reaches(B, A));
    }
}

#[test]
fn blocking_pq_handshakes_causes_no_fallback() {
    let mut net = Network::pair(Suite::L3MlKem768);
    for host in [A, B] {
        net.apply(host, Change::new().set_private_key(key(Suite::WireGuard, host)));
    }
    net.lose(|sent| sent.bytes[0] >= 5);
    for _ in 0..100 {
        assert!(!net.reaches(A, B));
    }
    assert!(net.log.iter().all(|sent| sent.bytes[..2] == [5, 4]));
    let status = net.status(A, B);
    assert_eq!(
        (status.connected, status.last_handshake, status.failure),
        (false, None, Some(Failure::NoReply))
    );
}

#[test]
fn a_key_on_demand_is_read_once_and_its_absence_is_reported() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static LOADS: AtomicUsize = AtomicUsize::new(0);

    let mut net = Network::pair(Suite::Pqwg);
    let public = net.hosts[A].key.public_key();
    let on_demand = PeerKey::on_demand(Suite::Pqwg, public.fingerprint(), move || {
        (LOADS.fetch_add(1, Relaxed) > 0).then(|| public.clone())
    });
    net.configure(B, A, |config| config.key = on_demand);
    assert_eq!(LOADS.load(Relaxed), 0);
    assert!(!net.reaches(A, B));
    assert_eq!(net.status(B, A).failure, Some(Failure::KeyUnavailable));
    net.run(130.0);
    assert!(net.reaches(A, B));
    assert_eq!((net.completed(B), LOADS.load(Relaxed)), (2, 2));
    assert_eq!(net.hosts[B].device.counters().handshakes(Suite::Pqwg, Outcome::Refused), 1);
}

#[test]
fn every_suite_works_on_a_small_stack() {
    let connect_all = || {
        for &suite in Suite::ALL {
            let mut net = Network::new();
            // Fresh keys, so that their generation runs on this stack too.
            net.add_host(crate::PrivateKey::from_bytes(suite, [1; 32]));
            net.add_host(key(suite, B));
            net.dial(A, B, |_| {});
            net.configure(B, A, |_| {});
            (0..64).for_each(|_| net.send(A, B, &[0; 1400]));
            assert!(net.reaches(A, B));
        }
    };
    let kib = if cfg!(feature = "library-crypto") { 384 } else { 128 };
    std::thread::Builder::new().stack_size(kib << 10).spawn(connect_all).unwrap().join().unwrap();
}
