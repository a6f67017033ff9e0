//! Files as people save them, read into text that is wiped after use.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::Error;

/// Bytes that may hold keys. They are wiped when dropped, and when they move to grow.
#[derive(Default)]
struct Buffer(Vec<u8>);

impl Buffer {
    fn reserve(&mut self, more: usize) {
        if self.0.capacity() - self.0.len() < more {
            let mut grown = Vec::with_capacity((self.0.len() + more).max(2 * self.0.capacity()));
            grown.extend_from_slice(&self.0);
            *self = Self(grown);
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        wipe(&mut self.0);
    }
}

/// At the speed of `memset`: a large hub's file runs to hundreds of megabytes.
fn wipe(bytes: &mut [u8]) {
    bytes.fill(0);
    zeroize::optimization_barrier(bytes);
}

/// Text that may hold keys. It is wiped when dropped, and when it moves to grow.
#[derive(Default)]
pub struct Text(String);

impl Text {
    /// Empty text with room for `capacity` bytes.
    pub fn with_capacity(capacity: usize) -> Self {
        Self(String::with_capacity(capacity))
    }

    /// Appends `text`.
    pub fn push(&mut self, text: &str) {
        if self.0.capacity() - self.0.len() < text.len() {
            let mut grown = String::with_capacity(2 * (self.0.len() + text.len()));
            grown.push_str(&self.0);
            *self = Self(grown);
        }
        self.0.push_str(text);
    }

    /// Appends the line `key = value`.
    pub fn push_entry(&mut self, key: &str, value: &str) {
        for part in [key, " = ", value, "\n"] {
            self.push(part);
        }
    }

    /// Appends the line `key = item, item`, unless there are no items. They must not be secret.
    pub fn push_list(&mut self, key: &str, items: impl IntoIterator<Item: std::fmt::Display>) {
        if let Some(value) = super::render::list(items) {
            self.push_entry(key, &value);
        }
    }

    fn push_char(&mut self, c: char) {
        self.push(c.encode_utf8(&mut [0; 4]));
    }

    /// Reads everything from `source`, which may hold `limit` bytes at most.
    pub fn read(source: impl Read, limit: usize) -> Result<Self, Error> {
        Self::decode(read_bounded(source, 0, limit)?)
    }

    pub(super) fn from_bytes(bytes: &[u8], limit: usize) -> Result<Self, Error> {
        Self::decode(read_bounded(bytes, bytes.len(), limit)?)
    }

    /// Takes UTF-8, UTF-16 in either byte order, or Latin-1, and leaves every line ending in LF.
    fn decode(raw: Buffer) -> Result<Self, Error> {
        let mut text = match raw.0[..] {
            [0xff, 0xfe, ..] | [1..=255, 0, ..] => Self::from_utf16(&raw.0, u16::from_le_bytes),
            [0xfe, 0xff, ..] | [0, 1..=255, ..] => Self::from_utf16(&raw.0, u16::from_be_bytes),
            _ => Self::from_utf8(raw),
        };
        if let Some(at) = text.find('\0') {
            let line = text[..at].matches('\n').count() + 1;
            return Err(not_text().at(None, line));
        }
        if !text.contains('\n') && text.contains('\r') {
            text = text.split('\r').flat_map(|line| [line, "\n"]).collect();
        }
        Ok(text)
    }

    fn from_utf8(mut raw: Buffer) -> Self {
        let raw = match String::from_utf8(std::mem::take(&mut raw.0)) {
            Ok(text) => return Self(text),
            Err(error) => Buffer(error.into_bytes()),
        };
        let mut text = Self::with_capacity(raw.0.len());
        for chunk in raw.0.utf8_chunks() {
            text.push(chunk.valid());
            chunk.invalid().iter().for_each(|&latin1| text.push_char(latin1.into()));
        }
        text
    }

    fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Self {
        let mut text = Self::with_capacity(bytes.len() / 2);
        let units = bytes.as_chunks().0.iter().map(|&pair| unit(pair));
        char::decode_utf16(units)
            .for_each(|c| text.push_char(c.unwrap_or(char::REPLACEMENT_CHARACTER)));
        text
    }

    /// `text` without its white space, as wg reads every value.
    pub(super) fn squeezed(text: &str) -> Self {
        let mut squeezed = Self::with_capacity(text.len());
        text.split(is_blank).for_each(|word| squeezed.push(word));
        squeezed
    }
}

impl<'a> FromIterator<&'a str> for Text {
    fn from_iter<I: IntoIterator<Item = &'a str>>(parts: I) -> Self {
        let mut text = Self::default();
        parts.into_iter().for_each(|part| text.push(part));
        text
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Drop for Text {
    fn drop(&mut self) {
        drop(Buffer(std::mem::take(&mut self.0).into_bytes()));
    }
}

/// White space, and what editors and web pages leave behind unseen: byte-order marks, zero-width
/// spaces and DOS's end-of-file mark.
pub(super) fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}')
}

/// A file's text, and whether anybody but its owner may read it.
pub(super) struct Contents {
    pub text: Text,
    pub exposed: bool,
}

/// Reads a file of `limit` bytes at most. Errors do not name it: a path may be a misplaced key.
pub(super) fn read_file(path: &Path, limit: usize) -> Result<Contents, Error> {
    let file = File::open(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    let size = usize::try_from(metadata.len()).unwrap_or(usize::MAX);
    Ok(Contents {
        text: Text::decode(read_bounded(file, size, limit)?)?,
        exposed: metadata.is_file() && metadata.permissions().mode() & 0o044 != 0,
    })
}

fn read_bounded(mut source: impl Read, expected: usize, limit: usize) -> Result<Buffer, Error> {
    const STEP: usize = 4096;
    let mut buffer = Buffer::default();
    let mut at_end = false;
    while expected.max(buffer.0.len()) <= limit {
        if at_end {
            return Ok(buffer);
        }
        if buffer.0.starts_with(&[0, 0]) {
            return Err(not_text());
        }
        // Asking for less than fits keeps `read_to_end` from moving the bytes without wiping them.
        buffer.reserve(expected.saturating_sub(buffer.0.len()) + STEP);
        let room = (buffer.0.capacity() - 1).min(limit + 1) - buffer.0.len();
        let read = (&mut source).take(room as u64).read_to_end(&mut buffer.0);
        at_end = read.map_err(unreadable)? < room;
    }
    Err(Error::new(format!("it is larger than the limit of {} MiB", limit >> 20)))
}

fn not_text() -> Error {
    Error::new("it holds binary data, not text")
}

pub(super) fn unreadable(error: io::Error) -> Error {
    Error::new(match error.kind() {
        io::ErrorKind::NotFound => "no such file; check the path".to_owned(),
        io::ErrorKind::PermissionDenied => {
            "permission denied; run as root or as the file's owner".to_owned()
        }
        io::ErrorKind::IsADirectory => "it is a folder, not a file".to_owned(),
        _ => format!("it cannot be read: {error}"),
    })
}
