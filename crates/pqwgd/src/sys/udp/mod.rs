//! UDP sockets: their options, their batched calls, and what each system lacks.

mod batch;
mod timestamps;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;

pub use batch::{MAX_RECEIVED, MAX_SENT, Outgoing, Received, receive, send};
pub use timestamps::{Milestone, Timestamp, has_timestamps, read_timestamps};

/// Absorbs a TCP window that arrives while this thread is not running. More only adds delay.
const RECEIVE_BUFFER: usize = 4 << 20;
/// Costs nothing while unused. Datagrams for a dead neighbour count against it until address
/// resolution gives up, and a hundred of those must leave room for the living.
const SEND_BUFFER: usize = 32 << 20;

/// The links that a tunnel's sockets are bound to, by their indexes. 0 is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uplinks {
    pub ipv4: u32,
    pub ipv6: u32,
}

impl Uplinks {
    pub fn of_family(self, is_ipv6: bool) -> u32 {
        if is_ipv6 { self.ipv6 } else { self.ipv4 }
    }
}

pub fn configure(socket: &Socket, is_ipv6: bool) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    if is_ipv6 {
        socket.set_only_v6(true)?;
        set(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        _ = set(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1);
    } else {
        set(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
        _ = set(socket, libc::IPPROTO_IP, libc::IP_RECVTOS, 1);
    }
    tune(socket, is_ipv6);
    Ok(())
}

/// All of this is optional.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn tune(socket: &Socket, is_ipv6: bool) {
    // Passing the system's limit takes `CAP_NET_ADMIN`.
    _ = set(socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, RECEIVE_BUFFER as c_int)
        .or_else(|_| socket.set_recv_buffer_size(RECEIVE_BUFFER));
    _ = set(socket, libc::SOL_SOCKET, libc::SO_SNDBUFFORCE, SEND_BUFFER as c_int)
        .or_else(|_| socket.set_send_buffer_size(SEND_BUFFER));
    _ = set(socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    _ = set(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, timestamps::REPORTING as c_int);
    if !is_ipv6 {
        // Like Linux's own WireGuard, let routers fragment: that needs no ICMP to get through.
        _ = set(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DONT);
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn tune(socket: &Socket, _is_ipv6: bool) {
    // macOS refuses a size over its limit, where Linux trims it.
    let halvings = |size: usize| (0..8).map(move |times| size >> times);
    halvings(RECEIVE_BUFFER).any(|size| socket.set_recv_buffer_size(size).is_ok());
    halvings(SEND_BUFFER).any(|size| socket.set_send_buffer_size(size).is_ok());
}

/// While this is on, nothing that the socket sends is fragmented, here or on the way, and what the
/// kernel has learnt of paths is ignored. IPv4 has no such choice for a single datagram.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn set_probing(socket: &Socket, is_ipv6: bool, on: bool) -> io::Result<()> {
    if is_ipv6 {
        let mode = if on { libc::IPV6_PMTUDISC_PROBE } else { libc::IPV6_PMTUDISC_WANT };
        return set(socket, libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, mode);
    }
    let mode = if on { libc::IP_PMTUDISC_PROBE } else { libc::IP_PMTUDISC_DONT };
    set(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, mode)
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn set_probing(socket: &Socket, is_ipv6: bool, on: bool) -> io::Result<()> {
    if is_ipv6 {
        return set(socket, libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, on.into());
    }
    set(socket, libc::IPPROTO_IP, libc::IP_DONTFRAG, on.into())
}

#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn has_gso(socket: &Socket) -> bool {
    get::<1>(socket, libc::SOL_UDP, libc::UDP_SEGMENT).is_ok()
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn has_gso(_: &Socket) -> bool {
    false
}

#[cfg(target_os = "linux")]
pub fn set_mark(socket: &Socket, mark: u32) -> io::Result<()> {
    socket.set_mark(mark)
}

/// Configuration files travel between systems, so a mark is accepted and has no effect. On Android
/// marks are the system's, and `protect` sets one.
#[cfg(not(target_os = "linux"))]
pub fn set_mark(_: &Socket, _: u32) -> io::Result<()> {
    Ok(())
}

/// Makes the socket take only the routes of `link`, or any route if that is 0.
pub fn bind_to_link(socket: &Socket, is_ipv6: bool, link: u32) -> io::Result<()> {
    let link = std::num::NonZeroU32::new(link);
    if is_ipv6 {
        socket.bind_device_by_index_v6(link)
    } else {
        socket.bind_device_by_index_v4(link)
    }
}

/// The source address that routing picks toward `remote`. Nothing is sent. macOS picks anew each
/// time that a socket connects.
#[cfg(target_vendor = "apple")]
pub fn routed_source(probe: &Socket, remote: SocketAddr) -> Option<std::net::IpAddr> {
    probe.connect(&remote.into()).ok()?;
    Some(probe.local_addr().ok()?.as_socket()?.ip())
}

/// What the kernel knows of the MTU toward `remote`. Nothing is sent.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn path_mtu(probe: &Socket, remote: SocketAddr) -> Option<usize> {
    use rustix::net::{connect, connect_unspec, sockopt};

    let mtu = connect(probe, &remote).and_then(|()| match remote {
        SocketAddr::V4(_) => sockopt::ip_mtu(probe),
        SocketAddr::V6(_) => sockopt::ipv6_mtu(probe),
    });
    // Gives back the port and the source address that connecting chose.
    _ = connect_unspec(probe);
    mtu.ok().map(|mtu| mtu as usize)
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn path_mtu(_: &Socket, _: SocketAddr) -> Option<usize> {
    None
}

/// The datagrams that the kernel has dropped on their way to this socket, modulo 2^32.
#[cfg(target_os = "linux")]
pub fn receive_drops(socket: &Socket) -> u32 {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    get::<{ DROPS + 1 }>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO).map_or(0, |info| info[DROPS])
}

#[cfg(not(target_os = "linux"))]
pub fn receive_drops(_: &Socket) -> u32 {
    0
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn get<const N: usize>(socket: &Socket, level: c_int, option: c_int) -> io::Result<[u32; N]> {
    let mut value = [0; N];
    let mut length = size_of_val(&value) as libc::socklen_t;
    let pointer = value.as_mut_ptr().cast();
    // SAFETY: the call writes at most `length` bytes at `pointer`, which are `value`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, pointer, &mut length) } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn set(socket: &Socket, level: c_int, option: c_int, value: c_int) -> io::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the call reads `length` bytes at `pointer`, which are `value`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
