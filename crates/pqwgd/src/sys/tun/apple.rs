//! The utun device of macOS and iOS.

use std::ffi::CStr;
use std::io;
#[cfg(target_os = "macos")]
use std::os::fd::{AsFd, OwnedFd};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

use super::{Format, Framing, LinkState};

/// `_IOWR('i', 51, struct ifreq)`.
const SIOCGIFMTU: libc::c_ulong = 0xc020_6933;
/// From `<sys/sys_domain.h>` and `<net/if_utun.h>`. The libc crate has them only for macOS.
const SYSPROTO_CONTROL: libc::c_int = 2;
const UTUN_OPT_IFNAME: libc::c_int = 2;
#[cfg(target_os = "macos")]
const UTUN_OPT_MAX_PENDING_PACKETS: libc::c_int = 16;
/// How many packets may wait to be read. By default it is one, whatever the buffer's size, so no
/// batch would ever form. More wait in the interface's own queue.
#[cfg(target_os = "macos")]
const PENDING_PACKETS: u32 = 256;
/// Room for those, at the MTU of a jumbo frame.
#[cfg(target_os = "macos")]
const RECEIVE_BUFFER: usize = 4 << 20;

#[cfg(target_os = "macos")]
pub fn create(name: &str) -> io::Result<OwnedFd> {
    let mut builder = tun_rs::DeviceBuilder::new().inherit_enable_state();
    if name.strip_prefix("utun").is_some_and(|unit| unit.parse::<u16>().is_ok()) {
        builder = builder.name(name);
    }
    let device = builder.build_sync()?;
    // What the buffer can't hold is dropped, so the limit rises only with it.
    if rustix::net::sockopt::set_socket_recv_buffer_size(&device, RECEIVE_BUFFER).is_ok() {
        _ = set_pending_packets(device.as_fd(), PENDING_PACKETS);
    }
    device.as_fd().try_clone_to_owned()
}

#[cfg(target_os = "macos")]
fn set_pending_packets(fd: BorrowedFd, count: u32) -> io::Result<()> {
    let (level, option) = (SYSPROTO_CONTROL, UTUN_OPT_MAX_PENDING_PACKETS);
    let (pointer, length) = ((&raw const count).cast(), size_of::<u32>() as libc::socklen_t);
    // SAFETY: the call reads `length` bytes at `pointer`, which are `count`.
    match unsafe { libc::setsockopt(fd.as_raw_fd(), level, option, pointer, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Finds out how `fd` frames packets. There are no offloads.
pub fn negotiate(fd: BorrowedFd) -> io::Result<Format> {
    let framing = name(fd).map_or(Framing::Bare, |_| Framing::Family);
    Ok(Format::without_offloads(framing))
}

pub fn means_deleted(error: Errno) -> bool {
    matches!(error, Errno::NOTCONN | Errno::NXIO | Errno::CONNRESET)
}

pub fn name(fd: BorrowedFd) -> Option<String> {
    let mut name = [0u8; libc::IFNAMSIZ];
    let mut length = name.len() as libc::socklen_t;
    let (level, option) = (SYSPROTO_CONTROL, UTUN_OPT_IFNAME);
    // SAFETY: the call writes at most `length` bytes, which `name` has.
    let result = unsafe {
        libc::getsockopt(fd.as_raw_fd(), level, option, name.as_mut_ptr().cast(), &mut length)
    };
    let name = CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?;
    (result == 0 && name.starts_with("utun")).then(|| name.to_owned())
}

pub fn state(fd: BorrowedFd) -> io::Result<LinkState> {
    let name = name(fd).ok_or(io::ErrorKind::Unsupported)?;
    // SAFETY: `ifreq` is plain data, valid when zeroed.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None)?;
    // SAFETY: this request reads and writes one `ifreq`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGIFMTU, &mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `SIOCGIFMTU` filled in this member.
    let mtu = u16::try_from(unsafe { request.ifr_ifru.ifru_mtu }).map_err(io::Error::other)?;
    Ok(LinkState { mtu, drops: 0 })
}
