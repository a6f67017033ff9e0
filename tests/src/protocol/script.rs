//! Reads any bytes as a script for a hostile network between two honest devices.
//!
//! The fuzz targets `datagram` and `datagram_mac1` run this, and so do the seeded tests. Starting
//! from real traffic reaches states that loose bytes never would.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use pqwg_core::{Change, Counters, Device, Now, Output, Path, PeerConfig, PresharedKey, Suite};

use super::fixtures::{Header, Sid, key};
use super::insider;

const MAX_STEPS: usize = 24;

/// What the script can forge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attacker {
    /// Knows no key.
    Outsider,
    /// Gives every handshake datagram a valid mac1.
    Insider,
}

/// Panics if a device panics, answers an outsider, delivers a packet that was not sent, delivers
/// one twice, or does not recover afterwards. Returns what the two devices counted.
pub fn run(script: &[u8], attacker: Attacker) -> [Counters; 2] {
    let mut script = Script(script);
    let suite = Suite::ALL[script.below(Suite::ALL.len())];
    let options = script.byte();
    let psk = (options & 1 == 1).then(|| PresharedKey::from_bytes([9; 32]));
    let mut scene = Scene::new(suite, psk, attacker);

    // The script starts at any point of the first handshake, or after it.
    for flight in 0..(options >> 1 & 7).min(4) {
        if flight == 0 { scene.send(0, packet(0, false)) } else { scene.deliver_flight() }
    }
    for _ in 0..MAX_STEPS {
        if !script.0.is_empty() {
            scene.step(&mut script);
        }
    }
    if options >> 4 & 3 == 3 {
        scene.check_recovery();
    }
    scene.devices.each_ref().map(Device::counters)
}

/// Reads zeros past its end.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, bound: usize) -> usize {
        let high = if bound > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % bound
    }

    fn damage(&mut self, bytes: &mut Vec<u8>) {
        for _ in 0..=self.below(3) {
            let kind = self.below(8);
            // Headers are short, and decide the most.
            let reach = if kind < 3 { bytes.len().min(16) } else { bytes.len() };
            let at = self.below(reach + 1);
            let tail = &mut bytes[at..];
            match kind {
                0 => tail.iter_mut().take(1).for_each(|byte| *byte = self.byte() % 8),
                1 | 3 | 4 => tail.iter_mut().take(1).for_each(|byte| *byte ^= self.byte()),
                2 | 5 => {
                    let (value, len) = ([0, 0xff][self.below(2)], self.below(65));
                    tail.iter_mut().take(len).for_each(|byte| *byte = value);
                }
                6 => tail.iter_mut().take(self.below(33)).for_each(|byte| *byte = self.byte()),
                _ => bytes.resize(self.below(1500), 0),
            }
        }
    }
}

struct Scene {
    suite: Suite,
    psk: Option<PresharedKey>,
    attacker: Attacker,
    devices: [Device; 2],
    clock: Duration,
    out: Output,
    /// Every genuine datagram with its receiver. Those from `next` on are in flight.
    seen: Vec<(usize, Vec<u8>)>,
    next: usize,
    /// The packets that each side may still receive.
    owed: [Vec<Vec<u8>>; 2],
}

impl Scene {
    fn new(suite: Suite, psk: Option<PresharedKey>, attacker: Attacker) -> Scene {
        let mut scene = Scene {
            suite,
            psk,
            attacker,
            devices: [Device::new([1; 32]), Device::new([2; 32])],
            clock: Duration::ZERO,
            out: Output::new(),
            seen: Vec::new(),
            next: 0,
            owed: Default::default(),
        };
        for (us, them) in [(0, 1), (1, 0)] {
            let mut peer = PeerConfig::new(key(suite, them).public_key());
            (peer.endpoint, peer.preshared_key) = (Some(address(them)), scene.psk.clone());
            let inner = [
                IpAddr::from([10, 0, 0, them as u8]),
                [0xfd00, 0, 0, 0, 0, 0, 0, them as u16].into(),
            ];
            peer.allowed_ips = inner.map(Into::into).into();
            let keys = scene.suites().map(|suite| key(suite, us));
            let change = keys.into_iter().fold(Change::new(), Change::set_private_key);
            let applied =
                scene.devices[us].apply(change.set_peer(peer), scene.now(), &mut scene.out);
            applied.expect("the configuration is valid");
        }
        scene
    }

    /// The suites in which both sides have a key.
    fn suites(&self) -> [Suite; 3] {
        [self.suite, Suite::WireGuard, Suite::L3MlKem768]
    }

    fn now(&self) -> Now {
        Now::new(self.clock, SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30) + self.clock)
    }

    fn step(&mut self, script: &mut Script) {
        let (action, side) = (script.below(12), script.below(2));
        let source = [address(1 - side), ([203, 0, 113, 1], 9).into()][script.below(2)];
        let recent = self.seen.iter().rev().filter(|(to, _)| *to == side).nth(script.below(4));
        let recent = recent.map(|(_, datagram)| datagram.clone());
        match (action, recent) {
            (0, _) => self.deliver_flight(),
            (1, _) => self.next = self.seen.len().min(self.next + 1),
            (2, _) => {
                let mut packet = packet(side, script.below(2) == 1);
                if script.below(2) == 1 {
                    script.damage(&mut packet);
                }
                self.send(side, packet);
            }
            (3, _) => self.wait(Duration::from_millis(u64::from(script.byte()).pow(2) * 4)),
            #[cfg(fuzzing)]
            (4, _) if self.attacker == Attacker::Insider && script.byte() < 255 => {
                pqwg_core::fuzzing::put_under_load(&self.devices[side], self.now());
            }
            (4, _) if self.attacker == Attacker::Insider => self.overload(side),
            (5, Some(replay)) => self.receive(side, source, vec![replay]),
            (6..=8, Some(mut datagram)) => {
                script.damage(&mut datagram);
                self.inject(side, source, datagram);
            }
            (9 | 10, _) => self.deliver_flight_with_forgery(side, script),
            _ => {
                let datagram = self.loose_datagram(script);
                self.inject(side, source, datagram);
            }
        }
    }

    /// The script's own bytes, often filled up to the length that their header calls for.
    fn loose_datagram(&self, script: &mut Script) -> Vec<u8> {
        let mut datagram: Vec<u8> = (0..script.byte()).map(|_| script.byte()).collect();
        let len = match Header::read(&datagram) {
            Some(Header::InitHello { suite, index, .. }) => {
                suite.init_hello_sizes().get(usize::from(index)).copied()
            }
            Some(Header::RespHello { suite, index, .. }) => {
                suite.resp_hello_sizes().get(usize::from(index)).copied()
            }
            _ => None,
        };
        if let Some(len) = len.filter(|_| script.below(4) < 3) {
            datagram.resize(len, script.byte());
        }
        datagram
    }

    fn send(&mut self, side: usize, packet: Vec<u8>) {
        self.devices[side].seal([&packet[..]], self.now(), &mut self.out);
        self.owed[1 - side].push(packet);
        self.settle(side);
    }

    fn wait(&mut self, time: Duration) {
        self.clock += time;
        for side in 0..2 {
            let next = self.devices[side].handle_timeout(self.now(), &mut self.out);
            assert!(next.is_none_or(|next| next > self.clock), "a timer was left due: {next:?}");
            self.settle(side);
        }
    }

    /// Takes all that is in flight, sorted by receiver.
    fn take_flight(&mut self) -> [Vec<Vec<u8>>; 2] {
        let mut flights: [Vec<_>; 2] = Default::default();
        for (to, datagram) in &self.seen[std::mem::replace(&mut self.next, self.seen.len())..] {
            flights[*to].push(datagram.clone());
        }
        flights
    }

    fn deliver_flight(&mut self) {
        for (side, flight) in self.take_flight().into_iter().enumerate() {
            self.receive(side, address(1 - side), flight);
        }
    }

    /// Puts an altered copy of a datagram in front of it, in the same batch.
    fn deliver_flight_with_forgery(&mut self, side: usize, script: &mut Script) {
        let mut flights = self.take_flight();
        let side = if flights[side].is_empty() { 1 - side } else { side };
        if !flights[side].is_empty() {
            let place = script.below(flights[side].len());
            let mut forgery = flights[side][place].clone();
            script.damage(&mut forgery);
            self.fix_mac1(side, &mut forgery);
            flights[side].insert(place, forgery);
        }
        for (side, flight) in flights.into_iter().enumerate() {
            self.receive(side, address(1 - side), flight);
        }
    }

    fn inject(&mut self, side: usize, source: SocketAddr, mut datagram: Vec<u8>) {
        self.fix_mac1(side, &mut datagram);
        // mac2 is not always checked, so a datagram that differs only there is a replay.
        let covered = ..datagram.len().saturating_sub(16);
        let is_copy =
            |seen: &[u8]| seen.len() == datagram.len() && seen[covered] == datagram[covered];
        let is_replay = self.seen.iter().any(|(_, seen)| is_copy(seen));
        let before = self.seen.len();
        self.receive(side, source, vec![datagram]);
        if self.attacker == Attacker::Outsider && !is_replay {
            assert_eq!(self.seen.len(), before, "an outsider drew a reply");
        }
    }

    /// Half fills the reassembly pool, which makes the device ask for cookies.
    fn overload(&mut self, side: usize) {
        let mut first = vec![0; 1232];
        first[..2].copy_from_slice(&[5, 4]);
        self.fix_mac1(side, &mut first);
        for port in 1..=512 {
            if !self.devices[side].is_under_load(self.now()) {
                self.receive(side, ([203, 0, 113, 2], port).into(), vec![first.clone()]);
            }
        }
        assert!(self.devices[side].is_under_load(self.now()));
    }

    fn fix_mac1(&mut self, side: usize, datagram: &mut [u8]) {
        let mac1_key = match Header::read(datagram).filter(|_| self.attacker == Attacker::Insider) {
            Some(
                Header::InitHello { suite, .. }
                | Header::RespHello { suite: suite @ Suite::WireGuard, .. },
            ) if self.suites().contains(&suite) => {
                Some(insider::public_mac1_key(&key(suite, side).public_key()))
            }
            Some(Header::RespHello { sid_i, sid_r, .. } | Header::InitConf { sid_i, sid_r }) => {
                self.mac_key(side, [sid_i, sid_r])
            }
            _ => None,
        };
        if let Some(mac1_key) = mac1_key {
            insider::fix_mac1(datagram, &mac1_key);
        }
    }

    /// The fuzzer's stand-in cryptography is not the specification's.
    #[cfg(fuzzing)]
    fn mac_key(&self, side: usize, sids: [Sid; 2]) -> Option<insider::Key> {
        sids.into_iter().find_map(|sid| pqwg_core::fuzzing::mac_key(&self.devices[side], sid))
    }

    #[cfg(not(fuzzing))]
    fn mac_key(&self, _: usize, [sid, _]: [Sid; 2]) -> Option<insider::Key> {
        let (mut body, mut responder) = (Vec::new(), None);
        for (to, datagram) in &self.seen {
            if matches!(Header::read(datagram), Some(Header::InitHello { sid_i, .. }) if sid_i == sid)
            {
                body.extend_from_slice(insider::init_hello_part(datagram));
                responder = Some(*to);
            }
        }
        let responder = responder.filter(|_| self.suite.is_post_quantum())?;
        let (suite, keys, psk) = (self.suite, [1 - responder, responder], self.psk.as_ref());
        Some(insider::mac_key(suite, keys, psk, &body))
    }

    fn receive(&mut self, side: usize, source: SocketAddr, mut batch: Vec<Vec<u8>>) {
        let (now, owed) = (self.now(), &mut self.owed[side]);
        let batch = batch.iter_mut().map(|datagram| (Path::new(source), &mut datagram[..]));
        self.devices[side].open(batch, now, &mut self.out, |_, delivered| {
            let sent = owed.iter().position(|sent| sent.starts_with(delivered));
            owed.remove(sent.expect("a packet was delivered twice, or was never sent"));
            let is_ipv6 = delivered[0] >> 4 == 6;
            let source = if is_ipv6 { 8..24 } else { 12..16 };
            assert_eq!(delivered[source.clone()], packet(1 - side, is_ipv6)[source]);
        });
        self.settle(side);
    }

    /// Whatever one side sends goes to the other, wherever it is addressed.
    fn settle(&mut self, side: usize) {
        while self.devices[side].run_handshake(self.now(), &mut self.out) {}
        let datagrams = self.out.transmits().flat_map(|transmit| transmit.datagrams());
        self.seen.extend(datagrams.map(|datagram| (1 - side, datagram.to_vec())));
        self.out.clear();
    }

    fn check_recovery(&mut self) {
        self.wait(Duration::from_secs(200));
        self.take_flight();
        let mut probe = packet(0, false);
        probe[20..].fill(0xa5);
        self.send(0, probe.clone());
        for _ in 0..3 {
            (0..3).for_each(|_| self.deliver_flight());
            if !self.owed[1].contains(&probe) {
                return;
            }
            self.wait(Duration::from_secs(6));
        }
        panic!("the tunnel did not recover");
    }
}

fn address(side: usize) -> SocketAddr {
    ([192, 0, 2, side as u8 + 1], 51820).into()
}

fn packet(from: usize, ipv6: bool) -> Vec<u8> {
    let (from, to) = (from as u8, 1 - from as u8);
    let mut packet = vec![0; 48];
    if ipv6 {
        [packet[0], packet[5], packet[8], packet[23], packet[24], packet[39]] =
            [0x60, 8, 0xfd, from, 0xfd, to];
    } else {
        [packet[0], packet[3], packet[12], packet[15], packet[16], packet[19]] =
            [0x45, 48, 10, from, 10, to];
    }
    packet
}
