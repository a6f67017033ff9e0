//! The UDP sockets: one for each address family, on one port.

mod batch;
mod options;
mod send;
#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use parking_lot::Mutex;
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

pub(super) use batch::{MAX_RECEIVED, Received, receive};
pub(super) use send::{Lesson, Message};

use send::{Sender, Wire};

/// A port that is free for IPv4 may be taken for IPv6.
const FREE_PORT_TRIES: usize = 32;

pub(super) struct Sockets {
    ipv4: Family,
    /// `None` on a host without IPv6.
    ipv6: Option<Family>,
    port: u16,
    fwmark: u32,
    sender: Sender,
}

struct Family {
    socket: Socket,
    /// Carries no traffic. Only a connected socket can ask for a path's MTU, and a confined thread
    /// cannot make one.
    probe: Mutex<Socket>,
}

impl Sockets {
    pub(super) fn bind(port: u16, fwmark: u32) -> io::Result<Sockets> {
        let mut outcome = Sockets::try_bind(port, fwmark);
        for _ in 0..FREE_PORT_TRIES {
            match outcome {
                Err(error) if port == 0 && error.kind() == ErrorKind::AddrInUse => {
                    outcome = Sockets::try_bind(port, fwmark);
                }
                _ => break,
            }
        }
        outcome
    }

    fn try_bind(port: u16, fwmark: u32) -> io::Result<Sockets> {
        let explain = |error| explain(error, format_args!("cannot listen on UDP port {port}"));
        let ipv4 = Family::bind((Ipv4Addr::UNSPECIFIED, port).into()).map_err(explain)?;
        let port = ipv4.socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        let ipv6 = match Family::bind((Ipv6Addr::UNSPECIFIED, port).into()) {
            Ok(ipv6) => Some(ipv6),
            Err(error) if means_no_ipv6(&error) => None,
            Err(error) => return Err(explain(error)),
        };
        let mut sockets = Sockets {
            sender: Sender::new(options::has_gso(&ipv4.socket)),
            ipv4,
            ipv6,
            port,
            fwmark: 0,
        };
        if fwmark != 0 {
            sockets.set_fwmark(fwmark)?;
        }
        Ok(sockets)
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }

    pub(super) fn fwmark(&self) -> u32 {
        self.fwmark
    }

    pub(super) fn set_fwmark(&mut self, fwmark: u32) -> io::Result<()> {
        for family in self.families() {
            set_fwmark(&family.socket, fwmark)?;
            set_fwmark(&family.probe.lock(), fwmark)?;
        }
        self.fwmark = fwmark;
        Ok(())
    }

    /// The sockets to [`receive`] from.
    pub(super) fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.families().map(|family| family.socket.as_fd())
    }

    /// Sends in order, without ever waiting. What cannot be sent is dropped, as a router would.
    pub(super) fn send<'m>(
        &self,
        messages: impl Iterator<Item = Message<'m>>,
        mut learn: impl FnMut(Lesson),
    ) {
        self.sender.send(self, messages, &mut learn);
    }

    fn families(&self) -> impl Iterator<Item = &Family> {
        std::iter::once(&self.ipv4).chain(&self.ipv6)
    }

    fn family(&self, remote: SocketAddr) -> Option<&Family> {
        if remote.is_ipv4() { Some(&self.ipv4) } else { self.ipv6.as_ref() }
    }
}

impl Wire for Sockets {
    fn send(&self, messages: &[Message]) -> Result<usize, Errno> {
        let family = messages.first().and_then(|first| self.family(first.path.remote));
        batch::send(family.ok_or(Errno::AFNOSUPPORT)?.socket.as_fd(), messages)
    }

    fn max_datagram(&self, remote: SocketAddr) -> Option<usize> {
        let mtu = options::path_mtu(&self.family(remote)?.probe.lock(), remote)?;
        mtu.checked_sub(if remote.is_ipv4() { 20 + 8 } else { 40 + 8 })
    }
}

impl Family {
    fn bind(address: SocketAddr) -> io::Result<Family> {
        let open = || Socket::new(Domain::for_address(address), Type::DGRAM, None);
        let socket = open()?;
        options::configure(&socket, address.is_ipv6())?;
        socket.bind(&address.into())?;
        let probe = Mutex::new(open()?);
        Ok(Family { socket, probe })
    }
}

/// Whether this process may set `fwmark`, found without touching a socket that is in use.
pub(super) fn check_fwmark(fwmark: u32) -> io::Result<()> {
    set_fwmark(&Socket::new(Domain::IPV4, Type::DGRAM, None)?, fwmark)
}

fn set_fwmark(socket: &Socket, fwmark: u32) -> io::Result<()> {
    options::set_mark(socket, fwmark)
        .map_err(|error| explain(error, format_args!("cannot set fwmark {fwmark:#x}")))
}

fn means_no_ipv6(error: &io::Error) -> bool {
    let absent = [Errno::AFNOSUPPORT, Errno::PROTONOSUPPORT, Errno::ADDRNOTAVAIL];
    Errno::from_io_error(error).is_some_and(|errno| absent.contains(&errno))
}

fn explain(error: io::Error, what: std::fmt::Arguments) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}
