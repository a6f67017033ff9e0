//! Sending what the link has taken, before the datapath stops.

use std::time::{Duration, Instant};

use super::{Datapath, Shared, TcpConnections};
use crate::sys::clock;

/// Time for a handshake over a slow path, and little enough for a peer that is gone.
const LIMIT: Duration = Duration::from_secs(2);

impl Datapath {
    /// Has the link refuse further packets. What this returns waits until the system has the
    /// earlier ones, for which timers must go on. `None` if the link promises no such thing.
    pub(crate) fn begin_flush(&self) -> Option<impl FnOnce() + Send + use<>> {
        let shared = self.shared.clone();
        shared.link.refuse_more().then_some(move || {
            let (mut was_flushed, start) = (false, Instant::now());
            clock::wait_until(LIMIT, || {
                let is_flushed = shared.is_flushed();
                // A handshake thread may be between the core and a connection's queue. With UDP,
                // joining it is enough.
                let is_sure = was_flushed || shared.transport.read().tcp.is_none();
                was_flushed = is_flushed;
                is_flushed && is_sure || shared.is_stopping()
            });
            let tcp = shared.pause().tcp.clone();
            if let Some(have_closed) = tcp.map(TcpConnections::say_goodbye) {
                let left = LIMIT.saturating_sub(start.elapsed());
                clock::wait_until(left, || have_closed() || shared.is_stopping());
            }
            if start.elapsed() >= LIMIT {
                tracing::warn!("the last packets may not have been sent: a peer does not answer");
            }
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
