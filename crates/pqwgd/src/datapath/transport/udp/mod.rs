//! The UDP sockets: one for each address family, on one port.

mod backlog;
mod send;
#[cfg(any(target_vendor = "apple", test))]
mod sources;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::slice::ChunksExactMut;

use arrayvec::ArrayVec;
use parking_lot::{Mutex, RwLock};
use pqwg_core::{Output, Protocol, Transmit};
use rustix::io::Errno;
use socket2::{Socket, Type};

use super::{MAX_RECEIVED, MAX_SOURCES, Received, SendFeedback, SocketDrops, Transport};
use crate::sys::socket::SocketFactory;
use crate::sys::udp::{self, Outgoing, Uplinks};
use crate::sys::{clock, explain};
use backlog::Backlogs;
use send::{Message, SendCalls, Sender};

/// A port that is free for IPv4 may be taken for IPv6.
const FREE_PORT_TRIES: usize = 32;

pub struct UdpSockets {
    /// `None` if the application has chosen only an IPv6 address.
    ipv4: Option<Family>,
    /// The same the other way round, and on a host without IPv6.
    ipv6: Option<Family>,
    port: u16,
    sender: Sender,
}

struct Family {
    socket: Socket,
    /// Carries no traffic. Only a connected socket can ask for a path's MTU, and a confined thread
    /// cannot make one.
    probe: Mutex<Socket>,
    /// Written while the socket is set up for a probe of the MTU, and read for any other send.
    mode: RwLock<()>,
    /// `None` without timestamps.
    backlogs: Option<Mutex<Backlogs>>,
    #[cfg(target_vendor = "apple")]
    sources: Mutex<sources::RoutedSources>,
}

impl UdpSockets {
    #[cfg(test)]
    pub fn bind(port: u16, fwmark: u32) -> io::Result<UdpSockets> {
        UdpSockets::open(&SocketFactory::default(), port, fwmark)
    }

    /// Port 0 picks a free one, and mark 0 is none. Large buffers and a mark take `CAP_NET_ADMIN`.
    pub fn open(factory: &SocketFactory, port: u16, fwmark: u32) -> io::Result<UdpSockets> {
        let mut outcome = UdpSockets::try_bind(factory, port);
        for _ in 0..FREE_PORT_TRIES {
            match outcome {
                Err(error) if port == 0 && error.kind() == ErrorKind::AddrInUse => {
                    outcome = UdpSockets::try_bind(factory, port);
                }
                _ => break,
            }
        }
        let sockets = outcome?;
        if fwmark != 0 {
            sockets.set_mark(fwmark)?;
        }
        Ok(sockets)
    }

    fn try_bind(factory: &SocketFactory, mut port: u16) -> io::Result<UdpSockets> {
        let mut families = [None, None];
        for ip in [false, true].into_iter().filter_map(|is_ipv6| factory.address(is_ipv6)) {
            match Family::bind(factory, (ip, port).into()) {
                Ok(family) => port = families[usize::from(ip.is_ipv6())].insert(family).port()?,
                Err(error) if ip.is_ipv6() && !factory.has_chosen() && means_no_ipv6(&error) => {}
                Err(error) => {
                    let of = if ip.is_unspecified() { String::new() } else { format!(" of {ip}") };
                    return Err(explain(
                        error,
                        format_args!("cannot listen on UDP port {port}{of}"),
                    ));
                }
            }
        }
        let [ipv4, ipv6] = families;
        UdpSockets::new(ipv4, ipv6)
    }

    fn new(ipv4: Option<Family>, ipv6: Option<Family>) -> io::Result<UdpSockets> {
        let first = ipv4.as_ref().or(ipv6.as_ref());
        let first = first.ok_or_else(|| io::Error::other("the UDP sockets are missing"))?;
        let sender = Sender::new(udp::has_gso(&first.socket));
        Ok(UdpSockets { port: first.port()?, ipv4, ipv6, sender })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Marks what these sockets send from now on, through any handle. Only Linux has marks.
    /// Another mark can mean other routes, so have the core forget its local addresses afterwards.
    pub fn set_mark(&self, fwmark: u32) -> io::Result<()> {
        let explain = |error| explain(error, format_args!("cannot set fwmark {fwmark:#x}"));
        for family in self.families() {
            udp::set_mark(&family.socket, fwmark).map_err(explain)?;
            udp::set_mark(&family.probe.lock(), fwmark).map_err(explain)?;
        }
        Ok(())
    }

    /// Binds the sockets to these links, for every handle.
    pub(crate) fn set_uplinks(&self, uplinks: Uplinks) -> io::Result<()> {
        let explain = |error| explain(error, format_args!("cannot bind the sockets to the uplink"));
        for (family, is_ipv6) in [(&self.ipv4, false), (&self.ipv6, true)] {
            let Some(family) = family else { continue };
            let link = uplinks.of_family(is_ipv6);
            udp::bind_to_link(&family.socket, is_ipv6, link).map_err(explain)?;
            udp::bind_to_link(&family.probe.lock(), is_ipv6, link).map_err(explain)?;
        }
        Ok(())
    }

    /// Another handle to the same sockets. The port is free once the last is dropped.
    pub fn try_clone(&self) -> io::Result<UdpSockets> {
        let ipv6 = self.ipv6.as_ref().map(Family::try_clone).transpose()?;
        UdpSockets::new(self.ipv4.as_ref().map(Family::try_clone).transpose()?, ipv6)
    }

    /// What another process needs for [`from_fds`](Self::from_fds): two descriptors, or four. The
    /// daemon chooses no address, so the first two are for IPv4.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn into_fds(self) -> Vec<OwnedFd> {
        let families = self.ipv4.into_iter().chain(self.ipv6);
        let sockets = families.flat_map(|family| [family.socket, family.probe.into_inner()]);
        sockets.map(OwnedFd::from).collect()
    }

    /// Needs no privilege.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub fn from_fds(fds: Vec<OwnedFd>) -> io::Result<UdpSockets> {
        let mut sockets = fds.into_iter().map(Socket::from);
        let mut family = || Some(Family::new(sockets.next()?, sockets.next()?));
        UdpSockets::new(family(), family())
    }

    /// One that is refused has not fitted, which is all that its sender wants to know.
    #[cold]
    fn send_mtu_probe(&self, probe: Transmit) {
        let Some(family) = self.family(probe.path.remote) else { return };
        let (is_ipv6, _mode) = (probe.path.remote.is_ipv6(), family.mode.write());
        let message = family.outgoing(&Message { segment_size: None, ..probe.into() });
        // A system that can't forbid fragments finds what works with them.
        _ = udp::set_probing(&family.socket, is_ipv6, true);
        _ = udp::send(family.socket.as_fd(), [message].into_iter());
        _ = udp::set_probing(&family.socket, is_ipv6, false);
    }

    fn families(&self) -> impl Iterator<Item = &Family> {
        self.ipv4.iter().chain(&self.ipv6)
    }

    fn family(&self, remote: SocketAddr) -> Option<&Family> {
        if remote.is_ipv4() { self.ipv4.as_ref() } else { self.ipv6.as_ref() }
    }
}

impl Transport for UdpSockets {
    fn poll_fds(&self) -> ArrayVec<BorrowedFd<'_>, MAX_SOURCES> {
        self.families().map(|family| family.socket.as_fd()).collect()
    }

    fn receive(
        &self,
        source: usize,
        slots: ChunksExactMut<u8>,
        received: &mut ArrayVec<Received, MAX_RECEIVED>,
    ) -> io::Result<()> {
        let family = self.families().nth(source).ok_or(ErrorKind::NotFound)?;
        udp::receive(family.socket.as_fd(), slots, received)?;
        if received.is_empty() {
            // Then these are what made the socket ready.
            family.read_timestamps();
        }
        Ok(())
    }

    fn send(&self, out: &Output, feedback: &mut dyn FnMut(SendFeedback)) {
        let now = clock::monotonic();
        let mut stamped = [None; 2];
        let ours = out.transmits().filter(|transmit| transmit.path.protocol == Protocol::Udp);
        let others = ours.filter(|transmit| {
            if transmit.is_mtu_probe {
                self.send_mtu_probe(*transmit);
            }
            !transmit.is_mtu_probe
        });
        let messages = others.map(Message::from).flat_map(|message| {
            let family = self.family(message.path.remote);
            let [head, tail] = match family.and_then(|family| family.backlogs.as_ref()) {
                Some(backlogs) => backlogs.lock().admit(message, now),
                None => [message, Message { data: &[], ..message }],
            };
            if head.wants_timestamps {
                stamped[usize::from(head.path.remote.is_ipv6())] = family;
            }
            if head.data.len() < message.data.len() {
                let kept = head.datagram_count() + tail.datagram_count();
                self.sender.count_drops(message.datagram_count() - kept);
            }
            [head, tail].into_iter().filter(|part| !part.data.is_empty())
        });
        self.sender.send(self, messages, feedback);
        stamped.into_iter().flatten().for_each(Family::read_timestamps);
    }

    fn drops(&self) -> SocketDrops {
        let receive = self.families().map(|family| u64::from(udp::receive_drops(&family.socket)));
        SocketDrops { receive: receive.sum(), send: self.sender.drops() }
    }
}

impl SendCalls for UdpSockets {
    fn send_some(&self, messages: &[Message]) -> Result<usize, Errno> {
        let family = messages.first().and_then(|first| self.family(first.path.remote));
        let family = family.ok_or(Errno::AFNOSUPPORT)?;
        let _mode = family.mode.read();
        udp::send(family.socket.as_fd(), messages.iter().map(|message| family.outgoing(message)))
    }

    fn max_datagram(&self, remote: SocketAddr) -> Option<usize> {
        let mtu = udp::path_mtu(&self.family(remote)?.probe.lock(), remote)?;
        mtu.checked_sub(if remote.is_ipv4() { 20 + 8 } else { 40 + 8 })
    }
}

impl Family {
    fn new(socket: Socket, probe: Socket) -> Family {
        let backlogs = udp::has_timestamps(&socket).then(|| Backlogs::new().into());
        Family {
            socket,
            probe: probe.into(),
            mode: RwLock::default(),
            backlogs,
            #[cfg(target_vendor = "apple")]
            sources: Mutex::default(),
        }
    }

    fn bind(factory: &SocketFactory, address: SocketAddr) -> io::Result<Family> {
        let open = || factory.open(address.is_ipv6(), Type::DGRAM);
        let socket = open()?;
        udp::configure(&socket, address.is_ipv6())?;
        socket.bind(&address.into())?;
        Ok(Family::new(socket, open()?))
    }

    fn port(&self) -> io::Result<u16> {
        let address = self.socket.local_addr()?.as_socket();
        Ok(address.ok_or(ErrorKind::InvalidInput)?.port())
    }

    fn try_clone(&self) -> io::Result<Family> {
        Ok(Family::new(self.socket.try_clone()?, self.probe.lock().try_clone()?))
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn outgoing<'m>(&self, message: &Message<'m>) -> Outgoing<'m> {
        message.outgoing()
    }

    #[cfg(target_vendor = "apple")]
    fn outgoing<'m>(&self, message: &Message<'m>) -> Outgoing<'m> {
        let route = |remote| udp::routed_source(&self.probe.lock(), remote);
        let path = self.sources.lock().unpin(message.path, clock::monotonic(), route);
        Outgoing { path, ..message.outgoing() }
    }

    fn read_timestamps(&self) {
        if let Some(backlogs) = &self.backlogs {
            let mut backlogs = backlogs.lock();
            udp::read_timestamps(&self.socket, |stamp| backlogs.note(stamp, clock::monotonic()));
        }
    }
}

pub fn means_no_ipv6(error: &io::Error) -> bool {
    let absent = [Errno::AFNOSUPPORT, Errno::PROTONOSUPPORT, Errno::ADDRNOTAVAIL];
    Errno::from_io_error(error).is_some_and(|errno| absent.contains(&errno))
}
