//! Descriptors that the caller left open for us, and named by number.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use crate::cli::{Outcome, wrong_usage};

/// Takes over the TUN device and the control socket. The process must have opened nothing yet.
pub fn claim(
    tun: Option<RawFd>,
    control: Option<RawFd>,
) -> Outcome<(Option<OwnedFd>, Option<OwnedFd>)> {
    if tun.is_some() && tun == control {
        return Err(wrong_usage("the TUN device and the control socket are the same descriptor"));
    }
    Ok((tun.map(own).transpose()?, control.map(own).transpose()?))
}

fn own(fd: RawFd) -> Outcome<OwnedFd> {
    if fd <= libc::STDERR_FILENO {
        return Err(wrong_usage(&format!("descriptor {fd} is a standard stream; use 3 or above")));
    }
    // SAFETY: this only sets a flag, and fails if the descriptor is not open.
    if unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == -1 {
        return Err(format!("descriptor {fd} is not open").into());
    }
    // SAFETY: it is open, and was inherited: nothing in this process owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
