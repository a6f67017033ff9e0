//! UDP forwards, in either direction. Each sender gets a socket of its own on the far side, so that
//! answers find their way back.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{UdpSocket, lookup_host};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::address::HostPort;
use super::dialer::{Dialer, cannot_reach};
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
    let mut forward = Forward {
        near: Arc::new(near),
        dialer,
        target,
        idle,
        address: None,
        sessions: HashMap::new(),
        tasks: JoinSet::new(),
    };
    loop {
        let (data, sender) = tokio::select! {
            received = forward.near.receive() => received?,
            Some(_) = forward.tasks.join_next() => {
                forward.sessions.retain(|_, (_, task)| !task.is_finished());
                continue;
            }
        };
        if let Err(error) = forward.send(&data, sender).await {
            tracing::warn!("dropped a datagram from {sender}: {error}");
        }
    }
}

struct Forward {
    near: Arc<Socket>,
    dialer: Dialer,
    target: HostPort,
    idle: Duration,
    address: Option<(SocketAddr, Instant)>,
    sessions: HashMap<SocketAddr, (Arc<Session>, AbortHandle)>,
    tasks: JoinSet<()>,
}

impl Forward {
    async fn send(&mut self, data: &[u8], sender: SocketAddr) -> io::Result<()> {
        let session = match self.sessions.get(&sender).filter(|(_, task)| !task.is_finished()) {
            Some((session, _)) => session.clone(),
            None => self.open(sender).await?,
        };
        *session.last_used.lock() = Instant::now();
        session.socket.send_to(data, session.target).await
    }

    async fn open(&mut self, sender: SocketAddr) -> io::Result<Arc<Session>> {
        let target = self.address().await?;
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

    async fn address(&mut self) -> io::Result<SocketAddr> {
        if let Some((address, _)) = self.address.filter(|it| it.1.elapsed() < ADDRESS_LIFETIME) {
            return Ok(address);
        }
        let address = match *self.near {
            Socket::Host(_) => self.dialer.resolve(&self.target).await?,
            Socket::Tunnel(_) => {
                let found = lookup_host(self.target.on_host()).await;
                let found = found.map_err(|error| cannot_reach(&self.target, error))?;
                found.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::NotFound)?
            }
        };
        self.address = Some((address, Instant::now()));
        Ok(address)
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
