//! Fetches an HTTP page from a second peer in this process, through a post-quantum tunnel.
//!
//! Neither peer has a network interface. Each pairs a tunnel's packet channel with smoltcp, a
//! TCP/IP stack in userspace, so this needs no root:
//!
//! ```text
//! cargo run --example embedded
//! ```

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use pqwgd::config::{Config, Peer};
use pqwgd::{PacketChannel, PrivateKey, Suite, Tunnel};
use smoltcp::iface::{Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::socket::tcp;
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const PAGE: &str = "Hello from the far end of a post-quantum tunnel.\n";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let server_key = pqwgd::generate_key(Suite::default())?;
    let client_key = pqwgd::generate_key(Suite::default())?;

    let mut client_peer = Peer::new(client_key.public_key());
    client_peer.allowed_ips.push(IpAddr::from(CLIENT).into());
    let (server, server_packets) = start("server", &server_key, client_peer).await?;

    let mut server_peer = Peer::new(server_key.public_key());
    server_peer.allowed_ips.push(IpAddr::from(SERVER).into());
    server_peer.endpoint = Some(SocketAddr::from(([127, 0, 0, 1], server.listen_port())).into());
    let (client, client_packets) = start("client", &client_key, server_peer).await?;

    let mut server_stack = Stack::new(SERVER, server_packets);
    let mut client_stack = Stack::new(CLIENT, client_packets);
    let response = tokio::select! {
        response = fetch(&mut client_stack) => response?,
        Err(error) = serve(&mut server_stack) => return Err(error),
        () = tokio::time::sleep(Duration::from_secs(30)) => return Err("no answer".into()),
    };
    if !response.ends_with(PAGE) {
        return Err(format!("the wrong page came: {response:?}").into());
    }
    let peer = &client.status().await?.peers[0];
    println!("{response}\nSuite {}, {} bytes received.", peer.suite, peer.rx_bytes);

    client.shutdown().await?;
    server.shutdown().await?;
    Ok(())
}

async fn start(name: &str, key: &PrivateKey, peer: Peer) -> Result<(Tunnel, PacketChannel)> {
    let mut config = Config::default();
    config.interface.private_keys.push(key.clone());
    config.peers.push(peer);
    Ok(Tunnel::builder(name, config).start_in_process().await?)
}

async fn fetch(stack: &mut Stack) -> Result<String> {
    let socket: &mut tcp::Socket = stack.sockets.get_mut(stack.socket);
    socket.connect(stack.interface.context(), (SERVER, 80), 49152)?;
    stack.run_until(|socket| socket.may_send()).await?;
    stack.socket().send_slice(b"GET / HTTP/1.0\r\n\r\n")?;

    // The server closes its side once it has sent the page.
    stack.run_until(|socket| socket.state() == tcp::State::CloseWait).await?;
    let response = stack.socket().recv(|bytes| (bytes.len(), bytes.to_vec()))?;
    Ok(String::from_utf8(response)?)
}

async fn serve(stack: &mut Stack) -> Result<()> {
    stack.socket().listen(80)?;
    let is_whole = |request: &[u8]| request.ends_with(b"\r\n\r\n");
    stack.run_until(|socket| socket.peek(usize::MAX).is_ok_and(is_whole)).await?;

    let response = format!("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{PAGE}", PAGE.len());
    stack.socket().send_slice(response.as_bytes())?;
    stack.socket().close();
    stack.run_until(|socket| !socket.is_open()).await
}

/// A host with one address and one TCP socket, whose only link is a tunnel.
struct Stack {
    link: Link,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
}

impl Stack {
    fn new(address: Ipv4Addr, tunnel: PacketChannel) -> Stack {
        let mut link = Link { tunnel, received: VecDeque::new() };
        let config = smoltcp::iface::Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut link, Instant::now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 24)]));

        let buffer = || tcp::SocketBuffer::new(vec![0; 65_535]);
        let mut sockets = SocketSet::new(Vec::new());
        let socket = sockets.add(tcp::Socket::new(buffer(), buffer()));
        Stack { link, interface, sockets, socket }
    }

    fn socket(&mut self) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(self.socket)
    }

    /// Moves packets and runs TCP's timers until the socket is as `done` wants it.
    async fn run_until(&mut self, done: impl Fn(&mut tcp::Socket) -> bool) -> Result<()> {
        let mut buffer = vec![0; 65_535];
        loop {
            self.interface.poll(Instant::now(), &mut self.link, &mut self.sockets);
            if done(self.socket()) {
                return Ok(());
            }
            let timer = self.interface.poll_delay(Instant::now(), &self.sockets);
            let wait = timer.map_or(Duration::MAX, Duration::from);
            if let Ok(length) = tokio::time::timeout(wait, self.link.tunnel.recv(&mut buffer)).await
            {
                self.link.received.push_back(buffer[..length?].to_vec());
            }
        }
    }
}

/// The tunnel, as a network device for smoltcp.
struct Link {
    tunnel: PacketChannel,
    received: VecDeque<Vec<u8>>,
}

struct Incoming(Vec<u8>);
struct Outgoing<'a>(&'a PacketChannel);

impl phy::Device for Link {
    type RxToken<'a> = Incoming;
    type TxToken<'a> = Outgoing<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Incoming, Outgoing<'_>)> {
        Some((Incoming(self.received.pop_front()?), Outgoing(&self.tunnel)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        Some(Outgoing(&self.tunnel))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = 1420;
        capabilities
    }
}

impl phy::RxToken for Incoming {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let mut packet = vec![0; length];
        let result = write(&mut packet);
        // A busy tunnel drops the packet, as any link may, and TCP sends it again.
        let _ = self.0.try_send(&packet);
        result
    }
}
