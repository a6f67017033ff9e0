//! One connection: the frame that has come in part, and what waits to go out.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use arrayvec::ArrayVec;
use parking_lot::Mutex;
use pqwg_core::{Path, Transmit};
use socket2::Socket;

use super::framing::{self, MAX_FRAME, PREFIX, Whole};
use crate::datapath::loops::TRANSPORT_MESSAGE;
use crate::sys::tcp;

/// The bytes that may wait for one connection, and for all of them.
const QUEUE: usize = 256 << 10;
const ALL_QUEUES: usize = 32 << 20;
/// A connection always has this much more, for handshakes and for datagrams up to `SMALL` bytes.
const RESERVE: usize = 16 << 10;
const SMALL: usize = 256;
/// What one transmit holds at most.
const MAX_DATAGRAMS: usize = 64;

pub(super) struct Connection {
    pub token: usize,
    pub path: Path,
    /// Empty while it waits to be dialled.
    pub socket: OnceLock<Socket>,
    /// A peer has spoken on it, or we dialled it.
    pub is_trusted: AtomicBool,
    incoming: Mutex<Incoming>,
    outgoing: Mutex<VecDeque<u8>>,
    all_queued: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Incoming {
    partial: Vec<u8>,
    total: usize,
}

impl Connection {
    pub fn new(token: usize, path: Path, all_queued: Arc<AtomicUsize>) -> Connection {
        let (socket, incoming, outgoing) = Default::default();
        let is_trusted = AtomicBool::new(path.local.is_none());
        Connection { token, path, socket, is_trusted, incoming, outgoing, all_queued }
    }

    /// Puts whole frames at the start of `slot`, which can hold the longest. `None` if there is
    /// nothing to read for now. An error is the end of the connection.
    pub fn read(&self, slot: &mut [u8]) -> io::Result<Option<Whole>> {
        let mut incoming = self.incoming.lock();
        // A stranger has said enough once that could be any first datagram.
        let may_speak = incoming.total < MAX_FRAME || self.is_trusted.load(Relaxed);
        let Some(mut socket) = self.socket.get().filter(|_| may_speak) else { return Ok(None) };
        let kept = incoming.partial.len();
        let length = match socket.read(&mut slot[kept..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(error),
        };
        incoming.total = incoming.total.saturating_add(length);
        slot[..kept].copy_from_slice(&incoming.partial);
        let bytes = &slot[..kept + length];
        let whole = framing::whole(bytes).ok_or_else(|| io::Error::other("another protocol"))?;
        incoming.partial.clear();
        incoming.partial.reserve_exact(bytes.len() - whole.length);
        incoming.partial.extend(&bytes[whole.length..]);
        Ok(Some(whole))
    }

    /// Never waits, and never sends part of a frame alone. Returns how many datagrams it dropped.
    pub fn send(&self, transmit: &Transmit) -> io::Result<usize> {
        let frames = transmit.datagrams().filter_map(|it| Some((framing::prefix(it)?, it)));
        let frames: ArrayVec<_, MAX_DATAGRAMS> = frames.take(MAX_DATAGRAMS).collect();
        let mut queue = self.outgoing.lock();
        self.write_queue(&mut queue)?;
        let mut written = 0;
        if let Some(socket) = self.socket.get().filter(|_| queue.is_empty()) {
            let parts = frames.iter().flat_map(|(prefix, datagram)| [prefix, *datagram]);
            let parts: ArrayVec<_, { 2 * MAX_DATAGRAMS }> = parts.map(IoSlice::new).collect();
            written = tcp::write(socket, &parts)?;
        }
        let (before, mut dropped) = (queue.len(), transmit.datagrams().count() - frames.len());
        let room = self.room(transmit);
        for (prefix, datagram) in &frames {
            let length = PREFIX + datagram.len();
            if written == 0 && queue.len() + length > room {
                dropped += 1;
            } else if written < length {
                queue.extend(&prefix[written.min(PREFIX)..]);
                queue.extend(&datagram[written.saturating_sub(PREFIX)..]);
            }
            written = written.saturating_sub(length);
        }
        self.all_queued.fetch_add(queue.len() - before, Relaxed);
        Ok(dropped)
    }

    fn room(&self, transmit: &Transmit) -> usize {
        let has_queue = transmit.peer.is_some() && self.all_queued.load(Relaxed) < ALL_QUEUES;
        let is_bulk =
            transmit.segment_size > SMALL && transmit.data.starts_with(&TRANSPORT_MESSAGE);
        (if has_queue { QUEUE } else { 0 }) + if is_bulk { 0 } else { RESERVE }
    }

    pub fn flush(&self) -> io::Result<()> {
        self.write_queue(&mut self.outgoing.lock())
    }

    fn write_queue(&self, queue: &mut VecDeque<u8>) -> io::Result<()> {
        let Some(socket) = self.socket.get().filter(|_| !queue.is_empty()) else { return Ok(()) };
        let (front, back) = queue.as_slices();
        let written = tcp::write(socket, &[front, back].map(IoSlice::new))?;
        queue.drain(..written);
        self.all_queued.fetch_sub(written, Relaxed);
        if queue.is_empty() {
            *queue = VecDeque::new();
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all_queued.fetch_sub(self.outgoing.get_mut().len(), Relaxed);
    }
}
