//! An initiator and a responder in one thread, each with a stopwatch on all that it does.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Tunn, TunnResult};
use boringtun::x25519;
use pqwg_core::{
    Change, Device, Event, Fingerprint, Now, Output, Path, PeerConfig, PrivateKey, Suite,
};

const PACKET_LEN: usize = 1420;

/// Packets go through our device in runs about as long as a TUN's offload makes them.
const RUN: usize = 40;

/// The time of the initiator, then of the responder.
pub type Times = [Duration; 2];

pub trait Peers {
    /// A new handshake, then `packets` full-size packets from the initiator.
    fn session(&mut self, packets: usize) -> Times;
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    *total += start.elapsed();
    result
}

/// An IPv4 packet from 10.0.0.1 to 10.0.0.2.
fn ip_packet() -> [u8; PACKET_LEN] {
    let mut packet = [0; PACKET_LEN];
    packet[0] = 0x45;
    packet[2..4].copy_from_slice(&(PACKET_LEN as u16).to_be_bytes());
    packet[12..20].copy_from_slice(&[10, 0, 0, 1, 10, 0, 0, 2]);
    packet
}

pub struct Pqwg {
    sides: [Side; 2],
    responder: Fingerprint,
    now: Now,
    /// What is on its way from one side to the other.
    cable: Vec<u8>,
    lengths: Vec<usize>,
}

struct Side {
    device: Device,
    output: Output,
    peer_address: SocketAddr,
    time: Duration,
}

impl Pqwg {
    pub fn new(suite: Suite) -> Pqwg {
        let keys = [1, 2].map(|seed| PrivateKey::from_bytes(suite, [seed; 32]));
        let now = Now::new(Duration::from_secs(1), SystemTime::now());
        let sides = [0, 1].map(|us: u8| {
            let them = 1 - us;
            let peer_address = SocketAddr::from(([192, 0, 2, them + 1], 51820));
            let mut peer = PeerConfig::new(keys[usize::from(them)].public_key());
            peer.endpoint = Some(peer_address);
            peer.allowed_ips = vec![format!("10.0.0.{}", them + 1).parse().expect("it is valid")];
            let change =
                Change::new().set_private_key(keys[usize::from(us)].clone()).set_peer(peer);
            let (device, mut output) = (Device::new([us; 32]), Output::new());
            device.apply(change, now, &mut output).expect("the configuration is valid");
            Side { device, output, peer_address, time: Duration::ZERO }
        });
        let responder = keys[1].public_key().fingerprint();
        let mut peers = Pqwg { sides, responder, now, cable: Vec::new(), lengths: Vec::new() };
        // Per-key caches fill once, as boringtun's do in its constructor.
        peers.session(RUN);
        peers
    }

    /// Moves one side's output to the other, and counts the packets that come out of it.
    fn deliver(&mut self, from: usize) -> usize {
        self.cable.clear();
        self.lengths.clear();
        for datagram in self.sides[from].output.transmits().flat_map(|t| t.datagrams()) {
            self.cable.extend_from_slice(datagram);
            self.lengths.push(datagram.len());
        }
        self.sides[from].output.clear();

        let Side { device, output, peer_address, time } = &mut self.sides[1 - from];
        let mut rest = &mut self.cable[..];
        let datagrams = (self.lengths.iter())
            .filter_map(|&len| Some((Path::new(*peer_address), rest.split_off_mut(..len)?)));
        let mut delivered = 0;
        timed(time, || device.open(datagrams, self.now, output, |_, _| delivered += 1));
        delivered
    }

    /// Does all of one side's public-key work, and what it makes ahead for the next handshake.
    fn compute(&mut self, side: usize) {
        let Side { device, output, time, .. } = &mut self.sides[side];
        timed(time, || {
            while device.run_handshake(self.now, output) {}
            while device.prepare() {}
        });
    }

    fn is_connected(&self, side: usize) -> bool {
        self.sides[side].output.events().iter().any(|e| matches!(e, Event::Connected { .. }))
    }
}

impl Peers for Pqwg {
    fn session(&mut self, packets: usize) -> Times {
        // Handshakes with one peer must be some seconds apart.
        let pause = Duration::from_secs(6);
        self.now = Now::new(self.now.monotonic + pause, self.now.wall + pause);
        let Side { device, output, time, .. } = &mut self.sides[0];
        timed(time, || device.connect(self.responder, self.now, output));
        for side in [0, 1, 0] {
            self.compute(side);
            self.deliver(side);
        }
        self.compute(1);
        assert!(self.is_connected(1), "the handshake failed");
        self.sides[1].output.clear();

        let packet = ip_packet();
        for _ in 0..packets / RUN {
            let Side { device, output, time, .. } = &mut self.sides[0];
            timed(time, || device.seal([&packet[..]; RUN], self.now, output));
            assert_eq!(self.deliver(0), RUN, "packets were lost");
        }
        self.sides.each_mut().map(|side| std::mem::take(&mut side.time))
    }
}

pub struct BoringTun([Tunn; 2]);

impl BoringTun {
    pub fn new() -> BoringTun {
        let keys = [1, 2].map(|seed| x25519::StaticSecret::from([seed; 32]));
        let public = keys.each_ref().map(x25519::PublicKey::from);
        BoringTun([0, 1].map(|us| {
            // By default it would ask for cookies after ten handshakes in a second.
            let unlimited = Some(Arc::new(RateLimiter::new(&public[us], u64::MAX)));
            Tunn::new(keys[us].clone(), public[1 - us], None, None, us as u32, unlimited)
        }))
    }
}

fn sent(result: TunnResult<'_>) -> &[u8] {
    match result {
        TunnResult::WriteToNetwork(datagram) => datagram,
        other => panic!("boringtun sent nothing: {other:?}"),
    }
}

impl Peers for BoringTun {
    fn session(&mut self, packets: usize) -> Times {
        let [initiator, responder] = &mut self.0;
        let [mut first, mut second] = Times::default();
        let (a, b) = (&mut [0; 2048], &mut [0; 2048]);
        let hello = sent(timed(&mut first, || initiator.format_handshake_initiation(a, true)));
        let reply = sent(timed(&mut second, || responder.decapsulate(None, hello, b)));
        let keepalive = sent(timed(&mut first, || initiator.decapsulate(None, reply, a)));
        let confirmed = timed(&mut second, || responder.decapsulate(None, keepalive, b));
        assert!(matches!(confirmed, TunnResult::Done), "the handshake failed");

        // The stopwatch is read once a run here too, so that it weighs the same on both.
        let packet = ip_packet();
        let mut run = vec![[0; PACKET_LEN + 32]; RUN.min(packets)];
        for _ in 0..packets / RUN {
            timed(&mut first, || {
                for datagram in &mut run {
                    assert_eq!(
                        sent(initiator.encapsulate(&packet, datagram)).len(),
                        PACKET_LEN + 32
                    );
                }
            });
            timed(&mut second, || {
                for datagram in &run {
                    let opened = responder.decapsulate(None, datagram, b);
                    assert!(matches!(opened, TunnResult::WriteToTunnelV4(..)), "a packet was lost");
                }
            });
        }
        [first, second]
    }
}
