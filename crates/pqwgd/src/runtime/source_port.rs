//! Replaces a source port that gets no answer. A NAT or a firewall can get stuck on one flow, and
//! behind ECMP another port reaches another hub.
//!
//! The port that last worked still receives until the new one has, since a hub that restarts calls it.

use std::time::Duration;

use pqwg_core::{Failure, Fingerprint, Probing, Protocol};

use super::Runtime;
use crate::config::Peer;
use crate::control::probing;
use crate::datapath::Transports;
use crate::sys::clock;

/// The least time between replacements. It doubles while none helps.
const PAUSE: Duration = Duration::from_secs(4);
const MAX_DOUBLINGS: u32 = 6;

#[derive(Default)]
pub(super) struct SourcePort {
    /// Since UDP last worked.
    replacements: u32,
    not_before: Duration,
}

impl Runtime {
    /// A round of handshakes with `peer` has gone unanswered.
    pub(super) fn doubt_source_port(&mut self, peer: Fingerprint) {
        let now = clock::monotonic();
        if now < self.source_port.not_before || self.handle.is_port_known() {
            return;
        }
        self.source_port.not_before =
            now + PAUSE * (1 << self.source_port.replacements.min(MAX_DOUBLINGS));
        let may_dial_udp = |peer: &Peer| {
            let mut items = peer.endpoint.iter().flat_map(|endpoint| endpoint.items());
            items.any(|(protocol, _)| protocol == Protocol::Udp)
        };
        if !self.control.peer(peer).is_some_and(may_dial_udp)
            || self.control.peers().any(|peer| self.needs_port(peer))
        {
            return;
        }
        let sockets = match self.options.privileged.replace_source_port() {
            Ok(Some(sockets)) => sockets,
            Ok(None) => return,
            Err(error) => return tracing::warn!("cannot try another source port: {error}"),
        };
        tracing::debug!(
            "no answer comes to UDP port {}; trying {}",
            self.handle.port(),
            sockets.port()
        );
        self.handle.set_port(sockets.port());
        self.datapath.edit_transports(|transports| transports.move_source_port(sockets));
        self.source_port.replacements += 1;
        // Later ones wait for the next retry, or the retries would never slow down or end.
        if self.source_port.replacements == 1 && !self.is_reached_by(peer, Protocol::Tcp) {
            self.drive(|device, now, out| device.connect(peer, now, out));
        }
    }

    /// A handshake with `peer` has succeeded.
    pub(super) fn trust_source_port(&mut self, peer: Fingerprint) {
        if self.source_port.replacements > 0 && self.is_reached_by(peer, Protocol::Udp) {
            self.source_port = SourcePort::default();
            self.datapath.edit_transports(Transports::close_former_udp);
        }
    }

    /// One that can only call us, or that is stock WireGuard for all we know, or that answers.
    fn needs_port(&self, peer: &Peer) -> bool {
        peer.endpoint.is_none()
            || probing(peer) != Probing::On
            || self.is_reached_by(peer.key.fingerprint(), Protocol::Udp)
    }

    fn is_reached_by(&self, peer: Fingerprint, protocol: Protocol) -> bool {
        self.device.peer(peer, clock::now()).is_some_and(|status| {
            let has_it = status.path.is_some_and(|path| path.protocol == protocol);
            has_it && status.connected && status.failure != Some(Failure::NoReply)
        })
    }
}
