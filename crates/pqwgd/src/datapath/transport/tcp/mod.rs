//! Datagrams over TCP, for networks that block UDP.
//!
//! The packet threads read and write the connections, and never wait for one. The datapath's owner
//! accepts and dials them, and decides which to keep.

mod connection;
pub mod framing;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::slice::ChunksExactMut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arrayvec::ArrayVec;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Registry, Token};
use parking_lot::{Mutex, RwLock};
use pqwg_core::{Ecn, Output, Path, Protocol};
use socket2::Socket;

use super::{MAX_RECEIVED, MAX_SOURCES, Received, SendFeedback, SocketDrops, Transport};
use connection::Connection;

const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub struct TcpConnections {
    poll: Mutex<(Poll, Events)>,
    registry: Registry,
    table: RwLock<Table>,
    changes: Mutex<VecDeque<TcpChange>>,
    wake: Arc<dyn Fn() + Send + Sync>,
    all_queued: Arc<AtomicUsize>,
    drops: AtomicU64,
    /// A write after [`say_goodbye`](Self::say_goodbye) would end its connection.
    is_closing: AtomicBool,
}

#[derive(Default)]
struct Table {
    by_path: HashMap<Path, Arc<Connection>>,
    by_token: HashMap<usize, Arc<Connection>>,
    last_token: usize,
}

/// What the owner must hear of. Each connection gives at most one of each.
#[derive(Debug)]
pub enum TcpChange {
    /// Datagrams wait for a socket to be [attached](TcpConnections::attach) to this path.
    Wanted(Path),
    Broke(Path, io::Error),
}

impl TcpConnections {
    /// `wake` is called after each [change](Self::next_change).
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> io::Result<TcpConnections> {
        let poll = Poll::new()?;
        let (table, changes, all_queued, drops, is_closing) = Default::default();
        Ok(TcpConnections {
            registry: poll.registry().try_clone()?,
            poll: Mutex::new((poll, Events::with_capacity(MAX_RECEIVED))),
            table,
            changes,
            wake,
            all_queued,
            drops,
            is_closing,
        })
    }

    pub fn next_change(&self) -> Option<TcpChange> {
        self.changes.lock().pop_front()
    }

    pub fn count(&self) -> usize {
        self.table.read().by_path.len()
    }

    /// Whether any connection has bytes that the system has yet to take.
    pub fn has_queued(&self) -> bool {
        self.all_queued.load(Relaxed) > 0
    }

    /// Sends nothing more. A socket that is closed while data still comes is reset, and loses what it
    /// had yet to send. So this tells each peer that we are done, and returns a test for whether all
    /// have closed their side, which they do once they have read everything.
    pub fn say_goodbye(self: Arc<Self>) -> impl Fn() -> bool {
        self.is_closing.store(true, Relaxed);
        let is_told = |it: &&Arc<Connection>| {
            let socket = it.socket.get().filter(|_| it.is_trusted.load(Relaxed));
            socket.is_some_and(|socket| socket.shutdown(Shutdown::Write).is_ok())
        };
        let told: Vec<_> =
            self.table.read().by_token.values().filter(is_told).map(|it| it.token).collect();
        move || !told.iter().any(|token| self.table.read().by_token.contains_key(token))
    }

    /// Takes a socket that was accepted or dialled.
    pub fn attach(&self, path: Path, socket: Socket) -> io::Result<()> {
        if self.find(path).is_some_and(|old| old.socket.get().is_some()) {
            self.close(path);
        }
        let (connection, _) = self.find_or_add(path);
        let fd = connection.socket.get_or_init(|| socket).as_raw_fd();
        let registered =
            self.registry.register(&mut SourceFd(&fd), Token(connection.token), INTEREST);
        registered.inspect_err(|_| self.close(path))
    }

    /// Asks for a socket for `path`, as a datagram would, unless it has a connection.
    pub fn want(&self, path: Path) {
        self.connection_for(path);
    }

    pub fn is_established(&self, path: Path) -> bool {
        self.find(path).is_some_and(|it| it.socket.get().is_some_and(|it| it.peer_addr().is_ok()))
    }

    /// Lifts the limit on what is read from this connection.
    pub fn trust(&self, path: Path) {
        if let Some(connection) = self.find(path).filter(|it| !it.is_trusted.swap(true, Relaxed)) {
            self.poll_again(&connection);
        }
    }

    pub fn close(&self, path: Path) {
        self.find(path).inspect(|connection| _ = self.remove(connection));
    }

    /// Ends every connection, as if it had broken.
    pub fn break_all(&self, why: &'static str) {
        let all: Vec<_> = self.table.read().by_path.values().cloned().collect();
        all.iter().for_each(|connection| self.fail(connection, io::Error::other(why)));
    }

    fn find(&self, path: Path) -> Option<Arc<Connection>> {
        self.table.read().by_path.get(&path).cloned()
    }

    /// Also says whether it is new.
    fn find_or_add(&self, path: Path) -> (Arc<Connection>, bool) {
        let mut table = self.table.write();
        if let Some(connection) = table.by_path.get(&path) {
            return (connection.clone(), false);
        }
        table.last_token += 1;
        let connection = Arc::new(Connection::new(table.last_token, path, self.all_queued.clone()));
        table.by_token.insert(connection.token, connection.clone());
        table.by_path.insert(path, connection.clone());
        (connection, true)
    }

    /// The socket closes once no thread uses it. False if it was removed before.
    fn remove(&self, connection: &Connection) -> bool {
        let mut table = self.table.write();
        table.by_token.remove(&connection.token).is_some()
            && table.by_path.remove(&connection.path).is_some()
    }

    fn fail(&self, connection: &Connection, error: io::Error) {
        // Held throughout, so that the news of a successor comes after this.
        let mut changes = self.changes.lock();
        if self.remove(connection) {
            changes.push_back(TcpChange::Broke(connection.path, error));
            (self.wake)();
        }
    }

    /// A socket is reported only when it becomes ready, or is registered anew while it is.
    fn poll_again(&self, connection: &Connection) {
        let Some(fd) = connection.socket.get().map(Socket::as_raw_fd) else { return };
        let token = Token(connection.token);
        if let Err(error) = self.registry.reregister(&mut SourceFd(&fd), token, INTEREST) {
            self.fail(connection, error);
        }
    }

    /// Sends what waited for room, and returns the connections that may have something to read.
    fn poll(&self) -> io::Result<ArrayVec<Arc<Connection>, MAX_RECEIVED>> {
        let (poll, events) = &mut *self.poll.lock();
        match poll.poll(events, Some(Duration::ZERO)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        let mut readable = ArrayVec::new();
        for event in events.iter() {
            let connection = self.table.read().by_token.get(&event.token().0).cloned();
            let Some(connection) = connection else { continue };
            if let Err(error) = connection.flush() {
                self.fail(&connection, error);
            } else if event.is_readable() || event.is_error() || event.is_read_closed() {
                readable.push(connection);
            }
        }
        Ok(readable)
    }

    /// A path that has a local end was accepted, and is gone with its connection.
    fn connection_for(&self, path: Path) -> Option<Arc<Connection>> {
        if self.is_closing.load(Relaxed) {
            return None;
        }
        let known = self.find(path);
        if known.is_some() || path.local.is_some() {
            return known;
        }
        let mut changes = self.changes.lock();
        let (connection, is_new) = self.find_or_add(path);
        if is_new {
            changes.push_back(TcpChange::Wanted(path));
            (self.wake)();
        }
        Some(connection)
    }
}

impl Transport for TcpConnections {
    fn poll_fds(&self) -> ArrayVec<BorrowedFd<'_>, MAX_SOURCES> {
        ArrayVec::from_iter([self.registry.as_fd()])
    }

    /// The connections take turns, a slot at a time.
    fn receive(
        &self,
        _: usize,
        mut slots: ChunksExactMut<u8>,
        received: &mut ArrayVec<Received, MAX_RECEIVED>,
    ) -> io::Result<()> {
        received.clear();
        let mut readable = self.poll()?;
        let mut slot = slots.next();
        while let Some(room) = &mut slot
            && let Some(connection) = readable.pop_at(0)
        {
            match connection.read(room) {
                Err(error) => self.fail(&connection, error),
                Ok(None) => {}
                // So that a frame which trickles in can't keep us here.
                Ok(Some(whole)) if whole.count == 0 => self.poll_again(&connection),
                Ok(Some(framing::Whole { length, count })) => {
                    let (path, segment_size) = (connection.path, length / count);
                    received.push(Received { path, length, segment_size, ecn: Ecn::NotEct });
                    readable.push(connection);
                    slot = slots.next();
                }
            }
        }
        readable.iter().for_each(|connection| self.poll_again(connection));
        Ok(())
    }

    fn send(&self, out: &Output, _: &mut dyn FnMut(SendFeedback)) {
        for transmit in out.transmits().filter(|it| it.path.protocol == Protocol::Tcp) {
            let dropped = self.connection_for(transmit.path).and_then(|connection| {
                connection.send(&transmit).map_err(|error| self.fail(&connection, error)).ok()
            });
            let dropped = dropped.unwrap_or_else(|| transmit.datagrams().count());
            self.drops.fetch_add(dropped as u64, Relaxed);
        }
    }

    fn drops(&self) -> SocketDrops {
        SocketDrops { receive: 0, send: self.drops.load(Relaxed) }
    }
}
