//! Servers with many tunnels.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Instant;

use super::super::pending::MAX_PENDING;
use super::super::{NewError, Router, Tunn, TunnResult, WireGuardError};
use super::{SECOND, key, packet, sent_by, tunn};
use crate::crypto::OPERATIONS;
use crate::{Outcome, PrivateKey, Suite};

/// The number of the server's keys. Clients have lower ones.
const SERVER: u32 = 1 << 20;
const COOKIE_REPLY: u8 = 3;

/// Sends every packet back.
struct Server {
    router: Router,
    keys: HashMap<Suite, PrivateKey>,
    tunns: HashMap<u32, Tunn>,
    now: Instant,
    /// The public-key operations that it has made.
    work: usize,
}

impl Server {
    fn new(suites: &[Suite]) -> Server {
        let keys: HashMap<_, _> = suites.iter().map(|&suite| (suite, key(suite, SERVER))).collect();
        let router = Router::new(keys.values().cloned()).unwrap();
        Server { router, keys, tunns: HashMap::new(), now: Instant::now(), work: 0 }
    }

    /// Returns the client's end.
    fn add(&mut self, suite: Suite, index: u32) -> Tunn {
        let key = key(suite, index);
        let ours = self.router.new_tunn(key.public_key(), None, Some(25), index).unwrap();
        self.tunns.insert(index, ours);
        tunn(&key, &self.keys[&suite], None, index)
    }

    fn receive(
        &mut self,
        source: SocketAddr,
        datagram: &[u8],
    ) -> Result<Vec<Vec<u8>>, WireGuardError> {
        let (before, now) = (OPERATIONS.get(), self.now);
        let routed = self.router.route(source, datagram, now);
        let mut replies = Vec::new();
        if let Ok(Some(index)) = routed {
            let tunn = self.tunns.get_mut(&index).unwrap();
            match tunn.decapsulate_at(Some(source.ip()), datagram, &mut [0; 2048], now) {
                TunnResult::WriteToTunnelV4(packet, from) => {
                    assert_eq!(from.to_bits(), index);
                    replies = sent_by(tunn, |tunn, dst| tunn.encapsulate_at(packet, dst, now));
                }
                TunnResult::Done => {}
                other => panic!("{other:?}"),
            }
        }
        replies.extend(self.router.drain().filter(|(to, _)| *to == source).map(|(_, it)| it));
        self.work += OPERATIONS.get() - before;
        routed.map(|_| replies)
    }

    /// Makes a new handshake, and returns the first byte of each reply.
    fn connect(&mut self, client: &mut Tunn, source: SocketAddr) -> Vec<u8> {
        let (mut to_server, mut kinds) = (init_hello(client, self.now), Vec::new());
        while !to_server.is_empty() {
            for datagram in std::mem::take(&mut to_server) {
                for reply in self.receive(source, &datagram).unwrap() {
                    kinds.push(reply[0]);
                    to_server.extend(answer(client, &reply, self.now));
                }
            }
        }
        kinds
    }

    fn completed(&self, suite: Suite) -> u64 {
        let counters = self.tunns.values().map(|tunn| tunn.device.counters());
        counters.map(|counters| counters.handshakes(suite, Outcome::Completed)).sum()
    }
}

fn source(number: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(0xc612_0000 + number), 51820).into()
}

fn init_hello(client: &mut Tunn, now: Instant) -> Vec<Vec<u8>> {
    sent_by(client, |tunn, dst| tunn.format_handshake_initiation_at(dst, true, now))
}

fn answer(tunn: &mut Tunn, datagram: &[u8], now: Instant) -> Vec<Vec<u8>> {
    sent_by(tunn, |tunn, dst| tunn.decapsulate_at(None, datagram, dst, now))
}

/// What the specification has a responder compute at a first handshake: `es`, `ss`, `ee` and `se`,
/// and one decapsulation.
fn work_of(suite: Suite) -> usize {
    4 * usize::from(suite.row().x25519) + usize::from(suite.row().to_responder.is_some())
}

#[test]
fn one_socket_serves_500_tunnels_of_all_suites_with_one_handshakes_work_each() {
    /// So many clients call at once, which fits any socket's buffer.
    const CROWD: usize = 10;
    // Classic McEliece keys are slow to make, so each of its suites gets one client.
    let quick = Suite::ALL.iter().filter(|suite| !suite.uses_mceliece()).cycle();
    let suites: Vec<Suite> = Suite::ALL.iter().chain(quick).copied().take(500).collect();
    let mut server = Server::new(Suite::ALL);
    let mut clients: Vec<Tunn> = (0..).zip(&suites).map(|(i, &it)| server.add(it, i)).collect();

    let [socket, far] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    far.connect(socket.local_addr().unwrap()).unwrap();
    [&socket, &far].iter().for_each(|it| it.set_read_timeout(Some(60 * SECOND)).unwrap());
    let (now, mut buffer, mut echoes) = (server.now, [0; 2048], 0);

    for first in (0..clients.len()).step_by(CROWD) {
        let mut to_server = Vec::new();
        for (index, client) in (0..).zip(&mut clients).skip(first).take(CROWD) {
            to_server
                .extend(sent_by(client, |it, dst| it.encapsulate_at(&packet(index), dst, now)));
        }
        // By their place in their message, so that the messages are interleaved.
        to_server.sort_by_key(|datagram| datagram[2]);
        while !to_server.is_empty() {
            to_server.iter().for_each(|datagram| _ = far.send(datagram).unwrap());
            let mut replies = 0;
            for _ in std::mem::take(&mut to_server) {
                let (len, source) = socket.recv_from(&mut buffer).unwrap();
                for reply in server.receive(source, &buffer[..len]).unwrap() {
                    socket.send_to(&reply, source).unwrap();
                    replies += 1;
                }
            }
            for _ in 0..replies {
                let len = far.recv(&mut buffer).unwrap();
                let index = Tunn::index_of(&buffer[..len]).unwrap();
                let client = &mut clients[index as usize];
                match client.decapsulate_at(None, &buffer[..len], &mut [0; 2048], now) {
                    TunnResult::WriteToNetwork(datagram) => to_server.push(datagram.to_vec()),
                    TunnResult::WriteToTunnelV4(echo, _) => {
                        assert_eq!(echo, packet(index));
                        echoes += 1;
                    }
                    TunnResult::Done => {}
                    other => panic!("{other:?}"),
                }
                to_server.extend(client.drain());
            }
        }
    }
    assert_eq!(echoes, 500);
    assert_eq!(Suite::ALL.iter().map(|&suite| server.completed(suite)).sum::<u64>(), 500);
    assert_eq!(server.work, suites.into_iter().map(work_of).sum::<usize>());
}

#[test]
fn confirmed_handshakes_give_their_cost_back_to_the_router() {
    let mut server = Server::new(&[Suite::WireGuard]);
    // More than the burst, and no time passes.
    for index in 0..11 {
        let mut client = server.add(Suite::WireGuard, index);
        (0..100).for_each(|_| _ = server.connect(&mut client, source(0)));
    }
    assert_eq!(server.completed(Suite::WireGuard), 1100);
}

#[test]
fn all_tunnels_share_one_limit_and_a_cookie_gets_past_it() {
    let suite = Suite::L1MlKem768;
    let mut server = Server::new(&[Suite::WireGuard, suite]);
    let mut honest = server.add(suite, 100);
    let mut hellos = Vec::new();
    for index in 0..100 {
        hellos.extend(init_hello(&mut server.add(Suite::WireGuard, index), server.now));
    }
    // Each tunnel's is repeated, 32 times in all.
    let mut cookie_replies = 0;
    for (number, hello) in (0..3200).zip(hellos.iter().cycle()) {
        let replies = server.receive(source(number), hello).unwrap_or_default();
        cookie_replies += replies.iter().filter(|reply| reply[0] == COOKIE_REPLY).count();
    }
    // The burst is read. Then half a queue waits, and the rest are asked for cookies.
    assert_eq!(server.work, 100 * work_of(Suite::WireGuard) + (1024 - 100));
    assert_eq!(cookie_replies, 3200 - 1024 - 2048);

    let home = source(5000);
    assert_eq!(server.connect(&mut honest, home), [COOKIE_REPLY]);
    server.now = server.router.next_timer_update().unwrap();
    server.router.update_timers(server.now);
    for (to, reply) in server.router.drain().collect::<Vec<_>>() {
        assert_eq!(to, home);
        for datagram in answer(&mut honest, &reply, server.now) {
            server.receive(home, &datagram).unwrap();
        }
    }
    assert_eq!(server.completed(suite), 1);
}

#[test]
fn replies_that_nobody_drains_are_bounded() {
    let mut server = Server::new(&[Suite::WireGuard]);
    let hello = init_hello(&mut server.add(Suite::WireGuard, 0), server.now).remove(0);
    (0..5000).for_each(|number| _ = server.router.route(source(number), &hello, server.now));
    assert_eq!(server.router.drain().count(), MAX_PENDING);
}

#[test]
fn what_has_no_tunnel_is_an_error_that_says_why() {
    use WireGuardError::*;
    let suite = Suite::L3MlKem768;
    let mut server = Server::new(&[suite]);
    let mut client = server.add(suite, 0xab00_0001);
    server.connect(&mut client, source(0));
    let now = server.now;
    let transport = sent_by(&mut client, |it, dst| it.encapsulate_at(&[], dst, now)).remove(0);
    assert!(matches!(server.router.route(source(0), &transport, now), Ok(Some(0xab00_0001))));

    let hello = init_hello(&mut client, now);
    let mut ours = server.tunns.remove(&0xab00_0001).unwrap();
    let mut buffer = [0; 2048];
    let unrouted = ours.decapsulate_at(None, &hello[0], &mut buffer, now);
    assert!(matches!(unrouted, TunnResult::Err(UnexpectedPacket)));
    drop(ours);

    let mut refusal = |message: &[Vec<u8>]| {
        message.iter().find_map(|datagram| server.receive(source(0), datagram).err()).unwrap()
    };
    let call = |suite, to| init_hello(&mut tunn(&key(suite, 2), &key(suite, to), None, 2), now);
    assert!(matches!(refusal(&hello), WrongKey));
    assert!(matches!(refusal(&[transport]), WrongIndex));
    assert!(matches!(refusal(&call(suite, 3)), InvalidMac));
    assert!(matches!(refusal(&call(Suite::WireGuard, SERVER)), WrongPacketType));
    assert!(matches!(refusal(&[Vec::new()]), InvalidPacket));
}

#[test]
fn a_suite_a_peer_and_an_index_are_each_taken_once() {
    let suite = Suite::WireGuard;
    assert_eq!(Router::new([key(suite, 0), key(suite, 1)]).unwrap_err(), NewError::DuplicateSuite);
    let mut router = Router::new([key(suite, SERVER)]).unwrap();
    let mut add = |key: PrivateKey, index| router.new_tunn(key.public_key(), None, None, index);
    let first = add(key(suite, 1), 1).unwrap();
    assert_eq!(add(key(suite, 1), 2).unwrap_err(), NewError::DuplicatePeer);
    assert_eq!(add(key(suite, 2), 1 << 24 | 1).unwrap_err(), NewError::DuplicateIndex);
    assert_eq!(add(key(suite, SERVER), 2).unwrap_err(), NewError::OwnKey);
    assert_eq!(add(key(Suite::L1MlKem768, 2), 2).unwrap_err(), NewError::SuiteMismatch);
    drop(first);
    assert!(add(key(suite, 1), 1).is_ok());
}

#[test]
fn the_router_erases_the_unconfirmed_handshakes_of_an_idle_tunnel() {
    let mut server = Server::new(&[Suite::L1MlKem768]);
    let (mut client, start) = (server.add(Suite::L1MlKem768, 0), server.now);
    for after in [0, 10] {
        server.now = start + after * SECOND;
        for datagram in init_hello(&mut client, server.now) {
            server.receive(source(0), &datagram).unwrap();
        }
    }
    let mut last = start;
    while let Some(next) = server.router.next_timer_update() {
        assert!(next > last && server.tunns[&0].device.session_index.read().deadline().is_some());
        server.router.update_timers(next);
        last = next;
    }
    assert_eq!(last, start + 190 * SECOND);
    assert_eq!(server.tunns[&0].device.session_index.read().deadline(), None);
}

#[test]
fn a_servers_tunnel_can_call_its_peer() {
    let mut server = Server::new(&[Suite::L3MlKem1024]);
    let mut client = server.add(Suite::L3MlKem1024, 0);
    let ours = server.tunns.get_mut(&0).unwrap();
    let now = ours.next_timer_update().unwrap();
    assert!(now > server.now + 20 * SECOND);
    let hello = sent_by(ours, |tunn, dst| tunn.update_timers_at(dst, now));
    for reply in hello.iter().flat_map(|datagram| answer(&mut client, datagram, now)) {
        assert!(matches!(server.router.route(source(0), &reply, now), Ok(Some(0))));
        answer(server.tunns.get_mut(&0).unwrap(), &reply, now);
    }
    assert_eq!(server.completed(Suite::L3MlKem1024), 1);
}
