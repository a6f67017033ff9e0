//! The link of a real interface.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use arrayvec::ArrayVec;
use rustix::io::Errno;

use super::{Closed, Frame, Frames, Link, Senders};
use crate::datapath::Fill;
use crate::datapath::offload::{Mergeable, Run, VirtioHeader};
use crate::sys::tun::{self, Format, Framing, LinkState};

/// A TUN device, or a descriptor that acts like one.
pub struct Tun {
    fd: OwnedFd,
    name: Option<String>,
    framing: Framing,
    merges_tcp: AtomicBool,
    merges_udp: AtomicBool,
}

impl Tun {
    /// Makes a TUN device, and leaves it down. On macOS a `name` other than `utunN` takes the first
    /// free utun.
    pub fn create(name: &str) -> io::Result<Tun> {
        tun::create(name).and_then(Tun::adopt).map_err(|error| {
            let hint = match error.kind() {
                // Opening the device gives this. A missing capability gives EPERM, later.
                _ if cfg!(target_os = "linux") && error.raw_os_error() == Some(libc::EACCES) => {
                    "; this user may not open /dev/net/tun, whose usual mode is 666"
                }
                io::ErrorKind::PermissionDenied => "; this needs root, or CAP_NET_ADMIN on Linux",
                io::ErrorKind::NotFound => "; /dev/net/tun is missing",
                io::ErrorKind::ResourceBusy => "; it already exists",
                _ => "",
            };
            io::Error::new(
                error.kind(),
                format!("cannot create the interface {name}: {error}{hint}"),
            )
        })
    }

    /// Adopts an open TUN device, with or without a virtio header but without Linux's packet
    /// information, or any descriptor that carries one IP packet in each read and write.
    pub fn adopt(fd: OwnedFd) -> io::Result<Tun> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)?;
        let format = tun::negotiate(fd.as_fd())?;
        Ok(Tun { name: tun::name(fd.as_fd()), ..Tun::from_parts(fd, format) })
    }

    /// The interface's name when it was created or adopted, if this is an interface.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Whether this is an interface that still exists, in any namespace.
    #[cfg(feature = "cli")]
    pub fn is_interface(&self) -> bool {
        tun::name(self.fd.as_fd()).is_some()
    }

    /// Another handle to the same device. It lives until the last is dropped.
    pub fn try_clone(&self) -> io::Result<Tun> {
        Ok(Tun { name: self.name.clone(), ..Tun::from_parts(self.fd.try_clone()?, self.format()) })
    }

    /// Asks the kernel about the interface, under whatever name and in whatever namespace it is
    /// now. This opens sockets and files. It fails if the descriptor is not an interface.
    pub fn state(&self) -> io::Result<LinkState> {
        tun::state(self.fd.as_fd())
    }

    /// See [`crate::sys::forwarding::unforwarded`]. This opens sockets and files.
    #[cfg(target_os = "linux")]
    pub fn unforwarded(&self, source: IpAddr, destination: IpAddr) -> Option<u64> {
        let name = tun::name(self.fd.as_fd())?;
        let question = || crate::sys::forwarding::unforwarded(&name, source, destination);
        tun::in_its_namespace(self.fd.as_fd(), question).ok()?
    }

    #[cfg(not(target_os = "linux"))]
    pub fn unforwarded(&self, _: IpAddr, _: IpAddr) -> Option<u64> {
        None
    }

    /// What another process needs for [`from_parts`](Self::from_parts).
    #[cfg(any(feature = "cli", test))]
    pub fn into_parts(self) -> (OwnedFd, Format) {
        let format = self.format();
        (self.fd, format)
    }

    /// Makes no system call. The result has no [`name`](Self::name).
    pub fn from_parts(fd: OwnedFd, format: Format) -> Tun {
        Tun {
            fd,
            name: None,
            framing: format.framing,
            merges_tcp: format.merges_tcp.into(),
            merges_udp: format.merges_udp.into(),
        }
    }

    fn format(&self) -> Format {
        let Mergeable { tcp, udp } = self.mergeable();
        Format { framing: self.framing, merges_tcp: tcp, merges_udp: udp }
    }

    fn read_frame(&self, room: &mut [u8]) -> Result<Option<Frame>, Closed> {
        let length = match rustix::io::read(&self.fd, &mut *room) {
            Ok(0) => return Err(Closed::Gone),
            Ok(length) => length,
            // Linux answers `EINVAL` after dropping a packet that virtio cannot describe.
            Err(Errno::AGAIN | Errno::INTR | Errno::INVAL | Errno::NOBUFS) => return Ok(None),
            Err(error) if tun::means_deleted(error) => return Err(Closed::Gone),
            Err(error) => return Err(Closed::Broken(error.into())),
        };
        let prefix = &room[..self.framing.len().min(length)];
        let virtio = VirtioHeader::parse(prefix).unwrap_or(VirtioHeader::NONE);
        Ok(Some(Frame { virtio, packet: prefix.len()..length }))
    }

    fn prefix(&self, virtio: VirtioHeader, packet: &[u8]) -> ArrayVec<u8, { Framing::MAX_LEN }> {
        let mut prefix = ArrayVec::from([0; _]);
        if self.framing == Framing::Family {
            let family = match packet.first().map(|byte| byte >> 4) {
                Some(6) => libc::AF_INET6,
                _ => libc::AF_INET,
            };
            prefix[..4].copy_from_slice(&family.to_be_bytes());
        } else {
            prefix[..VirtioHeader::LEN].copy_from_slice(&virtio.to_bytes());
        }
        prefix.truncate(self.framing.len());
        prefix
    }

    pub(super) fn write_run(
        &self,
        run: &Run,
        mut writev: impl FnMut(&[IoSlice]) -> Result<usize, Errno>,
    ) {
        let mut refused = false;
        if let Some((virtio, headers)) = run.merged_headers() {
            let prefix = self.prefix(virtio, &headers);
            let mut parts = ArrayVec::<_, { 2 + Run::MAX_PACKETS }>::new();
            parts.extend([&prefix[..], &headers[..]].map(IoSlice::new));
            parts.extend(run.payloads().map(IoSlice::new));
            refused = writev(&parts) == Err(Errno::INVAL);
            if !refused {
                return;
            }
        }
        let mut accepted = false;
        for packet in run.packets() {
            let prefix = self.prefix(VirtioHeader::NONE, packet);
            accepted |= writev(&[IoSlice::new(&prefix), IoSlice::new(packet)]).is_ok();
        }
        // If the packets were refused singly too, merging was not at fault.
        if refused && accepted {
            let (merges, protocol) =
                if run.is_tcp() { (&self.merges_tcp, "TCP") } else { (&self.merges_udp, "UDP") };
            if merges.swap(false, Ordering::Relaxed) {
                tracing::warn!("the link refuses merged {protocol} packets: writing them singly");
            }
        }
    }
}

impl Link for Tun {
    fn poll_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn read(&self, frames: &mut Frames) -> Result<Fill, Closed> {
        frames.fill(|room| self.read_frame(room))
    }

    fn mergeable(&self) -> Mergeable {
        Mergeable {
            tcp: self.merges_tcp.load(Ordering::Relaxed),
            udp: self.merges_udp.load(Ordering::Relaxed),
        }
    }

    fn write(&self, runs: &mut dyn Iterator<Item = Run>, _: &Senders) {
        for run in runs {
            self.write_run(&run, |parts| rustix::io::writev(&self.fd, parts));
        }
    }

    fn takes_icmp_errors(&self) -> bool {
        true
    }

    fn write_icmp_error(&self, packet: &[u8]) {
        let prefix = self.prefix(VirtioHeader::NONE, packet);
        let _ = rustix::io::writev(&self.fd, &[IoSlice::new(&prefix), IoSlice::new(packet)]);
    }
}
