//! UDP sockets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use tokio::sync::Notify;

use super::Sockets;
use super::driver::stopped;
use super::stack::Flow;

/// Sends and receives datagrams through the tunnel, on one port of all our addresses.
///
/// Every method takes `&self`, so tasks can share it in an [`Arc`].
pub struct UdpSocket {
    sockets: Sockets,
    port: u16,
    changed: Arc<Notify>,
}

impl UdpSocket {
    pub(super) fn bind(sockets: Sockets, port: u16) -> io::Result<UdpSocket> {
        sockets.0.check_running()?;
        let (port, changed) = sockets.0.stack.lock().udp.bind(port)?;
        Ok(UdpSocket { sockets, port, changed })
    }

    /// Sends one datagram of up to 65,507 bytes, in fragments if it exceeds the MTU. It waits while
    /// the tunnel is busy.
    pub async fn send_to(&self, data: &[u8], target: SocketAddr) -> io::Result<usize> {
        let (source, remote) = self.sockets.route(target)?;
        let flow = Flow { local: SocketAddr::new(source, self.port), remote };
        let shared = &self.sockets.0;
        let packets = shared.stack.lock().udp_packets(flow, data)?;
        shared.packets.send_all(packets.iter().map(Vec::as_slice)).await.map_err(|_| stopped())?;
        Ok(data.len())
    }

    /// Waits for one datagram, and returns its length and sender. What does not fit into `buffer`
    /// is cut off. Dropping the future loses no datagram.
    ///
    /// Up to 256 KiB wait to be received. Past that, new ones are dropped.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (data, source) = self.receive().await?;
        Ok((io::Read::read(&mut &data[..], buffer)?, source))
    }

    /// The port that it is bound to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Needs no buffer while it waits.
    pub(crate) async fn receive(&self) -> io::Result<(Vec<u8>, SocketAddr)> {
        self.sockets.0.wait_for(&self.changed, |stack| stack.udp.take(self.port)).await
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        self.sockets.0.stack.lock().udp.unbind(self.port);
    }
}

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UdpSocket").field("port", &self.port).finish()
    }
}
