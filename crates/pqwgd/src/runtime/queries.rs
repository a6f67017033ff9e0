//! Snapshots of a running tunnel: the core's state, joined with what only the daemon knows.

use std::net::IpAddr;
use std::ops::Range;

use pqwg_core::{Counters, Fingerprint, PresharedKey, PrivateKey, Suite};

use super::Runtime;
use super::events::reason_for;
use crate::config::{Config, Peer};
use crate::control::{Logged, Metadata, endpoint_text};
use crate::datapath::SocketDrops;
use crate::sys::clock;
use crate::{KeyStatus, PeerStatus, Reason, Status};

/// A listing holds this many peers at a time, so that its memory does not grow with the tunnel.
const PAGE: usize = 1024;

/// The start of a listing.
pub(crate) struct Overview {
    /// Without its peers.
    pub status: Status,
    pub classical_peers: usize,
    pub classical_key: Option<PrivateKey>,
    pub counters: Counters,
    /// What the system dropped because we did not read it in time.
    pub link_drops: u64,
    pub socket_drops: SocketDrops,
    pub page: Page,
}

pub(crate) struct Page {
    pub peers: Vec<(PeerStatus, Option<PresharedKey>)>,
    /// What to ask [`Runtime::page`] for next. Peers that arrive during a listing are not in it.
    pub rest: Option<Range<u64>>,
}

impl Runtime {
    /// All of the tunnel at one moment.
    pub fn status(&self) -> Status {
        let peers = self.control.peers_from(0).filter_map(|(peer, it)| self.describe(peer, it));
        let mtu = self.options.privileged.link_state().map(|link| link.mtu);
        Status { peers: peers.collect(), ..self.interface_status(mtu) }
    }

    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.interface = self.control.interface().clone();
        config.interface.private_keys = self.control.private_keys();
        config.peers = self.control.peers().cloned().collect();
        config
    }

    pub fn peer_status(&self, peer: Fingerprint) -> Option<PeerStatus> {
        self.describe(self.control.peer(peer)?, self.control.metadata(peer)?)
    }

    pub fn peer_for(&self, address: IpAddr) -> Option<Fingerprint> {
        self.device.peer_for(address)
    }

    pub fn overview(&self) -> Overview {
        let link = self.options.privileged.link_state();
        let is_classical = |suite| suite == Suite::WireGuard;
        Overview {
            status: self.interface_status(link.map(|link| link.mtu)),
            classical_peers: self.control.peers().filter(|it| is_classical(it.suite())).count(),
            classical_key: self.control.classical_key(),
            counters: self.device.counters(),
            link_drops: link.map_or(0, |link| link.drops),
            socket_drops: self.datapath.socket_drops(),
            page: self.page(self.control.serials()),
        }
    }

    pub fn page(&self, serials: Range<u64>) -> Page {
        let listed = self.control.peers_from(serials.start);
        let mut listed = listed.take_while(|(_, metadata)| serials.contains(&metadata.serial));
        let peers = listed.by_ref().take(PAGE).filter_map(|(peer, metadata)| {
            Some((self.describe(peer, metadata)?, peer.preshared_key.clone()))
        });
        let peers = peers.collect();
        Page { peers, rest: listed.next().map(|(_, next)| next.serial..serials.end) }
    }

    fn interface_status(&self, link_mtu: Option<u16>) -> Status {
        let identity = |key: &PrivateKey| KeyStatus {
            suite: key.suite(),
            fingerprint: key.public_key().fingerprint(),
        };
        Status {
            name: self.options.name.clone(),
            config_file: self.options.config_file.clone(),
            listen_port: self.handle.port(),
            fwmark: Some(self.fwmark).filter(|&mark| mark != 0),
            mtu: link_mtu.unwrap_or(self.mtu),
            under_load: self.device.is_under_load(clock::now()),
            isolation: self.options.isolation.clone(),
            keys: self.device.private_keys().iter().map(identity).collect(),
            old_keys: self.control.interface().old_private_keys.iter().map(identity).collect(),
            peers: Vec::new(),
            kill_switch: None,
            recent_drops: self.drops.list(clock::monotonic()),
        }
    }

    fn describe(&self, peer: &Peer, metadata: &Metadata) -> Option<PeerStatus> {
        let now = clock::now();
        let state = self.device.peer(peer.key.fingerprint(), now)?;
        let is_looping = self.drops.is_looping(&state, now.monotonic);
        let reason = (self.control.refusal(peer).or(Reason::while_invited(peer, now.wall)))
            .or(is_looping.then_some(Reason::RoutingLoop))
            .or_else(|| reason(&state, peer, metadata));
        let config = state.config;
        let own_key = state.own_key_in_use.or(self.state_file.own_key(config.key.fingerprint()));
        let has_old_keys = !self.control.interface().old_private_keys.is_empty();
        Some(PeerStatus {
            name: peer.name.clone(),
            suite: peer.suite(),
            fingerprint: config.key.fingerprint(),
            has_preshared_key: config.preshared_key.is_some(),
            endpoint: config.endpoint,
            endpoint_name: endpoint_text(peer).map(ToString::to_string),
            transport: state.path.map(|path| path.protocol),
            path_mtu: state.path_mtu,
            packet_limit: state.packet_limit,
            round_trip: state.round_trip,
            allowed_ips: config.allowed_ips,
            persistent_keepalive: config.persistent_keepalive,
            connected: reason.is_none(),
            reason,
            last_handshake: state.last_handshake,
            rx_bytes: state.rx_bytes,
            tx_bytes: state.tx_bytes,
            last_heard: state.last_heard,
            expires: peer.expires,
            own_key: own_key.or(peer.own_key).filter(|_| has_old_keys),
            next_key: peer.next_key.as_ref().map(|key| key.fingerprint()),
            key_change: state.key_change,
            unconfirmed_call: state
                .unconfirmed_call
                .filter(|_| reason == Some(Reason::Unconfirmed))
                .map(|call| (call.source, call.time)),
        })
    }
}

/// Why a peer is not connected, if it is not.
fn reason(state: &pqwg_core::PeerStatus, peer: &Peer, metadata: &Metadata) -> Option<Reason> {
    match (state.failure.map(reason_for), state.config.endpoint) {
        _ if state.connected && !state.unresponsive => None,
        (None | Some(Reason::NoEndpoint | Reason::NoReply), _)
            if metadata.resolved.lacks_all(peer) =>
        {
            Some(Reason::NameNotResolved)
        }
        (None, None) => Some(Reason::NoEndpoint),
        (None | Some(Reason::NoEndpoint), Some(_)) => Some(Reason::Idle),
        // The last try looped. With no further try, nothing else would still say so.
        (Some(Reason::NoReply | Reason::Unconfirmed), _)
            if metadata.logged == Logged::Failing(Reason::RoutingLoop) =>
        {
            Some(Reason::RoutingLoop)
        }
        (failure, _) => failure,
    }
}
