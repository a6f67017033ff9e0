//! The edge to the operating system, and the only place for `unsafe`. Nothing here knows what a
//! tunnel is.

pub mod alarm;

#[cfg(all(test, target_os = "linux"))]
pub mod allocations;

pub mod checksum;

pub mod clock;

mod explain;
pub use explain::explain;

pub mod file;

#[cfg(target_os = "linux")]
pub mod forwarding;

#[cfg(feature = "cli")]
pub mod memory;

#[cfg(all(target_os = "linux", feature = "cli"))]
pub mod namespace;

#[cfg(target_os = "linux")]
pub mod netlink;

#[cfg(feature = "cli")]
pub mod process;

pub mod socket;

pub mod tcp;
pub mod thread;

pub mod tun;

pub mod udp;
