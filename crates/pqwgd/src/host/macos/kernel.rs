//! The calls into Darwin's kernel.

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, UdpSocket};
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;

use pqwg_core::Prefix;
use socket2::{Domain, SockRef, Socket, Type};

use super::messages::{self, Route, Via};
use crate::host::Changes;
use crate::host::error::{Context, Error};

fn routing_socket() -> Result<Socket, Error> {
    Socket::new(Domain::from(libc::PF_ROUTE), Type::from(libc::SOCK_RAW), None)
        .cannot("open a routing socket")
}

pub(super) struct Routing(Socket);

impl Routing {
    pub fn new() -> Result<Self, Error> {
        let socket = routing_socket()?;
        // A write reports its own failure, so the echoes are of no use.
        let _ = socket.shutdown(Shutdown::Read);
        Ok(Self(socket))
    }

    /// Returns `false` if the prefix already has a route.
    pub fn add(&mut self, prefix: Prefix, via: Via) -> Result<bool, Error> {
        match self.0.write(&messages::add(prefix, via)) {
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => Ok(false),
            written => written.map(|_| true).cannot(format_args!("add a route for {prefix}")),
        }
    }

    pub fn remove(&mut self, prefix: Prefix) -> Result<(), Error> {
        match self.0.write(&messages::delete(prefix)) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            written => written.map(drop).cannot(format_args!("remove the route for {prefix}")),
        }
    }
}

pub(super) fn routes() -> Result<Vec<Route>, Error> {
    let mut name = [libc::CTL_NET, libc::PF_ROUTE, 0, libc::AF_UNSPEC, libc::NET_RT_DUMP, 0];
    let mut dump = vec![0u8; 1 << 16];
    loop {
        let mut length = dump.len();
        // SAFETY: `name` has six items, and the call writes at most `length` bytes to `dump`.
        let status = unsafe {
            libc::sysctl(
                name.as_mut_ptr(),
                6,
                dump.as_mut_ptr().cast(),
                &mut length,
                ptr::null_mut(),
                0,
            )
        };
        let error = io::Error::last_os_error();
        match status {
            0 => return Ok(messages::routes(&dump[..length]).collect()),
            _ if error.raw_os_error() == Some(libc::ENOMEM) && dump.len() < 1 << 28 => {
                dump.resize(4 * dump.len(), 0)
            }
            _ => return Err(error).cannot("list routes"),
        }
    }
}

pub(super) fn link_index(link: &str) -> Option<u16> {
    let name = CString::new(link).ok()?;
    // SAFETY: `name` is a C string.
    let index = unsafe { libc::if_nametoindex(name.as_ptr()) };
    index.try_into().ok().filter(|&index| index != 0)
}

/// A socket bound to a link takes that link's own routes.
pub(in crate::host) fn bypass_tunnel(
    socket: &UdpSocket,
    to: SocketAddr,
    link: u32,
) -> io::Result<()> {
    match to {
        SocketAddr::V4(_) => SockRef::from(socket).bind_device_by_index_v4(NonZeroU32::new(link)),
        SocketAddr::V6(_) => SockRef::from(socket).bind_device_by_index_v6(NonZeroU32::new(link)),
    }
}

/// A descriptor that is readable once links, addresses or routes may have changed.
pub(crate) struct Monitor(Socket);

impl Monitor {
    pub fn new() -> Result<Self, Error> {
        let socket = routing_socket()?;
        socket.set_nonblocking(true).cannot("watch the host's network")?;
        Ok(Self(socket))
    }

    /// Reads all pending notices, without blocking. `None` if none of them mattered.
    pub fn drain(&mut self) -> Option<Changes> {
        let (mut message, mut paths) = ([0; 2048], false);
        while let Ok(length @ 1..) = self.0.read(&mut message) {
            paths |= messages::is_news(&message[..length]);
        }
        paths.then_some(Changes { paths })
    }
}

impl AsRawFd for Monitor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
