//! Floods from senders who speak the protocol, each aimed at one of its limits on work.

use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use pqwg_core::{Change, Device, Now, Output, PeerConfig, PresharedKey, PublicKey, Suite};
use pqwg_tests::{Keys, raise_descriptor_limit};

use crate::linux::{FLOOD_RATE, HUB, Rows, Site, absent_peer};

const STRANGER: &str = "192.0.2.4";

pub fn floods(rows: &mut Rows) {
    forged_resp_hellos(rows);
    stale_init_hellos(rows);
    sources_with_cookies(rows);
    restless_peer(rows);
}

/// A device on the stranger's host, whose only peer is the hub.
struct Sender {
    device: Device,
    hub: PeerConfig,
    socket: UdpSocket,
    started: Instant,
    /// The datagrams that the device last sent.
    latest: Vec<Vec<u8>>,
}

impl Sender {
    fn new(site: &Site, keys: &Keys, address: &str, psk: Option<PresharedKey>) -> Sender {
        let socket = site.stranger.enter(|| UdpSocket::bind(address)).expect("the address is ours");
        socket.set_nonblocking(true).expect("the socket is open");
        let key: PublicKey = site.hub_keys.public.parse().expect("the test bed made this key");
        let mut hub = PeerConfig::new(key);
        hub.endpoint = HUB.parse().ok();
        hub.preshared_key = psk;
        let private = keys.private.parse().expect("the test bed made this key");
        let change = Change::new().set_private_key(private).set_peer(hub.clone());
        let device = Device::new([7; 32]);
        let mut sender =
            Sender { device, hub, socket, started: Instant::now(), latest: Vec::new() };
        sender.act(|device, now, out| device.apply(change, now, out).expect("the keys agree"));
        sender
    }

    /// Sends what the call leads to, and says whether that was anything.
    fn act(&mut self, call: impl FnOnce(&Device, Now, &mut Output)) -> bool {
        let (now, mut out) = (Now::new(self.started.elapsed(), SystemTime::now()), Output::new());
        call(&self.device, now, &mut out);
        while self.device.run_handshake(now, &mut out) {}
        let mut sent = Vec::new();
        out.transmits().for_each(|it| sent.extend(it.datagrams().map(<[u8]>::to_vec)));
        let has_sent = !sent.is_empty();
        if has_sent {
            self.latest = sent;
            self.repeat();
        }
        has_sent
    }

    fn dial(&mut self) {
        let hub = self.hub.key.fingerprint();
        self.act(|device, now, out| device.connect(hub, now, out));
    }

    /// Reads what has arrived, and says whether it answered any.
    fn answer(&mut self) -> bool {
        let (mut buffer, mut has_sent) = ([0; 2048], false);
        while let Ok((length, source)) = self.socket.recv_from(&mut buffer) {
            let datagram = (source.into(), &mut buffer[..length]);
            has_sent |= self.act(|device, now, out| device.open([datagram], now, out, |_, _| {}));
        }
        has_sent
    }

    fn repeat(&self) {
        self.latest.iter().for_each(|datagram| _ = self.socket.send_to(datagram, HUB));
    }
}

/// The hub keeps calling a peer, which answers with the wrong preshared key, over and over.
fn forged_resp_hellos(rows: &mut Rows) {
    let (site, keys) = (Site::new(Suite::WireGuard), Keys::generate(Suite::WireGuard.name()));
    let address = format!("{STRANGER}:51820");
    let mut sender = Sender::new(&site, &keys, &address, Some(PresharedKey::from_bytes([1; 32])));
    let conf = site.hub_conf.clone().peer(&keys, "10.0.0.4");
    site.reload(conf.set("Endpoint", address).set("PersistentKeepalive", 1));
    site.flood(rows, "Forged wireguard RespHellos", 14_000, |_| {
        if !sender.answer() {
            sender.repeat();
        }
    });
    assert!(!sender.latest.is_empty(), "the hub has called");
}

/// One more peer than the hub's cache of Classic McEliece keys holds.
fn stale_init_hellos(rows: &mut Rows) {
    let (site, mut senders) = (Site::new(Suite::Pqwg), Vec::new());
    let mut conf = site.hub_conf.clone();
    for index in 0..65 {
        let (keys, file) = (Keys::generate(Suite::Pqwg.name()), format!("{index}.pub"));
        site.hub.write(&file, &keys.public);
        conf = conf.peer_from_file(&file, &absent_peer(index).to_string());
        senders.push(Sender::new(&site, &keys, &format!("{STRANGER}:0"), None));
    }
    site.reload(conf);
    for sender in &mut senders {
        sender.dial();
        let init_hello = sender.latest.clone();
        let is_answered = (0..500).any(|_| {
            thread::sleep(Duration::from_millis(10));
            sender.answer()
        });
        assert!(is_answered, "the hub knows this peer");
        sender.latest = init_hello;
    }
    let send = |index: usize| senders[index % senders.len()].repeat();
    site.flood(rows, "Replayed InitHellos of 65 pqwg peers", FLOOD_RATE, send);
}

/// As many as fill the hub's queue with one message each. They answer its cookie replies.
fn sources_with_cookies(rows: &mut Rows) {
    raise_descriptor_limit();
    let suite = Suite::default();
    let (site, keys) = (Site::new(suite), Keys::generate(suite.name()));
    site.stranger.run("ip route add local 198.18.0.0/15 dev lo");
    let address = |index: u32| format!("{}:0", Ipv4Addr::from_bits(0xc612_0001 + index));
    let mut senders: Vec<_> =
        (0..4095).map(|index| Sender::new(&site, &keys, &address(index), None)).collect();
    senders.iter_mut().for_each(Sender::dial);
    let count = senders.len();
    site.flood(
        rows,
        &format!("{suite} InitHellos from 4,095 sources with cookies"),
        FLOOD_RATE / 2,
        |index| {
            let sender = &mut senders[index % count];
            if !sender.answer() {
                sender.repeat();
            }
        },
    );
}

fn restless_peer(rows: &mut Rows) {
    let suite = Suite::default();
    let (site, keys) = (Site::new(suite), Keys::generate(suite.name()));
    site.reload(site.hub_conf.clone().peer(&keys, "10.0.0.4"));
    let mut sender = Sender::new(&site, &keys, &format!("{STRANGER}:0"), None);
    site.flood(rows, &format!("New {suite} handshakes by a configured peer"), 1000, |_| {
        sender.answer();
        sender.dial();
    });
}
