//! The datagrams that a tunnel's caller has yet to fetch.

use std::collections::VecDeque;

use super::is_init_hello;
use crate::limits::REASSEMBLY_TIMEOUT;
use crate::time::Moment;
use crate::wire::{Datagram, Handshake};

/// Past this, the oldest go.
pub const MAX_PENDING: usize = 1024;

#[derive(Default)]
pub struct Pending {
    datagrams: VecDeque<Vec<u8>>,
    last_fetched: Moment,
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.datagrams.is_empty()
    }

    pub fn push(&mut self, datagram: &[u8]) {
        if self.datagrams.len() == MAX_PENDING {
            self.datagrams.pop_front();
        }
        self.datagrams.push_back(datagram.to_vec());
    }

    /// The oldest, if it fits into `room`.
    pub fn pop(&mut self, room: usize, now: Moment) -> Option<Vec<u8>> {
        let datagram = self.datagrams.pop_front_if(|datagram| datagram.len() <= room)?;
        self.last_fetched = now;
        Some(datagram)
    }

    pub fn has_init_hello(&self) -> bool {
        self.datagrams.iter().any(|datagram| is_init_hello(datagram))
    }

    pub fn drop_init_hellos(&mut self) {
        self.datagrams.retain(|datagram| !is_init_hello(datagram));
    }

    /// Drops the rest of an InitHello whose start the responder has forgotten. True if there was one.
    pub fn drop_late_init_hello(&mut self, now: Moment) -> bool {
        let is_late = now >= self.last_fetched + REASSEMBLY_TIMEOUT;
        let mut dropped = false;
        while self.datagrams.pop_front_if(|next| is_late && continues_init_hello(next)).is_some() {
            dropped = true;
        }
        dropped
    }
}

fn continues_init_hello(datagram: &[u8]) -> bool {
    matches!(
        Datagram::parse(datagram),
        Some(Datagram::Handshake(Handshake::InitHello { part, .. })) if part.index > 0
    )
}
