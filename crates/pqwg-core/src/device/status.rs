//! Reading a device's state.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Device, Tables};
use crate::peer::Peer;
use crate::{
    Counters, Failure, Fingerprint, KeyChange, Now, Path, PeerConfig, PrivateKey, Protocol,
};

/// One peer at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Its settings, with the endpoint and the prefixes that it has now.
    pub config: PeerConfig,
    /// Whether there is a confirmed session that has not expired. An idle peer has none.
    pub connected: bool,
    /// When a handshake was last confirmed.
    pub last_handshake: Option<SystemTime>,
    /// The UDP payload received from it, counted as WireGuard does: handshakes are included.
    pub rx_bytes: u64,
    /// The UDP payload sent to it.
    pub tx_bytes: u64,
    /// Why handshakes have failed since it was last heard from.
    pub failure: Option<Failure>,
    /// Whether handshakes show that, though `connected`, the two sides no longer reach each other.
    /// `failure` then says how. Packets still use the session.
    pub unresponsive: bool,
    /// When something last came that only the peer could have sent.
    pub last_heard: Option<SystemTime>,
    /// The latest InitHello that we answered, until a handshake is confirmed.
    pub unconfirmed_call: Option<Call>,
    /// The key of ours that the last confirmed session had.
    pub own_key_in_use: Option<Fingerprint>,
    /// How a change of keys stands, if one is wanted or was refused.
    pub key_change: Option<KeyChange>,
    /// The way by which we send to it.
    pub path: Option<Path>,
    /// The time that its answers to probes take, smoothed.
    pub round_trip: Option<Duration>,
    /// The longest UDP datagram that probes have got through to it, with its IP header. No more is
    /// tried than the tunnel's MTU needs.
    pub path_mtu: Option<usize>,
    /// The longest IP packet that fits into that, if it is less than the tunnel's MTU.
    pub packet_limit: Option<usize>,
}

/// An InitHello in a peer's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// Where it came from.
    pub source: SocketAddr,
    /// When it came.
    pub time: SystemTime,
}

impl Device {
    /// Our keys, in the order of their suites, without the old ones.
    pub fn private_keys(&self) -> Vec<PrivateKey> {
        self.tables.read().keyring.current.iter().flatten().cloned().collect()
    }

    /// One peer, if it is configured.
    pub fn peer(&self, peer: Fingerprint, now: Now) -> Option<PeerStatus> {
        let tables = self.tables.read();
        tables.status(tables.peers.get(&peer)?, now)
    }

    /// The peer to which a packet for `destination` would go.
    pub fn peer_for(&self, destination: IpAddr) -> Option<Fingerprint> {
        self.tables.read().routes.lookup(destination).map(|peer| peer.state.lock().fingerprint())
    }

    /// All peers, in the order in which they were added.
    pub fn peers(&self, now: Now) -> Vec<PeerStatus> {
        let tables = self.tables.read();
        let mut peers: Vec<_> = tables.peers.values().collect();
        peers.sort_by_key(|peer| peer.serial);
        peers.into_iter().filter_map(|peer| tables.status(peer, now)).collect()
    }

    /// Whether any packets wait for a handshake. They are lost if the device is dropped.
    pub fn has_held_packets(&self) -> bool {
        self.held.is_used()
    }

    /// Drops by cause, and handshakes by suite and outcome.
    pub fn counters(&self) -> Counters {
        self.counters.read()
    }

    /// Whether so many handshakes wait that new callers are asked for a cookie first.
    pub fn is_under_load(&self, now: Now) -> bool {
        self.admission.lock().is_under_load(now.monotonic)
    }
}

impl Tables {
    fn status(&self, peer: &Arc<Peer>, now: Now) -> Option<PeerStatus> {
        let state = peer.state.lock();
        let keys = state.keys.as_ref()?;
        let current = || Some(keys.current(&state.keyring.public)?.0.fingerprint());
        let confirmed = state.confirmed.as_ref().map(|pair| pair.own);
        let own_key = confirmed.filter(|&own| state.keyring.get(own).is_some()).or_else(current);
        let config = PeerConfig {
            key: keys.key.clone(),
            own_key: keys.own_key,
            next_key: keys.next_key.clone(),
            next_own_key: keys.next_own_key,
            has_fixed_endpoint: state.has_fixed_endpoint,
            invitation: state.invitation().cloned().map(Box::new),
            preshared_key: state.preshared_key.clone(),
            endpoint: state.path.map(|path| path.remote),
            allowed_ips: state
                .allowed_ips
                .iter()
                .copied()
                .filter(|&prefix| self.is_routed_to(prefix, peer))
                .collect(),
            persistent_keepalive: state.persistent_keepalive,
            disabled: state.disabled,
            endpoints: state.endpoints.0.clone(),
            probing: state.probing,
        };
        let watch = state.watch.as_deref();
        let udp = state.path.filter(|path| path.protocol == Protocol::Udp);
        let headers = udp.map(|path| if path.remote.is_ipv4() { 20 + 8 } else { 40 + 8 });
        let connected = state.is_connected(now.monotonic);
        let calls_in_vain = state.unconfirmed.as_ref().is_some_and(|calls| {
            // Calls that have stopped, from a peer that goes on talking, were not that peer's.
            let is_over =
                calls.have_stopped(now.monotonic) && state.last_heard > Some(calls.latest().time);
            // A hub that we have left goes on calling.
            let caller = calls.latest().source;
            let is_listed = state.endpoints.paths().any(|path| path.remote == caller);
            let is_another_hub = connected
                && state.endpoints.is_list()
                && state.path.is_some_and(|Path { remote, .. }| {
                    remote.ip() != caller.ip() || remote != caller && is_listed
                });
            calls.are_failing() && !is_over && !is_another_hub
        });
        let failure = match state.failure {
            _ if state.is_closed => None,
            _ if state.pairings.is_empty() => Some(Failure::NoPrivateKey),
            None | Some(Failure::NoReply | Failure::NoEndpoint) if calls_in_vain => {
                Some(Failure::Unconfirmed)
            }
            failure => failure,
        };
        Some(PeerStatus {
            config,
            connected,
            last_handshake: state.last_handshake,
            rx_bytes: state.rx_bytes,
            tx_bytes: state.tx_bytes,
            failure,
            unresponsive: connected && (state.is_silent || calls_in_vain),
            last_heard: state.last_heard,
            unconfirmed_call: state.unconfirmed.as_ref().map(|calls| calls.latest()),
            own_key_in_use: own_key.filter(|_| state.last_handshake.is_some()),
            key_change: state.key_change(now),
            path: state.path,
            // An address that is set by hand borrows the last one's, until it answers.
            round_trip: watch.and_then(|watch| watch.round_trip.filter(|_| watch.speaks_probes())),
            path_mtu: watch.and_then(|watch| Some(watch.mtu.limit?.datagram + headers?)),
            packet_limit: watch.and_then(|watch| watch.packet_limit()),
        })
    }
}
