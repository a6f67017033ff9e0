//! Errors that say what failed, and keep the system's own as their source.

use std::{fmt, io};

/// It displays as `what: cause`, and has the kind of `cause` but not its number.
pub fn explain(cause: io::Error, what: impl fmt::Display) -> io::Error {
    io::Error::new(cause.kind(), Explained { what: what.to_string(), cause })
}

#[derive(Debug, thiserror::Error)]
#[error("{what}: {cause}")]
struct Explained {
    what: String,
    #[source]
    cause: io::Error,
}
