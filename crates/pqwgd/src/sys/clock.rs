//! The time that the protocol runs on.
//!
//! `Instant` stops while the machine is suspended, so a laptop would wake up and send under keys that
//! its peer erased long ago. These clocks keep counting.

use std::time::{Duration, Instant, SystemTime};

use pqwg_core::Now;
use rustix::time::{ClockId, clock_gettime};

/// Both of the core's clocks.
pub(crate) fn now() -> Now {
    Now::new(monotonic(), SystemTime::now())
}

/// The time since boot, suspend included. The core's deadlines are on this clock.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) fn monotonic() -> Duration {
    read(ClockId::Boottime)
}

/// Darwin's `CLOCK_MONOTONIC` is the wall clock less the boot time, and can step back when those
/// are set. This one is `mach_continuous_time`, which counts sleep too.
#[cfg(target_vendor = "apple")]
pub(crate) fn monotonic() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    let result = unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_RAW, &mut time) };
    assert_eq!(result, 0, "macOS 10.12 and iOS 10 have this clock");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// How long the calling thread has been running.
pub(crate) fn thread_cpu() -> Duration {
    read(ClockId::ThreadCPUTime)
}

/// Whole seconds since 1970, unless `time` is earlier.
pub(crate) fn unix_seconds(time: SystemTime) -> Option<u64> {
    Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
}

/// Polls until `is_done`, or gives up after `limit`.
pub(crate) fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
