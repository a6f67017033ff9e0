//! What happens to peers as the tunnel runs: the core's events, and the answers to lookups.

use std::mem;
use std::net::SocketAddr;

use pqwg_core::{DropCause, Fingerprint, PeerStatus};

use super::events::reason_for;
use super::{Event, Runtime, address_of};
use crate::config::Endpoint;
use crate::control::{EndpointState, Logged, endpoint_address, endpoint_name};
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
                tracing::debug!(peer = self.log_name(peer), %endpoint, "the peer has moved");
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
        let Some(metadata) = self.control.metadata_mut(peer) else { return };
        let before = mem::replace(&mut metadata.endpoint_state, EndpointState::Confirmed);
        if mem::replace(&mut metadata.logged, Logged::Connected) == Logged::Connected {
            tracing::debug!(peer = self.log_name(peer), "rekeyed");
        } else {
            let endpoint = address_of(&self.device, peer).map(tracing::field::display);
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
        let Some(metadata) = self.control.metadata_mut(peer) else { return reason };
        let is_silence = matches!(reason, Reason::NoEndpoint | Reason::NoReply);
        if is_silence && metadata.unresolved {
            reason = Reason::NameNotResolved;
        }
        let is_restored = metadata.endpoint_state == EndpointState::Restored;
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

        let Some(settings) = self.control.peer(peer).filter(|_| is_silence) else { return reason };
        if let Some(name) = endpoint_name(settings) {
            self.dns.look_up(peer, name);
        }
        // It is no longer where the last run saw it.
        if let Some(configured) = endpoint_address(settings).filter(|_| is_restored) {
            self.drive(|device, now, out| device.set_endpoint(peer, configured, now, out));
        }
        reason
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
        let has_name = self.control.peer(peer).and_then(endpoint_name) == Some(name);
        let Some(metadata) = self.control.metadata_mut(peer).filter(|_| has_name) else { return };
        if found.is_empty() {
            if metadata.unresolved {
                self.dns.look_up(peer, name);
            }
            return;
        }
        let is_first = mem::take(&mut metadata.unresolved);
        let Some(status) = self.device.peer(peer, clock::now()) else { return };

        let (current, is_failing) = (status.config.endpoint, status.failure.is_some());
        let next = choose(found, current, is_failing && !is_first);
        let Some(address) = next.filter(|_| (is_first || is_failing) && next != current) else {
            return;
        };
        if current.is_some_and(|current| found.contains(&current)) {
            tracing::debug!(peer = self.log_name(peer), %address, "trying another address");
        } else {
            tracing::info!(peer = self.log_name(peer), %address, "resolved {name}");
        }
        self.host_routes.is_wanted = true;
        self.drive(|device, now, out| device.set_endpoint(peer, address, now, out));
    }

    /// What the log calls `peer`.
    pub(super) fn log_name(&self, peer: Fingerprint) -> String {
        let name = self.control.peer(peer).and_then(|peer| peer.name.clone());
        name.unwrap_or_else(|| peer.to_string())
    }
}

/// A name's addresses take turns while handshakes fail, so one dead family doesn't hide the other.
fn choose(found: &[SocketAddr], current: Option<SocketAddr>, move_on: bool) -> Option<SocketAddr> {
    let position = found.iter().position(|&address| Some(address) == current);
    let next = position.map_or(0, |position| position + usize::from(move_on));
    found.get(next).or(found.first()).copied()
}

#[test]
fn addresses_take_turns_only_while_handshakes_fail() {
    let [a, b, gone] = [1, 2, 3].map(|last| SocketAddr::from(([192, 0, 2, last], 1)));
    assert_eq!(choose(&[a, b], None, false), Some(a));
    assert_eq!(choose(&[a, b], Some(gone), true), Some(a));
    assert_eq!(choose(&[a, b], Some(b), false), Some(b));
    assert_eq!(choose(&[a, b], Some(a), true), Some(b));
    assert_eq!(choose(&[a, b], Some(b), true), Some(a));
}
