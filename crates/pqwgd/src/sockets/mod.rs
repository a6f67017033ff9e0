//! TCP, UDP and name lookups through a tunnel that needs no root. It comes with the feature
//! `sockets`.
//!
//! ```no_run
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let (tunnel, sockets) = pqwgd::Tunnel::from_file("wg0.conf").start_with_sockets().await?;
//! let mut stream = sockets.connect_to_host("wiki.internal", 80).await?;
//! stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
//! let mut page = String::new();
//! stream.read_to_string(&mut page).await?;
//! tunnel.shutdown().await?;
//! # Ok(())
//! # }
//! ```
//!
//! Nothing here uses the host's network or its resolver. Once the tunnel has stopped, every call
//! fails with [`NetworkDown`](ErrorKind::NetworkDown).

mod driver;
mod lookup;
mod stack;
mod tcp;
mod udp;

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use pqwg_core::Device;
use tokio::task::JoinSet;
use tokio::time::timeout;

use driver::{Shared, stopped};
#[cfg(feature = "cli")]
pub(crate) use stack::MAX_CONNECTIONS;
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;

use crate::PacketChannel;
use crate::config::{Address, Interface};

/// How long one of a host's addresses is tried alone (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);

/// Opens sockets in a tunnel. It comes from
/// [`start_with_sockets`](crate::Builder::start_with_sockets), and is cheap to clone.
///
/// It keeps the `Address`, `DNS` and `MTU` that the tunnel started with. Changes of peers apply at
/// once.
#[derive(Clone)]
pub struct Sockets(Arc<Shared>);

impl Sockets {
    pub(crate) fn new(
        packets: PacketChannel,
        interface: Interface,
        device: Weak<Device>,
        mtu: u16,
    ) -> Sockets {
        Sockets(Shared::spawn(packets, interface, device, mtu))
    }

    /// Opens a TCP connection.
    ///
    /// # Errors
    /// At once, [`NetworkUnreachable`](ErrorKind::NetworkUnreachable) if no peer has the address,
    /// it is our own, or we have none in its IP version. [`TimedOut`](ErrorKind::TimedOut) after 30
    /// seconds of silence. [`QuotaExceeded`](ErrorKind::QuotaExceeded) if 4,096 connections are
    /// open.
    pub async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let (local, remote) = self.route(address)?;
        TcpStream::connect(self.0.clone(), local, remote).await
    }

    /// [Looks up](Self::lookup) `host`, and [connects](Self::connect) to the first of its addresses
    /// that answers. Each has a head start of 250 ms on the next.
    pub async fn connect_to_host(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        self.connect_to_any(self.lookup(host).await?, port).await
    }

    /// Listens for TCP connections on `port`, or on a free one if that is 0.
    pub fn listen(&self, port: u16) -> io::Result<TcpListener> {
        TcpListener::bind(self.0.clone(), port)
    }

    /// Opens a UDP socket on `port`, or on a free one if that is 0.
    pub fn bind_udp(&self, port: u16) -> io::Result<UdpSocket> {
        UdpSocket::bind(self.clone(), port)
    }

    /// Asks the configuration's `DNS` servers for a name's addresses, with its search domains. It
    /// returns at least one, in the IP versions in which we have an address. An IP address stands
    /// for itself.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if the name has no address, or `DNS` names no server.
    pub async fn lookup(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        lookup::addresses(self, host).await
    }

    /// The first address's IP version and the other take turns.
    pub(crate) async fn connect_to_any(
        &self,
        addresses: Vec<IpAddr>,
        port: u16,
    ) -> io::Result<TcpStream> {
        let mut waiting = alternate(addresses).into_iter();
        let mut attempts = JoinSet::new();
        let mut failure = io::Error::from(ErrorKind::NetworkUnreachable);
        loop {
            if let Some(ip) = waiting.next() {
                let sockets = self.clone();
                attempts.spawn(async move { sockets.connect(SocketAddr::new(ip, port)).await });
            }
            let patience = if waiting.len() > 0 { HEAD_START } else { Duration::MAX };
            let Ok(finished) = timeout(patience, attempts.join_next()).await else { continue };
            match finished.map(|joined| joined.unwrap_or_else(|_| Err(stopped()))) {
                Some(Ok(stream)) => return Ok(stream),
                // An address with no route says the least about the host.
                Some(Err(error)) if failure.kind() == ErrorKind::NetworkUnreachable => {
                    failure = error;
                }
                Some(Err(_)) => {}
                None => return Err(failure),
            }
        }
    }

    /// Our address for a packet to `target`, and the target as that packet names it.
    pub(crate) fn route(&self, target: SocketAddr) -> io::Result<(IpAddr, SocketAddr)> {
        let ip = target.ip().to_canonical();
        let unreachable = |why: String| io::Error::new(ErrorKind::NetworkUnreachable, why);
        if target.port() == 0 {
            return Err(io::Error::new(ErrorKind::InvalidInput, "nothing listens on port 0"));
        }
        if !stack::is_unicast(ip) {
            return Err(unreachable(format!("{ip} is not the address of a host in the tunnel")));
        }
        if self.0.interface.addresses.iter().any(|own| own.ip() == ip) {
            return Err(unreachable(format!("{ip} is our own address, and there is no loopback")));
        }
        self.0.check_running()?;
        if self.0.device.upgrade().ok_or_else(stopped)?.peer_for(ip).is_none() {
            return Err(unreachable(format!("no peer has {ip} in its AllowedIPs")));
        }
        let own = self.0.interface.addresses.iter();
        let own =
            own.filter(|own| own.ip().is_ipv6() == ip.is_ipv6() && stack::is_unicast(own.ip()));
        let is_elsewhere = |own: &&Address| !own.network().contains(ip);
        let source = own.min_by_key(is_elsewhere).ok_or_else(|| {
            unreachable(format!("the tunnel has no Address in the IP version of {ip}"))
        })?;
        Ok((source.ip(), SocketAddr::new(ip, target.port())))
    }

    /// Waits until the last resets and ACKs would outlast a stop of the tunnel.
    #[cfg(feature = "cli")]
    pub(crate) async fn flush(&self) {
        while self.0.check_running().is_ok() && !self.0.is_flushed() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// As it was at the start, and without its keys.
    #[cfg(feature = "cli")]
    pub(crate) fn interface(&self) -> &Interface {
        &self.0.interface
    }
}

fn alternate(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let leads = |address: &IpAddr| address.is_ipv6() == addresses[0].is_ipv6();
    let (first, second): (Vec<_>, Vec<_>) = addresses.iter().copied().partition(leads);
    let pairs = (0..addresses.len()).flat_map(|index| [first.get(index), second.get(index)]);
    pairs.flatten().copied().collect()
}

impl fmt::Debug for Sockets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses = &self.0.interface.addresses;
        f.debug_struct("Sockets").field("addresses", addresses).finish_non_exhaustive()
    }
}
