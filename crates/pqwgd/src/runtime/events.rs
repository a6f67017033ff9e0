//! What a tunnel tells the application as it runs.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use pqwg_core::{Failure, Fingerprint};
use tokio::sync::broadcast::{Receiver, error::RecvError};

use crate::Reason;

/// How many events a slow reader may fall behind.
pub(super) const BACKLOG: usize = 1024;

/// Something that happened to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A handshake was confirmed. While traffic flows, this repeats about every two minutes.
    #[non_exhaustive]
    Connected {
        /// The peer.
        peer: Fingerprint,
    },
    /// An authentic datagram came from a new address, and replies now go there.
    #[non_exhaustive]
    EndpointChanged {
        /// The peer.
        peer: Fingerprint,
        /// Its new address.
        endpoint: SocketAddr,
    },
    /// One attempt at a handshake failed.
    #[non_exhaustive]
    HandshakeFailed {
        /// The peer.
        peer: Fingerprint,
        /// Why.
        reason: Reason,
    },
    /// Attempts failed for 90 seconds. The next packet or keepalive starts them again.
    #[non_exhaustive]
    GaveUp {
        /// The peer.
        peer: Fingerprint,
    },
    /// The peer was idle for so long that its session keys were erased. This is not about its `Expires`.
    #[non_exhaustive]
    Expired {
        /// The peer.
        peer: Fingerprint,
    },
    /// The reader fell behind. [`Tunnel::status`](crate::Tunnel::status) tells how things stand.
    #[non_exhaustive]
    Missed {
        /// How many events were dropped.
        count: u64,
    },
    /// The peer has another key, and goes by that one's fingerprint from now on.
    #[non_exhaustive]
    KeyChanged {
        /// The peer.
        peer: Fingerprint,
        /// Its name so far.
        former: Fingerprint,
    },
}

/// A [`Stream`] of [`Event`]s, from [`Tunnel::events`](crate::Tunnel::events). A slow reader never
/// slows the tunnel.
pub struct Events(AssertUnwindSafe<NextEvent>);

/// The receiver can't be polled, so it travels in a future that waits on it.
type NextEvent = Pin<Box<dyn Future<Output = (Option<Event>, Receiver<Event>)> + Send + Sync>>;

impl Events {
    pub(crate) fn new(mut receiver: Receiver<Event>) -> Events {
        Events(AssertUnwindSafe(Box::pin(async move {
            let event = match receiver.recv().await {
                Ok(event) => Some(event),
                Err(RecvError::Lagged(count)) => Some(Event::Missed { count }),
                Err(RecvError::Closed) => None,
            };
            (event, receiver)
        })))
    }

    /// Waits for the next event; `None` once the tunnel has stopped. Cancelling this loses none.
    pub async fn next(&mut self) -> Option<Event> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        let (event, receiver) = ready!(self.0.as_mut().poll(context));
        *self = Events::new(receiver);
        Poll::Ready(event)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

/// Why a tunnel stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Its interface was deleted, or its [`PacketChannel`](crate::PacketChannel) dropped.
    LinkGone,
    /// Its control socket was removed, which is how `wg-quick down` ends a tunnel on macOS.
    SocketRemoved,
    /// One of its threads or tasks died, for this reason.
    Died(String),
    /// A clone of its handle shut it down, or its runtime was dropped.
    ShutDown,
}

pub(super) fn reason_for(failure: Failure) -> Reason {
    match failure {
        Failure::NoEndpoint => Reason::NoEndpoint,
        Failure::NoPrivateKey => Reason::NoPrivateKey,
        Failure::NoReply => Reason::NoReply,
        Failure::KeyUnavailable => Reason::KeyUnavailable,
        Failure::WrongPresharedKey => Reason::WrongPresharedKey,
        Failure::StaleTimestamp => Reason::StaleTimestamp,
        Failure::Unconfirmed => Reason::Unconfirmed,
        _ => Reason::Other,
    }
}
