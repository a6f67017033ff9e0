//! Visits every state of one link, and checks succession in each.
//!
//! A packet that was ever sent can arrive at any later time, any number of times, or never. Either
//! side can crash, dial, repeat itself or fail to write at any step. In every state:
//!
//! - the two sides have a pair in common, on disk and in memory;
//! - neither accepts a pair that is older or weaker than one that it has stored as current;
//! - nothing but a crash has ended a session;
//! - and if the faults now stop, with all packets lost, the change finishes.
//!
//! `tests/simulation/mutants.sh` drops one rule at a time, and expects this to fail.

mod side;

use std::collections::VecDeque;
use std::hash::Hash;
use std::rc::Rc;

use rustc_hash::{FxHashMap as HashMap, FxHashSet as HashSet};

use self::side::Command::{self, Retire, Rotate};
use self::side::{Packet, Side, Step, mirrored};
use crate::Suite::{L1MlKem768, L1MlKem1024, L2MlKem768, WireGuard};
use crate::peer_keys::{PairName, newest};

/// Numbers values, so that a state is a few words.
struct Numbered<T> {
    values: Vec<T>,
    numbers: HashMap<T, usize>,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Numbered { values: Vec::new(), numbers: HashMap::default() }
    }
}

impl<T: Clone + Eq + Hash> Numbered<T> {
    fn number(&mut self, value: T) -> usize {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() - 1
        })
    }
}

/// The two sides, by their numbers.
type Sides = [usize; 2];

/// For each side, the steps that it can take, such as to receive a packet that was sent to it.
#[derive(Clone, Copy, Default)]
struct Network([[u128; 2]; 2]);

impl Network {
    /// The steps that need no packet are always there.
    fn empty() -> Network {
        Network([[(1 << OWN_STEPS.len()) - 1, 0]; 2])
    }

    fn steps(self, side: usize) -> impl Iterator<Item = usize> {
        let mut words = self.0[side];
        std::iter::from_fn(move || {
            let word = usize::from(words[0] == 0);
            let bit = (words[word] != 0).then_some(words[word].trailing_zeros())?;
            words[word] ^= 1 << bit;
            Some(128 * word + bit as usize)
        })
    }

    /// True if that adds a packet.
    fn add(&mut self, other: &Network) -> bool {
        let before = self.0;
        self.0
            .as_flattened_mut()
            .iter_mut()
            .zip(other.0.as_flattened())
            .for_each(|(ours, its)| *ours |= its);
        self.0 != before
    }
}

struct Transition {
    side: usize,
    /// The steps that deliver what it sent.
    sent: Vec<usize>,
    dials: bool,
    changes_keys: bool,
}

/// The steps that a side can always take. They are numbered first.
const OWN_STEPS: [Step; 10] = {
    use Step::*;
    [Tick, Collect, Write, Dial(0), Dial(1), Dial(2), Dial(3), FailToWrite, Crash, Obey]
};
const TICK: usize = 0;
const COLLECT: usize = 1;
const WRITE: usize = 2;
const DIALS: std::ops::Range<usize> = 3..7;

#[derive(Default)]
struct Explorer {
    sides: Numbered<Side>,
    steps: Numbered<Step>,
    /// By side and step. The real code runs once for each.
    transitions: Vec<Vec<Option<Rc<Transition>>>>,
    /// The number of each side's keys and session, without its machine.
    outlines: Vec<usize>,
    outline_numbers: Numbered<Side>,
    /// By outlines.
    moves: HashSet<(Sides, Sides)>,
    settled: HashMap<Sides, bool>,
    finish: HashSet<Sides>,
}

impl Explorer {
    /// Returns how many states the two sides can be in together.
    fn explore(start: [Side; 2]) -> usize {
        let mut explorer = Explorer::default();
        OWN_STEPS.into_iter().for_each(|step| _ = explorer.steps.number(step));
        let start = start.map(|side| explorer.number(side));

        // A state has the packets of every way to it, which can only allow more than is real.
        let mut networks: HashMap<Sides, (Network, bool)> =
            HashMap::from_iter([(start, (Network::empty(), true))]);
        let mut queue = VecDeque::from([start]);
        while let Some(sides) = queue.pop_front() {
            let (network, is_queued) = networks.get_mut(&sides).unwrap();
            *is_queued = false;
            let network = *network;
            for (end, step) in
                (0..2).flat_map(|end| network.steps(end).map(move |step| (end, step)))
            {
                let transition = explorer.transition(sides[end], step);
                let (mut next, mut fuller) = (sides, network);
                next[end] = transition.side;
                transition
                    .sent
                    .iter()
                    .for_each(|sent| fuller.0[1 - end][sent / 128] |= 1 << (sent % 128));
                if next == sides && fuller.0 == network.0 {
                    continue;
                }
                let outlines = [sides, next].map(|sides| explorer.outline(sides));
                if transition.changes_keys && explorer.moves.insert(outlines.into()) {
                    explorer.check_move(sides, next);
                    explorer.check_common_pair(next);
                }
                let (known, is_queued) = networks.entry(next).or_default();
                if known.add(&fuller) && !std::mem::replace(is_queued, true) {
                    queue.push_back(next);
                }
            }
        }
        networks.keys().for_each(|&sides| explorer.check_finishes(sides));
        networks.len()
    }

    fn number(&mut self, side: Side) -> usize {
        let outline = side.outline();
        let number = self.sides.number(side);
        if number == self.outlines.len() {
            self.outlines.push(self.outline_numbers.number(outline));
            self.transitions.push(Vec::new());
        }
        number
    }

    fn outline(&self, sides: Sides) -> Sides {
        sides.map(|side| self.outlines[side])
    }

    fn transition(&mut self, side: usize, step: usize) -> Rc<Transition> {
        if let Some(Some(known)) = self.transitions[side].get(step) {
            return known.clone();
        }
        let mut after = self.sides.values[side].clone();
        let effects = after.take(&self.steps.values[step]);
        let is_listed = |pair| after.pairs_of(&after.in_force()).contains(&pair);
        assert!(after.session.is_none_or(is_listed), "a session was cut");

        let deliver = |packet: Packet| self.steps.number(Step::Receive(packet));
        let sent = effects.sent.into_iter().map(deliver).collect();
        let after = self.number(after);
        let changes_keys = self.outlines[after] != self.outlines[side];
        let transition =
            Rc::new(Transition { side: after, sent, dials: effects.dials, changes_keys });
        let known = &mut self.transitions[side];
        known.resize(known.len().max(step + 1), None);
        known[step].insert(transition).clone()
    }

    fn both(&self, sides: Sides) -> [&Side; 2] {
        sides.map(|side| &self.sides.values[side])
    }

    fn check_common_pair(&self, sides: Sides) {
        let [a, b] = self.both(sides);
        for ours in [a.keys.clone(), a.in_force()] {
            for theirs in [b.keys.clone(), b.in_force()] {
                let theirs = b.pairs_of(&theirs);
                let is_common = |pair: PairName| theirs.contains(&mirrored(pair));
                assert!(a.pairs_of(&ours).into_iter().any(is_common), "no pair in common");
            }
        }
    }

    fn check_move(&self, before: Sides, after: Sides) {
        let end = usize::from(before[0] == after[0]);
        let (old, new, other) =
            (self.both(before)[end], self.both(after)[end], self.both(after)[1 - end]);
        let Some(stored) = old.keys.current(&old.own).map(PairName::of) else { return };
        // A crash forgets a promotion that has not been stored.
        let floor = old.session.filter(|_| new.session.is_some()).unwrap_or(stored);
        for (floor, keys) in [(stored, new.keys.clone()), (floor, new.in_force())] {
            for pair in new.pairs_of(&keys) {
                let goes_on = new.may_follow(floor.own, pair.own)
                    && other.may_follow(floor.theirs, pair.theirs);
                assert!(goes_on, "an old key is accepted again");
            }
        }
    }

    /// Runs both sides on a perfect network, with a rekey now and then.
    fn check_finishes(&mut self, mut sides: Sides) {
        let mut visited = Vec::new();
        for round in 0..40 {
            if self.finish.contains(&sides) || self.has_finished(sides) {
                return self.finish.extend(visited);
            }
            visited.push(sides);
            let [a, b] = self.both(sides);
            if round % 8 == 7 || a.session.is_none() || a.session != b.session.map(mirrored) {
                self.dial(&mut sides, 0);
            }
            for end in 0..2 {
                for step in [COLLECT, WRITE, TICK] {
                    if let Some(dialling) = self.run(&mut sides, end, step).1 {
                        self.dial(&mut sides, dialling);
                    }
                }
            }
        }
        panic!("the change does not finish");
    }

    /// Lets the pairs take turns until one is answered.
    fn dial(&mut self, sides: &mut Sides, end: usize) {
        DIALS.into_iter().find(|&step| self.run(sides, end, step).0 > 2);
    }

    /// Takes a step and delivers all that follows. Returns how many steps that made, and which end
    /// asked for a handshake.
    fn run(&mut self, sides: &mut Sides, end: usize, step: usize) -> (usize, Option<usize>) {
        let (mut queue, mut count, mut dialling) = (VecDeque::from([(end, step)]), 0, None);
        while let Some((end, step)) = queue.pop_front() {
            let transition = self.transition(sides[end], step);
            sides[end] = transition.side;
            queue.extend(transition.sent.iter().map(|&sent| (1 - end, sent)));
            dialling = dialling.or(transition.dials.then_some(end));
            count += 1;
            assert!(count < 100, "the change does not finish: the two sides talk without end");
        }
        (count, dialling)
    }

    fn has_finished(&mut self, sides: Sides) -> bool {
        let outline = self.outline(sides);
        if !self.settled.contains_key(&outline) {
            self.settled.insert(outline, self.is_settled(sides));
        }
        self.settled[&outline] && self.both(sides).iter().all(|side| side.is_at_rest())
    }

    fn is_settled(&self, sides: Sides) -> bool {
        let [a, b] = self.both(sides);
        let is_content = |side: &Side, other: &Side| {
            let can_be_met =
                |suite| other.has_fixed_endpoint || newest(&other.own, suite).is_some();
            let suite = side.keys.key.suite();
            let could_upgrade = |to| to != suite && suite.can_move_to(to) && can_be_met(to);
            let latest = side.own.iter().rfind(|key| key.suite() == suite);
            side.in_force() == side.keys
                && side.keys.next_key.is_none()
                && side.keys.current(&side.own).map(PairName::of) == side.session
                && side.session.map(|pair| pair.own) == latest.map(|key| key.fingerprint())
                && !side.upgrade_to.is_some_and(could_upgrade)
        };
        is_content(a, b)
            && is_content(b, a)
            && a.session.is_some()
            && a.session == b.session.map(mirrored)
    }
}

/// A hub and its client, with either as the first leader.
fn check(commands: [&'static [Command]; 2], hub_makes_keys: bool) {
    for [a, b] in [[100, 200], [200, 100]] {
        let mut sides =
            [Side::new(WireGuard, [a, b], commands[0]), Side::new(WireGuard, [b, a], commands[1])];
        sides[0].has_fixed_endpoint = hub_makes_keys;
        let states = Explorer::explore(sides);
        println!("{commands:?}: {states} states");
        assert!(states > 100);
    }
}

#[test]
fn crossing_rotations() {
    check([&[Rotate(WireGuard), Retire], &[Rotate(WireGuard), Retire]], false);
}

#[test]
fn a_second_rotation_overtakes_the_first() {
    check([&[Rotate(WireGuard), Rotate(WireGuard), Retire], &[]], false);
}

#[test]
fn an_upgrade_whose_key_is_rotated_and_retired() {
    check([&[Rotate(L1MlKem768), Rotate(L1MlKem768), Retire], &[]], false);
}

#[test]
fn a_refused_upgrade_beside_a_rotation() {
    check([&[Rotate(WireGuard)], &[Rotate(L1MlKem768)]], false);
}

#[test]
fn upgrades_to_incomparable_suites() {
    check([&[Rotate(L2MlKem768)], &[Rotate(L1MlKem1024)]], true);
}

#[test]
fn an_upgrade_in_two_steps() {
    check([&[Rotate(L1MlKem768)], &[Rotate(L2MlKem768)]], true);
}
