//! Changes to a file's text that leave its comments and layout alone.

use std::ops::Range;

use super::Error;
use super::syntax::{Item, Key, Line, Lines, Section};
use super::text::{Text, is_blank};

/// One section: its header and its entries.
#[derive(Clone)]
pub(super) struct Block {
    section: Section,
    lines: Vec<Line>,
}

impl Block {
    /// The lines that set any of `keys`.
    pub fn entries(&self, keys: &[Key]) -> Vec<&Line> {
        let sets_one =
            |line: &&Line| matches!(&line.item, Item::Entry { key, .. } if keys.contains(key));
        self.lines.iter().filter(sets_one).collect()
    }

    fn span(&self) -> Range<usize> {
        self.lines[0].span.start..self.lines[self.lines.len() - 1].span.end
    }
}

/// A file's text, and the changes that are to be made to it. Places refer to the original.
pub(super) struct Document {
    original: Text,
    blocks: Vec<Block>,
    changes: Vec<(Range<usize>, Text)>,
}

impl Document {
    pub fn new(original: Text) -> Result<Self, Error> {
        let mut blocks: Vec<Block> = Vec::new();
        for line in Lines::new(&original) {
            let line = line?;
            if let Item::Header(section) = line.item {
                blocks.push(Block { section, lines: vec![line] });
            } else if let Some(block) = blocks.last_mut() {
                block.lines.push(line);
            }
        }
        Ok(Self { original, blocks, changes: Vec::new() })
    }

    pub fn original(&self) -> &str {
        &self.original
    }

    /// The section whose header is on line `number`.
    pub fn block_at(&self, number: usize) -> Block {
        self.blocks[self.blocks.partition_point(|block| block.lines[0].number < number)].clone()
    }

    /// All `[Interface]` sections as one. A file that has none gets one at its start.
    pub fn interface(&mut self) -> Block {
        if self.blocks.iter().all(|block| block.section != Section::Interface) {
            let header = Line { number: 0, span: 0..0, item: Item::Header(Section::Interface) };
            self.blocks.insert(0, Block { section: Section::Interface, lines: vec![header] });
            self.changes.push((0..0, Text::from_iter(["[Interface]\n"])));
        }
        let blocks = self.blocks.iter().filter(|block| block.section == Section::Interface);
        Block {
            section: Section::Interface,
            lines: blocks.flat_map(|block| block.lines.clone()).collect(),
        }
    }

    pub fn value(&self, line: &Line) -> &str {
        match &line.item {
            Item::Entry { value, .. } => &self.original[value.clone()],
            Item::Header(_) => "",
        }
    }

    /// Puts `key = value` in place of `lines`, or at the end of `block` if there are none.
    pub fn replace(&mut self, block: &Block, lines: &[&Line], key: Key, value: Option<&str>) {
        let mut value = value;
        for line in lines {
            let text = &self.original[line.span.clone()];
            let start = line.span.end - text.trim_start_matches(is_blank).len();
            let Item::Entry { value: old, .. } = &line.item else { continue };
            self.changes.push(match (value.take(), text.find('#')) {
                (Some(value), _) => (start..old.end, Text::from_iter([key.name(), " = ", value])),
                (None, Some(comment)) => (start..line.span.start + comment, Text::default()),
                (None, None) => (line.span.clone(), Text::default()),
            });
        }
        if let Some(value) = value {
            self.insert(block.span().end, Text::from_iter([key.name(), " = ", value, "\n"]));
        }
    }

    /// Inserts whole lines at the start of a line, or at the end of the file.
    pub fn insert(&mut self, offset: usize, lines: Text) {
        self.changes.push((offset..offset, lines));
    }

    /// Removes a section with the blank line before it. The comments around it stay.
    pub fn remove(&mut self, block: &Block) {
        let mut span = block.span();
        let before = self.original[..span.start].split_inclusive('\n').next_back();
        span.start -=
            before.filter(|line| line.chars().all(char::is_whitespace)).map_or(0, str::len);
        self.changes.push((span, Text::default()));
    }

    /// The text with every change made, or `None` if there is none to make.
    pub fn changed(&mut self) -> Option<Text> {
        self.changes.first()?;
        self.changes.sort_by_key(|(span, _)| (span.start, span.end));
        let is_crlf = self.original.split_once('\n').is_some_and(|(line, _)| line.ends_with('\r'));
        let line_ending = if is_crlf { "\r\n" } else { "\n" };
        let added: usize = self.changes.iter().map(|(_, new)| 2 * new.len()).sum();
        let mut text = Text::with_capacity(self.original.len() + added);
        let mut copied = 0;
        for (span, new) in &self.changes {
            text.push(&self.original[copied..span.start]);
            copied = span.end;
            if span.is_empty() && !text.is_empty() && !text.ends_with('\n') {
                text.push(line_ending);
            }
            for (index, line) in new.split('\n').enumerate() {
                text.push(if index > 0 { line_ending } else { "" });
                text.push(line);
            }
        }
        text.push(&self.original[copied..]);
        Some(text)
    }
}
