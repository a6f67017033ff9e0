//! Probing a path's MTU.

use pqwg_tests::protocol::dice::Dice;

use super::network::*;
use crate::{Change, Event, Probing, Suite};

/// IPv4 and UDP.
const HEADERS: usize = 28;

fn probing() -> Network {
    let mut network = Network::pair(Suite::L3MlKem768);
    network.dial(A, B, |peer| peer.probing = Probing::On);
    network.configure(B, A, |peer| peer.probing = Probing::Reciprocal);
    assert!(network.reaches(A, B));
    network
}

impl Network {
    /// Only toward B.
    fn narrow_to(&mut self, mtu: usize) {
        let far = self.hosts[B].address;
        self.lose(move |datagram| datagram.to == far && datagram.bytes.len() + HEADERS > mtu);
    }

    /// Sends packets that are as long as the device allows.
    fn fill_for(&mut self, duration: f64) {
        for _ in 0..(duration * 10.0) as usize {
            let limit = self.hosts[A].device.packet_limit(inner_address(B).into());
            self.send(A, B, &vec![7; limit.unwrap_or(1420) - 20]);
            self.run(0.1);
        }
    }

    fn limit_changes(&self) -> usize {
        let events = self.hosts[A].events.iter();
        events.filter(|event| matches!(event, Event::PacketLimitChanged { .. })).count()
    }
}

#[test]
fn each_direction_finds_its_limit_to_the_byte_and_follows_it_both_ways() {
    for delay in [0.001, 0.05, 0.15] {
        let mut network = probing();
        network.delay = seconds(delay);
        for (mtu, limit) in [
            (1300, Some(1232)),
            (1479, Some(1408)),
            (576, Some(512)),
            (577, Some(512)),
            (1500, None),
        ] {
            network.narrow_to(mtu);
            network.fill_for(5.0);
            let (there, back) = (network.status(A, B), network.status(B, A));
            assert_eq!((there.path_mtu, there.packet_limit), (Some(mtu.min(1480)), limit));
            assert_eq!((back.path_mtu, back.packet_limit), (Some(1480), None));
            network.hosts[B].received.clear();
            network.fill_for(1.0);
            assert!(network.hosts[B].received.len() >= 10);
        }
        let round_trip = network.status(A, B).round_trip.unwrap().as_secs_f64();
        assert!((round_trip / (2.0 * delay) - 1.0).abs() < 0.01, "{round_trip}");
    }
}

#[test]
fn neither_loss_nor_an_outage_is_taken_for_a_narrow_path() {
    let (mut network, mut dice) = (probing(), Dice(1));
    network.lose(move |_| dice.percent(15));
    network.fill_for(600.0);
    network.lose(|_| true);
    network.fill_for(60.0);
    network.heal();
    network.fill_for(30.0);
    assert_eq!((network.limit_changes(), network.status(A, B).path_mtu), (0, Some(1480)));
}

#[test]
fn a_queue_with_room_only_for_short_datagrams_is_not_taken_for_a_narrow_path() {
    let (mut network, mut dice) = (probing(), Dice(2));
    let (far, mut burst) = (network.hosts[B].address, (seconds(0.0), 0));
    network.lose(move |datagram| {
        if burst.0 != datagram.sent {
            burst = (datagram.sent, 600 + dice.below(900));
        }
        let is_queued = datagram.to == far && datagram.kind() == Kind::Data;
        let left = burst.1.checked_sub(if is_queued { datagram.bytes.len() } else { 0 });
        burst.1 = left.unwrap_or(burst.1);
        left.is_none()
    });
    network.fill_for(300.0);
    assert_eq!((network.limit_changes(), network.status(A, B).path_mtu), (0, Some(1480)));
}

#[test]
fn the_search_goes_as_far_as_the_tunnels_mtu() {
    let mut network = probing();
    network.narrow_to(9000);
    network.apply(A, Change::new().set_mtu(u16::MAX));
    network.fill_for(5.0);
    assert_eq!(network.status(A, B).path_mtu, Some(9000));
}

#[test]
fn a_limit_ends_with_the_sessions_and_with_the_peer() {
    let narrow_paths = |network: &Network| network.hosts[A].device.narrow_paths();
    let mut network = probing();
    network.narrow_to(1300);
    network.fill_for(5.0);
    assert_eq!(narrow_paths(&network), 1);
    network.run(600.0);
    assert_eq!((narrow_paths(&network), network.has_timer(A)), (0, false));
    network.fill_for(5.0);
    assert_eq!(narrow_paths(&network), 1);
    network.apply(A, Change::new().remove_peer(network.fingerprint(B)));
    assert_eq!(narrow_paths(&network), 0);
}

#[test]
fn a_peer_that_never_answers_is_soon_probed_only_hourly() {
    let mut network = Network::pair(Suite::L1MlKem768);
    network.dial(A, B, |peer| peer.probing = Probing::On);
    network.lose(|datagram| datagram.bytes.len() == 48);
    for _ in 0..4 * 3600 / 60 {
        network.send(A, B, &[7; 1300]);
        network.run(60.0);
    }
    let probes = network.log.iter().filter(|datagram| datagram.bytes.len() == 1452);
    let times: Vec<_> = probes.map(|datagram| datagram.sent).collect();
    assert!((10..20).contains(&times.len()), "{times:?}");
    assert!(times[times.len() - 1] - times[times.len() - 2] >= seconds(3600.0));
}

#[test]
fn answers_are_limited() {
    let mut network = probing();
    let probe = crate::control::probe::Probe::Request { serial: 1 }.encode();
    network.run(11.0);
    network.log.clear();
    network.act(A, |device, now, out| device.send_unrouted(&vec![probe; 1000], now, out));
    network.run(0.1);
    assert_eq!(network.log.len(), 1000 + 128);
}
