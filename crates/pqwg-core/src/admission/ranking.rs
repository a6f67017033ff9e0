//! Lines in the order of their turns, and of their lengths. No operation scans.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use crate::time::Moment;

/// The least goes first. No two lines have the same ticket.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub due: Moment,
    pub ticket: i64,
}

impl Turn {
    const FIRST: Turn = Turn { due: Moment::ZERO, ticket: i64::MIN };
    const LAST: Turn = Turn { due: Moment::MAX, ticket: i64::MAX };
}

/// Each line competes only within its group.
pub struct Ranking<Group, Line> {
    places: HashMap<Line, (Turn, usize)>,
    by_turn: BTreeMap<(Group, Turn), Line>,
    by_length: BTreeMap<(Group, usize, Turn), Line>,
}

impl<Group, Line> Default for Ranking<Group, Line> {
    fn default() -> Self {
        Ranking { places: HashMap::new(), by_turn: BTreeMap::new(), by_length: BTreeMap::new() }
    }
}

impl<Group: Copy + Ord, Line: Copy + Eq + Hash> Ranking<Group, Line> {
    pub fn turn_of(&self, line: Line) -> Option<Turn> {
        Some(self.places.get(&line)?.0)
    }

    /// Gives a line `turn`, and changes its length. An empty line is not listed.
    pub fn update(&mut self, (group, line): (Group, Line), turn: Turn, growth: isize) {
        let mut length = 0;
        if let Some((former, former_length)) = self.places.remove(&line) {
            self.by_turn.remove(&(group, former));
            self.by_length.remove(&(group, former_length, former));
            length = former_length;
        }
        length = length.saturating_add_signed(growth);
        if length > 0 {
            self.places.insert(line, (turn, length));
            self.by_turn.insert((group, turn), line);
            self.by_length.insert((group, length, turn), line);
        }
    }

    pub fn shorten(&mut self, (group, line): (Group, Line)) {
        if let Some(turn) = self.turn_of(line) {
            self.update((group, line), turn, -1);
        }
    }

    pub fn first(&self, group: Group) -> Option<(Line, Turn)> {
        let mut lines = self.by_turn.range((group, Turn::FIRST)..=(group, Turn::LAST));
        lines.next().map(|(&(_, turn), &line)| (line, turn))
    }

    /// Of several, the one whose turn is last.
    pub fn longest(&self, group: Group) -> Option<Line> {
        let all = (group, 0, Turn::FIRST)..=(group, usize::MAX, Turn::LAST);
        self.by_length.range(all).next_back().map(|(_, &line)| line)
    }
}
