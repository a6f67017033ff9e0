//! What went wrong while changing the host, in words for an operator.

use std::fmt::Display;
use std::io;

use pqwg_core::Prefix;

#[allow(dead_code, reason = "each system has errors that the others lack")]
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot {step}: {cause}")]
    Failed {
        step: String,
        #[source]
        cause: io::Error,
    },
    #[error("permission denied: setting up {name} needs {needed}")]
    NoPermission { name: String, needed: &'static str },
    #[error("{0} is already running")]
    AlreadyRunning(String),
    #[error("the interface {0} is gone")]
    LinkGone(String),
    #[error("cannot add a route for {0}: the host already routes it through another interface")]
    RouteTaken(Prefix),
    #[error("the interface {0} already exists")]
    LinkExists(String),
    #[error("no routing table is called {0:?}; name it in /etc/iproute2/rt_tables")]
    UnknownTable(String),
    #[error("Table = {0}: macOS has one routing table; use auto or off")]
    OneTable(crate::config::Table),
    #[error("Gateway works only on Linux; on macOS, set up forwarding in PostUp")]
    NoGateway,
    #[error("on a phone only the system sets up a tunnel; give its descriptor to `start_on`")]
    NotOurs,
}

impl Error {
    pub fn kind(&self) -> io::ErrorKind {
        match self {
            Self::Failed { cause, .. } => cause.kind(),
            Self::NoPermission { .. } => io::ErrorKind::PermissionDenied,
            Self::AlreadyRunning(_) | Self::LinkExists(_) => io::ErrorKind::AlreadyExists,
            Self::LinkGone(_) | Self::UnknownTable(_) => io::ErrorKind::NotFound,
            Self::RouteTaken(_) => io::ErrorKind::AddrInUse,
            Self::OneTable(_) | Self::NoGateway | Self::NotOurs => io::ErrorKind::Unsupported,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        Self::Host(error.into())
    }
}

/// Names the step behind an I/O error.
pub(crate) trait Context<T> {
    /// `step` completes "cannot …".
    fn cannot(self, step: impl Display) -> Result<T, Error>;
}

impl<T> Context<T> for io::Result<T> {
    fn cannot(self, step: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error::Failed { step: step.to_string(), cause })
    }
}

/// Returns the first failure among steps that have all been tried, and logs the others.
pub(super) fn first_failure(
    results: impl IntoIterator<Item = Result<(), Error>>,
) -> Result<(), Error> {
    let mut failures = results.into_iter().filter_map(Result::err);
    let first = failures.next();
    failures.for_each(|error| tracing::warn!("{error}"));
    first.map_or(Ok(()), Err)
}

/// The failure that called for a rollback is the one to return, so this one is logged.
pub(super) fn log_failed_rollback<T>(rollback: Result<T, Error>) {
    if let Err(error) = rollback {
        tracing::error!("while going back to the earlier settings: {error}");
    }
}

pub(super) fn warn_on_failure(result: Result<(), Error>) {
    if let Err(error) = result {
        tracing::warn!("{error}");
    }
}
