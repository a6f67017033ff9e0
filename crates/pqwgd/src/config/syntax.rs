//! Lines, headers and the names of settings: the part of the grammar that reading and editing share.

use std::ops::Range;

use super::error::{Error, is_base64};
use super::limits;
use super::settings::{Section, Setting};
use super::text::{Text, is_blank};

/// A header or an entry. A public key that mail has wrapped counts as one line.
#[derive(Clone, Debug)]
pub(super) struct Line {
    pub number: usize,
    /// With comment and line ending.
    pub span: Range<usize>,
    /// The one that it opens, or that its setting belongs in.
    pub section: Section,
    /// `None` for a header.
    pub setting: Option<Setting>,
    /// Without comment or surrounding white space.
    pub value: Range<usize>,
}

/// The lines of a file, without blank ones and comments.
pub(super) struct Lines<'a> {
    text: &'a str,
    offset: usize,
    number: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0, number: 0 }
    }

    /// The next physical line, and what is left of it without comment and surrounding white space.
    fn peek(&self) -> Option<(&'a str, &'a str)> {
        let line = self.text[self.offset..].split_inclusive('\n').next()?;
        let content = line.split_once('#').map_or(line, |(content, _)| content);
        Some((line, content.trim_matches(is_blank)))
    }

    fn advance(&mut self, line: &str) {
        self.offset += line.len();
        self.number += 1;
    }

    fn span_of(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.text.as_ptr().addr();
        start..start + part.len()
    }

    /// Reads the line that has just been passed.
    fn parse(&mut self, line: &'a str, content: &'a str) -> Result<Line, Error> {
        let (number, span) = (self.number, self.span_of(line));
        if line.len() > limits::LINE {
            let limit = limits::LINE >> 20;
            return Err(Error::new(format!(
                "the line is longer than the limit of {limit} MiB; split it"
            )));
        }
        if content.starts_with('[') {
            let section = header(content)?;
            return Ok(Line { number, span, section, setting: None, value: 0..0 });
        }
        let (name, value) = content.split_once('=').ok_or_else(|| not_an_entry(content))?;
        let name = name.trim_end_matches(is_blank);
        let setting = find(name).ok_or_else(|| unknown_setting(content, name, value))?;
        let mut value = self.span_of(value.trim_start_matches(is_blank));
        // As in wg-quick, the shell decides what a `#` in a command means.
        let is_hook = matches!(
            setting,
            Setting::PreUp | Setting::PostUp | Setting::PreDown | Setting::PostDown
        );
        if is_hook && !value.is_empty() {
            value.end = self.span_of(line.trim_end_matches(is_blank)).end;
        }
        if matches!(setting, Setting::PublicKey | Setting::NextPublicKey) {
            self.extend_wrapped_key(&mut value);
        }
        let span = span.start..self.offset;
        Ok(Line { number, span, section: setting.section(), setting: Some(setting), value })
    }

    /// Takes following lines for as long as they can only be more of the key.
    fn extend_wrapped_key(&mut self, value: &mut Range<usize>) {
        while let Some((line, content)) = self.peek() {
            let so_far = &self.text[value.clone()];
            let digits = content.trim_end_matches('=');
            let continues = !content.is_empty()
                && (!so_far.ends_with('=') || content == "=")
                && digits
                    .chars()
                    .all(|c| is_base64(c) || so_far.is_empty() && matches!(c, '-' | ':'))
                && find(digits).is_none();
            if !continues {
                return;
            }
            value.end = self.span_of(content).end;
            self.advance(line);
        }
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<Line, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (line, content) = self.peek()?;
            self.advance(line);
            if !content.is_empty() || line.len() > limits::LINE {
                return Some(
                    self.parse(line, content).map_err(|error| error.at(None, self.number)),
                );
            }
        }
    }
}

fn find(name: &str) -> Option<Setting> {
    let exactly = |name: &str| {
        Setting::ALL.iter().copied().find(|setting| setting.name().eq_ignore_ascii_case(name))
    };
    exactly(name).or_else(|| exactly(&Text::without_blanks(name)))
}

fn header(content: &str) -> Result<Section, Error> {
    match Text::without_blanks(content) {
        name if name.eq_ignore_ascii_case("[Peer]") => Ok(Section::Peer),
        name if name.eq_ignore_ascii_case("[Interface]") => Ok(Section::Interface),
        _ => Err(Error::new("unknown section; write [Interface] or [Peer], alone on its line")),
    }
}

/// The line is not shown: it may be a key, or part of one.
fn not_an_entry(content: &str) -> Error {
    let first_word = content.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    Error::new(if content.starts_with(';') || content.starts_with("//") {
        "this is not a setting; start a comment with #".to_owned()
    } else if let Some(setting) = find(first_word) {
        format!("`=` is missing; write `{setting} = …`")
    } else {
        "this is not a setting; write `Key = value` on one line, or start a comment with #"
            .to_owned()
    })
}

fn unknown_setting(content: &str, name: &str, value: &str) -> Error {
    // What ends in `=` may be the tail of a key, so only a plain word with a value is shown.
    let is_word = name.len() <= 24
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
    if !is_word || name.is_empty() || value.trim_matches('=').is_empty() {
        return not_an_entry(content);
    }
    const OBFUSCATION: [&str; 11] =
        ["Jc", "Jmin", "Jmax", "S1", "S2", "S3", "S4", "H1", "H2", "H3", "H4"];
    Error::new(match nearest(name) {
        _ if OBFUSCATION.contains(&name) => {
            format!("`{name}` belongs to AmneziaWG, which is another protocol")
        }
        Some(setting) => format!("unknown key `{name}`; did you mean {setting}?"),
        None => format!("unknown key `{name}`; remove it, or see pqwgd.conf(5) for the keys"),
    })
}

fn nearest(name: &str) -> Option<Setting> {
    let name = name.to_lowercase();
    let mut all = Setting::ALL.iter().map(|&setting| (setting, setting.name().to_lowercase()));
    let distances =
        all.clone().map(|(setting, known)| (setting, strsim::levenshtein(&name, &known)));
    let (setting, distance) = distances.min_by_key(|&(_, distance)| distance)?;
    if distance <= 1 + name.len() / 5 {
        return Some(setting);
    }
    Some(all.find(|(_, known)| name.len() >= 4 && known.ends_with(&name))?.0)
}
