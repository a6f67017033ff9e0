//! UDP forwards, in either direction. Each sender gets a socket of its own on the far side, so that
//! answers find their way back.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::address::HostPort;
use super::dialer::Dialer;
use super::names::{Datagram, Names, Resolver, warn_of_drop};
use crate::sockets;

/// For each forward. One more takes the place of the one that has been quiet the longest.
const MAX_SENDERS: usize = 512;
/// How long a name's address is used for new senders.
const ADDRESS_LIFETIME: Duration = Duration::from_secs(30);

pub enum Socket {
    Host(UdpSocket),
    Tunnel(sockets::UdpSocket),
}

struct Session {
    socket: Socket,
    target: SocketAddr,
    last_used: Mutex<Instant>,
}

/// Carries what arrives at `near` to `target`, which is on the other side of the tunnel's edge.
pub async fn forward(
    near: Socket,
    dialer: Dialer,
    target: HostPort,
    idle: Duration,
) -> io::Result<()> {
    let resolver = match near {
        Socket::Host(_) => Resolver::Tunnel(dialer.clone()),
        Socket::Tunnel(_) => Resolver::Host,
    };
    let mut forward = Forward {
        near: Arc::new(near),
        dialer,
        target,
        idle,
        names: Names::new(resolver, ADDRESS_LIFETIME),
        sessions: HashMap::new(),
        tasks: JoinSet::new(),
    };
    loop {
        tokio::select! {
            received = forward.near.receive() => {
                let (data, sender) = received?;
                forward.send(&data, sender).await.unwrap_or_else(|it| warn_of_drop(sender, &it));
            }
            (_, held) = forward.names.next_found() => {
                for Datagram { data, sender } in held {
                    let sent = forward.send(&data, sender).await;
                    sent.unwrap_or_else(|it| warn_of_drop(sender, &it));
                }
            }
            Some(_) = forward.tasks.join_next() => {
                forward.sessions.retain(|_, (_, task)| !task.is_finished());
            }
        }
    }
}

struct Forward {
    near: Arc<Socket>,
    dialer: Dialer,
    target: HostPort,
    idle: Duration,
    names: Names,
    sessions: HashMap<SocketAddr, (Arc<Session>, AbortHandle)>,
    tasks: JoinSet<()>,
}

impl Forward {
    async fn send(&mut self, data: &[u8], sender: SocketAddr) -> io::Result<()> {
        let session = match self.sessions.get(&sender).filter(|(_, task)| !task.is_finished()) {
            Some((session, _)) => session.clone(),
            None => match self.names.address(&self.target) {
                Some(target) => self.open(sender, target).await?,
                None => return self.names.hold(&self.target, data, sender),
            },
        };
        *session.last_used.lock() = Instant::now();
        session.socket.send_to(data, session.target).await
    }

    async fn open(&mut self, sender: SocketAddr, target: SocketAddr) -> io::Result<Arc<Session>> {
        if self.sessions.len() >= MAX_SENDERS {
            let by_use = self.sessions.iter().map(|(&key, (it, _))| (*it.last_used.lock(), key));
            let quietest = by_use.min().and_then(|(_, key)| self.sessions.remove(&key));
            quietest.inspect(|(_, task)| task.abort());
        }
        let socket = match *self.near {
            Socket::Host(_) => Socket::Tunnel(self.dialer.sockets.bind_udp(0)?),
            Socket::Tunnel(_) => Socket::Host(UdpSocket::bind((source_for(target), 0)).await?),
        };
        let session = Arc::new(Session { socket, target, last_used: Mutex::new(Instant::now()) });
        let task = self.tasks.spawn(session.clone().answer(self.near.clone(), sender, self.idle));
        self.sessions.insert(sender, (session.clone(), task));
        Ok(session)
    }
}

/// A socket for a local service is not opened to the network.
fn source_for(target: SocketAddr) -> IpAddr {
    match target.ip() {
        IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_loopback() => Ipv6Addr::LOCALHOST.into(),
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

impl Session {
    /// Passes on the target's datagrams, until the session has been idle for too long.
    async fn answer(self: Arc<Self>, near: Arc<Socket>, sender: SocketAddr, idle: Duration) {
        loop {
            let Some(left) = idle.checked_sub(self.last_used.lock().elapsed()) else { return };
            tokio::select! {
                received = self.socket.receive() => match received {
                    Ok((data, source)) if source == self.target => {
                        *self.last_used.lock() = Instant::now();
                        let _ = near.send_to(&data, sender).await;
                    }
                    Ok(_) => {}
                    Err(_) => return,
                },
                () = sleep(left) => {}
            }
        }
    }
}

impl Socket {
    async fn receive(&self) -> io::Result<(Vec<u8>, SocketAddr)> {
        match self {
            Socket::Host(socket) => receive(socket).await,
            Socket::Tunnel(socket) => socket.receive().await,
        }
    }

    async fn send_to(&self, data: &[u8], target: SocketAddr) -> io::Result<()> {
        match self {
            Socket::Host(socket) => socket.send_to(data, target).await.map(drop),
            Socket::Tunnel(socket) => socket.send_to(data, target).await.map(drop),
        }
    }
}

/// Holds no buffer while it waits.
pub async fn receive(socket: &UdpSocket) -> io::Result<(Vec<u8>, SocketAddr)> {
    loop {
        // Unlike `ready`, this gives other tasks their turn during a flood.
        poll_fn(|cx| socket.poll_recv_ready(cx)).await?;
        let mut data = Vec::with_capacity(u16::MAX.into());
        match socket.try_recv_buf_from(&mut data) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            received => return Ok((data, received?.1)),
        }
    }
}
