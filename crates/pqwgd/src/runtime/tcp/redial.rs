//! Replaces a connection that we dialled, once it breaks. The peer may have restarted, and can't
//! call us as it would over UDP.
//!
//! A handshake starts at once, but its retries soon grow rare. So for a while we also dial with
//! nothing to send, and start another handshake when that connects.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use pqwg_core::Path;

use crate::datapath::TcpConnections;
use crate::runtime::{Runtime, Throttle};
use crate::sys::clock;

const REDIAL_FOR: Duration = Duration::from_secs(15);
const REDIAL_EVERY: Duration = Duration::from_millis(200);
/// Between the handshakes that replace one path's broken connections.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Redials {
    /// The paths that have had no handshake since they broke.
    broken: HashMap<Path, Broken>,
    turns: Throttle,
    /// The paths that broke lately, each with the end of its pause.
    pauses: VecDeque<(Path, Duration)>,
}

struct Broken {
    until: Duration,
    /// Only once, lest a port that accepts and never answers keeps the retries from slowing down.
    has_connected: bool,
}

impl Redials {
    pub fn due(&self) -> Option<Duration> {
        self.turns.due()
    }

    pub fn note_working(&mut self, path: Path) {
        self.broken.remove(&path);
    }
}

impl Runtime {
    pub(super) fn replace_connection(&mut self, path: Path, now: Duration) {
        let Redials { broken, turns, pauses } = &mut self.tcp.redials;
        pauses.retain(|&(_, until)| now < until);
        let was_working = |&peer| {
            let status = self.device.peer(peer, clock::now());
            status.is_some_and(|status| status.connected && status.failure.is_none())
        };
        if broken.contains_key(&path)
            || pauses.iter().any(|&(other, _)| other == path)
            || !self.tcp.claims.get(&path).into_iter().flatten().any(was_working)
        {
            return;
        }
        pauses.push_back((path, now + RECONNECT_PAUSE));
        broken.insert(path, Broken { until: now + REDIAL_FOR, has_connected: false });
        if !turns.is_wanted {
            *turns = Throttle { is_wanted: true, not_before: now + REDIAL_EVERY };
        }
        self.call_holders(path);
    }

    pub(super) fn redial(&mut self, connections: &TcpConnections, now: Duration) {
        let Redials { broken, turns, .. } = &mut self.tcp.redials;
        if !turns.take(now, REDIAL_EVERY) {
            return;
        }
        broken.retain(|path, it| now < it.until && self.tcp.claims.contains_key(path));
        turns.is_wanted = !broken.is_empty();
        let mut connected = Vec::new();
        for (&path, it) in broken.iter_mut().filter(|(_, it)| !it.has_connected) {
            it.has_connected = connections.is_established(path);
            if it.has_connected {
                tracing::debug!("{path} takes connections again");
                connected.push(path);
            } else {
                connections.want(path);
            }
        }
        connected.into_iter().for_each(|path| self.call_holders(path));
    }

    fn call_holders(&self, path: Path) {
        for &peer in self.tcp.claims.get(&path).into_iter().flatten() {
            self.drive(|device, now, out| device.connect(peer, now, out));
        }
    }
}
