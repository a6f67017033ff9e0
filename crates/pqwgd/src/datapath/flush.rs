//! Sending what the link has taken, before the datapath stops.

use std::time::Duration;

use super::{Datapath, Shared};
use crate::sys::clock;

/// Time for a handshake over a slow path, and little enough for a peer that is gone.
const LIMIT: Duration = Duration::from_secs(2);

impl Datapath {
    /// Has the link refuse further packets. What this returns waits until the system has the
    /// earlier ones, for which timers must go on. `None` if the link promises no such thing.
    pub(crate) fn begin_flush(&self) -> Option<impl FnOnce() + Send + use<>> {
        let shared = self.shared.clone();
        shared.link.refuse_more().then_some(move || {
            let mut was_flushed = false;
            clock::wait_until(LIMIT, || {
                let is_flushed = shared.is_flushed();
                // A handshake thread may be between the core and a connection's queue. With UDP,
                // joining it is enough.
                let is_sure = was_flushed || shared.transport.read().tcp.is_none();
                was_flushed = is_flushed;
                is_flushed && is_sure || shared.is_stopping()
            });
        })
    }
}

impl Shared {
    fn is_flushed(&self) -> bool {
        // While we hold this, no packet thread has a batch in hand.
        let transports = self.pause();
        !self.link.has_packets()
            && !self.device.has_held_packets()
            && transports.tcp.as_ref().is_none_or(|tcp| !tcp.has_queued())
    }
}
