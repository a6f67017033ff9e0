//! Devices joined by a virtual network. Timers run only when a device has asked for them.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

pub use pqwg_tests::protocol::fixtures::{inner_address, ip_packet};

use crate::limits::KEEPALIVE_TIMEOUT;
use crate::time::earliest;
use crate::{Change, Device, DropCause, Event, Fingerprint, Now, Outcome, Output, Path};
use crate::{KeyUpdate, PeerConfig, PeerStatus, PrivateKey, Suite};

/// The hosts of a `pair`. A knows where B is.
pub const A: usize = 0;
pub const B: usize = 1;

/// One suite of each kind of behaviour: classical, one datagram, and several.
pub const KINDS: [Suite; 3] = [Suite::WireGuard, Suite::Pqwg, Suite::L3MlKem768];

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

/// Keys are shared between tests, because McEliece makes them slowly.
pub fn key(suite: Suite, number: usize) -> PrivateKey {
    static KEYS: Mutex<BTreeMap<(Suite, usize), PrivateKey>> = Mutex::new(BTreeMap::new());
    let make = || PrivateKey::from_bytes(suite, seed(number));
    KEYS.lock().unwrap().entry((suite, number)).or_insert_with(make).clone()
}

const SECOND: u16 = 51866;

/// Each host is also on a second network, and sends from this address there.
pub fn second_address(first: SocketAddr) -> SocketAddr {
    let low = match first.ip() {
        std::net::IpAddr::V4(ip) => ip.to_bits().into(),
        std::net::IpAddr::V6(ip) => ip.to_bits(),
    };
    (std::net::Ipv6Addr::from_bits(0x2001_0db8 << 96 | low), SECOND).into()
}

fn seed(number: usize) -> [u8; 32] {
    let mut seed = [0x55; 32];
    seed[8..16].copy_from_slice(&(number as u64).to_le_bytes());
    seed
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    InitHello,
    RespHello,
    InitConf,
    CookieReply,
    Keepalive,
    Data,
}

#[derive(Clone, Debug)]
pub struct Datagram {
    pub sent: Duration,
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub bytes: Vec<u8>,
}

impl Datagram {
    /// Or an echo.
    pub fn is_short_probe(&self) -> bool {
        self.kind() == Kind::Data && self.bytes.len() == 48
    }

    pub fn kind(&self) -> Kind {
        match (self.bytes[0], self.bytes.len()) {
            (1 | 5, _) => Kind::InitHello,
            (2 | 6, _) => Kind::RespHello,
            (7, _) => Kind::InitConf,
            (3, _) => Kind::CookieReply,
            (_, 32) => Kind::Keepalive,
            _ => Kind::Data,
        }
    }
}

pub struct Host {
    pub device: Device,
    pub key: PrivateKey,
    pub address: SocketAddr,
    /// The wall clock's reading at time zero.
    pub epoch: SystemTime,
    /// The payloads that it has received.
    pub received: Vec<Vec<u8>>,
    pub events: Vec<Event>,
    /// While set, it runs no timers and does no public-key work.
    pub frozen: bool,
    /// While set, it applies key updates as they come.
    pub stores_keys: bool,
    /// While set, it echoes no probe, and takes one for data that it owes a keepalive.
    pub is_stock: bool,
    keepalive_due: Option<Duration>,
    deadline: Option<Duration>,
}

pub struct Network {
    pub time: Duration,
    pub hosts: Vec<Host>,
    /// One way.
    pub delay: Duration,
    /// Every datagram sent, lost ones too.
    pub log: Vec<Datagram>,
    loses: Box<dyn FnMut(&Datagram) -> bool>,
    in_flight: BTreeMap<(Duration, usize), Datagram>,
    devices_made: usize,
}

impl Network {
    pub fn new() -> Network {
        Network {
            time: Duration::ZERO,
            hosts: Vec::new(),
            delay: seconds(0.01),
            log: Vec::new(),
            loses: Box::new(|_| false),
            in_flight: BTreeMap::new(),
            devices_made: 0,
        }
    }

    pub fn pair(suite: Suite) -> Network {
        let mut network = Network::new();
        network.add_host(key(suite, A));
        network.add_host(key(suite, B));
        network.dial(A, B, |_| {});
        network.configure(B, A, |_| {});
        network
    }

    /// A pair with a session and no timer pending, and an empty log. The time is about 12 s.
    pub fn connected(suite: Suite) -> Network {
        let mut network = Network::pair(suite);
        assert!(network.reaches(A, B));
        network.run(11.0);
        network.log.clear();
        network
    }

    pub fn add_host(&mut self, key: PrivateKey) -> usize {
        let host = self.hosts.len();
        let device = self.new_device();
        self.hosts.push(Host {
            device,
            key: key.clone(),
            address: (Ipv4Addr::from(0xc612_0001 + host as u32), 51820).into(),
            epoch: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
            received: Vec::new(),
            events: Vec::new(),
            frozen: false,
            stores_keys: true,
            is_stock: false,
            keepalive_due: None,
            deadline: None,
        });
        self.apply(host, Change::new().set_private_key(key));
        host
    }

    fn new_device(&mut self) -> Device {
        self.devices_made += 1;
        Device::new(seed(!self.devices_made))
    }

    /// Keeps the host's key, and loses everything else.
    pub fn restart(&mut self, host: usize) {
        self.hosts[host].device = self.new_device();
        self.apply(host, Change::new().set_private_key(self.hosts[host].key.clone()));
    }

    pub fn lose(&mut self, loses: impl FnMut(&Datagram) -> bool + 'static) {
        self.loses = Box::new(loses);
    }

    pub fn heal(&mut self) {
        self.lose(|_| false);
    }

    pub fn fingerprint(&self, host: usize) -> Fingerprint {
        self.hosts[host].key.public_key().fingerprint()
    }

    pub fn peer_config(&self, peer: usize) -> PeerConfig {
        let mut config = PeerConfig::new(self.hosts[peer].key.public_key());
        config.allowed_ips.push(std::net::IpAddr::from(inner_address(peer)).into());
        config
    }

    pub fn configure(&mut self, host: usize, peer: usize, edit: impl FnOnce(&mut PeerConfig)) {
        let mut config = self.peer_config(peer);
        edit(&mut config);
        self.apply(host, Change::new().set_peer(config));
    }

    /// Configures `peer` with its endpoint.
    pub fn dial(&mut self, host: usize, peer: usize, edit: impl FnOnce(&mut PeerConfig)) {
        let endpoint = self.hosts[peer].address;
        self.configure(host, peer, |config| {
            config.endpoint = Some(endpoint);
            edit(config);
        });
    }

    pub fn apply(&mut self, host: usize, change: Change) {
        self.act(host, |device, now, out| device.apply(change, now, out)).unwrap();
    }

    pub fn now(&self, host: usize) -> Now {
        Now::new(self.time, self.hosts[host].epoch + self.time)
    }

    /// Calls a device, then does what its output asks.
    pub fn act<T>(&mut self, host: usize, call: impl FnOnce(&Device, Now, &mut Output) -> T) -> T {
        let (now, mut out) = (self.now(host), Output::new());
        let (number, host) = (host, &mut self.hosts[host]);
        let result = call(&host.device, now, &mut out);
        if out.wants_handshake() && !host.frozen {
            while host.device.run_handshake(now, &mut out) || host.device.prepare() {}
        }
        host.deadline = host.deadline.into_iter().chain(out.deadline()).min();
        host.events.extend(out.events());
        for transmit in out.transmits() {
            let is_second = transmit.path.remote.is_ipv6() && transmit.path.remote.port() == SECOND;
            let from = if is_second { second_address(host.address) } else { host.address };
            for bytes in transmit.datagrams().map(<[u8]>::to_vec) {
                let datagram = Datagram { sent: self.time, from, to: transmit.path.remote, bytes };
                if host.is_stock && datagram.is_short_probe() {
                    continue;
                }
                host.keepalive_due = None;
                if !(self.loses)(&datagram) {
                    self.in_flight
                        .insert((self.time + self.delay, self.log.len()), datagram.clone());
                }
                self.log.push(datagram);
            }
        }
        let has_update = out.events().iter().any(|it| matches!(it, Event::KeyUpdateWaiting { .. }));
        if has_update && self.hosts[number].stores_keys {
            self.store_keys(number);
        }
        result
    }

    pub fn store_keys(&mut self, host: usize) {
        for update in self.act(host, Device::key_updates) {
            let change = match update {
                KeyUpdate::Confirmed { peer, keys } | KeyUpdate::Proposed { peer, keys } => {
                    Change::new().set_peer_keys(peer, keys)
                }
                KeyUpdate::KeyWanted { suite, .. } => {
                    Change::new().set_private_key(key(suite, host))
                }
            };
            self.apply(host, change);
        }
    }

    /// A [connected](Self::connected) pair with key updates on, in which B is A's hub.
    pub fn with_key_updates(suite: Suite) -> Network {
        let mut network = Network::connected(suite);
        network.dial(A, B, |hub| hub.has_fixed_endpoint = true);
        [A, B]
            .into_iter()
            .for_each(|host| network.apply(host, Change::new().set_key_updates(true)));
        network.run(11.0);
        network.log.clear();
        network
    }

    /// Gives a host a new key, and keeps its first as an old one.
    pub fn rotate(&mut self, host: usize, new: &PrivateKey) {
        let change = Change::new().set_old_private_keys([self.hosts[host].key.clone()]);
        self.apply(host, change.set_private_key(new.clone()).set_upgrade(Some(new.suite())));
    }

    /// The host's first peer, whatever its name is by now.
    pub fn link(&self, host: usize) -> PeerStatus {
        self.hosts[host].device.peers(self.now(host)).remove(0)
    }

    /// Sends packets both ways, twice in each one-way delay, and returns how many were lost.
    pub fn lost_while_talking(&mut self, duration: f64) -> usize {
        let arrived =
            |network: &Network| network.hosts.iter().map(|it| it.received.len()).sum::<usize>();
        let (before, end, mut sent) = (arrived(self), self.time + seconds(duration), 0);
        while self.time < end {
            self.send(A, B, b"there");
            self.send(B, A, b"back");
            sent += 2;
            self.run_until(self.time + self.delay / 2);
        }
        self.run(0.1);
        sent - (arrived(self) - before)
    }

    pub fn thaw(&mut self, host: usize) {
        self.hosts[host].frozen = false;
        self.act(host, |device, now, out| while device.run_handshake(now, out) {});
    }

    pub fn send(&mut self, from: usize, to: usize, payload: &[u8]) {
        self.send_packet(from, &ip_packet(inner_address(from), inner_address(to), payload));
    }

    pub fn send_packet(&mut self, from: usize, packet: &[u8]) {
        self.act(from, |device, now, out| device.seal([packet], now, out));
    }

    /// Sends one packet, and says whether it arrived within a second.
    pub fn reaches(&mut self, from: usize, to: usize) -> bool {
        let payload = format!("sent at {:?}", self.time).into_bytes();
        self.send(from, to, &payload);
        self.run(1.0);
        self.hosts[to].received.contains(&payload)
    }

    /// Hands a datagram over at once.
    pub fn deliver(&mut self, datagram: &Datagram) {
        let has_it =
            |host: &Host| [host.address, second_address(host.address)].contains(&datagram.to);
        let Some(host) = self.hosts.iter().position(has_it) else { return };
        if self.hosts[host].is_stock && datagram.kind() == Kind::Data {
            self.hosts[host].keepalive_due.get_or_insert(self.time + KEEPALIVE_TIMEOUT);
        }
        let (mut bytes, mut received) = (datagram.bytes.clone(), Vec::new());
        let arrival = (Path::new(datagram.from), &mut bytes[..]);
        self.act(host, |device, now, out| {
            device.open([arrival], now, out, |_, packet| received.push(packet[20..].to_vec()))
        });
        self.hosts[host].received.append(&mut received);
    }

    /// Returns the datagrams that `action` causes at once, instead of sending them.
    pub fn intercept(&mut self, action: impl FnOnce(&mut Network)) -> Vec<Datagram> {
        let (start, loses) =
            (self.log.len(), std::mem::replace(&mut self.loses, Box::new(|_| true)));
        action(self);
        self.loses = loses;
        self.log[start..].to_vec()
    }

    pub fn run(&mut self, duration: f64) {
        self.run_until(self.time + seconds(duration));
    }

    pub fn run_until(&mut self, end: Duration) {
        loop {
            let arrival = self.in_flight.first_key_value().map(|(&(at, _), _)| (at, None));
            let awake = self.hosts.iter().enumerate().filter(|(_, host)| !host.frozen);
            let timers = awake.filter_map(|(index, host)| {
                Some((earliest([host.deadline, host.keepalive_due])?, Some(index)))
            });
            let Some((at, timer_of)) = timers.chain(arrival).min().filter(|&(at, _)| at <= end)
            else {
                break;
            };
            self.time = self.time.max(at);
            if let Some(host) = timer_of {
                if self.hosts[host].keepalive_due.take_if(|due| *due <= at).is_some() {
                    self.act(host, |device, now, out| device.send_unrouted(&[vec![]], now, out));
                    continue;
                }
                self.hosts[host].deadline = None;
                let next = self.act(host, |device, now, out| device.handle_timeout(now, out));
                assert!(next.is_none_or(|next| next > self.time), "a timer would spin");
                self.hosts[host].deadline = self.hosts[host].deadline.into_iter().chain(next).min();
            } else {
                let (_, datagram) = self.in_flight.pop_first().unwrap();
                self.deliver(&datagram);
            }
        }
        self.time = end;
    }

    /// When `host` sent each message of this kind, in seconds.
    pub fn times(&self, host: usize, kind: Kind) -> Vec<f64> {
        let wanted = |datagram: &&Datagram| {
            datagram.from == self.hosts[host].address
                && datagram.kind() == kind
                && datagram.bytes[2] == 0
        };
        self.log.iter().filter(wanted).map(|datagram| datagram.sent.as_secs_f64()).collect()
    }

    pub fn status(&self, host: usize, peer: usize) -> PeerStatus {
        self.hosts[host].device.peer(self.fingerprint(peer), self.now(host)).unwrap()
    }

    pub fn drops(&self, host: usize, cause: DropCause) -> u64 {
        self.hosts[host].device.counters().drops(cause)
    }

    pub fn completed(&self, host: usize) -> u64 {
        let counters = self.hosts[host].device.counters();
        Suite::ALL.iter().map(|&suite| counters.handshakes(suite, Outcome::Completed)).sum()
    }

    pub fn has_timer(&self, host: usize) -> bool {
        self.hosts[host].deadline.is_some()
    }
}
