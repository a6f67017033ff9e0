//! Two ways to wake a thread: from a wait of its own, and from `poll`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::{Condvar, Mutex};

/// Calls one sleeping thread to work. A ring that finds nobody asleep is kept, once.
#[derive(Default)]
pub(super) struct Bell {
    state: Mutex<BellState>,
    changed: Condvar,
}

#[derive(Default)]
struct BellState {
    rung: bool,
    closed: bool,
}

impl Bell {
    pub(super) fn ring(&self) {
        self.state.lock().rung = true;
        self.changed.notify_one();
    }

    pub(super) fn close(&self) {
        self.state.lock().closed = true;
        self.changed.notify_all();
    }

    /// Sleeps until the bell rings (true) or is closed (false).
    pub(super) fn wait(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| !state.rung && !state.closed);
        state.rung = false;
        !state.closed
    }
}

/// A descriptor that is readable from `raise` until `lower`.
pub(super) struct Flag {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Flag {
    pub(super) fn new() -> io::Result<Flag> {
        let (reader, writer) = io::pipe()?;
        let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Flag { reader, writer })
    }

    pub(super) fn raise(&self) {
        // This fails only on a full pipe, which is readable.
        _ = rustix::io::write(&self.writer, &[1]);
    }

    /// Undoes one `raise`, so that it cannot hide another thread's.
    pub(super) fn lower(&self) {
        _ = rustix::io::read(&self.reader, &mut [0]);
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
