//! The search for the longest datagram that reaches a peer unfragmented (RFC 8899).
//!
//! Probes go in *rounds*: several lengths at once, and then a short one. A round in which none is
//! answered says nothing about lengths. The first round of a search asks only whether the last
//! result still holds, and usually ends it.
//!
//! A full queue also drops long datagrams and passes short ones. So a loss counts toward a new limit
//! only if as many bytes got through right behind it, in datagrams that are known to fit.

use std::time::Duration;

use crate::time::Moment;

/// This length is taken to fit.
const FLOOR: usize = 512;
/// Sending a longer datagram, or one close to the limit, makes a search due.
const LONG: usize = 1200;
const CLOSE: usize = 32;
/// Between searches. It is also how long a round waits for its first answer, which doubles with
/// each round that gets none.
const PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PATIENCE: Duration = Duration::from_secs(3600);
/// A round goes on for so long after the echo of its last probe, and after that of any other.
const REORDERING: Duration = Duration::from_millis(25);
const SLOW_LINK: Duration = Duration::from_millis(250);
/// How many probes that fit follow the loss that would settle a search.
const WITNESSES: usize = 3;
/// A round cuts the open range into this many parts.
const PARTS: usize = 7;
/// The RFC's MAX_PROBES: how often one byte more than a new limit must fail.
const MISSES: u8 = 3;
/// A search that takes more rounds has met congestion. It changes nothing, and the next one waits.
const MAX_ROUNDS: u8 = 20;
const PAUSE_AFTER_CONGESTION: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Mtu {
    /// What the last search found.
    pub limit: Option<Limit>,
    is_wanted: bool,
    not_before: Moment,
    last_round: Moment,
    unanswered_rounds: u32,
    search: Option<Box<Search>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Limit {
    pub datagram: usize,
    /// Whether the tunnel's MTU would need more.
    pub is_narrow: bool,
}

struct Search {
    /// The longest datagram that the tunnel makes.
    ceiling: usize,
    /// What is being checked: the last result, or else the ceiling.
    guess: usize,
    fits: usize,
    /// One loss is enough to set it, and any answer to take it back.
    too_long: usize,
    misses: u8,
    rounds: u8,
    round: Round,
}

#[derive(Default)]
struct Round {
    serial: u32,
    /// The longest first.
    lengths: Vec<usize>,
    longest_answered: Option<usize>,
    bytes_answered: usize,
    has_last: bool,
    ends: Moment,
}

impl Mtu {
    pub fn want(&mut self, now: Moment) {
        if !std::mem::replace(&mut self.is_wanted, true) {
            self.not_before = self.not_before.max(now);
        }
    }

    pub fn note_sent(&mut self, datagram: usize, now: Moment) {
        if datagram > self.limit.map_or(LONG, |limit| LONG.min(limit.datagram - CLOSE)) {
            self.want(now);
        }
    }

    /// What earlier rounds met may no longer hold. The limit stays until there is a new one.
    pub fn start_afresh(&mut self, now: Moment) {
        self.search = None;
        self.unanswered_rounds = 0;
        self.is_wanted = true;
        self.not_before = now.max(self.last_round + PAUSE);
    }

    /// For a change that nobody else can cause, and so needs no limit on its rate.
    pub fn skip_pause(&mut self, now: Moment) {
        self.not_before = now;
    }

    /// Forgets all but how long a silent peer is left alone.
    pub fn rest(&mut self) {
        let patience = self.search.take().map(|search| search.round.ends);
        self.not_before = self.not_before.max(patience.unwrap_or_default());
        self.limit = None;
        self.is_wanted = false;
    }

    pub fn is_backing_off(&self) -> bool {
        self.unanswered_rounds > 0
    }

    pub fn is_ignored(&self) -> bool {
        self.unanswered_rounds >= MISSES.into()
    }

    /// Nothing is sent from `idle_from` on.
    pub fn deadline(&self, idle_from: Moment) -> Option<Moment> {
        let due = match &self.search {
            Some(search) => Some(search.round.ends),
            None => self.is_wanted.then_some(self.not_before),
        };
        due.filter(|&due| due < idle_from)
    }

    pub fn note_answer(&mut self, serial: u32, length: usize, now: Moment) {
        let round = self.search.as_mut().map(|search| &mut search.round);
        if let Some(round) = round.filter(|round| round.serial == serial) {
            let length = if round.lengths.contains(&length) { length } else { 0 };
            round.longest_answered = round.longest_answered.max(Some(length));
            round.bytes_answered = round.bytes_answered.saturating_add(length);
            if !round.has_last {
                round.has_last = length == 0;
                round.ends = now + if round.has_last { REORDERING } else { SLOW_LINK };
            }
        }
    }

    /// For when the deadline has come. Returns the lengths of the next round, unless the search is
    /// over. A path whose datagrams may have any length has no `ceiling`.
    pub fn run(&mut self, ceiling: Option<usize>, serial: u32, now: Moment) -> Option<Vec<usize>> {
        let known = self.limit.map(|limit| limit.datagram);
        let mut search = match self.search.take() {
            None => Box::new(Search::new(ceiling.unwrap_or(0), known)),
            Some(search) if search.round.longest_answered.is_none() => {
                self.unanswered_rounds += 1;
                search
            }
            Some(mut search) => {
                self.unanswered_rounds = 0;
                if search.learn(known) {
                    let (datagram, is_narrow) = (search.fits, search.fits < search.ceiling);
                    self.limit = ceiling.map(|_| Limit { datagram, is_narrow });
                    self.not_before = now + PAUSE;
                    return None;
                }
                if search.rounds == MAX_ROUNDS {
                    (self.is_wanted, self.not_before) = (true, now + PAUSE_AFTER_CONGESTION);
                    return None;
                }
                search
            }
        };
        let patience = PAUSE.saturating_mul(2u32.saturating_pow(self.unanswered_rounds));
        let (lengths, ends) = (search.lengths(), now + patience.min(LONGEST_PATIENCE));
        search.round = Round { serial, lengths: lengths.clone(), ends, ..Round::default() };
        self.search = Some(search);
        self.is_wanted = false;
        self.last_round = now;
        Some(lengths)
    }
}

impl Search {
    fn new(ceiling: usize, known: Option<usize>) -> Search {
        Search {
            ceiling,
            guess: known.map_or(ceiling, |known| known.min(ceiling)),
            fits: FLOOR.min(ceiling),
            too_long: ceiling + 1,
            misses: 0,
            rounds: 0,
            round: Round::default(),
        }
    }

    /// Every round asks for the guess again, so that a burst of loss does not lower the limit.
    fn lengths(&self) -> Vec<usize> {
        let mut lengths = vec![self.guess];
        if self.rounds == 0 {
            lengths.push(self.guess + 1);
        } else {
            let span = self.too_long.min(self.ceiling) - self.fits;
            lengths.extend((1..=PARTS).map(|part| self.fits + (span * part).div_ceil(PARTS)));
        }
        lengths.retain(|length| (self.fits + 1..=self.ceiling).contains(length));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.dedup();
        if self.rounds > 0 && self.too_long == self.fits + 1 {
            lengths.extend([self.fits; WITNESSES]);
        }
        lengths
    }

    /// Takes the result of a round that was answered. True if `fits` is the limit.
    fn learn(&mut self, known: Option<usize>) -> bool {
        if let Some(longer) = self.round.longest_answered.filter(|&length| length > self.fits) {
            self.fits = longer;
            self.misses = 0;
        }
        let missed = self.round.lengths.iter().copied().filter(|&length| length > self.fits);
        self.too_long = missed.min().unwrap_or(self.ceiling + 1);
        self.rounds += 1;
        let is_exact = self.too_long == self.fits + 1;
        let has_room =
            self.round.bytes_answered >= self.guess.max(self.too_long).min(WITNESSES * self.fits);
        self.misses += u8::from(is_exact && has_room);
        let is_sure =
            self.fits == self.ceiling || known == Some(self.fits) || self.misses == MISSES;
        is_exact && is_sure
    }
}
