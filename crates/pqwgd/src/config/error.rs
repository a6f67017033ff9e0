//! Errors and warnings: where, why, and how to fix it. Never a secret.

use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use rustix::process::geteuid;

use super::Escaped;

/// Why a configuration was refused.
///
/// It displays as `FILE:LINE: cause; fix`, and never shows a key. If a file could not be read or
/// written, its [`source`](std::error::Error::source) is the system's [`io::Error`].
#[derive(Clone, Debug, derive_more::Display, PartialEq, Eq)]
#[display("{}{}", Escaped(self.location()), Escaped(message))]
pub struct Error {
    file: Option<PathBuf>,
    line: Option<usize>,
    message: String,
    cause: Option<Cause>,
}

/// It is only ever read, so a panic can't leave it half changed.
#[derive(Clone, Debug)]
struct Cause(Arc<AssertUnwindSafe<io::Error>>);

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { file: None, line: None, message: without_keys(&message.into()), cause: None }
    }

    pub(super) fn caused_by(self, cause: io::Error) -> Self {
        Self { cause: Some(Cause(Arc::new(AssertUnwindSafe(cause)))), ..self }
    }

    /// Says which setting or file the cause is about.
    pub(super) fn about(self, subject: impl fmt::Display) -> Self {
        Self { cause: self.cause, ..Self::new(format!("{subject}: {}", self.message)) }
    }

    /// Places an error that has no place yet.
    pub(super) fn at(mut self, file: Option<&Path>, line: impl Into<Option<usize>>) -> Self {
        if self.file.is_none() {
            self.file = file.map(Path::to_owned);
            self.line = self.line.or(line.into());
        }
        self
    }

    /// For an error in text that nobody else has seen.
    pub(super) fn without_line(self) -> Self {
        Self { line: None, ..self }
    }

    pub(crate) fn in_file(self, file: &Path) -> Self {
        self.at(Some(file), None)
    }

    /// The file at fault, which may be an included one.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    fn location(&self) -> String {
        match (self.file().map(Path::display), self.line) {
            (Some(file), Some(line)) => format!("{file}:{line}: "),
            (Some(file), None) => format!("{file}: "),
            (None, Some(line)) => format!("line {line}: "),
            (None, None) => String::new(),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_ref().map(|Cause(cause)| &cause.0 as _)
    }
}

impl PartialEq for Cause {
    fn eq(&self, other: &Cause) -> bool {
        self.0.kind() == other.0.kind()
    }
}

impl Eq for Cause {}

/// Something doubtful in a configuration that was accepted. It displays like an [`Error`].
#[derive(Clone, Debug, derive_more::Display, PartialEq, Eq)]
pub struct Warning(pub(super) Error);

/// More base64 digits in a row than a word or an address has.
const KEY_LIKE_RUN: usize = 20;

pub(super) fn is_base64(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '+' || c == '/'
}

/// `text` with whatever ends like a key hidden: a long run of base64, then `=`.
pub(super) fn without_keys(text: &str) -> String {
    let hide = |piece: &str| {
        let before =
            piece.strip_suffix('=').map_or(piece, |digits| digits.trim_end_matches(is_base64));
        if piece.len() - before.len() > KEY_LIKE_RUN {
            format!("{before}(hidden)")
        } else {
            piece.to_owned()
        }
    };
    text.split_inclusive('=').map(hide).collect()
}

/// A bad value for an error message, unless it could be part of a key pasted in the wrong place.
pub(super) fn quote(value: &str) -> String {
    const LONGEST_SHOWN: usize = 100;
    let key_like =
        value.contains('=') || value.split(|c| !is_base64(c)).any(|run| run.len() >= KEY_LIKE_RUN);
    if key_like || value.len() > LONGEST_SHOWN {
        "the value".to_owned()
    } else {
        format!("`{value}`")
    }
}

/// Says that `value` is missing or wrong, and `what` to use.
pub(super) fn expected(value: &str, what: &str) -> Error {
    if value.is_empty() {
        Error::new(format!("the value is missing; use {what}"))
    } else {
        Error::new(format!("{} is not valid; use {what}", quote(value)))
    }
}

pub(super) const DENIED_TO_ROOT: &str = "permission denied, even to root; make root the owner of \
    the file and its folder, or grant the capability CAP_DAC_OVERRIDE";

pub(super) fn unreadable(error: io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::NotFound => "no such file; check the path",
        io::ErrorKind::PermissionDenied if geteuid().is_root() => DENIED_TO_ROOT,
        io::ErrorKind::PermissionDenied => "permission denied; run as root or as the file's owner",
        io::ErrorKind::IsADirectory => "it is a folder, not a file",
        _ => &format!("it cannot be read: {error}"),
    };
    Error::new(message).caused_by(error)
}
