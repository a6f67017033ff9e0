//! Complete InitHellos, served in turn by source and within a budget.
//!
//! Serving a message costs budget, and its confirmation gives the cost back. Honest crowds are
//! thus served as fast as the CPU allows, even from behind one address, while work that leads
//! nowhere is held to a small share of a core. A flood then fills the queue, which is what puts
//! the responder under load and makes it ask for cookies.
//!
//! Sites take turns, and within a site its flows do. So a /48 full of sources counts as one.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::Origin;
use super::ranking::{Ranking, Turn};
use crate::counters::AtomicCounters;
use crate::limits::REKEY_TIMEOUT;
use crate::rate::Rate;
use crate::time::Moment;
use crate::wire::Sid;
use crate::{DropCause, Fingerprint, Path, Suite};

const CAPACITY: usize = 4096;
/// For all sources together: 1,000 a second, after a burst of 1,024.
const OVERALL: Rate = Rate { cost: Duration::from_millis(1), burst: 1024 };
/// For one site, under load: WireGuard's 20 a second, with a burst that suits a large NAT.
const PER_SITE: Rate = Rate { cost: Duration::from_millis(50), burst: 256 };
/// Loading a Classic McEliece key takes about as long as reading this many messages.
const KEY_LOAD: u32 = 32;
/// How long service rests once the budget is spent.
const PAUSE: Duration = Duration::from_millis(10);

/// Messages with a cookie are kept apart, so that forged sources cannot spend a real one's share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    pub(super) origin: Origin,
    pub(super) has_cookie: bool,
}

/// The flows of one IPv4 address, or of one IPv6 /48.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Site(Flow);

impl Flow {
    fn site(self) -> Site {
        Site(Flow { origin: self.origin.within(48), ..self })
    }
}

/// What serving one message has cost.
#[derive(Clone, Copy)]
pub struct Bill {
    site: Site,
    tokens: u32,
}

pub struct Waiting {
    pub(super) flow: Flow,
    pub path: Path,
    pub suite: Suite,
    /// The key of ours that its mac1 matched.
    pub recipient: Fingerprint,
    pub sid_i: Sid,
    pub body: Vec<u8>,
    pub(super) arrived: Moment,
}

impl Waiting {
    pub fn bill(&self) -> Bill {
        Bill { site: self.flow.site(), tokens: 1 }
    }
}

#[derive(Default)]
pub struct FairQueue {
    /// Each flow's in the order of their tickets.
    messages: BTreeMap<(Flow, i64), Box<Waiting>>,
    sites: Ranking<(), Site>,
    flows: Ranking<Site, Flow>,
    last_ticket: i64,
    overall_bucket: Moment,
    /// Entries come no faster than `OVERALL` allows, and full buckets are swept away.
    buckets: HashMap<Site, Moment>,
    sweep_at_len: usize,
    paused_until: Option<Moment>,
}

impl FairQueue {
    pub fn is_half_full(&self) -> bool {
        self.messages.len() >= CAPACITY / 2
    }

    /// True if `pop` is worth calling before the pause ends.
    pub fn push(&mut self, message: Waiting, counters: &AtomicCounters) -> bool {
        let (flow, site, now) = (message.flow, message.flow.site(), message.arrived);
        let back = self.back_of_line(now);
        // A newcomer that has shown its address goes first, since a flood's sources are not new.
        let front = Turn { due: Moment::ZERO, ticket: -back.ticket };
        let start = if flow.has_cookie { front } else { back };
        let site_turn = self.sites.turn_of(site);
        self.sites.update(
            ((), site),
            site_turn.unwrap_or_else(|| self.within_rate(site, start, now)),
            1,
        );
        self.flows.update((site, flow), self.flows.turn_of(flow).unwrap_or(start), 1);
        self.messages.insert((flow, back.ticket), Box::new(message));

        if self.messages.len() > CAPACITY {
            self.shed();
            counters.dropped(DropCause::Overloaded, 1);
        }
        self.paused_until.is_none() || site_turn.is_none() && flow.has_cookie
    }

    pub fn pop(
        &mut self,
        under_load: bool,
        now: Moment,
        counters: &AtomicCounters,
    ) -> Option<Waiting> {
        while OVERALL.allows(self.overall_bucket, now)
            && let Some((site, turn)) = self.sites.first(())
            && (!under_load || turn.due <= now)
        {
            let (flow, _) = self.flows.first(site)?;
            let message = self.take_oldest(flow)?;
            let is_fresh = now < message.arrived + REKEY_TIMEOUT;
            if is_fresh {
                OVERALL.charge(&mut self.overall_bucket, now);
                PER_SITE.charge(self.bucket_of(site, now), now);
            }
            let back = self.back_of_line(now);
            self.flows.update((site, flow), back, -1);
            self.sites.update(((), site), self.within_rate(site, back, now), -1);
            if is_fresh {
                return Some(message);
            }
            counters.dropped(DropCause::Overloaded, 1);
        }
        let is_waiting = !self.messages.is_empty();
        if !is_waiting {
            // Frees what a flood made them grow to.
            (self.messages, self.sites, self.flows) = Default::default();
        }
        self.paused_until = self.paused_until.or(Some(now + PAUSE)).filter(|_| is_waiting);
        None
    }

    pub fn charge_key_load(&mut self, bill: &mut Bill, now: Moment) {
        bill.tokens += KEY_LOAD;
        OVERALL.borrow(&mut self.overall_bucket, KEY_LOAD, now);
        PER_SITE.borrow(self.bucket_of(bill.site, now), KEY_LOAD, now);
        self.follow_bucket(bill.site, now);
    }

    /// True if messages wait.
    pub fn refund(&mut self, Bill { site, tokens }: Bill, now: Moment) -> bool {
        OVERALL.refund(&mut self.overall_bucket, tokens);
        if let Some(bucket) = self.buckets.get_mut(&site) {
            PER_SITE.refund(bucket, tokens);
            self.follow_bucket(site, now);
        }
        !self.messages.is_empty()
    }

    pub fn paused_until(&self) -> Option<Moment> {
        self.paused_until
    }

    /// True if this ends a pause.
    pub fn resume(&mut self, now: Moment) -> bool {
        self.paused_until.take_if(|until| *until <= now).is_some()
    }

    fn back_of_line(&mut self, now: Moment) -> Turn {
        self.last_ticket += 1;
        Turn { due: now, ticket: self.last_ticket }
    }

    /// `turn`, put off until the site's rate allows it.
    fn within_rate(&self, site: Site, turn: Turn, now: Moment) -> Turn {
        let allowed_at = self.buckets.get(&site).map(|&bucket| PER_SITE.allows_at(bucket));
        Turn { due: allowed_at.filter(|&at| at > now).unwrap_or(turn.due.min(now)), ..turn }
    }

    fn follow_bucket(&mut self, site: Site, now: Moment) {
        if let Some(turn) = self.sites.turn_of(site) {
            self.sites.update(((), site), self.within_rate(site, turn, now), 0);
        }
    }

    fn bucket_of(&mut self, site: Site, now: Moment) -> &mut Moment {
        if self.buckets.len() >= self.sweep_at_len {
            self.buckets.retain(|_, full_at| *full_at > now);
            self.sweep_at_len = 2 * self.buckets.len() + 64;
        }
        self.buckets.entry(site).or_default()
    }

    /// Drops the oldest message of the longest flow of the longest site.
    fn shed(&mut self) {
        if let Some((site, site_turn)) = self.sites.longest(())
            && let Some((flow, flow_turn)) = self.flows.longest(site)
        {
            self.take_oldest(flow);
            self.flows.update((site, flow), flow_turn, -1);
            self.sites.update(((), site), site_turn, -1);
        }
    }

    fn take_oldest(&mut self, flow: Flow) -> Option<Waiting> {
        let (&oldest, _) = self.messages.range((flow, 0)..=(flow, i64::MAX)).next()?;
        self.messages.remove(&oldest).map(|message| *message)
    }
}
