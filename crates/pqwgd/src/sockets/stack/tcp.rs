//! The table of TCP connections and listeners: who owns each, and when it next has work.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use smoltcp::socket::tcp::State;
use smoltcp::wire::{TcpControl, TcpRepr};
use tokio::sync::Notify;

use super::connection::Connection;
use super::device::Outbox;
use super::packet::{Flow, Report};
use super::{free_port, in_use, random};

pub const MAX_CONNECTIONS: usize = 4096;
/// Connections to one listener that are opening, or wait to be accepted.
pub const BACKLOG: usize = 256;
/// smoltcp's buffers can't grow. So a connection gets the largest size of which one is left.
const BUFFERS: [(usize, usize); 2] = [(4 << 20, 32), (1 << 20, 224)];
const SMALL_BUFFER: usize = 128 << 10;
/// How long a dropped connection may take to deliver its data and close.
const LINGER: Duration = Duration::from_secs(60);
/// One call of [`Tcp::transmit`] stops at about this many bytes.
const BATCH_BYTES: usize = 128 << 10;

pub struct Tcp {
    mtu: usize,
    entries: HashMap<Flow, Box<Entry>>,
    listeners: HashMap<u16, Listener>,
    /// The connections that may have something to send, in turn.
    due: VecDeque<Flow>,
    timers: BTreeSet<(Duration, Flow)>,
    /// How many connections have each size of buffer.
    buffers: HashMap<usize, usize>,
    /// Ports are taken in order, so that few come back while the server has them in TIME-WAIT.
    last_port: u16,
}

struct Entry {
    connection: Connection,
    owner: Owner,
    is_due: bool,
    /// Its place in `timers`, which may be earlier than it needs.
    timer: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// It is opening.
    Listener,
    /// It waits to be accepted.
    Queue,
    Application,
    Nobody {
        until: Duration,
    },
}

#[derive(Default)]
struct Listener {
    opening: usize,
    queue: VecDeque<Flow>,
    changed: Arc<Notify>,
}

impl Tcp {
    pub fn new(mtu: usize) -> Tcp {
        let (entries, listeners, due, timers, buffers) = Default::default();
        Tcp { mtu, entries, listeners, due, timers, buffers, last_port: random() as u16 }
    }

    pub fn connect(&mut self, local: IpAddr, remote: SocketAddr) -> io::Result<Flow> {
        if self.entries.len() >= MAX_CONNECTIONS {
            let reason = format!("the tunnel already has {MAX_CONNECTIONS} connections");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, reason));
        }
        let flow = |port| Flow { local: SocketAddr::new(local, port), remote };
        self.last_port = free_port(self.last_port, |port| {
            !self.listeners.contains_key(&port) && !self.entries.contains_key(&flow(port))
        })?;
        let flow = flow(self.last_port);
        let connection = Connection::connect(flow, self.mtu, self.buffer_size())?;
        self.insert(flow, connection, Owner::Application);
        Ok(flow)
    }

    /// Returns the port, and what tells of each new connection.
    pub fn listen(&mut self, mut port: u16) -> io::Result<(u16, Arc<Notify>)> {
        if port == 0 {
            port = free_port(random() as u16, |port| !self.listeners.contains_key(&port))?;
        } else if self.listeners.contains_key(&port) {
            return Err(in_use(port));
        }
        Ok((port, self.listeners.entry(port).or_default().changed.clone()))
    }

    pub fn accept(&mut self, port: u16) -> Option<Flow> {
        let flow = self.listeners.get_mut(&port)?.queue.pop_front()?;
        self.entries.get_mut(&flow)?.owner = Owner::Application;
        Some(flow)
    }

    /// Resets the connections that were never accepted.
    pub fn unlisten(&mut self, port: u16) {
        self.listeners.remove(&port);
        for (&flow, entry) in &mut self.entries {
            if flow.local.port() == port && matches!(entry.owner, Owner::Listener | Owner::Queue) {
                entry.owner = Owner::Nobody { until: Duration::ZERO };
                entry.make_due(flow, &mut self.due);
            }
        }
    }

    /// A connection that the application holds.
    pub fn get(&mut self, flow: Flow) -> &mut Connection {
        &mut self.entries.get_mut(&flow).expect("it stays until it is released").connection
    }

    /// To be called after a change that may give the connection something to send.
    pub fn make_due(&mut self, flow: Flow) {
        if let Some(entry) = self.entries.get_mut(&flow) {
            entry.make_due(flow, &mut self.due);
        }
    }

    pub fn release(&mut self, flow: Flow, now: Duration) {
        if let Some(entry) = self.entries.get_mut(&flow) {
            entry.owner = Owner::Nobody { until: now + LINGER };
            entry.make_due(flow, &mut self.due);
        }
    }

    /// Returns false if nobody has the port.
    pub fn receive(
        &mut self,
        (flow, segment): (Flow, TcpRepr),
        packet: &[u8],
        now: Duration,
        out: &mut Outbox,
    ) -> bool {
        if let Some(entry) = self.entries.get_mut(&flow) {
            entry.connection.receive(packet, &segment, now, out);
            entry.make_due(flow, &mut self.due);
            return true;
        }
        let buffer_size = self.buffer_size();
        let is_syn = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        let Some(listener) = self.listeners.get_mut(&flow.local.port()).filter(|_| is_syn) else {
            return false;
        };
        // With no room there is no answer, and the caller tries again.
        if listener.opening + listener.queue.len() < BACKLOG
            && self.entries.len() < MAX_CONNECTIONS
            && let Ok(mut connection) = Connection::listen(flow, self.mtu, buffer_size)
        {
            listener.opening += 1;
            connection.receive(packet, &segment, now, out);
            self.insert(flow, connection, Owner::Listener);
        }
        true
    }

    pub fn hear(&mut self, report: &Report, now: Duration) {
        if let Some(entry) = self.entries.get_mut(&report.flow) {
            entry.connection.hear(report, now);
            entry.make_due(report.flow, &mut self.due);
        }
    }

    /// Sends a batch of what is due, and returns when to call again.
    pub fn transmit(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        while let Some(&(time, flow)) = self.timers.first()
            && time <= now
        {
            self.timers.pop_first();
            if let Some(entry) = self.entries.get_mut(&flow) {
                entry.timer = None;
                entry.make_due(flow, &mut self.due);
            }
        }
        let limit = out.bytes() + BATCH_BYTES;
        // Two turns each, since one stream needs two to fill a batch.
        for _ in 0..2 * self.due.len() {
            let Some(flow) = self.due.pop_front_if(|_| out.bytes() < limit) else { break };
            self.serve(flow, now, out);
        }
        if self.due.is_empty() { self.timers.first().map(|&(time, _)| time) } else { Some(now) }
    }

    /// Fails every connection, and wakes all who wait.
    pub fn stop(&mut self) {
        for entry in self.entries.values_mut() {
            entry.connection.abort(ErrorKind::NetworkDown);
        }
        self.listeners.values().for_each(|listener| listener.changed.notify_waiters());
    }

    #[cfg(feature = "cli")]
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    fn serve(&mut self, flow: Flow, now: Duration, out: &mut Outbox) {
        let Some(entry) = self.entries.get_mut(&flow) else { return };
        entry.is_due = false;
        let connection = &mut entry.connection;
        if let Owner::Nobody { until } = entry.owner {
            // The other side must learn that nobody read its data.
            if now >= until || connection.socket.has_unread() || connection.is_opening() {
                connection.abort(ErrorKind::ConnectionAborted);
            }
            connection.socket.with(|socket| socket.close());
        }
        let mut deadline = connection.transmit(now, out);
        let is_over = deadline.is_none() && !connection.socket.is_active();
        match entry.owner {
            Owner::Listener if connection.socket.state() != State::SynReceived => {
                let listener = self.listeners.entry(flow.local.port()).or_default();
                listener.opening -= 1;
                if !connection.socket.is_active() {
                    return self.remove(flow);
                }
                entry.owner = Owner::Queue;
                listener.queue.push_back(flow);
                listener.changed.notify_waiters();
            }
            Owner::Nobody { .. } if is_over => return self.remove(flow),
            Owner::Nobody { until } => deadline = Some(deadline.unwrap_or(until).min(until)),
            _ => {}
        }
        match deadline {
            Some(time) if time <= now => entry.make_due(flow, &mut self.due),
            Some(time) if entry.timer.is_none_or(|timer| time < timer) => {
                if let Some(later) = entry.timer.replace(time) {
                    self.timers.remove(&(later, flow));
                }
                self.timers.insert((time, flow));
            }
            _ => {}
        }
    }

    fn buffer_size(&self) -> usize {
        let is_left = |(size, limit): &(_, _)| self.buffers.get(size).unwrap_or(&0) < limit;
        BUFFERS.into_iter().find(is_left).map_or(SMALL_BUFFER, |(size, _)| size)
    }

    fn insert(&mut self, flow: Flow, connection: Connection, owner: Owner) {
        *self.buffers.entry(connection.socket.buffer_size()).or_default() += 1;
        self.entries.insert(flow, Box::new(Entry { connection, owner, is_due: true, timer: None }));
        self.due.push_back(flow);
    }

    fn remove(&mut self, flow: Flow) {
        let Some(entry) = self.entries.remove(&flow) else { return };
        self.buffers.entry(entry.connection.socket.buffer_size()).and_modify(|count| *count -= 1);
        if let Some(time) = entry.timer {
            self.timers.remove(&(time, flow));
        }
    }
}

impl Entry {
    fn make_due(&mut self, flow: Flow, due: &mut VecDeque<Flow>) {
        if !self.is_due {
            self.is_due = true;
            due.push_back(flow);
        }
    }
}
