//! Complete InitHellos, served in turn by source and within a budget.
//!
//! Serving a message costs budget, and its confirmation gives the cost back. Honest crowds are
//! thus served as fast as the CPU allows, even from behind one address, while work that leads
//! nowhere is held to a small share of a core. A flood then backs up, which is what puts
//! the responder under load and makes it ask for cookies.
//!
//! Sites take turns, and within a site its flows do. So a /48 full of sources counts as one.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::ranking::{Ranking, Turn};
use super::{Origin, SITE_BITS};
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
/// A message that waits this long for budget shows a flood, however short the queue is.
const LONG_WAIT: Duration = Duration::from_secs(1);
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
        Site(Flow { origin: self.origin.within(SITE_BITS), ..self })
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
    /// The same messages, by their tickets.
    arrivals: BTreeMap<i64, (Flow, Moment)>,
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
    pub fn is_backed_up(&self, now: Moment) -> bool {
        self.messages.len() >= CAPACITY / 2
            || !OVERALL.allows(self.overall_bucket, now) && self.overdue(LONG_WAIT, now).is_some()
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
        self.arrivals.insert(back.ticket, (flow, now));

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
        while let Some(flow) = self.overdue(REKEY_TIMEOUT, now) {
            self.drop_oldest(flow);
            counters.dropped(DropCause::Overloaded, 1);
        }
        if OVERALL.allows(self.overall_bucket, now)
            && let Some((site, turn)) = self.sites.first(())
            && (!under_load || turn.due <= now)
        {
            let (flow, _) = self.flows.first(site)?;
            OVERALL.charge(&mut self.overall_bucket, now);
            PER_SITE.charge(self.bucket_of(site, now), now);
            let back = self.back_of_line(now);
            self.flows.update((site, flow), back, -1);
            self.sites.update(((), site), self.within_rate(site, back, now), -1);
            return self.take_oldest(flow);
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

    /// The flow of the oldest message, if that has waited so long.
    fn overdue(&self, wait: Duration, now: Moment) -> Option<Flow> {
        let (_, &(flow, arrived)) = self.arrivals.first_key_value()?;
        (arrived + wait <= now).then_some(flow)
    }

    /// Drops the oldest message of the longest flow of the longest site.
    fn shed(&mut self) {
        if let Some(flow) = self.sites.longest(()).and_then(|site| self.flows.longest(site)) {
            self.drop_oldest(flow);
        }
    }

    /// Costs nobody a turn.
    fn drop_oldest(&mut self, flow: Flow) {
        self.take_oldest(flow);
        self.flows.shorten((flow.site(), flow));
        self.sites.shorten(((), flow.site()));
    }

    fn take_oldest(&mut self, flow: Flow) -> Option<Waiting> {
        let (&oldest, _) = self.messages.range((flow, 0)..=(flow, i64::MAX)).next()?;
        self.arrivals.remove(&oldest.1);
        self.messages.remove(&oldest).map(|message| *message)
    }
}
