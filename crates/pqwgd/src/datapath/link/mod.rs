//! Where plaintext IP packets come from and go to.

mod channel;
#[cfg(target_os = "linux")]
#[path = "linux.rs"]
mod tun;
#[cfg(not(target_os = "linux"))]
#[path = "macos.rs"]
mod tun;

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use arrayvec::ArrayVec;
use rustix::io::Errno;

pub use channel::PacketChannel;

use super::offload::{Mergeable, Run, VirtioHeader};

/// The longest IP packet.
pub(super) const MAX_PACKET: usize = 65_535;
/// The longest header that a link puts before a packet.
const MAX_PREFIX: usize = 12;
/// The room that one read needs.
pub(super) const MAX_FRAME: usize = MAX_PREFIX + 40 + MAX_PACKET;

/// A TUN device, a descriptor that acts like one, or an in-process channel.
pub(crate) struct Link(Kind);

enum Kind {
    Descriptor(Descriptor),
    Channel(channel::TunnelEnd),
}

struct Descriptor {
    fd: OwnedFd,
    name: Option<String>,
    framing: Framing,
    merges_tcp: AtomicBool,
    merges_udp: AtomicBool,
}

/// What stands before each packet on a descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum Framing {
    Bare,
    /// Linux: a virtio header of this length.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Virtio(usize),
    /// macOS: the address family, as four big-endian bytes.
    #[cfg_attr(target_os = "linux", allow(dead_code))]
    Family,
}

/// Why a link has no more packets to give, ever.
#[derive(Debug)]
pub(super) enum Closed {
    Gone,
    Broken(io::Error),
}

impl Link {
    /// Makes a TUN device, and leaves it down. On macOS a `name` other than `utunN` takes the first
    /// free utun.
    pub(crate) fn create(name: &str) -> io::Result<Link> {
        tun::create(name).and_then(Link::from_fd).map_err(|error| {
            let hint = match error.kind() {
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
    pub(crate) fn from_fd(fd: OwnedFd) -> io::Result<Link> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::CLOEXEC)?;
        let (framing, mergeable) = tun::negotiate(fd.as_fd())?;
        Ok(Link::framed(fd, framing, mergeable))
    }

    pub(super) fn framed(fd: OwnedFd, framing: Framing, mergeable: Mergeable) -> Link {
        Link(Kind::Descriptor(Descriptor {
            name: tun::name(fd.as_fd()),
            fd,
            framing,
            merges_tcp: AtomicBool::new(mergeable.tcp),
            merges_udp: AtomicBool::new(mergeable.udp),
        }))
    }

    /// Makes an in-process link, and the end that the application holds.
    pub(crate) fn channel() -> io::Result<(Link, PacketChannel)> {
        let (ours, theirs) = channel::pair()?;
        Ok((Link(Kind::Channel(ours)), theirs))
    }

    /// The interface's name when it was opened, if this is an interface.
    pub(crate) fn name(&self) -> Option<&str> {
        match &self.0 {
            Kind::Descriptor(link) => link.name.as_deref(),
            Kind::Channel(_) => None,
        }
    }

    /// The interface's MTU, under whatever name and in whatever namespace it is now.
    pub(crate) fn mtu(&self) -> Option<u16> {
        match &self.0 {
            Kind::Descriptor(link) => tun::mtu(link.fd.as_fd()),
            Kind::Channel(_) => None,
        }
    }

    /// Readable when [`read`](Self::read) has something to say.
    pub(super) fn poll_fd(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Kind::Descriptor(link) => link.fd.as_fd(),
            Kind::Channel(link) => link.poll_fd(),
        }
    }

    /// Reads one frame into `room`, which holds [`MAX_FRAME`] bytes. `None`: nothing is waiting.
    pub(super) fn read(&self, room: &mut [u8]) -> Result<Option<usize>, Closed> {
        match &self.0 {
            Kind::Descriptor(link) => match rustix::io::read(&link.fd, room) {
                Ok(0) => Err(Closed::Gone),
                Ok(length) => Ok(Some(length)),
                // Linux answers `EINVAL` after dropping a packet that virtio cannot describe.
                Err(Errno::AGAIN | Errno::INTR | Errno::INVAL | Errno::NOBUFS) => Ok(None),
                Err(error) if tun::means_deleted(error) => Err(Closed::Gone),
                Err(error) => Err(Closed::Broken(error.into())),
            },
            Kind::Channel(link) => link.read(room),
        }
    }

    /// Splits a frame from [`read`](Self::read) into the work left to us and the IP packet.
    pub(super) fn unframe<'f>(&self, frame: &'f [u8]) -> Option<(VirtioHeader, &'f [u8])> {
        let Kind::Descriptor(link) = &self.0 else {
            return Some((VirtioHeader::NONE, frame));
        };
        match link.framing {
            Framing::Bare => Some((VirtioHeader::NONE, frame)),
            Framing::Virtio(length) => Some((VirtioHeader::parse(frame)?, frame.get(length..)?)),
            Framing::Family => Some((VirtioHeader::NONE, frame.get(4..)?)),
        }
    }

    /// The protocols whose packets [`write`](Self::write) takes in merged runs.
    pub(super) fn mergeable(&self) -> Mergeable {
        match &self.0 {
            Kind::Descriptor(link) => Mergeable {
                tcp: link.merges_tcp.load(Ordering::Relaxed),
                udp: link.merges_udp.load(Ordering::Relaxed),
            },
            Kind::Channel(_) => Mergeable::NOTHING,
        }
    }

    /// Hands packets to the host. A link that is down or full drops them, as a wire would.
    pub(super) fn write<'p>(&self, runs: impl Iterator<Item = Run<'p>>) {
        match &self.0 {
            Kind::Descriptor(link) => {
                for run in runs {
                    link.write_run(&run, |parts| rustix::io::writev(&link.fd, parts));
                }
            }
            Kind::Channel(link) => link.write(runs.flat_map(|run| run.packets())),
        }
    }
}

impl Descriptor {
    fn write_run(&self, run: &Run, mut writev: impl FnMut(&[IoSlice]) -> Result<usize, Errno>) {
        let mut refused = false;
        if let Some((virtio, headers)) = run.merged_headers() {
            let prefix = self.framing.prefix(virtio, &headers);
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
            let prefix = self.framing.prefix(VirtioHeader::NONE, packet);
            accepted |= writev(&[IoSlice::new(&prefix), IoSlice::new(packet)]).is_ok();
        }
        // If the packets were refused singly too, merging was not at fault.
        if refused && accepted {
            let (merges, protocol) = match run.is_tcp() {
                true => (&self.merges_tcp, "TCP"),
                false => (&self.merges_udp, "UDP"),
            };
            if merges.swap(false, Ordering::Relaxed) {
                tracing::warn!("the link refuses merged {protocol} packets: writing them singly");
            }
        }
    }
}

impl Framing {
    fn prefix(self, virtio: VirtioHeader, packet: &[u8]) -> ArrayVec<u8, MAX_PREFIX> {
        let mut prefix = ArrayVec::from([0; MAX_PREFIX]);
        match self {
            Framing::Bare => prefix.clear(),
            Framing::Virtio(length) => {
                prefix[..VirtioHeader::LEN].copy_from_slice(&virtio.to_bytes());
                prefix.truncate(length);
            }
            Framing::Family => {
                let family = match packet.first().map(|byte| byte >> 4) {
                    Some(6) => libc::AF_INET6,
                    _ => libc::AF_INET,
                };
                prefix[..4].copy_from_slice(&family.to_be_bytes());
                prefix.truncate(4);
            }
        }
        prefix
    }
}

#[cfg(test)]
mod tests;
