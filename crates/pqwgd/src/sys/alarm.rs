//! Sleeping until another thread calls, or until a deadline on the clock that counts suspend.
//! `poll`'s own timeout stops while the machine sleeps, so with it a laptop would wake with a dead
//! session and stay quiet.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
#[cfg(any(target_os = "linux", target_os = "android"))]
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

pub struct Alarm {
    reader: PipeReader,
    writer: PipeWriter,
    #[cfg(any(target_os = "linux", target_os = "android"))]
    timer: std::os::fd::OwnedFd,
}

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        let (reader, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&reader, true)?;
        rustix::io::ioctl_fionbio(&writer, true)?;
        Ok(Alarm {
            reader,
            writer,
            #[cfg(any(target_os = "linux", target_os = "android"))]
            timer: timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?,
        })
    }

    /// Ends the present [`wait`](Self::wait), or else the next.
    pub fn wake(&self) {
        // This fails only on a full pipe, which is readable.
        let _ = rustix::io::write(&self.writer, &[1]);
    }

    /// Waits for a wake-up, for one of `others` to be readable, or for `deadline`, a reading of
    /// [`monotonic`](super::clock::monotonic). It may return early.
    pub fn wait(&self, others: &[BorrowedFd<'_>], deadline: Option<Duration>) -> io::Result<()> {
        let mut watched = vec![self.reader.as_fd()];
        watched.extend(others);
        let timeout = match deadline {
            Some(deadline) => self.arm(deadline, &mut watched)?,
            None => None,
        };
        let mut watched: Vec<_> = watched.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        match poll(&mut watched, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let _ = rustix::io::read(&self.reader, &mut [0; 1024]);
        Ok(())
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn arm<'a>(
        &'a self,
        deadline: Duration,
        watched: &mut Vec<BorrowedFd<'a>>,
    ) -> io::Result<Option<Timespec>> {
        // Zero would disarm it.
        let it_value =
            deadline.max(Duration::from_nanos(1)).try_into().map_err(io::Error::other)?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
        watched.push(self.timer.as_fd());
        Ok(None)
    }

    /// Short waits bound how late a deadline is seen after a suspend.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    fn arm(&self, deadline: Duration, _: &mut Vec<BorrowedFd<'_>>) -> io::Result<Option<Timespec>> {
        let wait = deadline.saturating_sub(super::clock::monotonic()).min(Duration::from_secs(2));
        wait.try_into().map(Some).map_err(io::Error::other)
    }
}
