//! One event loop drives BoringTun's `Tunn` and ours, against each other and in every suite.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use boringtun::noise::{TunnResult, errors::WireGuardError};
use boringtun::x25519::StaticSecret;
use pqwg_core::boringtun::{NewError, Tunn};
use pqwg_core::{PrivateKey, Suite};

type Stats = (Option<Duration>, usize, usize, f32, Option<u32>);

trait Calls {
    fn encapsulate<'a>(&mut self, src: &[u8], dst: &'a mut [u8]) -> TunnResult<'a>;
    fn decapsulate<'a>(
        &mut self,
        from: Option<IpAddr>,
        src: &[u8],
        dst: &'a mut [u8],
    ) -> TunnResult<'a>;
    fn update_timers<'a>(&mut self, dst: &'a mut [u8]) -> TunnResult<'a>;
    fn format_handshake_initiation<'a>(&mut self, dst: &'a mut [u8], force: bool)
    -> TunnResult<'a>;
    fn stats(&self) -> Stats;
}

/// The same text compiles for both types.
macro_rules! implement_calls {
    ($($tunn:ty),*) => {$(
        impl Calls for $tunn {
            fn encapsulate<'a>(&mut self, src: &[u8], dst: &'a mut [u8]) -> TunnResult<'a> {
                <$tunn>::encapsulate(self, src, dst)
            }
            fn decapsulate<'a>(&mut self, from: Option<IpAddr>, src: &[u8], dst: &'a mut [u8]) -> TunnResult<'a> {
                <$tunn>::decapsulate(self, from, src, dst)
            }
            fn update_timers<'a>(&mut self, dst: &'a mut [u8]) -> TunnResult<'a> {
                <$tunn>::update_timers(self, dst)
            }
            fn format_handshake_initiation<'a>(&mut self, dst: &'a mut [u8], force: bool) -> TunnResult<'a> {
                <$tunn>::format_handshake_initiation(self, dst, force)
            }
            fn stats(&self) -> Stats {
                <$tunn>::stats(self)
            }
        }
    )*};
}
implement_calls!(Tunn, boringtun::noise::Tunn);

const PSK: Option<[u8; 32]> = Some([9; 32]);

fn key(suite: Suite, side: u8) -> PrivateKey {
    PrivateKey::from_bytes(suite, [side + 1; 32])
}

fn ours(keys: &[PrivateKey; 2], side: usize) -> Box<dyn Calls> {
    Box::new(
        Tunn::new(keys[side].clone(), keys[1 - side].public_key(), PSK, None, 700 + side as u32)
            .unwrap(),
    )
}

fn theirs(keys: &[PrivateKey; 2], side: usize) -> Box<dyn Calls> {
    let [private, peer] =
        [side, 1 - side].map(|side| StaticSecret::from(*keys[side].expose_bytes()));
    Box::new(boringtun::noise::Tunn::new(
        private,
        (&peer).into(),
        PSK,
        None,
        700 + side as u32,
        None,
    ))
}

/// The loop of a typical BoringTun user, who calls again only after `decapsulate`.
struct EventLoop {
    tunns: [Box<dyn Calls>; 2],
    wire: VecDeque<(usize, Vec<u8>)>,
    received: [Vec<Vec<u8>>; 2],
}

impl EventLoop {
    /// True after `WriteToNetwork`.
    fn handle(
        &mut self,
        side: usize,
        call: impl for<'a> FnOnce(&mut dyn Calls, &'a mut [u8]) -> TunnResult<'a>,
    ) -> bool {
        match call(&mut *self.tunns[side], &mut [0; 2048]) {
            TunnResult::WriteToNetwork(datagram) => {
                self.wire.push_back((1 - side, datagram.to_vec()));
                return true;
            }
            TunnResult::WriteToTunnelV4(packet, source) => {
                assert_eq!(source.octets(), [10, 0, 0, 1]);
                self.received[side].push(packet.to_vec());
            }
            TunnResult::Done => {}
            other => panic!("{other:?}"),
        }
        false
    }

    fn settle(&mut self) {
        for _tick in 0..4 {
            while let Some((side, datagram)) = self.wire.pop_front() {
                assert!(Tunn::index_of(&datagram).is_none_or(|index| index == 700 + side as u32));
                if self.handle(side, |tunn, dst| tunn.decapsulate(None, &datagram, dst)) {
                    while self.handle(side, |tunn, dst| tunn.decapsulate(None, &[], dst)) {}
                }
            }
            for side in [0, 1] {
                self.handle(side, |tunn, dst| tunn.update_timers(dst));
            }
        }
    }

    fn send(&mut self, side: usize, packet: &[u8]) {
        self.handle(side, |tunn, dst| tunn.encapsulate(packet, dst));
        self.settle();
        assert_eq!(self.received[1 - side].pop().as_deref(), Some(packet));
    }
}

fn packet(len: u16) -> Vec<u8> {
    let mut packet = vec![0x45; len.into()];
    packet[2..4].copy_from_slice(&len.to_be_bytes());
    packet[12..16].copy_from_slice(&[10, 0, 0, 1]);
    packet
}

fn exercise(tunns: [Box<dyn Calls>; 2]) {
    let mut net = EventLoop { tunns, wire: VecDeque::new(), received: Default::default() };
    assert_eq!(net.tunns[0].stats(), (None, 0, 0, 0.0, None));
    net.send(0, &packet(21));
    net.send(1, &packet(1420));
    for side in [1, 0] {
        assert!(net.handle(side, |tunn, dst| tunn.format_handshake_initiation(dst, true)));
        net.settle();
        net.send(0, &packet(100));
        net.send(1, &packet(100));
    }
    let (age, sent, received, loss, round_trip) = net.tunns[0].stats();
    assert_eq!((sent, received, loss), (221, 1620, 0.0));
    assert!(age.is_some() && round_trip.is_some());

    net.handle(0, |tunn, dst| tunn.encapsulate(&packet(50), dst));
    net.wire.clear();
    net.handle(0, |tunn, dst| tunn.encapsulate(&packet(50), dst));
    let (_, mut datagram) = net.wire[0].clone();
    net.settle();
    assert!(net.tunns[1].stats().3 > 0.0);

    let mut refusal =
        |datagram: &[u8]| match net.tunns[1].decapsulate(None, datagram, &mut [0; 2048]) {
            TunnResult::Err(error) => error,
            other => panic!("{other:?}"),
        };
    assert!(matches!(refusal(&datagram), WireGuardError::DuplicateCounter));
    datagram[9] ^= 1;
    assert!(matches!(refusal(&datagram), WireGuardError::InvalidAeadTag));
    assert!(matches!(refusal(&[0; 40]), WireGuardError::InvalidPacket));
}

#[test]
fn both_implementations_work_with_each_other_in_both_roles() {
    let keys = [0, 1].map(|side| key(Suite::WireGuard, side));
    for first in [ours, theirs] {
        for second in [ours, theirs] {
            exercise([first(&keys, 0), second(&keys, 1)]);
        }
    }
}

#[test]
fn the_same_loop_drives_every_suite() {
    for &suite in Suite::ALL {
        let keys = [0, 1].map(|side| key(suite, side));
        exercise([ours(&keys, 0), ours(&keys, 1)]);
    }
}

#[test]
fn a_small_buffer_is_an_error_that_loses_nothing() {
    let mut tunn = ours(&[0, 1].map(|side| key(Suite::L3MlKem768, side)), 0);
    let mut buffer = [0; 1232];
    let result = tunn.format_handshake_initiation(&mut buffer[..148], false);
    assert!(matches!(result, TunnResult::Err(WireGuardError::DestinationBufferTooSmall)));
    let result = tunn.decapsulate(None, &[], &mut buffer);
    assert!(matches!(result, TunnResult::WriteToNetwork(datagram) if datagram[..3] == [5, 4, 0]));
}

#[test]
fn keys_that_cannot_pair_are_refused() {
    let new = |peer: PrivateKey| {
        Tunn::new(key(Suite::WireGuard, 0), peer.public_key(), None, None, 0).unwrap_err()
    };
    assert_eq!(new(key(Suite::L1MlKem768, 1)), NewError::SuiteMismatch);
    assert_eq!(new(key(Suite::WireGuard, 0)), NewError::OwnKey);
}
