//! The TCP sockets that carry datagrams, and their options.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use socket2::{Socket, Type};

use super::socket::SocketFactory;
use super::udp::set;

const BACKLOG: i32 = 1024;
/// What may wait in the kernel unsent. More would only delay the tunnel's traffic.
const UNSENT: libc::c_int = 128 << 10;
/// A connection that we dialled ends when for this long nothing is acknowledged. Sessions outlast
/// it, so another is cheap, and TCP by itself would try for a quarter of an hour.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

#[cfg(any(target_os = "linux", target_os = "android"))]
const NOTSENT_LOWAT: libc::c_int = libc::TCP_NOTSENT_LOWAT;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
const NOTSENT_LOWAT: libc::c_int = 0x201;

/// The most connections that a tunnel should keep, which leaves half the descriptors for the rest.
pub fn room_for_connections() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| (limit / 2) as usize)
}

/// The connections that it accepts inherit its options and its mark.
pub fn listen(factory: &SocketFactory, address: SocketAddr, fwmark: u32) -> io::Result<Socket> {
    let socket = open(factory, address.is_ipv6(), fwmark)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// A socket that has yet to connect.
pub fn for_dialling(factory: &SocketFactory, is_ipv6: bool, fwmark: u32) -> io::Result<Socket> {
    let unused = || io::Error::other("the tunnel is bound to no address of that IP version");
    let source = factory.address(is_ipv6).ok_or_else(unused)?;
    let socket = open(factory, is_ipv6, fwmark)?;
    if !source.is_unspecified() {
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    #[cfg(any(target_os = "linux", target_os = "android"))]
    socket.set_tcp_user_timeout(Some(GIVE_UP_AFTER))?;
    // TCP_CONNECTIONTIMEOUT and TCP_RXT_CONNDROPTIME.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    for option in [0x20, 0x80] {
        set(&socket, libc::IPPROTO_TCP, option, GIVE_UP_AFTER.as_secs() as _)?;
    }
    Ok(socket)
}

fn open(factory: &SocketFactory, is_ipv6: bool, fwmark: u32) -> io::Result<Socket> {
    let socket = factory.open(is_ipv6, Type::STREAM)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_nodelay(true)?;
    _ = set(&socket, libc::IPPROTO_TCP, NOTSENT_LOWAT, UNSENT);
    if fwmark != 0 {
        super::udp::set_mark(&socket, fwmark)?;
    }
    Ok(socket)
}

/// Starts to connect, and does not wait.
pub fn dial(socket: &Socket, remote: SocketAddr) -> io::Result<()> {
    match socket.connect(&remote.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        outcome => outcome,
    }
}

/// A connection that never blocks, with its remote and its local end.
pub fn accept(listener: &Socket) -> io::Result<(Socket, SocketAddr, SocketAddr)> {
    let (socket, remote) = listener.accept()?;
    // The sandbox allows no other way.
    rustix::io::ioctl_fionbio(&socket, true)?;
    let ends = remote.as_socket().zip(socket.local_addr()?.as_socket());
    let (remote, local) = ends.ok_or(io::ErrorKind::ConnectionAborted)?;
    Ok((socket, remote, local))
}

/// Says how much was taken, which is nothing while the socket is full or still connecting.
pub fn write(socket: &Socket, parts: &[IoSlice]) -> io::Result<usize> {
    use io::ErrorKind::{NotConnected, WouldBlock};

    // On macOS, socket2 has turned SIGPIPE off for the whole socket.
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let written = socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let written = socket.send_vectored(parts);
    match written {
        Err(error) if matches!(error.kind(), WouldBlock | NotConnected) => Ok(0),
        written => written,
    }
}
