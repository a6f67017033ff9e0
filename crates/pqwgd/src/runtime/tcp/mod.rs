//! Accepts and dials TCP connections, and decides which to keep.
//!
//! A connection stays for as long as it is the path to a peer, so each peer holds at most one. Any
//! other is *unclaimed*: it gets a few seconds, and makes room for a newer one.

mod redial;

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use pqwg_core::{Fingerprint, Path, Prefix, Protocol};
use socket2::Socket;

use super::{Options, Runtime, Throttle};
use crate::datapath::{TcpChange, TcpConnections};
use crate::sys::{clock, tcp};
use redial::Redials;

const UNCLAIMED_FOR: Duration = Duration::from_secs(10);
const MAX_UNCLAIMED: usize = 512;
const ACCEPTS_AT_A_TIME: usize = 64;
/// Between dials, and after the system has refused to accept.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Tcp {
    /// `None` until the configuration has asked for TCP.
    connections: Option<Arc<TcpConnections>>,
    pub listeners: Vec<Socket>,
    accept_from: Duration,
    unclaimed: Unclaimed,
    paths: HashMap<Fingerprint, Path>,
    /// The other way round.
    claims: HashMap<Path, Vec<Fingerprint>>,
    wanted: Vec<Path>,
    dials: Throttle,
    redials: Redials,
}

/// The oldest first, each with its end.
#[derive(Default)]
struct Unclaimed(VecDeque<(Path, Duration)>);

impl Tcp {
    pub fn poll_fds(&self, now: Duration) -> Vec<BorrowedFd<'_>> {
        self.listeners.iter().filter(|_| self.accept_from <= now).map(AsFd::as_fd).collect()
    }

    pub fn due(&self, now: Duration) -> Option<Duration> {
        let accept = Some(self.accept_from).filter(|&from| from > now);
        let expiry = self.unclaimed.0.front().map(|&(_, end)| end);
        [accept, expiry, self.dials.due(), self.redials.due()].into_iter().flatten().min()
    }

    /// Their sockets keep the mark that they were made with.
    pub fn follow_mark(&self) {
        self.connections.iter().for_each(|it| it.break_all("the tunnel has another mark"));
    }

    /// A handshake with `peer` has succeeded.
    pub fn note_connected(&mut self, peer: Fingerprint) {
        self.paths.get(&peer).inspect(|&&path| self.redials.note_working(path));
    }

    fn accept(&mut self, connections: &TcpConnections, options: &Options, now: Duration) {
        let room = options.max_connections;
        for _ in 0..ACCEPTS_AT_A_TIME {
            let accepted: Vec<_> = self.listeners.iter().map(tcp::accept).collect();
            let is_idle =
                |it: &io::Result<_>| matches!(it, Err(it) if it.kind() == ErrorKind::WouldBlock);
            if accepted.iter().all(is_idle) {
                return;
            }
            for outcome in accepted.into_iter().filter(|it| !is_idle(it)) {
                let is_full =
                    self.unclaimed.0.len() >= MAX_UNCLAIMED || connections.count() >= room;
                let admitted = outcome.and_then(|(socket, remote, local)| {
                    if let Err(error) = options.privileged.admit(&socket) {
                        tracing::warn!("refused a TCP connection from {remote}: {error}");
                        return Ok(());
                    }
                    if is_full {
                        let evicted = self.unclaimed.evict();
                        connections.close(evicted.ok_or(io::Error::other("too many peers"))?);
                    }
                    let path = Path::new(remote).via(local.ip(), 0).over(Protocol::Tcp);
                    connections.attach(path, socket)?;
                    self.note_new(path, now);
                    Ok(())
                });
                if let Err(error) = admitted
                    && error.kind() != ErrorKind::ConnectionAborted
                {
                    tracing::warn!("cannot accept a TCP connection: {error}");
                    self.unclaimed.evict().into_iter().for_each(|path| connections.close(path));
                    self.accept_from = now + PAUSE;
                    return;
                }
            }
        }
    }

    fn note_new(&mut self, path: Path, now: Duration) {
        self.unclaimed.remove(path);
        match self.connections.as_ref().filter(|_| self.claims.contains_key(&path)) {
            Some(connections) => connections.trust(path),
            None => self.unclaimed.0.push_back((path, now + UNCLAIMED_FOR)),
        }
    }
}

impl Unclaimed {
    fn remove(&mut self, path: Path) {
        self.0.retain(|&(other, _)| other != path);
    }

    /// Takes the oldest of the site that has opened the most: an IPv4 address, or an IPv6 /48.
    fn evict(&mut self) -> Option<Path> {
        let site = |ip: IpAddr| Prefix::new(ip, if ip.is_ipv4() { 32 } else { 48 });
        let accepted = self.0.iter().enumerate().filter(|(_, (path, _))| path.local.is_some());
        let mut sites: Vec<_> =
            accepted.map(|(at, (path, _))| (site(path.remote.ip()), at)).collect();
        sites.sort_unstable();
        let busiest = sites.chunk_by(|a, b| a.0 == b.0);
        let busiest = busiest.max_by_key(|site| (site.len(), std::cmp::Reverse(site[0].1)))?;
        Some(self.0.remove(busiest[0].1)?.0)
    }
}

impl Runtime {
    /// Makes what TCP needs, unless that is there.
    pub(super) fn enable_tcp(&mut self) -> io::Result<()> {
        if self.tcp.connections.is_none() {
            let handle = self.handle.clone();
            let connections = Arc::new(TcpConnections::new(Arc::new(move || handle.wake()))?);
            self.datapath.edit_transports(|it| it.tcp = Some(connections.clone()));
            self.tcp.connections = Some(connections);
        }
        Ok(())
    }

    /// Call it when the path to `peer` may have changed, or the peer has gone.
    pub(super) fn follow_tcp_path(&mut self, peer: Fingerprint) {
        let Some(connections) = self.tcp.connections.clone() else { return };
        let now = clock::now();
        let path = self.device.peer(peer, now).and_then(|status| status.path);
        let path = path.filter(|path| path.protocol == Protocol::Tcp);
        let Tcp { paths, claims, unclaimed, .. } = &mut self.tcp;
        if paths.get(&peer) == path.as_ref() {
            return;
        }
        if let Some(former) = paths.remove(&peer)
            && let Some(holders) = claims.get_mut(&former)
        {
            holders.retain(|&holder| holder != peer);
            if holders.is_empty() {
                claims.remove(&former);
                // What is on its way may still arrive.
                unclaimed.0.push_back((former, now.monotonic + UNCLAIMED_FOR));
            }
        }
        if let Some(path) = path {
            paths.insert(peer, path);
            claims.entry(path).or_default().push(peer);
            unclaimed.remove(path);
            connections.trust(path);
        }
    }

    pub(super) fn serve_tcp(&mut self, now: Duration) {
        let Some(connections) = self.tcp.connections.clone() else { return };
        self.redial(&connections, now);
        while let Some(change) = connections.next_change() {
            match change {
                TcpChange::Wanted(path) => {
                    self.tcp.wanted.push(path);
                    self.tcp.dials.is_wanted = true;
                }
                TcpChange::Broke(path, error) => self.on_broken(path, &error, now),
            }
        }
        while let Some((path, _)) = self.tcp.unclaimed.0.pop_front_if(|(_, end)| *end <= now) {
            connections.close(path);
        }
        if self.tcp.dials.take(now, PAUSE) {
            for path in std::mem::take(&mut self.tcp.wanted) {
                self.dial(&connections, path, now);
            }
        }
        if self.tcp.accept_from <= now {
            self.tcp.accept(&connections, &self.options, now);
        }
    }

    fn dial(&mut self, connections: &TcpConnections, path: Path, now: Duration) {
        let socket = self.options.privileged.tcp_socket(path.remote.is_ipv6());
        let socket =
            socket.inspect_err(|it| tracing::warn!("cannot make a socket for {path}: {it}"));
        let dialled = socket.and_then(|socket| {
            tcp::dial(&socket, path.remote)?;
            connections.attach(path, socket)
        });
        match dialled {
            Ok(()) => self.tcp.note_new(path, now),
            Err(error) => {
                connections.close(path);
                tracing::debug!("cannot connect to {path}: {error}");
            }
        }
    }

    fn on_broken(&mut self, path: Path, error: &io::Error, now: Duration) {
        tracing::debug!("the connection with {path} has ended: {error}");
        self.tcp.unclaimed.remove(path);
        if path.local.is_none() {
            self.replace_connection(path, now);
        }
    }
}

#[test]
fn a_crowded_site_evicts_only_itself_and_never_what_we_dialled() {
    let path = |remote: &str| Path::new(remote.parse().unwrap()).over(Protocol::Tcp);
    let accepted = |remote| path(remote).via([192, 0, 2, 9].into(), 0);
    let crowd = ["[2001:db8:1:1::1]:1", "[2001:db8:1:2::1]:1", "[2001:db8:1:3::1]:1"].map(accepted);
    let honest = ["192.0.2.2:1", "192.0.2.1:1"].map(accepted);
    let all = [&[path("192.0.2.3:1")][..], &honest, &crowd].concat();
    let mut unclaimed = Unclaimed(all.into_iter().map(|path| (path, Duration::ZERO)).collect());
    let order: Vec<_> = std::iter::from_fn(|| unclaimed.evict()).collect();
    assert_eq!(order, [crowd[0], crowd[1], honest[0], honest[1], crowd[2]]);
}
