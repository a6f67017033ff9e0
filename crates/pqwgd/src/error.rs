//! What can go wrong in starting, changing and stopping a tunnel.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use pqwg_core::{ConfigError, Fingerprint, Prefix};

use crate::config;

/// Why an operation on a tunnel failed. A failed start leaves the host as it was, and a failed
/// change leaves the tunnel as it was.
///
/// `Display` tells the whole story, cause included, and never shows a secret. For a program to
/// look at, [`source`](std::error::Error::source) gives the cause again: the error that a variant holds.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The configuration is unreadable or wrong.
    #[error("{0}")]
    Config(#[from] config::Error),
    /// The protocol can't use these keys or peers.
    #[error("{0}")]
    Rejected(#[from] ConfigError),
    /// This can't name an interface.
    #[error("{0:?} can't name an interface; use 1 to 15 letters, digits or any of _=+.-")]
    InvalidName(String),
    /// Another process serves this control socket.
    #[error("the interface is already running: {0} answers")]
    AlreadyRunning(PathBuf),
    /// The TUN device could not be made or adopted.
    #[error("{0}")]
    Link(#[source] io::Error),
    /// The UDP sockets, or the threads behind them, could not be set up.
    #[error("{0}")]
    Network(#[source] io::Error),
    /// An address, route, rule, DNS setting or hook failed.
    #[error("{0}")]
    Host(#[source] io::Error),
    /// This control socket could not be opened.
    #[error("cannot open the control socket {0}: {1}")]
    ControlSocket(PathBuf, #[source] io::Error),
    /// Metrics could not be served on this address.
    #[error("cannot serve metrics on {0}: {1}")]
    Metrics(SocketAddr, #[source] io::Error),
    /// `SaveConfig` could not write this file.
    #[error("cannot save {0}: {1}")]
    Save(PathBuf, #[source] io::Error),
    /// The system refused a basic resource: random bytes, a timer or a thread.
    #[error("the system refused a resource: {0}")]
    System(#[source] io::Error),
    /// The tunnel was not started from a file, so there is none to reload.
    #[error("the tunnel was not started from a configuration file")]
    NoFile,
    /// No peer has this fingerprint.
    #[error("{0} is not a peer")]
    UnknownPeer(Fingerprint),
    /// This peer did not answer in 90 seconds of attempts.
    #[error("{0} does not answer")]
    Unreachable(Fingerprint),
    /// One of the tunnel's threads or tasks died, for this reason, and the tunnel stopped.
    #[error("a worker died: {0}")]
    Died(String),
    /// The tunnel has stopped, or is still running its PostUp hooks.
    #[error("the tunnel is not running")]
    Stopped,
    /// The peer that was to be added is there already.
    #[error("{0} is a peer already")]
    PeerExists(Fingerprint),
    /// The peer that was to be added lists this prefix, which belongs to that other peer.
    #[error("{0} belongs to the peer {1}")]
    PrefixTaken(Prefix, Fingerprint),
}

impl Error {
    pub(crate) fn is_port_taken(&self) -> bool {
        matches!(self, Error::Network(error) if error.kind() == io::ErrorKind::AddrInUse)
    }
}
