//! What happens to peers as the tunnel runs: the core's events, and the answers to lookups.

use std::mem;
use std::net::SocketAddr;

use pqwg_core::{Change, DropCause, Fingerprint, Path, PeerStatus};

use super::events::reason_for;
use super::{Event, Runtime};
use crate::config::Endpoint;
use crate::control::{EndpointState, Logged, endpoint_names};
use crate::status::{Cause, Dropped};
use crate::sys::clock;
use crate::{Error, Reason};

impl Runtime {
    pub(super) fn on_event(&mut self, event: &pqwg_core::Event) {
        use pqwg_core::Event as Core;
        let event = match *event {
            Core::Connected { peer, .. } => {
                self.on_connected(peer);
                Event::Connected { peer }
            }
            Core::EndpointChanged { peer, endpoint, .. } => {
                self.log_move(peer);
                self.follow_tcp_path(peer);
                self.on_moved();
                Event::EndpointChanged { peer, endpoint }
            }
            Core::HandshakeFailed { peer, reason, .. } => {
                Event::HandshakeFailed { peer, reason: self.on_failure(peer, reason_for(reason)) }
            }
            Core::GaveUp { peer, .. } => {
                tracing::debug!(peer = self.log_name(peer), "stopped calling");
                self.settle_connects(peer, || Err(Error::Unreachable(peer)));
                // Otherwise every restart would call an address that was given up long ago.
                if let Some(metadata) = self.control.metadata_mut(peer)
                    && metadata.endpoint_state == EndpointState::Restored
                {
                    metadata.endpoint_state = EndpointState::Unconfirmed;
                }
                Event::GaveUp { peer }
            }
            Core::Expired { peer, .. } => {
                tracing::debug!(peer = self.log_name(peer), "erased the idle session");
                if let Some(metadata) = self.control.metadata_mut(peer) {
                    metadata.logged = Logged::Nothing;
                }
                Event::Expired { peer }
            }
            Core::HandshakeRefused { cause, source, suite, caller, .. } => {
                let handshake = Dropped::Handshake { source, suite };
                return self.on_drop(Cause::Core(cause), caller, handshake);
            }
            // It only came ahead of its peer.
            Core::PacketDropped { cause: DropCause::NoRoute, destination, .. }
                if self.datapath.are_peers_pending()
                    || self.device.peer_for(destination).is_some() =>
            {
                return;
            }
            Core::PacketDropped { cause, peer, source, destination, .. } => {
                let packet = Dropped::Packet { source, destination };
                return self.on_drop(Cause::Core(cause), peer, packet);
            }
            Core::FailbackFailed { peer, .. } => return self.on_failed_trial(peer),
            Core::PacketLimitChanged { peer, .. } => return self.log_packet_limit(peer),
            Core::KeyUpdateWaiting { .. } => return self.key_writes.throttle.is_wanted = true,
            Core::KeyChangeRefused { peer, how, .. } => return self.log_refusal(peer, how),
            _ => return,
        };
        self.state_file.check_timestamp(&self.device);
        let _ = self.subscribers.send(event);
    }

    fn on_connected(&mut self, peer: Fingerprint) {
        self.settle_connects(peer, || Ok(()));
        self.note_keys_in_use(peer);
        self.follow_tcp_path(peer);
        self.tcp.note_connected(peer);
        self.trust_source_port(peer);
        let Some(metadata) = self.control.metadata_mut(peer) else { return };
        let before = mem::replace(&mut metadata.endpoint_state, EndpointState::Confirmed);
        if mem::replace(&mut metadata.logged, Logged::Connected) == Logged::Connected {
            tracing::debug!(peer = self.log_name(peer), "rekeyed");
        } else {
            let endpoint = self.path_to(peer).map(tracing::field::display);
            tracing::info!(peer = self.log_name(peer), endpoint, "connected");
        }
        if before != EndpointState::Confirmed {
            self.on_moved();
        }
    }

    fn on_moved(&mut self) {
        self.host_routes.is_wanted = true;
        self.state_file.write_soon();
    }

    /// Returns the reason as the application should see it.
    fn on_failure(&mut self, peer: Fingerprint, mut reason: Reason) -> Reason {
        let has_called = reason == Reason::NoReply;
        let is_silence = has_called || reason == Reason::NoEndpoint;
        if is_silence && self.control.is_unresolved(peer) {
            reason = Reason::NameNotResolved;
        }
        let now = clock::now();
        if let Some(state) = self.device.peer(peer, now) {
            let is_loop = match reason {
                Reason::NoEndpoint | Reason::NoReply => {
                    self.drops.is_looping(&state, now.monotonic)
                }
                Reason::Unconfirmed => self.drops.has_looped(&state, now.monotonic),
                _ => false,
            };
            if is_loop {
                reason = Reason::RoutingLoop;
            }
            self.log_failure(peer, &state, reason);
        }

        if is_silence {
            self.on_silence(peer, has_called);
        }
        reason
    }

    fn on_failed_trial(&mut self, peer: Fingerprint) {
        if let Some(path) = self.path_to(peer)
            && self.control.has_outlived_its_endpoint(peer, path)
        {
            tracing::warn!(
                peer = self.log_name(peer),
                "the new Endpoint does not answer, so traffic stays on {path} for now"
            );
        }
        self.on_silence(peer, true);
    }

    /// Either end of the way may have changed.
    fn on_silence(&mut self, peer: Fingerprint, has_called: bool) {
        for name in self.control.peer(peer).into_iter().flat_map(endpoint_names) {
            self.dns.look_up(peer, name);
        }
        if has_called {
            self.doubt_source_port(peer);
        }
    }

    fn path_to(&self, peer: Fingerprint) -> Option<Path> {
        self.device.peer(peer, clock::now())?.path
    }

    /// Clients roam all the time, but a move within a list is news.
    fn log_move(&self, peer: Fingerprint) {
        let Some(status) = self.device.peer(peer, clock::now()) else { return };
        let endpoint = status.path.map(tracing::field::display);
        if status.config.endpoints.len() > 1 {
            tracing::info!(peer = self.log_name(peer), endpoint, "switched to another endpoint");
        } else {
            tracing::debug!(peer = self.log_name(peer), endpoint, "the peer has moved");
        }
    }

    fn log_packet_limit(&self, peer: Fingerprint) {
        let Some(status) = self.device.peer(peer, clock::now()) else { return };
        let peer = self.log_name(peer);
        match status.path_mtu.zip(status.packet_limit) {
            Some((mtu, limit)) => {
                tracing::info!(
                    peer,
                    "the path's MTU is {mtu}, so packets are made to fit {limit} bytes"
                );
            }
            None => tracing::info!(peer, "the path carries full-sized packets again"),
        }
    }

    fn log_failure(&mut self, peer: Fingerprint, state: &PeerStatus, mut reason: Reason) {
        // Silence is also the symptom of failures that say more.
        if let (Reason::NoReply | Reason::Unconfirmed, Some(known)) = (reason, state.failure) {
            reason = reason_for(known);
        }
        let Some(metadata) = self.control.metadata_mut(peer) else { return };
        let before = mem::replace(&mut metadata.logged, Logged::Failing(reason));
        let why = || reason.explain(state.config.key.suite());
        let call = state.unconfirmed_call.filter(|_| reason == Reason::Unconfirmed);
        let source = call.map(|call| tracing::field::display(call.source));
        // A hub's clients have no endpoint until they call, and a lookup that fails says so itself.
        let is_news = !matches!(reason, Reason::NoEndpoint | Reason::NameNotResolved);
        if before == Logged::Failing(reason) || !is_news {
            tracing::debug!(peer = self.log_name(peer), source, "the handshake failed: {}", why());
        } else {
            tracing::warn!(peer = self.log_name(peer), source, "the handshake failed: {}", why());
        }
    }

    /// Acts on a lookup for `peer`, which may have connected or been changed meanwhile.
    pub(super) fn on_resolved(&mut self, peer: Fingerprint, name: &Endpoint, found: &[SocketAddr]) {
        let has_name = |settings| endpoint_names(settings).any(|it| it == name);
        let has_name = self.control.peer(peer).is_some_and(has_name);
        let Some(metadata) = self.control.metadata_mut(peer).filter(|_| has_name) else { return };
        let Some(address) = found.first() else {
            if metadata.resolved.get(name).is_empty() {
                self.dns.look_up(peer, name);
            }
            return;
        };
        if metadata.resolved.set(name, found) {
            tracing::info!(peer = self.log_name(peer), %address, "resolved {name}");
            self.host_routes.is_wanted = true;
            self.change_core(Change::new().set_peer(self.control.peer_config(peer)));
        }
    }

    /// What the log calls `peer`.
    pub(super) fn log_name(&self, peer: Fingerprint) -> String {
        let name = self.control.peer(peer).and_then(|peer| peer.name.clone());
        name.unwrap_or_else(|| peer.to_string())
    }
}
