//! Many datagrams in one system call, with their ancillary data: addresses, segment sizes, ECN
//! and timestamps.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};

use arrayvec::ArrayVec;
use libc::{c_int, in_pktinfo, in6_pktinfo, iovec, sockaddr_in, sockaddr_in6};
use pqwg_core::{Ecn, Path};
use rustix::io::Errno;
use socket2::SockAddr;

#[cfg(any(target_os = "linux", target_os = "android"))]
use libc::{mmsghdr, recvmmsg};
#[cfg(not(any(target_os = "linux", target_os = "android")))]
use one_by_one::{mmsghdr, recvmmsg, sendmmsg};

pub const MAX_SENT: usize = 64;
pub const MAX_RECEIVED: usize = 32;

/// Datagrams for one address, end to end.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(any(target_os = "linux", target_os = "android")), allow(dead_code))]
pub struct Outgoing<'d> {
    pub path: Path,
    pub data: &'d [u8],
    pub ecn: Ecn,
    /// With `Some`, the kernel cuts `data` to this size and refuses to fragment. Only on Linux.
    pub segment_size: Option<u16>,
    /// Whether the first datagram is to be stamped on its way out. Only on Linux.
    pub wants_timestamps: bool,
}

/// What one slot was filled with.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub path: Path,
    pub length: usize,
    /// The length of each datagram in it but the last; never 0. Over TCP it holds frames, and this
    /// is their mean length.
    pub segment_size: usize,
    /// The kernel bundles only datagrams that agree in it.
    pub ecn: Ecn,
}

/// Room for an address, a segment size, ECN and timestamps, aligned as `cmsghdr` needs.
#[repr(align(8))]
struct Control([u8; 168]);

/// A message header that the kernel has filled in, and whose name is a `sockaddr_in6`.
#[derive(Clone, Copy)]
pub(super) struct Reply<'h>(&'h mmsghdr);

/// What a message header points to.
struct Parts<Address> {
    address: Address,
    data: iovec,
    control: Control,
}

/// Sends some of `messages`, and says how many.
pub fn send<'d>(
    socket: BorrowedFd,
    messages: impl Iterator<Item = Outgoing<'d>>,
) -> Result<usize, Errno> {
    let mut parts = ArrayVec::<_, MAX_SENT>::new();
    for message in messages.take(MAX_SENT) {
        let address = SockAddr::from(message.path.remote);
        let mut part = Parts::new(address, message.data.as_ptr().cast_mut(), message.data.len());
        let control_length = part.control.describe(&message);
        parts.push((part, control_length));
    }
    let mut headers = ArrayVec::<_, MAX_SENT>::new();
    for (parts, control_length) in &mut parts {
        let mut header = parts.header(*control_length);
        header.msg_hdr.msg_name = parts.address.as_ptr().cast_mut().cast();
        header.msg_hdr.msg_namelen = parts.address.len();
        headers.push(header);
    }
    // SAFETY: each header points into `parts` and `messages`, which stay put until the call returns,
    // with true lengths. The kernel writes only to the headers.
    let sent = unsafe { sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr(), headers.len() as _, 0) };
    usize::try_from(sent).map_err(|_| last_errno())
}

/// Fills as many `slots` as there are datagrams, or GRO bundles, waiting. `received` describes them.
pub fn receive<'s>(
    socket: BorrowedFd,
    slots: impl Iterator<Item = &'s mut [u8]>,
    received: &mut ArrayVec<Received, MAX_RECEIVED>,
) -> io::Result<()> {
    received.clear();
    match receive_with(socket, slots, 0, |reply| received.push(Received::read(reply))) {
        Err(error @ (Errno::BADF | Errno::NOTSOCK | Errno::PERM | Errno::NOSYS)) => {
            Err(error.into())
        }
        // After another error nothing is waiting, or it was news of an earlier datagram.
        _ => Ok(()),
    }
}

/// Calls `read` for each message that came, and says how many did.
pub(super) fn receive_with<'s>(
    socket: BorrowedFd,
    slots: impl Iterator<Item = &'s mut [u8]>,
    flags: c_int,
    read: impl FnMut(Reply),
) -> Result<usize, Errno> {
    let mut parts = ArrayVec::<Parts<sockaddr_in6>, MAX_RECEIVED>::new();
    for slot in slots.take(MAX_RECEIVED) {
        // SAFETY: `sockaddr_in6` is plain data, valid when zeroed.
        parts.push(Parts::new(unsafe { std::mem::zeroed() }, slot.as_mut_ptr(), slot.len()));
    }
    let mut headers = ArrayVec::<_, MAX_RECEIVED>::new();
    for parts in &mut parts {
        let mut header = parts.header(size_of::<Control>());
        header.msg_hdr.msg_name = (&raw mut parts.address).cast();
        header.msg_hdr.msg_namelen = size_of::<sockaddr_in6>() as _;
        headers.push(header);
    }
    let (fd, no_timeout) = (socket.as_raw_fd(), std::ptr::null_mut());
    // SAFETY: each header points into `parts` and to a slot that we borrow mutably until we return,
    // with true lengths.
    let count =
        unsafe { recvmmsg(fd, headers.as_mut_ptr(), headers.len() as _, flags as _, no_timeout) };
    let count = usize::try_from(count).map_err(|_| last_errno())?;
    headers[..count].iter().map(Reply).for_each(read);
    Ok(count)
}

/// On 64-bit systems musl's wrapper loops over `sendmsg`, since its headers have padding where the
/// kernel's have the upper halves of lengths. Ours start out zeroed, so the kernel can read them.
///
/// # Safety
/// `headers` points to `count` headers, each valid for `sendmsg`, with all padding zero.
#[cfg(any(target_os = "linux", target_os = "android"))]
unsafe fn sendmmsg(fd: c_int, headers: *mut mmsghdr, count: usize, flags: c_int) -> libc::c_long {
    // SAFETY: the caller vouches for the headers.
    unsafe { libc::syscall(libc::SYS_sendmmsg, fd, headers, count, flags) }
}

fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

impl<Address> Parts<Address> {
    fn new(address: Address, data: *mut u8, length: usize) -> Self {
        Parts {
            address,
            data: iovec { iov_base: data.cast(), iov_len: length },
            control: Control([0; _]),
        }
    }

    /// A header that lacks only the address.
    fn header(&mut self, control_length: usize) -> mmsghdr {
        // SAFETY: `mmsghdr` is plain data, valid when zeroed.
        let mut header: mmsghdr = unsafe { std::mem::zeroed() };
        header.msg_hdr.msg_iov = &raw mut self.data;
        header.msg_hdr.msg_iovlen = 1;
        if control_length > 0 {
            header.msg_hdr.msg_control = (&raw mut self.control).cast();
            header.msg_hdr.msg_controllen = control_length as _;
        }
        header
    }
}

impl Control {
    /// Writes what `message` needs, and returns the length.
    fn describe(&mut self, message: &Outgoing) -> usize {
        let mut length = 0;
        // Only the source is pinned. Routing picks the interface, unless the address needs one.
        match (message.path.local, message.path.remote) {
            (Some(IpAddr::V4(local)), SocketAddr::V4(_)) => {
                let info = in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst: libc::in_addr { s_addr: local.to_bits().to_be() },
                    ipi_addr: libc::in_addr { s_addr: 0 },
                };
                self.put(&mut length, libc::IPPROTO_IP, libc::IP_PKTINFO, info);
            }
            (Some(IpAddr::V6(local)), SocketAddr::V6(_)) => {
                let is_scoped = local.is_unicast_link_local();
                let info = in6_pktinfo {
                    ipi6_addr: libc::in6_addr { s6_addr: local.octets() },
                    ipi6_ifindex: if is_scoped { message.path.interface as _ } else { 0 },
                };
                self.put(&mut length, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info);
            }
            _ => {}
        }
        if message.ecn != Ecn::NotEct {
            let (level, kind) = match message.path.remote {
                SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
                SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
            };
            self.put(&mut length, level, kind, c_int::from(message.ecn.bits()));
        }
        #[cfg(any(target_os = "linux", target_os = "android"))]
        if let Some(size) = message.segment_size {
            self.put(&mut length, libc::SOL_UDP, libc::UDP_SEGMENT, size);
        }
        #[cfg(any(target_os = "linux", target_os = "android"))]
        if message.wants_timestamps {
            let stages = super::timestamps::STAGES;
            self.put(&mut length, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, stages);
        }
        length
    }

    fn put<T: Copy>(&mut self, used: &mut usize, level: c_int, kind: c_int, value: T) {
        // SAFETY: these two only do arithmetic.
        let (length, space) =
            unsafe { (libc::CMSG_LEN(size_of::<T>() as _), libc::CMSG_SPACE(size_of::<T>() as _)) };
        let header = self.0[*used..][..space as usize].as_mut_ptr().cast::<libc::cmsghdr>();
        // SAFETY: the slice above has room for a header and a `T`. It is aligned for the header,
        // because `Control` is and `used` is a sum of `CMSG_SPACE`s.
        unsafe {
            (*header).cmsg_len = length as _;
            (*header).cmsg_level = level;
            (*header).cmsg_type = kind;
            libc::CMSG_DATA(header).cast::<T>().write_unaligned(value);
        }
        *used += space as usize;
    }
}

impl Received {
    fn read(reply: Reply) -> Received {
        let length = reply.0.msg_len as usize;
        // SAFETY: a reply's name is a `sockaddr_in6`.
        let mut path = Path::new(decode_address(unsafe { &*reply.0.msg_hdr.msg_name.cast() }));
        // SAFETY: each of these is the type that its level and kind carry.
        unsafe {
            if let Some(info) = reply.find::<in_pktinfo>(libc::IPPROTO_IP, libc::IP_PKTINFO) {
                // Linux names a unicast address even for a broadcast; macOS leaves that field empty.
                let local = match info.ipi_spec_dst.s_addr {
                    0 => info.ipi_addr.s_addr,
                    unicast => unicast,
                };
                path = path.via(Ipv4Addr::from(local.to_ne_bytes()).into(), info.ipi_ifindex as _);
            }
            if let Some(info) = reply.find::<in6_pktinfo>(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) {
                path = path.via(info.ipi6_addr.s6_addr.into(), info.ipi6_ifindex as _);
            }
        }
        #[cfg(any(target_os = "linux", target_os = "android"))]
        // SAFETY: `UDP_GRO` carries an `int`.
        let segment_size = unsafe { reply.find::<c_int>(libc::SOL_UDP, libc::UDP_GRO) };
        #[cfg(not(any(target_os = "linux", target_os = "android")))]
        let segment_size = None::<c_int>;
        Received {
            path,
            length,
            segment_size: segment_size.map_or(length, |size| size as usize).max(1),
            ecn: Ecn::from_bits(reply.traffic_class(path.remote).unwrap_or(0)),
        }
    }
}

impl Reply<'_> {
    fn traffic_class(self, remote: SocketAddr) -> Option<u8> {
        const TOS: c_int = if cfg!(any(target_os = "linux", target_os = "android")) {
            libc::IP_TOS
        } else {
            libc::IP_RECVTOS
        };
        // SAFETY: any bytes make an integer.
        unsafe {
            match remote {
                SocketAddr::V4(_) => self.find(libc::IPPROTO_IP, TOS),
                SocketAddr::V6(_) => {
                    self.find::<c_int>(libc::IPPROTO_IPV6, libc::IPV6_TCLASS).map(|it| it as u8)
                }
            }
        }
    }

    /// # Safety
    /// Any bytes make a valid `T`.
    pub(super) unsafe fn find<T>(self, level: c_int, kind: c_int) -> Option<T> {
        let header = &self.0.msg_hdr;
        // SAFETY: the macros stay inside the control data, and an item is read only if it is whole.
        unsafe {
            let mut item = libc::CMSG_FIRSTHDR(header);
            while !item.is_null() {
                let is_whole = (*item).cmsg_len >= libc::CMSG_LEN(size_of::<T>() as _) as _;
                if ((*item).cmsg_level, (*item).cmsg_type) == (level, kind) && is_whole {
                    return Some(libc::CMSG_DATA(item).cast::<T>().read_unaligned());
                }
                item = libc::CMSG_NXTHDR(header, item);
            }
        }
        None
    }
}

fn decode_address(address: &sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(address.sin6_port);
    if c_int::from(address.sin6_family) == libc::AF_INET6 {
        let ip = address.sin6_addr.s6_addr.into();
        return SocketAddrV6::new(ip, port, 0, address.sin6_scope_id).into();
    }
    // SAFETY: `sockaddr_in` is plain data, no larger or more aligned than `sockaddr_in6`.
    let address = unsafe { &*std::ptr::from_ref(address).cast::<sockaddr_in>() };
    (address.sin_addr.s_addr.to_ne_bytes(), port).into()
}

/// Linux's batched calls, for systems without them.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod one_by_one {
    use libc::{c_int, c_uint, msghdr};

    #[allow(non_camel_case_types)]
    pub struct mmsghdr {
        pub msg_hdr: msghdr,
        pub msg_len: c_uint,
    }

    /// # Safety
    /// `headers` points to `count` headers, each valid for `sendmsg`.
    pub unsafe fn sendmmsg(fd: c_int, headers: *mut mmsghdr, count: usize, flags: c_int) -> isize {
        // SAFETY: the caller vouches for the headers.
        unsafe { each(headers, count, |header| libc::sendmsg(fd, header, flags)) }
    }

    /// # Safety
    /// `headers` points to `count` headers, each valid for `recvmsg`.
    pub unsafe fn recvmmsg(
        fd: c_int,
        headers: *mut mmsghdr,
        count: usize,
        flags: c_int,
        _timeout: *mut libc::timespec,
    ) -> isize {
        // SAFETY: the caller vouches for the headers.
        unsafe { each(headers, count, |header| libc::recvmsg(fd, header, flags)) }
    }

    unsafe fn each(
        headers: *mut mmsghdr,
        count: usize,
        call: impl Fn(&mut msghdr) -> isize,
    ) -> isize {
        // SAFETY: both callers pass on their own requirement.
        let headers = unsafe { std::slice::from_raw_parts_mut(headers, count) };
        for (done, header) in headers.iter_mut().enumerate() {
            match call(&mut header.msg_hdr) {
                ..0 if done == 0 => return -1,
                ..0 => return done as isize,
                length => header.msg_len = length as c_uint,
            }
        }
        count as isize
    }
}
