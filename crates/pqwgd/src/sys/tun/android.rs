//! The descriptor that Android's `VpnService` gives an app.
//!
//! Each read and write is one IP packet. Nothing is asked of the kernel: apps may not send
//! `RTM_GETLINK`, and SELinux logs each `ioctl` that it refuses.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use super::{Format, Framing, LinkState};

pub fn negotiate(_: BorrowedFd) -> io::Result<Format> {
    Ok(Format::without_offloads(Framing::Bare))
}

/// As on Linux.
pub fn means_deleted(error: Errno) -> bool {
    matches!(error, Errno::BADFD | Errno::FAULT | Errno::CONNRESET)
}

pub fn name(_: BorrowedFd) -> Option<String> {
    None
}

pub fn state(_: BorrowedFd) -> io::Result<LinkState> {
    Err(io::ErrorKind::Unsupported.into())
}
