//! A tunnel with one inner address, and ways to see whether packets cross it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use pqwgd::config::{Config, Peer};
use pqwgd::{Builder, Fingerprint, PacketChannel, PeerStatus, PrivateKey, Suite, Tunnel};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// How long anything that should happen may take on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
const DESCRIPTORS: u64 = 4096;

/// A key, and the inner address 10.0.0.`number`.
#[derive(Clone)]
pub struct Identity {
    pub key: PrivateKey,
    number: u8,
}

pub struct Node {
    pub id: Identity,
    pub tunnel: Tunnel,
    pub packets: PacketChannel,
}

impl Identity {
    pub fn new(number: u8) -> Identity {
        Identity::in_suite(number, Suite::default())
    }

    pub fn in_suite(number: u8, suite: Suite) -> Identity {
        raise_descriptor_limit();
        Identity { key: pqwgd::generate_key(suite).unwrap(), number }
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.key.public_key().fingerprint()
    }

    pub fn ip(&self) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, self.number)
    }

    /// This identity as another's peer, with no endpoint.
    pub fn peer(&self) -> Peer {
        let mut peer = Peer::new(self.key.public_key());
        peer.allowed_ips.push(IpAddr::from(self.ip()).into());
        peer
    }

    pub fn config(&self, peers: impl IntoIterator<Item = Peer>) -> Config {
        let mut config = Config::default();
        config.interface.private_keys.push(self.key.clone());
        config.peers.extend(peers);
        config
    }

    pub fn builder(&self, peers: impl IntoIterator<Item = Peer>) -> Builder {
        Tunnel::builder("test", self.config(peers))
    }

    pub async fn start(&self, builder: Builder) -> Node {
        let (tunnel, packets) = builder.start_in_process().await.unwrap();
        Node { id: self.clone(), tunnel, packets }
    }

    /// Starts a node whose one peer is `hub`, at its address.
    pub async fn dial(&self, hub: &Node) -> Node {
        self.start(self.builder([hub.dialled()])).await
    }
}

impl Node {
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.tunnel.listen_port()).into()
    }

    /// This node as another's peer, with its endpoint.
    pub fn dialled(&self) -> Peer {
        let mut peer = self.id.peer();
        peer.endpoint = Some(self.address().into());
        peer
    }

    pub async fn view_of(&self, peer: &Identity) -> PeerStatus {
        self.tunnel.status().await.unwrap().peer(peer.fingerprint()).unwrap().clone()
    }

    pub async fn send_to(&self, to: &Identity) {
        self.packets.send(&packet(&self.id, to)).await.unwrap();
    }

    /// Sends one packet, which must arrive unchanged.
    pub async fn reaches(&self, to: &Node) {
        self.send_to(&to.id).await;
        let mut buffer = [0; 100];
        let length = soon(to.packets.recv(&mut buffer)).await.unwrap();
        assert_eq!(buffer[..length], packet(&self.id, &to.id));
    }

    /// Runs `work` while packets cross both ways, one at a time, so that any loss fails the test.
    pub async fn chats_with<T>(&self, other: &Node, work: impl Future<Output = T>) -> T {
        let is_done = std::cell::Cell::new(false);
        let chat = async {
            while !is_done.get() {
                self.reaches(other).await;
                other.reaches(self).await;
            }
        };
        let work = async { (work.await, is_done.set(true)).0 };
        tokio::join!(chat, work).1
    }
}

/// macOS starts a process with room for 256, which tests that run side by side come close to.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(DESCRIPTORS, |maximum| maximum.min(DESCRIPTORS));
    if limit.current.is_some_and(|current| current < wanted) {
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit }).unwrap();
    }
}

/// A hub, and a client that has connected to it.
pub async fn connected(hub: impl FnOnce(&Identity, &Identity) -> Builder) -> (Node, Node) {
    let (hub_id, client_id) = (Identity::new(1), Identity::new(2));
    let hub = hub_id.start(hub(&hub_id, &client_id)).await;
    let client = client_id.dial(&hub).await;
    client.reaches(&hub).await;
    (hub, client)
}

pub fn plain_hub(hub: &Identity, client: &Identity) -> Builder {
    hub.builder([client.peer()])
}

pub fn free_tcp_port() -> u16 {
    std::net::TcpListener::bind("0.0.0.0:0").unwrap().local_addr().unwrap().port()
}

pub fn packet(from: &Identity, to: &Identity) -> Vec<u8> {
    let header = [0x45, 0, 0, 24, 0, 0, 0, 0, 64, 253, 0, 0];
    [&header[..], &from.ip().octets(), &to.ip().octets(), b"ping"].concat()
}

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it happens in time")
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "waited in vain for: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
