//! More clients than there could be daemons: each is a `Device` and a socket in this process.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use pqwg_core::{Device, Event, Now, Output, Path, PeerConfig, PrivateKey, PublicKey, Suite};

use super::conf::random_seed;
use crate::protocol::stored::Stored;
use crate::{Conf, Host, Keys};

const HUB_INSIDE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const PING_INTERVAL: Duration = Duration::from_millis(250);

/// Clients that share one host's address, as behind a NAT. They act only in [`Crowd::ping`],
/// and keep the keys that they are handed in memory.
pub struct Crowd {
    clients: Vec<Client>,
    start: Instant,
    round: u16,
}

struct Client {
    key: PublicKey,
    address: Ipv4Addr,
    stored: Stored,
    device: Device,
    socket: UdpSocket,
    deadline: Option<Duration>,
    /// The last round whose ping came back.
    answered: u16,
}

impl Crowd {
    /// Makes `count` clients in `host`, of a hub that has 10.0.0.1/8 inside its tunnel.
    #[track_caller]
    pub fn new(host: &Host, count: usize, hub: &Keys, endpoint: &str) -> Crowd {
        let key: PublicKey = hub.public.parse().expect("`Keys` holds a public key");
        let keys = generate_on_all_cores(key.suite(), count);
        let mut hub = PeerConfig::new(key);
        hub.endpoint = Some(endpoint.parse::<SocketAddr>().expect("the endpoint is an address"));
        hub.has_fixed_endpoint = true;
        hub.allowed_ips = vec!["10.0.0.1".parse().expect("this is a prefix")];

        raise_descriptor_limit();
        let first = Ipv4Addr::new(10, 128, 0, 0).to_bits();
        let clients = keys.into_iter().zip(first..);
        let new = |(key, address): (_, u32)| Client::new(key, address.into(), hub.clone());
        Crowd {
            clients: host.enter(|| clients.map(new).collect()),
            start: Instant::now(),
            round: 0,
        }
    }

    /// Writes each client's public key file in `hub`'s folder, and adds the clients to `conf`.
    #[track_caller]
    pub fn enrol(&self, hub: &Host, conf: Conf) -> Conf {
        self.clients.iter().fold(conf, |conf, client| {
            let file = format!("{}.pub", client.address);
            fs::write(hub.dir().join(&file), client.key.to_file()).expect("the disk has room");
            conf.peer_from_file(&file, &client.address.to_string())
        })
    }

    /// Has every client ping the hub until it is answered. Returns how many were, within `limit`.
    pub fn ping(&mut self, limit: Duration) -> usize {
        self.round += 1;
        let (round, start, end) = (self.round, self.start, Instant::now() + limit);
        let now = || Now::new(start.elapsed(), SystemTime::now());
        let (mut out, mut next_ping) = (Output::new(), Instant::now());
        loop {
            let answered = self.clients.iter().filter(|client| client.answered == round).count();
            if answered == self.clients.len() || Instant::now() > end {
                return answered;
            }
            let is_time = Instant::now() >= next_ping;
            let readable = self.poll();
            for (client, is_readable) in self.clients.iter_mut().zip(readable) {
                if is_readable {
                    client.receive(now(), &mut out);
                }
                if is_time && client.answered != round {
                    client.device.seal([&echo_request(client.address, round)[..]], now(), &mut out);
                }
                client.work(now(), &mut out);
            }
            if is_time {
                next_ping = Instant::now() + PING_INTERVAL;
            }
        }
    }

    /// How many clients have stored `key` as the hub's, with no change under way.
    pub fn count_with_hub_key(&self, key: &PublicKey) -> usize {
        let hubs = self.clients.iter().map(|client| &client.stored.peers[0]);
        hubs.filter(|hub| hub.key.fingerprint() == key.fingerprint() && hub.next_key.is_none())
            .count()
    }

    /// Waits briefly for datagrams, and tells which clients have some.
    fn poll(&self) -> Vec<bool> {
        let entry = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut entries: Vec<_> =
            self.clients.iter().map(|c| entry(c.socket.as_raw_fd())).collect();
        // SAFETY: the pointer comes with the number of entries behind it.
        unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, 10) };
        entries.iter().map(|entry| entry.revents != 0).collect()
    }
}

impl Client {
    fn new(key: PrivateKey, address: Ipv4Addr, hub: PeerConfig) -> Client {
        let (device, public) = (Device::new(random_seed()), key.public_key());
        let stored = Stored { keys: vec![key], upgrade: None, peers: vec![hub] };
        let now = Now::new(Duration::ZERO, SystemTime::now());
        device.apply(stored.whole(), now, &mut Output::new()).expect("one key and one peer agree");
        let socket = UdpSocket::bind("0.0.0.0:0").expect("the host has ports and descriptors");
        socket.set_nonblocking(true).expect("the socket is open");
        Client { key: public, address, stored, device, socket, deadline: None, answered: 0 }
    }

    fn receive(&mut self, now: Now, out: &mut Output) {
        let mut buffer = [0; 2048];
        while let Ok((length, source)) = self.socket.recv_from(&mut buffer) {
            self.device.open(
                [(Path::new(source), &mut buffer[..length])],
                now,
                out,
                |_, packet| {
                    // Type 0 is an echo reply.
                    if let [0, 0, _, _, _, _, high, low] = packet[20..] {
                        self.answered = self.answered.max(u16::from_be_bytes([high, low]));
                    }
                },
            );
        }
    }

    fn work(&mut self, now: Now, out: &mut Output) {
        if self.deadline.is_some_and(|deadline| deadline <= now.monotonic) {
            self.deadline = self.device.handle_timeout(now, out);
        }
        while out.wants_handshake() && self.device.run_handshake(now, out) {}
        if out.events().iter().any(|event| matches!(event, Event::KeyUpdateWaiting { .. })) {
            self.store_keys(now, out);
        }
        for transmit in out.transmits() {
            // A full buffer is a lost datagram, which the protocol survives.
            transmit
                .datagrams()
                .for_each(|data| _ = self.socket.send_to(data, transmit.path.remote));
        }
        self.deadline = self.deadline.into_iter().chain(out.deadline()).min();
        out.clear();
    }

    fn store_keys(&mut self, now: Now, out: &mut Output) {
        loop {
            let updates = self.device.key_updates(now, out);
            if updates.is_empty() {
                return;
            }
            let change = self.stored.save(updates, random_seed);
            self.device.apply(change, now, out).expect("the device has proposed this");
            while self.device.run_handshake(now, out) {}
        }
    }
}

/// A McEliece key takes a good part of a second.
fn generate_on_all_cores(suite: Suite, count: usize) -> Vec<PrivateKey> {
    let keys: Vec<_> = (0..count).map(|_| PrivateKey::from_bytes(suite, random_seed())).collect();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for share in keys.chunks(count.div_ceil(cores).max(1)) {
            scope.spawn(move || share.iter().for_each(|key| _ = key.public_key()));
        }
    });
    keys
}

/// Lets this process open as many sockets as the system allows.
pub fn raise_descriptor_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls touch only the structure that they are given.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

fn echo_request(source: Ipv4Addr, sequence: u16) -> Vec<u8> {
    let mut header = vec![0x45, 0, 0, 28, 0, 0, 0, 0, 64, libc::IPPROTO_ICMP as u8, 0, 0];
    header.extend([source, HUB_INSIDE].iter().flat_map(Ipv4Addr::octets));
    let echo = [&[8, 0, 0, 0, 0, 0][..], &sequence.to_be_bytes()].concat();
    [with_checksum(header, 10), with_checksum(echo, 2)].concat()
}

fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    let words = bytes.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    let sum = words.fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    bytes[at..at + 2].copy_from_slice(&(!sum).to_be_bytes());
    bytes
}
