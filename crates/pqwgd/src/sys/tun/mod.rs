//! The TUN device: Linux's `/dev/net/tun`, Apple's utun, and what Android hands an app.

#[cfg(target_os = "android")]
mod android;
#[cfg(target_vendor = "apple")]
mod apple;
#[cfg(target_os = "linux")]
mod linux;

use serde::{Deserialize, Serialize};

#[cfg(target_os = "android")]
pub use android::{means_deleted, name, negotiate, state};
#[cfg(target_os = "macos")]
pub use apple::create;
#[cfg(target_vendor = "apple")]
pub use apple::{means_deleted, name, negotiate, state};
#[cfg(target_os = "linux")]
pub use linux::{create, in_its_namespace, means_deleted, name, negotiate, state};

/// Only the system makes one here.
#[cfg(any(target_os = "android", target_os = "ios"))]
pub fn create(_: &str) -> std::io::Result<std::os::fd::OwnedFd> {
    Err(std::io::ErrorKind::Unsupported.into())
}

/// How to read and write a descriptor, as [`negotiate`] found it.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Serialize, Deserialize)]
pub struct Format {
    pub framing: Framing,
    /// Whether it takes several TCP segments in one write.
    pub merges_tcp: bool,
    pub merges_udp: bool,
}

/// What stands before each packet.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Serialize, Deserialize)]
pub enum Framing {
    Bare,
    /// Linux: a `virtio_net_hdr`.
    Virtio,
    /// Linux: the same, and a count of buffers.
    VirtioMergeable,
    /// macOS and iOS: the address family, as four big-endian bytes.
    Family,
}

/// What the kernel says of an interface.
#[derive(Clone, Copy, PartialEq, Eq, Debug, Serialize, Deserialize)]
pub struct LinkState {
    pub mtu: u16,
    /// The packets that its queue has dropped because they were not read in time. Only Linux
    /// reports them.
    pub drops: u64,
}

impl Format {
    pub fn without_offloads(framing: Framing) -> Format {
        Format { framing, merges_tcp: false, merges_udp: false }
    }
}

impl Framing {
    pub const MAX_LEN: usize = 12;

    pub fn len(self) -> usize {
        match self {
            Framing::Bare => 0,
            Framing::Virtio => 10,
            Framing::VirtioMergeable => 12,
            Framing::Family => 4,
        }
    }
}
