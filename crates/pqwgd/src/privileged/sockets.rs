//! The tunnel's sockets, as the privileged side makes and marks them.

use std::io;
use std::net::SocketAddr;

use socket2::Socket;

use super::Binding;
use crate::Error;
use crate::datapath::{UdpSockets, means_no_ipv6};
use crate::sys::socket::SocketFactory;
use crate::sys::udp::{self, Uplinks};
use crate::sys::{explain, tcp};

/// It holds the same sockets as the tunnel, so a new mark reaches that too.
#[derive(Default)]
pub(super) struct Sockets {
    factory: SocketFactory,
    udp: Option<UdpSockets>,
    /// Somebody has named the UDP port, so it must stay.
    pub is_port_fixed: bool,
    tcp_port: Option<u16>,
    listeners: Vec<Socket>,
    pub fwmark: u32,
    /// The mark that our routes and firewall rules expect.
    pub host_mark: u32,
    uplinks: Uplinks,
    pub endpoints: Vec<SocketAddr>,
}

/// Sockets that nothing uses yet, each twice over.
#[derive(Default)]
pub(super) struct NewSockets {
    udp: Option<[UdpSockets; 2]>,
    tcp: Option<(Option<u16>, [Vec<Socket>; 2])>,
}

/// The ports that a configuration names.
#[derive(Clone, Copy)]
pub(super) struct Ports {
    pub udp: Option<u16>,
    pub tcp: Option<u16>,
}

impl Sockets {
    pub fn new(factory: SocketFactory, udp: UdpSockets, fwmark: u32) -> Sockets {
        Sockets { factory, udp: Some(udp), fwmark, ..Sockets::default() }
    }

    pub fn udp_port(&self) -> Option<u16> {
        self.udp.as_ref().map(UdpSockets::port)
    }

    /// Those that stay as they are, but for a new UDP port.
    pub fn ports_with(&self, udp: Option<u16>) -> Ports {
        Ports { udp, tcp: self.tcp_port }
    }

    /// Opens those of `ports` that are not open. UDP port 0 is any other.
    pub fn bind(&self, ports: Ports, fwmark: u32) -> Result<NewSockets, Error> {
        let current = self.udp_port().ok_or(Error::Stopped)?;
        let udp = ports.udp.filter(|&port| port != current).map(|port| self.bind_udp(port, fwmark));
        let udp = udp.transpose().map_err(Error::Network)?;
        let tcp = (ports.tcp != self.tcp_port).then(|| self.listen(ports.tcp, fwmark));
        let tcp = tcp.transpose().map_err(Error::Network)?;
        Ok(NewSockets { udp, tcp: tcp.map(|listeners| (ports.tcp, listeners)) })
    }

    fn bind_udp(&self, port: u16, fwmark: u32) -> io::Result<[UdpSockets; 2]> {
        let sockets = UdpSockets::open(&self.factory, port, fwmark)?;
        if self.uplinks != Uplinks::default() {
            sockets.set_uplinks(self.uplinks)?;
        }
        Ok([sockets.try_clone()?, sockets])
    }

    fn listen(&self, port: Option<u16>, fwmark: u32) -> io::Result<[Vec<Socket>; 2]> {
        let Some(port) = port else { return Ok(Default::default()) };
        let mut listeners = Vec::new();
        let factory = &self.factory;
        for ip in [false, true].into_iter().filter_map(|is_ipv6| factory.address(is_ipv6)) {
            match tcp::listen(factory, (ip, port).into(), fwmark) {
                Ok(listener) => listeners.push(self.on_uplink(listener, ip.is_ipv6())?),
                Err(error) if ip.is_ipv6() && !factory.has_chosen() && means_no_ipv6(&error) => {}
                Err(error) => {
                    return Err(explain(error, format!("cannot listen on TCP port {port}")));
                }
            }
        }
        Ok([listeners.iter().map(Socket::try_clone).collect::<io::Result<_>>()?, listeners])
    }

    /// One that goes around the tunnel as its datagrams do, and has yet to connect.
    pub fn tcp_socket(&self, is_ipv6: bool) -> io::Result<Socket> {
        self.on_uplink(tcp::for_dialling(&self.factory, is_ipv6, self.fwmark)?, is_ipv6)
    }

    fn on_uplink(&self, socket: Socket, is_ipv6: bool) -> io::Result<Socket> {
        match self.uplinks.of_family(is_ipv6) {
            0 => Ok(socket),
            link => udp::bind_to_link(&socket, is_ipv6, link).map(|()| socket),
        }
    }

    pub fn set_mark(&mut self, fwmark: u32) -> Result<(), Error> {
        if let Some(sockets) = self.udp.as_ref().filter(|_| fwmark != self.fwmark) {
            sockets.set_mark(fwmark).map_err(Error::Network)?;
            self.fwmark = fwmark;
            let marked = self.listeners.iter().try_for_each(|it| udp::set_mark(it, fwmark));
            marked.map_err(Error::Network)?;
        }
        Ok(())
    }

    /// It fails only if a link has just gone, and then the monitor will choose another.
    pub fn set_uplinks(&mut self, uplinks: Uplinks) {
        let Some(sockets) = self.udp.as_ref().filter(|_| uplinks != self.uplinks) else { return };
        self.uplinks = uplinks;
        let listeners = self.listeners.iter().try_for_each(|listener| {
            let is_ipv6 = listener.local_addr()?.is_ipv6();
            udp::bind_to_link(listener, is_ipv6, uplinks.of_family(is_ipv6))
        });
        if let Err(error) = sockets.set_uplinks(uplinks).and(listeners) {
            tracing::warn!("{error}");
        }
    }

    pub fn switch_to(&mut self, new: NewSockets) -> Binding {
        let sockets = new.udp.map(|[ours, theirs]| {
            self.udp = Some(ours);
            theirs
        });
        let listeners = new.tcp.map(|(port, [ours, theirs])| {
            self.tcp_port = port;
            self.listeners = ours;
            theirs
        });
        Binding { sockets, listeners, fwmark: self.fwmark, mtu: None }
    }
}
