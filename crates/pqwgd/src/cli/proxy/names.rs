//! The addresses of the names that datagrams are sent to. While a name is looked up its datagrams
//! are held, and those for other targets go on.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::address::HostPort;
use super::dialer::{Dialer, cannot_reach};

/// Of those that are remembered, and of those that are being looked up.
const MAX_NAMES: usize = 64;
/// For all names together.
const MAX_HELD_BYTES: usize = 256 << 10;
/// What a datagram counts for beside its data, so that empty ones are bounded too.
const OVERHEAD: usize = 256;

#[derive(Clone)]
pub enum Resolver {
    Host,
    Tunnel(Dialer),
}

pub struct Names {
    resolver: Resolver,
    lifetime: Duration,
    /// The newest first.
    known: Vec<(HostPort, SocketAddr, Instant)>,
    held: Vec<(HostPort, Vec<Datagram>)>,
    lookups: JoinSet<(HostPort, io::Result<SocketAddr>)>,
}

pub struct Datagram {
    pub data: Vec<u8>,
    pub sender: SocketAddr,
}

impl Names {
    /// An address is used for `lifetime` after its lookup.
    pub fn new(resolver: Resolver, lifetime: Duration) -> Names {
        Names { resolver, lifetime, known: Vec::new(), held: Vec::new(), lookups: JoinSet::new() }
    }

    pub fn address(&self, target: &HostPort) -> Option<SocketAddr> {
        if let Some(ip) = target.ip() {
            return Some(SocketAddr::new(ip.to_canonical(), target.port));
        }
        let (_, address, found) = self.known.iter().find(|(name, ..)| name == target)?;
        (found.elapsed() < self.lifetime).then_some(*address)
    }

    /// Keeps a datagram until [`next_found`](Self::next_found) gives its target's address.
    pub fn hold(&mut self, target: &HostPort, data: &[u8], sender: SocketAddr) -> io::Result<()> {
        let too_many = || cannot_reach(target, io::Error::other("too much waits for a lookup"));
        let held = self.held.iter().flat_map(|(_, datagrams)| datagrams);
        if held.map(|it| it.data.len() + OVERHEAD).sum::<usize>() + data.len() > MAX_HELD_BYTES {
            return Err(too_many());
        }
        let datagram = Datagram { data: data.to_vec(), sender };
        let has_room = self.held.len() < MAX_NAMES;
        match self.held.iter_mut().find(|(name, _)| name == target) {
            Some((_, datagrams)) => datagrams.push(datagram),
            None if has_room => {
                self.held.push((target.clone(), vec![datagram]));
                let (resolver, target) = (self.resolver.clone(), target.clone());
                self.lookups.spawn(async move {
                    let found = resolver.resolve(&target).await;
                    (target, found)
                });
            }
            None => return Err(too_many()),
        }
        Ok(())
    }

    /// Waits for a lookup to succeed, and gives what was held for it. Cancelling this loses nothing.
    pub async fn next_found(&mut self) -> (SocketAddr, Vec<Datagram>) {
        while let Some(ended) = self.lookups.join_next().await {
            let Ok((target, found)) = ended else { continue };
            let held = self.held.extract_if(.., |(name, _)| *name == target);
            let datagrams: Vec<_> = held.flat_map(|(_, datagrams)| datagrams).collect();
            match found {
                Ok(address) => {
                    self.known.retain(|(name, ..)| *name != target);
                    self.known.truncate(MAX_NAMES - 1);
                    self.known.insert(0, (target, address, Instant::now()));
                    return (address, datagrams);
                }
                Err(error) => datagrams.iter().for_each(|it| warn_of_drop(it.sender, &error)),
            }
        }
        pending().await
    }
}

impl Resolver {
    async fn resolve(&self, target: &HostPort) -> io::Result<SocketAddr> {
        match self {
            Resolver::Tunnel(dialer) => dialer.resolve(target).await,
            Resolver::Host => target.resolve_on_host().await.map_err(|it| cannot_reach(target, it)),
        }
    }
}

pub fn warn_of_drop(sender: SocketAddr, error: &io::Error) {
    tracing::warn!("dropped a datagram from {sender}: {error}");
}
