//! Opens each service's port, and takes its connections up to one limit for all.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use scopeguard::ScopeGuard;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::address::HostPort;
use super::credentials::Credentials;
use super::dialer::{Dialer, cannot_reach};
use super::relay::{self, relay};
use super::service::{Protocol, Service};
use super::{http, socks5, stdio, udp};
use crate::sockets::{self, MAX_CONNECTIONS};
use crate::sys::explain;

/// Fewer than the tunnel can hold, which leaves room for those that are closing.
pub const MAX_CLIENTS: usize = MAX_CONNECTIONS - 96;
/// How long a client may take to say where it wants to go.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
const BACKLOG: i32 = 1024;
/// After a failed `accept`, which is mostly for want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

/// The running services.
pub struct Services {
    dialer: Dialer,
    places: Arc<Semaphore>,
    tasks: JoinSet<io::Result<()>>,
}

impl Services {
    pub fn new(dialer: Dialer) -> Services {
        Services { dialer, places: Arc::new(Semaphore::new(MAX_CLIENTS)), tasks: JoinSet::new() }
    }

    /// Only standard I/O ends without an error.
    pub async fn first_to_end(&mut self) -> io::Result<()> {
        self.tasks.join_next().await.unwrap_or(Ok(Ok(())))?
    }

    /// Resets every connection, and waits until the tunnel has those resets.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        // A connection gives up its place as it ends.
        let _ = self.places.acquire_many(MAX_CLIENTS as u32).await;
        self.dialer.sockets.flush().await;
    }

    pub async fn start(&mut self, service: Service) -> io::Result<()> {
        let dialer = self.dialer.clone();
        // Only a warning, since a reload may bring the peer.
        if let Service::Forward { remote, .. } = &service
            && (remote.ip().is_some() || dialer.sockets.interface().dns_servers.is_empty())
            && let Err(error) = dialer.resolve(remote).await
        {
            tracing::warn!("a forward leads nowhere: {error}");
        }
        match service {
            Service::Socks5 { local, credentials } => {
                let listener = listen(&local, "SOCKS5", credentials.as_ref()).await?;
                self.serve(listener, move |client| {
                    socks5::serve(client, dialer.clone(), credentials.clone())
                });
            }
            Service::Http { local, credentials } => {
                let listener = listen(&local, "the HTTP proxy", credentials.as_ref()).await?;
                self.serve(listener, move |client| {
                    http::serve(client, dialer.clone(), credentials.clone())
                });
            }
            Service::Forward { local, remote, protocol: Protocol::Tcp } => {
                let listener = listen(&local, &format!("the forward to {remote}"), None).await?;
                self.serve(listener, move |client| forward(client, dialer.clone(), remote.clone()));
            }
            Service::Forward { local, remote, protocol: Protocol::Udp { idle } } => {
                let socket = async { UdpSocket::bind(local.resolve_on_host().await?).await }.await;
                let socket = socket.map_err(|error| cannot_listen(&local, error))?;
                announce(&format!("the UDP forward to {remote}"), socket.local_addr()?, None);
                self.tasks.spawn(udp::forward(udp::Socket::Host(socket), dialer, remote, idle));
            }
            Service::Expose { port, local, protocol: Protocol::Tcp } => {
                let listener = dialer.sockets.listen(port)?;
                tracing::info!("port {} in the tunnel leads to {local}", listener.port());
                self.tasks.spawn(expose(listener, local, self.places.clone()));
            }
            Service::Expose { port, local, protocol: Protocol::Udp { idle } } => {
                let socket = dialer.sockets.bind_udp(port)?;
                tracing::info!("UDP port {} in the tunnel leads to {local}", socket.port());
                self.tasks.spawn(udp::forward(udp::Socket::Tunnel(socket), dialer, local, idle));
            }
            Service::Stdio { remote } => _ = self.tasks.spawn(stdio::join(dialer, remote)),
        }
        Ok(())
    }

    fn serve<F>(&mut self, listener: TcpListener, serve: impl Fn(TcpStream) -> F + Send + 'static)
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        let mut clients = Clients::new(self.places.clone());
        self.tasks.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, address)) => {
                        relay::prepare(&client);
                        let work = serve(client);
                        clients.admit(address, work).await;
                    }
                    Err(error) => {
                        tracing::warn!("cannot take a connection: {error}");
                        tokio::time::sleep(PAUSE).await;
                    }
                }
            }
        });
    }
}

/// One listener's connections.
struct Clients {
    places: Arc<Semaphore>,
    tasks: JoinSet<()>,
}

impl Clients {
    fn new(places: Arc<Semaphore>) -> Clients {
        Clients { places, tasks: JoinSet::new() }
    }

    /// Waits for a place. Meanwhile later clients wait in the listener's backlog.
    async fn admit(
        &mut self,
        address: SocketAddr,
        work: impl Future<Output = io::Result<()>> + Send + 'static,
    ) {
        if self.places.available_permits() == 0 {
            tracing::warn!("{MAX_CLIENTS} connections are open, and new ones wait");
        }
        let place = self.places.clone().acquire_owned().await;
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(async move {
            let _place = place;
            match work.await {
                // A probe of the port, or a browser's spare connection.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                Err(error) => tracing::warn!("client {address}: {error}"),
                Ok(()) => {}
            }
        });
    }
}

async fn listen(
    local: &HostPort,
    what: &str,
    credentials: Option<&Credentials>,
) -> io::Result<TcpListener> {
    let listener = async { TcpListener::bind(local.resolve_on_host().await?).await }.await;
    let listener = listener.map_err(|error| cannot_listen(local, error))?;
    SockRef::from(&listener).listen(BACKLOG)?;
    announce(what, listener.local_addr()?, credentials);
    Ok(listener)
}

fn announce(what: &str, address: SocketAddr, credentials: Option<&Credentials>) {
    tracing::info!("{what} listens on {address}");
    let is_local = address.ip().to_canonical().is_loopback();
    if !is_local && !credentials.is_some_and(Credentials::has_password) {
        tracing::warn!(
            "{what} on {address} has no password, so whoever reaches that port can use the tunnel"
        );
    }
}

fn cannot_listen(local: &HostPort, error: io::Error) -> io::Error {
    explain(error, format!("cannot listen on {local}"))
}

async fn forward(client: TcpStream, dialer: Dialer, remote: HostPort) -> io::Result<()> {
    relay::reset_on_close(&client);
    let server = dialer.connect(&remote).await?;
    relay(&client, &server).await;
    Ok(())
}

async fn expose(
    listener: sockets::TcpListener,
    local: HostPort,
    places: Arc<Semaphore>,
) -> io::Result<()> {
    let mut clients = Clients::new(places);
    loop {
        let (client, address) = listener.accept().await?;
        let local = local.clone();
        let work = async move {
            let unconnected = scopeguard::guard((), |()| client.abort());
            let server = TcpStream::connect(local.on_host()).await;
            let server = server.map_err(|error| cannot_reach(&local, error))?;
            ScopeGuard::into_inner(unconnected);
            relay::prepare(&server);
            relay(&server, &client).await;
            Ok(())
        };
        clients.admit(address, work).await;
    }
}
