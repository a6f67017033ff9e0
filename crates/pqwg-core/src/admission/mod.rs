//! What stands between an InitHello with a valid mac1 and public-key work: cookies, reassembly
//! and a fair queue. All of it is bounded, and none of it knows any peer.

mod queue;
mod ranking;
mod reassembly;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

pub use queue::{Bill, Waiting};
pub use reassembly::Assembly;

use self::queue::{FairQueue, Flow};
use self::reassembly::Pool;
use crate::cookie::CookieIssuer;
use crate::counters::AtomicCounters;
use crate::limits::LOAD_LINGERS;
use crate::time::{Moment, earliest};
use crate::wire::{Part, Sid};
use crate::{Fingerprint, Path};

/// One sender: an IPv4 address, or an IPv6 /64.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Origin(IpAddr);

const SOURCE_BITS: u32 = 64;
const SITE_BITS: u32 = 48;

impl Origin {
    /// Keeps this many bits of an IPv6 address.
    fn within(self, bits: u32) -> Origin {
        Origin(match self.0 {
            IpAddr::V6(v6) => (v6 & Ipv6Addr::from(!(u128::MAX >> bits))).into(),
            v4 => v4,
        })
    }
}

impl From<SocketAddr> for Origin {
    fn from(source: SocketAddr) -> Origin {
        Origin(source.ip().to_canonical()).within(SOURCE_BITS)
    }
}

#[derive(Default)]
pub struct Admission {
    pub cookies: CookieIssuer,
    pool: Pool,
    queue: FairQueue,
    loaded_until: Moment,
}

impl Admission {
    /// True while the pool is half full or the queue is backed up, and for a second after.
    pub fn is_under_load(&mut self, now: Moment) -> bool {
        if self.pool.is_half_full() || self.queue.is_backed_up(now) {
            self.note_load(now);
        }
        now < self.loaded_until
    }

    pub fn note_load(&mut self, now: Moment) {
        self.loaded_until = now + LOAD_LINGERS;
    }

    /// Takes one datagram. True if that gives `next` something new to serve.
    pub fn admit(
        &mut self,
        (path, recipient, sid_i): (Path, Fingerprint, Sid),
        part: &Part,
        has_cookie: bool,
        now: Moment,
        counters: &AtomicCounters,
    ) -> bool {
        let under_load = self.is_under_load(now);
        let message = (path.remote, recipient, sid_i);
        let Some(body) = self.pool.add(message, part, under_load, now, counters) else {
            return false;
        };
        let flow = Flow { origin: path.remote.into(), has_cookie };
        self.queue.push(
            Waiting { flow, path, suite: part.suite, recipient, sid_i, body, arrived: now },
            counters,
        )
    }

    pub fn next(&mut self, now: Moment, counters: &AtomicCounters) -> Option<Waiting> {
        let under_load = self.is_under_load(now);
        self.queue.pop(under_load, now, counters)
    }

    /// Serving a message takes the loading of a large key too.
    pub fn charge_key_load(&mut self, bill: &mut Bill, now: Moment) {
        self.queue.charge_key_load(bill, now);
    }

    /// The work done for a message led to a session. True if others wait.
    pub fn refund(&mut self, bill: Bill, now: Moment) -> bool {
        self.queue.refund(bill, now)
    }

    /// Frees what has waited too long. True if the queue should be served again.
    pub fn expire(&mut self, now: Moment, counters: &AtomicCounters) -> bool {
        // The load's last second counts from here, if this is what ends it.
        self.is_under_load(now);
        self.pool.expire(now, counters);
        self.queue.resume(now)
    }

    pub fn deadline(&self) -> Option<Moment> {
        earliest([self.pool.deadline(), self.queue.paused_until()])
    }
}
