//! How datagrams travel between peers.

mod all;
pub(super) mod tcp;
mod udp;

use std::io;
use std::ops::Add;
use std::os::fd::BorrowedFd;
use std::slice::ChunksExactMut;

use arrayvec::ArrayVec;
use pqwg_core::{Fingerprint, Output};

pub use all::Transports;
pub use tcp::{TcpChange, TcpConnections};
pub use udp::{UdpSockets, means_no_ipv6};

pub use crate::sys::udp::{MAX_RECEIVED, Received};

/// The most descriptors that a transport may be polled on: two UDP ports in two families, and TCP.
pub const MAX_SOURCES: usize = 5;

/// The outer side of a tunnel. Several threads call it at once, and no call may wait.
pub trait Transport: Send + Sync {
    /// Each is ready when [`receive`](Self::receive) should be called with its index.
    fn poll_fds(&self) -> ArrayVec<BorrowedFd<'_>, MAX_SOURCES>;

    /// Fills as many `slots` as there are datagrams, or bundles of them, waiting. `received`
    /// describes them. An error is the end of the tunnel.
    fn receive(
        &self,
        source: usize,
        slots: ChunksExactMut<u8>,
        received: &mut ArrayVec<Received, MAX_RECEIVED>,
    ) -> io::Result<()>;

    /// Sends those datagrams of `out` that are its own, in order. What cannot be sent is dropped, as a router would.
    fn send(&self, out: &Output, feedback: &mut dyn FnMut(SendFeedback));

    fn drops(&self) -> SocketDrops;
}

/// What a failed send showed about a peer.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum SendFeedback {
    StaleSource(Fingerprint),
    /// The path carries datagrams of at most this length.
    NarrowPath(Fingerprint, usize),
}

/// Counts of datagrams that a transport has dropped.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub struct SocketDrops {
    /// On arrival, mostly for a full buffer. Only Linux reports these, and it may count a bundle
    /// that it has merged as one.
    pub receive: u64,
    /// Refused by the kernel, or left out to keep the send queue short.
    pub send: u64,
}

impl Add for SocketDrops {
    type Output = SocketDrops;

    fn add(self, other: SocketDrops) -> SocketDrops {
        SocketDrops { receive: self.receive + other.receive, send: self.send + other.send }
    }
}
