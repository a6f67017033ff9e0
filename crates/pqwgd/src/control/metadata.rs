//! What the daemon knows about a running peer, beyond its settings and the core's state.

use super::endpoints::Resolved;
use crate::Reason;

#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata {
    /// Its place in the order in which peers were added.
    pub serial: u64,
    pub resolved: Resolved,
    pub endpoint_state: EndpointState,
    pub logged: Logged,
    /// Its `Endpoint` was edited while it ran, and the log has yet to say whether that works.
    pub has_untried_endpoint: bool,
}

/// Whether the address in use is known to be the peer's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum EndpointState {
    #[default]
    Unconfirmed,
    /// It comes from the state file: an earlier run confirmed it.
    Restored,
    Confirmed,
}

/// What the log last said of a peer, so that it tells only of changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Logged {
    #[default]
    Nothing,
    Connected,
    Failing(Reason),
}
