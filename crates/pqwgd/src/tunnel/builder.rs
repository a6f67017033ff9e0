//! The choices that are made before a tunnel starts.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::{fmt, io, thread};

use super::Tunnel;
use crate::api::metrics;
use crate::config::{self, Config};
use crate::datapath::{ChannelLink, Link, Tun};
use crate::privileged::{Channel, ControlSocket, LinkSource, Local};
use crate::runtime::Options;
use crate::sys::socket::SocketFactory;
use crate::sys::thread::{Confinement, Hook};
use crate::{Error, PacketChannel};

/// A tunnel that has yet to start, from [`Tunnel::builder`] or [`Tunnel::from_file`].
///
/// | To start | Packets go through | The host | Needs |
/// |---|---|---|---|
/// | [`start`](Self::start) | a new TUN device | is set up as wg-quick would | `CAP_NET_ADMIN` |
/// | [`start_on`](Self::start_on) | your descriptor | is yours to set up | nothing |
/// | [`start_in_process`](Self::start_in_process) | a [`PacketChannel`] | is not touched | nothing |
///
/// Each must be awaited on a tokio runtime that has I/O and time enabled. One thread is enough:
/// packets and handshakes have threads of their own, and the runtime is never blocked.
#[must_use = "nothing happens until it is started"]
pub struct Builder {
    name: String,
    /// Typed values, or else `config_file` is read.
    config: Option<Config>,
    config_file: Option<PathBuf>,
    state_directory: Option<PathBuf>,
    socket: Option<PathBuf>,
    threads: Option<NonZeroUsize>,
    thread_hook: Option<Hook>,
    factory: SocketFactory,
}

impl Builder {
    pub(super) fn new(
        name: String,
        config: Option<Config>,
        config_file: Option<PathBuf>,
    ) -> Builder {
        let (state_directory, socket, threads, thread_hook, factory) = Default::default();
        Builder {
            name,
            config,
            config_file,
            state_directory,
            socket,
            threads,
            thread_hook,
            factory,
        }
    }

    /// Renames the tunnel: 1 to 15 letters, digits or any of `_=+.-`.
    pub fn name(mut self, name: impl Into<String>) -> Builder {
        self.name = name.into();
        self
    }

    /// Keeps `NAME.state` in `directory`, so that after a restart the tunnel calls its peers at
    /// once, even with the clock set back. The file holds no secret. By default there is none.
    ///
    /// [`start`](Self::start) also records there, or else in `/var/lib/pqwgd`, what it must undo
    /// if the process is killed.
    pub fn state_directory(mut self, directory: impl Into<PathBuf>) -> Builder {
        self.state_directory = Some(directory.into());
        self
    }

    /// Serves WireGuard's control protocol at `path`, to this user only. `wg` and `pqwgd show`
    /// look for `/var/run/wireguard/NAME.sock`. Removing the file stops the tunnel.
    pub fn control_socket(mut self, path: impl Into<PathBuf>) -> Builder {
        self.socket = Some(path.into());
        self
    }

    /// The most threads that may carry packets. By default this follows the number of cores.
    pub fn threads(mut self, threads: NonZeroUsize) -> Builder {
        self.threads = Some(threads);
        self
    }

    /// Runs `hook` first on each thread that parses input from the network: the place to drop
    /// privileges or to pin threads. An error from it fails the start.
    pub fn thread_hook(
        mut self,
        hook: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> Builder {
        self.thread_hook = Some(Arc::new(hook));
        self
    }

    /// Reaches peers only from this address of the host, over UDP and TCP alike. By default the
    /// tunnel uses them all. Call it once for each IP version: one that is left out is not used.
    pub fn bind_address(mut self, address: IpAddr) -> Builder {
        self.factory.choose(address);
        self
    }

    /// Shows `hook` each socket that may reach a peer or a name server, before it is bound or
    /// connected, and each accepted connection before it is read. This is the place for Android's
    /// `VpnService.protect`. The sockets inside the system's resolver can't be shown.
    ///
    /// New sockets come for as long as the tunnel runs. `hook` runs on the tunnel's threads, so it
    /// must not wait for the tunnel. After an error from it the socket is closed, and a start or a
    /// change that needed the socket fails.
    pub fn socket_hook(
        mut self,
        hook: impl Fn(BorrowedFd<'_>) -> io::Result<()> + Send + Sync + 'static,
    ) -> Builder {
        self.factory.hook = Some(Arc::new(hook));
        self
    }

    /// Makes a TUN device and gives the host all that the configuration asks for: addresses,
    /// routes, DNS and a kill switch. It runs the configuration's hooks, as shell commands.
    ///
    /// On Android and iOS it fails: use [`start_on`](Self::start_on).
    pub async fn start(self) -> Result<Tunnel, Error> {
        self.launch(LinkSource::Create, None).await
    }

    /// Carries the packets of an open TUN device, or of any descriptor that gives one IP packet
    /// to each read. The host's settings and the hooks in the configuration are not used.
    pub async fn start_on(self, tun: OwnedFd) -> Result<Tunnel, Error> {
        self.launch(LinkSource::Given(Tun::adopt(tun).map_err(Error::Link)?), None).await
    }

    /// Carries the packets of a channel, for a network stack in this process. The host's
    /// settings and the hooks in the configuration are not used.
    ///
    /// Dropping the channel stops the tunnel, so bind it to a name and not to `_`.
    pub async fn start_in_process(self) -> Result<(Tunnel, PacketChannel), Error> {
        let (link, packets) = ChannelLink::pair().map_err(Error::System)?;
        Ok((self.launch(LinkSource::Channel, Some(Box::new(link))).await?, packets))
    }

    async fn launch(
        mut self,
        source: LinkSource,
        link: Option<Box<dyn Link>>,
    ) -> Result<Tunnel, Error> {
        config::name::check(&self.name).map_err(|_| Error::InvalidName(self.name.clone()))?;
        let config = self.config.take();
        let prepared = tokio::task::spawn_blocking(|| self.prepare(source)).await;
        let (options, socket) = prepared.map_err(|it| Error::Died(it.to_string()))??;
        Tunnel::start(options, config, link, socket).await
    }

    fn prepare(self, link: LinkSource) -> Result<(Options, Option<Channel>), Error> {
        self.factory.check().map_err(Error::Network)?;
        let confinement = self.thread_hook.map(Confinement::new).transpose();
        let confinement = confinement.map_err(Error::System)?.unwrap_or_default();
        let socket = self.socket.as_deref().map(ControlSocket::bind).transpose()?;
        let (socket, socket_file) = socket.map(|socket| (socket.channel, socket.file)).unzip();
        // The application may change its directory before a reload.
        let config_file = self.config_file.map(|file| path::absolute(&file).unwrap_or(file));
        let has_state_file = self.state_directory.is_some();
        let local = Local::new(&self.name, link, socket_file.flatten())
            .files(config_file.clone(), self.state_directory)
            .sockets_from(self.factory)
            .confined_by(confinement.clone());
        let options = Options {
            name: self.name,
            config_file,
            privileged: Arc::new(local),
            has_socket: socket.is_some(),
            has_state_file,
            threads: self.threads,
            cores: thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            max_connections: crate::sys::tcp::room_for_connections(),
            confinement,
            isolation: None,
            after_large_change: || {},
            serve_metrics: metrics::serve,
        };
        Ok((options, socket))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).finish_non_exhaustive()
    }
}
