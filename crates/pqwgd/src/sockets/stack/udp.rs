//! The table of UDP ports, with the datagrams that wait at each.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::Notify;

use super::packet::Flow;
use super::{free_port, in_use, random};

const MAX_SOCKETS: usize = 4096;
pub const QUEUE_BYTES: usize = 256 << 10;
/// What a datagram counts for beside its data, so that empty ones fill a queue too.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Udp(HashMap<u16, Queue>);

#[derive(Default)]
struct Queue {
    datagrams: VecDeque<(Vec<u8>, SocketAddr)>,
    bytes: usize,
    changed: Arc<Notify>,
}

impl Udp {
    /// Returns the port, and what tells of each new datagram.
    pub fn bind(&mut self, mut port: u16) -> io::Result<(u16, Arc<Notify>)> {
        if self.0.len() >= MAX_SOCKETS {
            let reason = format!("the tunnel already has {MAX_SOCKETS} UDP sockets");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, reason));
        }
        if port == 0 {
            // At random, so that an answer from DNS is hard to forge.
            port = free_port(random() as u16, |port| !self.0.contains_key(&port))?;
        } else if self.0.contains_key(&port) {
            return Err(in_use(port));
        }
        Ok((port, self.0.entry(port).or_default().changed.clone()))
    }

    pub fn unbind(&mut self, port: u16) {
        self.0.remove(&port);
    }

    /// Returns false if nobody has the port. A full queue drops the datagram.
    pub fn receive(&mut self, (flow, data): (Flow, &[u8])) -> bool {
        let Some(queue) = self.0.get_mut(&flow.local.port()) else { return false };
        if queue.bytes + data.len() + OVERHEAD <= QUEUE_BYTES {
            queue.bytes += data.len() + OVERHEAD;
            queue.datagrams.push_back((data.to_vec(), flow.remote));
            queue.changed.notify_waiters();
        }
        true
    }

    pub fn take(&mut self, port: u16) -> Option<(Vec<u8>, SocketAddr)> {
        let queue = self.0.get_mut(&port)?;
        let (data, source) = queue.datagrams.pop_front()?;
        queue.bytes -= data.len() + OVERHEAD;
        Some((data, source))
    }

    pub fn wake_all(&self) {
        self.0.values().for_each(|queue| queue.changed.notify_waiters());
    }
}
