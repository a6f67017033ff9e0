//! All that a tunnel needs privilege or files for: its configuration and state files, its link and
//! sockets, the host, hooks, and name lookups.
//!
//! The library does this in its own process, with [`Local`]. In the daemon, [`Privileged`] is the
//! boundary between two processes. So no call takes a hook, a path or a route from the tunnel's
//! file: the privileged side reads those itself.

mod local;
mod monitor;
mod review;
mod socket;
mod sockets;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};

use pqwg_core::{Fingerprint, PrivateKey};
use serde::{Deserialize, Serialize};
use socket2::Socket;

pub(crate) use local::{LinkSource, Local};
pub(crate) use review::Review;
pub(crate) use socket::{Channel, ControlSocket};

use crate::Error;
use crate::config::key_edits::{KeyEdits, Outcomes};
use crate::config::{Config, Peer};
use crate::control::HostChange;
use crate::datapath::{LinkState, Tun, UdpSockets};
use crate::state::State;

/// The calls are listed in the order of a tunnel's life. Any may block, and any thread may call.
pub(crate) trait Privileged: Send + Sync {
    /// Reads the tunnel's file, and stages what it asks of the system. With no file, that is nothing.
    fn load(&self) -> Result<Config, Error>;

    /// Stages what `config` asks of the system.
    fn stage(&self, config: &Config) -> Result<(), Error>;

    /// Compares what was last staged with what runs.
    fn review(&self) -> Review;

    /// Makes the link and the sockets for what is staged.
    fn open(&self, notify: Notify) -> Result<Opened, Error>;

    fn load_state(&self) -> Option<State>;

    fn pre_up(&self) -> Result<(), Error>;

    /// Binds the staged `Metrics` address.
    fn listen_for_metrics(&self) -> Result<TcpListener, Error>;

    /// Changes the host and the sockets, all or nothing. `endpoints` are the peers' addresses.
    fn apply(&self, change: HostChange, endpoints: Vec<SocketAddr>) -> Result<Binding, Error>;

    fn post_up(&self) -> Result<(), Error>;

    /// Changes the port or the mark for `wg`. Port 0 picks a new one. It never waits for a hook.
    fn rebind(&self, port: Option<u16>, mark: Mark) -> Result<Binding, Error>;

    /// Sockets on another UDP port, unless somebody has named this one.
    fn replace_source_port(&self) -> Result<Option<UdpSockets>, Error>;

    /// One for a `tcp://` endpoint, which has yet to connect.
    fn tcp_socket(&self, is_ipv6: bool) -> io::Result<Socket>;

    /// Whether a connection that was accepted may be used. Only an application has a say in that.
    fn admit(&self, _connection: &Socket) -> io::Result<()> {
        Ok(())
    }

    /// `None` if the link is gone, or is no interface.
    fn link_state(&self) -> Option<LinkState>;

    /// If the host would drop this packet from the link because it does not forward, how many
    /// packets it has dropped so.
    fn unforwarded(&self, source: IpAddr, destination: IpAddr) -> Option<u64>;

    fn interface_index(&self, name: &str) -> Option<u32>;

    /// The addresses of `host`, best first and at least one.
    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>>;

    /// The peers have these addresses now.
    fn follow_endpoints(&self, endpoints: Vec<SocketAddr>);

    /// A failure is only logged: it makes the next start slower, and no more.
    fn store_state(&self, state: State);

    /// Writes into the tunnel's file those of `edits` that it allows.
    fn store_keys(&self, edits: &KeyEdits) -> Result<Outcomes, Error>;

    fn pre_down(&self);

    /// `SaveConfig`, with the classical key, the peers that run, and those that the file still has
    /// under the keys that they were `promoted` from.
    fn save(
        &self,
        classical_key: Option<PrivateKey>,
        peers: Vec<Peer>,
        promoted: Vec<Fingerprint>,
    ) -> Result<(), Error>;

    /// Restores the host, once the caller has closed the link. A broken tunnel keeps its kill switch.
    fn close(&self, is_broken: bool) -> Result<(), Error>;
}

pub(crate) type Notify = Box<dyn Fn(HostEvent) + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostEvent {
    /// A link, address or route changed.
    PathsChanged,
    SocketRemoved,
}

pub(crate) struct Opened {
    /// `None` if the packets go through a channel.
    pub tun: Option<Tun>,
    pub link_name: Option<String>,
    pub sockets: UdpSockets,
    /// Whether [`Privileged::pre_up`] has hooks to run.
    pub has_pre_up: bool,
}

/// How the sockets and the link stand after a change.
pub(crate) struct Binding {
    /// For a new port. The old one is free once the caller closes its own sockets too.
    pub sockets: Option<UdpSockets>,
    /// The same for `ListenTCP`. There are none once it is off.
    pub listeners: Option<Vec<Socket>>,
    /// 0 is no mark.
    pub fwmark: u32,
    pub mtu: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mark {
    Keep,
    /// 0 is no mark.
    Set(u32),
    /// The one that the host's routes expect, if any. Without it, datagrams would loop back in.
    Default,
}
