//! A running tunnel, as an application holds it.

mod builder;
#[cfg(feature = "sockets")]
mod with_sockets;

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use pqwg_core::Fingerprint;
use scopeguard::ScopeGuard;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinHandle;

pub use builder::Builder;

use crate::api::uapi;
use crate::config::{self, Config, Peer};
use crate::control::Request;
use crate::datapath::Link;
use crate::privileged::Channel;
use crate::runtime::{self, Call, Handle, Options, Phase, Running, Runtime, Started};
use crate::{Ending, Error, Events, PeerChanges, PeerStatus, Status};

/// A handle to a running tunnel, which is cheap to clone. Dropping the last stops the tunnel and
/// undoes its changes to the host, in the background; [`shutdown`](Self::shutdown) waits for that.
///
/// Every change is all or nothing, and leaves the sessions of other peers alone. Changes apply in
/// the order in which their futures are first polled, even if one is dropped after that.
///
/// ```
/// use pqwgd::config::{Config, Peer};
/// use pqwgd::{PrivateKey, Suite, Tunnel};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let hub_key = pqwgd::generate_key(Suite::default())?;
/// let client_key = pqwgd::generate_key(Suite::default())?;
/// let config_for = |key: &PrivateKey| {
///     let mut config = Config::default();
///     config.interface.private_keys.push(key.clone());
///     config
/// };
/// let (hub, _packets) = Tunnel::builder("hub", config_for(&hub_key)).start_in_process().await?;
/// let (client, _packets) =
///     Tunnel::builder("client", config_for(&client_key)).start_in_process().await?;
///
/// hub.set_peer(Peer::new(client_key.public_key())).await?;
/// let mut peer = Peer::new(hub_key.public_key());
/// peer.endpoint = Some(format!("127.0.0.1:{}", hub.listen_port()).parse()?);
/// client.set_peer(peer).await?;
///
/// client.connect(hub_key.public_key().fingerprint()).await?;
/// assert!(client.status().await?.peers[0].connected);
/// client.shutdown().await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use = "dropping a tunnel stops it"]
pub struct Tunnel {
    handle: Handle,
    shared: Arc<Shared>,
}

struct Shared {
    name: String,
    started: Started,
    /// `None` once a shutdown has seen it end.
    task: Mutex<Option<JoinHandle<Result<(), Error>>>>,
    _stop: StopOnDrop,
}

type StopOnDrop = ScopeGuard<Handle, fn(Handle)>;

impl Tunnel {
    /// Begins a tunnel from typed values. `name` is for its interface and its state file.
    pub fn builder(name: impl Into<String>, config: Config) -> Builder {
        Builder::new(name.into(), Some(config), None)
    }

    /// Begins a tunnel from a configuration file, and names it after the file: `wg0.conf` gives
    /// `wg0`. The file is read at the start, and again by [`reload`](Self::reload).
    ///
    /// ```no_run
    /// # async fn run() -> Result<(), pqwgd::Error> {
    /// let tunnel = pqwgd::Tunnel::from_file("/etc/wireguard/wg0.conf").start().await?;
    /// let mut events = tunnel.events();
    /// while let Some(event) = events.next().await {
    ///     println!("{event:?}");
    /// }
    /// tunnel.shutdown().await
    /// # }
    /// ```
    pub fn from_file(path: impl Into<PathBuf>) -> Builder {
        let path = path.into();
        Builder::new(config::name::of_file(&path), None, Some(path))
    }

    /// The tunnel's name.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// The system's name for the tunnel's interface, if it has one. On macOS and iOS it is a
    /// `utunN`, and on Android it is not known.
    pub fn interface_name(&self) -> Option<&str> {
        self.shared.started.link_name.as_deref()
    }

    /// The UDP port in use, which the system picked if the configuration names none. Such a port is
    /// replaced when it gets no answers, but no longer once you have called this.
    pub fn listen_port(&self) -> u16 {
        self.handle.note_port_is_known();
        self.port_for_now()
    }

    pub(crate) fn port_for_now(&self) -> u16 {
        self.handle.port()
    }

    /// How the tunnel and each of its peers stand.
    pub async fn status(&self) -> Result<Status, Error> {
        self.handle.query(Runtime::status).await
    }

    /// How one peer stands, or else [`Error::UnknownPeer`].
    pub async fn peer(&self, peer: Fingerprint) -> Result<PeerStatus, Error> {
        let status = self.handle.query(move |runtime| runtime.peer_status(peer)).await?;
        status.ok_or(Error::UnknownPeer(peer))
    }

    /// The peer that has this address inside the tunnel now. Packets to it go to that peer, and
    /// packets from it are taken from no other.
    pub async fn peer_for(&self, address: IpAddr) -> Result<Option<Fingerprint>, Error> {
        self.handle.query(move |runtime| runtime.peer_for(address)).await
    }

    /// The configuration as it runs, secrets included, to [save](Config::save) or to edit for
    /// [`reconfigure`](Self::reconfigure). It has every change to keys and peers so far, but not
    /// the addresses that peers have roamed to, nor a port or a mark that `wg` set.
    pub async fn config(&self) -> Result<Config, Error> {
        self.handle.query(Runtime::config).await
    }

    /// The events from now on. To miss nothing, call this first and [`status`](Self::status) after.
    pub fn events(&self) -> Events {
        Events::new(self.shared.started.events.resubscribe())
    }

    /// Adds a peer that is new, and takes no prefix from another.
    ///
    /// # Errors
    /// [`Error::PeerExists`], or [`Error::PrefixTaken`] if another peer has one of its prefixes.
    /// A longer or a shorter prefix is no conflict: the longest that holds an address wins.
    pub async fn add_peer(&self, peer: Peer) -> Result<(), Error> {
        self.change_peers(PeerChanges::new().add_peer(peer)).await
    }

    /// Adds a peer, or updates the one with this key and keeps its sessions. As in WireGuard, it
    /// takes its prefixes from any peers that have them.
    pub async fn set_peer(&self, peer: Peer) -> Result<(), Error> {
        self.change_peers(PeerChanges::new().set_peer(peer)).await
    }

    /// Removes a peer and erases its sessions.
    pub async fn remove_peer(&self, peer: Fingerprint) -> Result<(), Error> {
        self.change_peers(PeerChanges::new().remove_peer(peer)).await
    }

    /// Makes all of `changes` at one moment, or none. Its cost follows their number, where that of
    /// [`reconfigure`](Self::reconfigure) follows the tunnel's size.
    pub async fn change_peers(&self, changes: PeerChanges) -> Result<(), Error> {
        self.handle.change(Request::Peers(changes)).await
    }

    /// Replaces the whole configuration. A peer whose `Endpoint` is unchanged stays at the
    /// address that it has roamed to.
    pub async fn reconfigure(&self, config: Config) -> Result<(), Error> {
        self.handle.change(Request::Configure(Box::new(config))).await
    }

    /// [`reconfigure`](Self::reconfigure) from the file given to [`from_file`](Self::from_file).
    pub async fn reload(&self) -> Result<(), Error> {
        self.handle.call(Call::Reload(None)).await
    }

    /// Waits until `peer` is connected, and starts a handshake if it is not. Packets need no
    /// such call: the first one starts a handshake and waits for it.
    ///
    /// # Errors
    /// [`Error::Unreachable`] when attempts stop, after 90 seconds. With no address for the peer
    /// there may be no attempts, and this waits for its call: add a timeout of your own.
    /// [`Error::UnknownPeer`] if there is no such peer, or as soon as it is removed.
    pub async fn connect(&self, peer: Fingerprint) -> Result<(), Error> {
        self.handle.call(Call::Connect(peer)).await
    }

    /// Waits until the tunnel stops, by itself or for a clone's [`shutdown`](Self::shutdown), and
    /// tells why. It then cleans up unasked.
    pub async fn stopped(&self) -> Ending {
        self.handle.reached(Phase::Stopping).await;
        self.handle.ending().unwrap_or(Ending::ShutDown)
    }

    /// Stops the tunnel for every clone, and waits until its port is free and the host is as it was.
    ///
    /// First it sends the packets that a [`PacketChannel`](crate::PacketChannel) has accepted, and
    /// refuses more. It gives up after 2 seconds on those that wait for a handshake or for TCP.
    ///
    /// # Errors
    /// The first step of the clean-up that failed, or [`Error::Died`] if that had already
    /// stopped the tunnel. The other steps are still taken. Only the first caller gets the error.
    pub async fn shutdown(self) -> Result<(), Error> {
        self.handle.flush_and_stop();
        let mut task = self.shared.task.lock().await;
        let Some(running) = task.as_mut() else { return Ok(()) };
        let outcome = finish(running).await;
        *task = None;
        outcome
    }

    /// Starts the event loop, and a task that serves the control socket beside it.
    pub(crate) async fn start(
        options: Options,
        config: Option<Config>,
        link: Option<Box<dyn Link>>,
        socket: Option<Channel>,
    ) -> Result<Tunnel, Error> {
        let name = options.name.clone();
        let (started, start) = oneshot::channel();
        let running = runtime::spawn(options, config, link, started)?;
        // So that a caller who stops waiting still gets a clean stop.
        let stop: StopOnDrop =
            scopeguard::guard(running.handle.clone(), |handle| handle.advance_to(Phase::Stopping));
        let handle = running.handle.clone();
        let mut task = tokio::spawn(serve(running, socket));
        match start.await {
            Ok(started) => {
                let shared = Shared { name, started, task: Mutex::new(Some(task)), _stop: stop };
                Ok(Tunnel { handle, shared: Arc::new(shared) })
            }
            Err(_) => Err(finish(&mut task).await.err().unwrap_or(Error::Stopped)),
        }
    }
}

/// If the application's runtime shuts down, it drops this task, which stops the tunnel.
async fn serve(mut running: Running, socket: Option<Channel>) -> Result<(), Error> {
    let handle = running.handle.clone();
    let control_socket = async {
        if let Some(socket) = socket {
            // Scripts take an answer as the sign that the tunnel is up, but hooks need one sooner.
            handle.reached(Phase::Preparing).await;
            let ending = uapi::serve(handle.clone(), socket).await;
            handle.end(ending.unwrap_or_else(|error| Ending::Died(error.to_string())));
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = &mut running.finished => outcome.map_err(|gone| Error::Died(gone.to_string()))?,
        never = control_socket => never,
    }
}

async fn finish(task: &mut JoinHandle<Result<(), Error>>) -> Result<(), Error> {
    task.await.unwrap_or_else(|error| Err(Error::Died(error.to_string())))
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").field("name", &self.name()).finish_non_exhaustive()
    }
}
