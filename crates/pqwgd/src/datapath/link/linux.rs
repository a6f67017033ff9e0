//! Linux's TUN device.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Framing, MAX_PREFIX};
use crate::datapath::offload::{Mergeable, VirtioHeader};

const TCP_OFFLOADS: libc::c_uint =
    libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
/// Since Linux 6.2.
const UDP_OFFLOADS: libc::c_uint = libc::TUN_F_USO4 | libc::TUN_F_USO6;

pub(super) fn create(name: &str) -> io::Result<OwnedFd> {
    let build = |offload| {
        let builder = tun_rs::DeviceBuilder::new().name(name).mtu(1420).offload(offload);
        builder.inherit_enable_state().build_sync()
    };
    let device = build(true).or_else(|_| build(false))?;
    device.as_fd().try_clone_to_owned()
}

/// Finds out how `fd` frames packets, and turns on the offloads that it can have.
pub(super) fn negotiate(fd: BorrowedFd) -> io::Result<(Framing, Mergeable)> {
    let Ok(request) = interface(fd) else {
        return Ok((Framing::Bare, Mergeable::NOTHING));
    };
    // SAFETY: `TUNGETIFF` filled in this member.
    let flags = libc::c_int::from(unsafe { request.ifr_ifru.ifru_flags });
    if flags & libc::IFF_TUN == 0 {
        return Err(io::Error::other("the descriptor is a TAP device, not a TUN device"));
    }
    if flags & libc::IFF_VNET_HDR == 0 {
        // A persistent device keeps the offloads of its last user.
        set_offloads(fd, 0);
        return Ok((Framing::Bare, Mergeable::NOTHING));
    }

    let mut length: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNGETVNETHDRSZ, &mut length) })?;
    let length = length as usize;
    if !(VirtioHeader::LEN..=MAX_PREFIX).contains(&length) {
        return Err(io::Error::other(format!("cannot use a virtio header of {length} bytes")));
    }
    let udp = set_offloads(fd, TCP_OFFLOADS | UDP_OFFLOADS);
    let tcp = udp || set_offloads(fd, TCP_OFFLOADS);
    Ok((Framing::Virtio(length), Mergeable { tcp, udp }))
}

pub(super) fn means_deleted(error: Errno) -> bool {
    // A read that races with the deletion gets `EFAULT`.
    matches!(error, Errno::BADFD | Errno::FAULT | Errno::CONNRESET)
}

pub(super) fn name(fd: BorrowedFd) -> Option<String> {
    let bytes = interface(fd).ok()?.ifr_name.map(|byte| byte.to_ne_bytes()[0]);
    Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into())
}

pub(super) fn mtu(fd: BorrowedFd) -> Option<u16> {
    let mut request = interface(fd).ok()?;
    let socket = match foreign_namespace(fd) {
        None => any_socket(),
        // A thread of its own, since it cannot be sure to get back. Keeping the socket for next time
        // would keep the namespace, and so the link, from ever being deleted.
        Some(namespace) => {
            let visit = move || {
                let network = Some(LinkNameSpaceType::Network);
                move_into_link_name_space(namespace.as_fd(), network).ok()?;
                any_socket()
            };
            std::thread::Builder::new().spawn(visit).ok()?.join().ok()?
        }
    }?;
    // SAFETY: this request reads and writes one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) }).ok()?;
    // SAFETY: `SIOCGIFMTU` filled in this member.
    u16::try_from(unsafe { request.ifr_ifru.ifru_mtu }).ok()
}

/// The device's network namespace, if we can tell that it is not this thread's.
fn foreign_namespace(fd: BorrowedFd) -> Option<OwnedFd> {
    // SAFETY: this request takes no argument.
    let namespace = check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNGETDEVNETNS) }).ok()?;
    // SAFETY: it returned a new descriptor.
    let namespace = unsafe { OwnedFd::from_raw_fd(namespace) };
    let theirs = rustix::fs::fstat(&namespace).ok()?;
    let ours = rustix::fs::stat("/proc/thread-self/ns/net").ok()?;
    (theirs.st_ino != ours.st_ino).then_some(namespace)
}

fn any_socket() -> Option<OwnedFd> {
    socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()
}

/// The device's current name and flags.
fn interface(fd: BorrowedFd) -> io::Result<libc::ifreq> {
    // SAFETY: `ifreq` is plain data, valid when zeroed.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    // SAFETY: this request writes one `ifreq`.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNGETIFF, &mut request) })?;
    Ok(request)
}

fn set_offloads(fd: BorrowedFd, offloads: libc::c_uint) -> bool {
    let offloads = libc::c_ulong::from(offloads);
    // SAFETY: this request takes its argument by value.
    unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) == 0 }
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
