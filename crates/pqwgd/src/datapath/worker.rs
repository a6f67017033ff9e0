//! The packet threads' loops.

use std::os::fd::AsFd;

use arrayvec::ArrayVec;
use pqwg_core::Output;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::inbound::Inbound;
use super::link::{Closed, Frames};
use super::load::LoadEstimate;
use super::transport::MAX_SOURCES;
use super::{Fill, Shared, Transport, outbound};
use crate::sys::clock;

/// One thread's buffers.
pub(super) struct Worker {
    frames: Frames,
    inbound: Inbound,
    out: Output,
    load: LoadEstimate,
}

/// The loop of the first packet thread, the only one that waits for packets.
pub(super) fn run_primary(shared: &Shared, has_help: bool) -> Result<(), Closed> {
    let mut worker = Worker::new();
    let mut link_checked = 0;
    while !shared.is_stopping() {
        if worker.round(shared, None)? == Fill::Empty {
            continue;
        }
        if has_help && worker.load.needs_help() {
            shared.backlog.wake();
        }
        let second = clock::monotonic().as_secs();
        if link_checked != second {
            link_checked = second;
            shared.notices.check_link();
        }
    }
    Ok(())
}

/// The loop of a further packet thread.
pub(super) fn run_secondary(shared: &Shared) -> Result<(), Closed> {
    let no_wait = Timespec::default();
    // A thread that is never called needs no buffers.
    let mut worker = None;
    while shared.backlog.wait() {
        let worker = worker.get_or_insert_with(Worker::new);
        while !shared.is_stopping() && worker.round(shared, Some(&no_wait))? != Fill::Empty {
            if worker.load.needs_help() {
                shared.backlog.wake();
            } else if worker.load.is_in_the_way() {
                break;
            }
        }
    }
    Ok(())
}

impl Worker {
    pub(super) fn new() -> Worker {
        Worker {
            frames: Frames::new(),
            inbound: Inbound::new(),
            out: Output::new(),
            load: LoadEstimate::new(),
        }
    }

    /// Waits for packets, then carries a batch from each source that has any.
    pub(super) fn round(
        &mut self,
        shared: &Shared,
        timeout: Option<&Timespec>,
    ) -> Result<Fill, Closed> {
        let guard = shared.transport.read();
        let transport = &*guard;
        let sources = [shared.interrupt.as_fd(), shared.link.poll_fd()];
        let mut sources: ArrayVec<_, { 2 + MAX_SOURCES }> =
            (sources.into_iter().chain(transport.poll_fds()))
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
        match poll(&mut sources, timeout) {
            Ok(_) => {}
            Err(Errno::INTR | Errno::AGAIN | Errno::NOMEM) => return Ok(Fill::Empty),
            Err(error) => return Err(Closed::Broken(error.into())),
        }
        let is_ready = |index: usize| !sources[index].revents().is_empty();

        let start = self.load.wants_timing().then(|| (clock::monotonic(), clock::thread_cpu()));
        let mut fullest = Fill::Empty;
        let mut link_fill = None;
        // Takes as many frames from the link as were just written to it, if it has them.
        let mut read_link = |mut frames: usize, out: &mut Output| loop {
            let fill = outbound::carry(shared, transport, &mut self.frames, out)?;
            link_fill = link_fill.max(Some(fill));
            frames = frames.saturating_sub(self.frames.iter().len());
            if fill != Fill::Full || frames == 0 {
                return Ok(());
            }
        };
        for source in (0..sources.len() - 2).filter(|source| is_ready(2 + source)) {
            let fill =
                self.inbound.carry(shared, transport, source, &mut self.out, &mut read_link)?;
            fullest = fullest.max(fill);
        }
        if link_fill.is_none() && is_ready(1) {
            link_fill = Some(outbound::carry(shared, transport, &mut self.frames, &mut self.out)?);
        }
        fullest = fullest.max(link_fill.unwrap_or(Fill::Empty));
        if let Some((time, cpu)) = start {
            let elapsed = clock::monotonic().saturating_sub(time);
            self.load.note_timing(elapsed, clock::thread_cpu().saturating_sub(cpu));
        }
        self.load.note_round(fullest == Fill::Full);

        if is_ready(0) {
            // Whoever interrupted wants the transport, and may need this core to take it.
            drop(sources);
            drop(guard);
            std::thread::yield_now();
        }
        Ok(fullest)
    }
}
