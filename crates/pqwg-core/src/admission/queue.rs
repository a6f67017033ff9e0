//! Complete InitHellos, served in turn by source and within a budget.
//!
//! Serving a message costs budget, and its confirmation gives the cost back. Honest crowds are
//! thus served as fast as the CPU allows, even from behind one address, while work that leads
//! nowhere is held to a small share of a core. A flood then fills the queue, which is what puts
//! the responder under load and makes it ask for cookies.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::Origin;
use crate::counters::AtomicCounters;
use crate::limits::REKEY_TIMEOUT;
use crate::rate::Rate;
use crate::time::Moment;
use crate::wire::Sid;
use crate::{DropCause, Fingerprint, Path, Suite};

const CAPACITY: usize = 4096;
/// For all sources together: 1,000 a second, after a burst of 1,024.
const OVERALL: Rate = Rate { cost: Duration::from_millis(1), burst: 1024 };
/// For one source, under load: WireGuard's 20 a second, with a burst that suits a large NAT.
const PER_FLOW: Rate = Rate { cost: Duration::from_millis(50), burst: 256 };
/// How long service rests once the budget is spent.
const PAUSE: Duration = Duration::from_millis(10);

/// Messages with a cookie are kept apart, so that forged sources cannot spend a real one's share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub(super) origin: Origin,
    pub(super) has_cookie: bool,
}

pub struct Waiting {
    pub flow: Flow,
    pub path: Path,
    pub suite: Suite,
    /// The key of ours that its mac1 matched.
    pub recipient: Fingerprint,
    pub sid_i: Sid,
    pub body: Vec<u8>,
    pub(super) arrived: Moment,
}

#[derive(Default)]
pub struct FairQueue {
    /// No line is empty.
    lines: HashMap<Flow, VecDeque<Waiting>>,
    /// Each flow that has a line, once.
    turns: VecDeque<Flow>,
    len: usize,
    overall_bucket: Moment,
    /// Entries come no faster than `OVERALL` allows, and full buckets are swept away.
    buckets: HashMap<Flow, Moment>,
    sweep_at_len: usize,
    paused_until: Option<Moment>,
}

impl FairQueue {
    pub fn is_half_full(&self) -> bool {
        self.len >= CAPACITY / 2
    }

    /// True if `pop` is worth calling before the pause ends.
    pub fn push(&mut self, message: Waiting, counters: &AtomicCounters) -> bool {
        if self.len >= CAPACITY {
            self.shed();
            counters.dropped(DropCause::Overloaded, 1);
        }
        let flow = message.flow;
        let line = self.lines.entry(flow).or_insert_with(|| VecDeque::with_capacity(1));
        let is_new = line.is_empty();
        line.push_back(message);
        self.len += 1;
        match (is_new, flow.has_cookie) {
            (true, true) => self.turns.push_front(flow),
            (true, false) => self.turns.push_back(flow),
            (false, _) => {}
        }
        self.paused_until.is_none() || is_new && flow.has_cookie
    }

    pub fn pop(
        &mut self,
        under_load: bool,
        now: Moment,
        counters: &AtomicCounters,
    ) -> Option<Waiting> {
        while let Some(turn) = self.next_turn(under_load, now) {
            // Flows that were passed over go to the back.
            self.turns.rotate_left(turn);
            let message = self.take_from(0)?;
            if now < message.arrived + REKEY_TIMEOUT {
                self.charge(message.flow, now);
                return Some(message);
            }
            counters.dropped(DropCause::Overloaded, 1);
        }
        self.paused_until = self.paused_until.or(Some(now + PAUSE)).filter(|_| self.len > 0);
        None
    }

    /// True if messages wait.
    pub fn refund(&mut self, flow: Flow) -> bool {
        OVERALL.refund(&mut self.overall_bucket);
        if let Some(bucket) = self.buckets.get_mut(&flow) {
            PER_FLOW.refund(bucket);
        }
        self.len > 0
    }

    pub fn paused_until(&self) -> Option<Moment> {
        self.paused_until
    }

    /// True if this ends a pause.
    pub fn resume(&mut self, now: Moment) -> bool {
        self.paused_until.take_if(|until| *until <= now).is_some()
    }

    /// The place in `turns` of the first flow that may be served.
    fn next_turn(&self, under_load: bool, now: Moment) -> Option<usize> {
        if !OVERALL.allows(self.overall_bucket, now) {
            return None;
        }
        self.turns.iter().position(|flow| {
            let within_rate =
                self.buckets.get(flow).is_none_or(|&bucket| PER_FLOW.allows(bucket, now));
            // A line that has waited too long takes its turn only to be dropped.
            !under_load || within_rate || now >= self.lines[flow][0].arrived + REKEY_TIMEOUT
        })
    }

    fn charge(&mut self, flow: Flow, now: Moment) {
        if self.buckets.len() >= self.sweep_at_len {
            self.buckets.retain(|_, full_at| *full_at > now);
            self.sweep_at_len = 2 * self.buckets.len() + 64;
        }
        OVERALL.charge(&mut self.overall_bucket, now);
        PER_FLOW.charge(self.buckets.entry(flow).or_default(), now);
    }

    /// Drops the oldest message of a flow that has at least its fair share.
    fn shed(&mut self) {
        let share = self.len.div_ceil(self.turns.len());
        if let Some(turn) = self.turns.iter().rposition(|flow| self.lines[flow].len() >= share) {
            self.take_from(turn);
        }
    }

    /// Takes the oldest message of the flow at this place in `turns`, and sends that flow to the back.
    fn take_from(&mut self, turn: usize) -> Option<Waiting> {
        let flow = self.turns.remove(turn)?;
        let line = self.lines.get_mut(&flow)?;
        let message = line.pop_front()?;
        self.len -= 1;
        if line.is_empty() {
            self.lines.remove(&flow);
        } else {
            self.turns.push_back(flow);
        }
        Some(message)
    }
}
