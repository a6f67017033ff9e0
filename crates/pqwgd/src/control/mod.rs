//! The one owner of a tunnel's configuration. It does no I/O and takes no lock.
//!
//! Two layers make up what runs. The *configured* layer is the owner's: the file, or typed values.
//! The *overlay* holds what `wg` has changed since. The host sees only the first.
//!
//! Every change is a [`Request`]. [`Control::plan`] validates it and touches nothing. The caller
//! then does what can fail, and [`Control::commit`], which cannot, tells it what to give the core.

mod commit;
mod endpoints;
mod expiry;
mod keys;
mod metadata;
mod peers;
mod plan;
mod summary;
mod table;
pub mod wg;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::Range;
use std::time::SystemTime;

use pqwg_core::{Fingerprint, Path, Prefix, PrivateKey, Protocol, Suite};

pub(crate) use endpoints::{endpoint_address, endpoint_names, endpoint_text, probing};
pub(crate) use metadata::{EndpointState, Logged, Metadata};
pub use peers::PeerChanges;
pub(crate) use plan::{HostChange, Plan, Request};
use table::PeerTable;

use crate::config::{Interface, Peer};
use crate::state::{LastEndpoint, Promotions};

#[derive(Default)]
pub(crate) struct Control {
    interface: Interface,
    configured: PeerTable,
    /// Peers that `wg` added or changed. Each hides its namesake in `configured`.
    overlay: PeerTable,
    /// The classical key that `wg` set, or cleared, in place of the configured one.
    overlay_key: Option<Option<PrivateKey>>,

    /// One for each peer that runs. A configured peer without one was removed by `wg`.
    metadata: HashMap<Fingerprint, Metadata>,
    /// The peers that run, by their serial numbers.
    order: BTreeMap<u64, Fingerprint>,
    last_serial: u64,
    /// The running peers that have an `Expires`, and the time by which that was last judged.
    expiries: BTreeSet<(SystemTime, Fingerprint)>,
    now: Option<SystemTime>,

    /// Post-quantum peers that the owner removed, lest `wg` name one and get a classical peer.
    /// `None` if there is no control socket.
    former: Option<HashSet<Fingerprint>>,
    /// From the state file, until the first peers arrive.
    restored: HashMap<Fingerprint, LastEndpoint>,
    /// The configured layer has these applied, though its owner's file does not show them.
    promotions: Promotions,
}

impl Control {
    pub fn new(
        has_socket: bool,
        restored: HashMap<Fingerprint, LastEndpoint>,
        promotions: Promotions,
    ) -> Control {
        Control {
            former: has_socket.then(HashSet::new),
            restored,
            promotions,
            ..Control::default()
        }
    }

    /// The interface as its owner configured it.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The private keys in use.
    pub fn private_keys(&self) -> Vec<PrivateKey> {
        keys_in_use(&self.interface, &self.overlay_key).private_keys
    }

    pub fn promotions(&self) -> &Promotions {
        &self.promotions
    }

    pub fn classical_key(&self) -> Option<PrivateKey> {
        self.private_keys().into_iter().find(|key| key.suite() == Suite::WireGuard)
    }

    /// A running peer's settings. The core has the address in use, which differs once it roams.
    pub fn peer(&self, peer: Fingerprint) -> Option<&Peer> {
        self.metadata.get(&peer)?;
        self.overlay.get(peer).or_else(|| self.configured.get(peer))
    }

    /// The running peers in the order in which they were added, from the serial number `first` on.
    pub fn peers_from(&self, first: u64) -> impl Iterator<Item = (&Peer, &Metadata)> {
        self.order
            .range(first..)
            .filter_map(|(_, &peer)| self.peer(peer).zip(self.metadata.get(&peer)))
    }

    /// The serial numbers that have been given out.
    pub fn serials(&self) -> Range<u64> {
        0..self.last_serial + 1
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers_from(0).map(|(peer, _)| peer)
    }

    pub fn metadata(&self, peer: Fingerprint) -> Option<&Metadata> {
        self.metadata.get(&peer)
    }

    pub fn metadata_mut(&mut self, peer: Fingerprint) -> Option<&mut Metadata> {
        self.metadata.get_mut(&peer)
    }

    /// What the state file should list. `in_use` gives a peer's present path.
    pub fn last_endpoints(
        &self,
        mut in_use: impl FnMut(Fingerprint) -> Option<Path>,
    ) -> HashMap<Fingerprint, LastEndpoint> {
        let mut endpoints = self.restored.clone();
        for (&peer, metadata) in &self.metadata {
            if metadata.endpoint_state != EndpointState::Unconfirmed
                && let Some(path) = in_use(peer)
                && let Some(settings) = self.peer(peer)
                // A connection that we accepted can't be called back.
                && (path.protocol == Protocol::Udp || path.local.is_none())
            {
                let is_scoped =
                    |it: &IpAddr| matches!(it, IpAddr::V6(it) if it.is_unicast_link_local());
                let local = path.local.filter(|it| settings.endpoint.is_none() && !is_scoped(it));
                let configured = endpoint_address(settings);
                endpoints.insert(peer, LastEndpoint { address: path.remote, configured, local });
            }
        }
        endpoints
    }

    /// The running peer that has `prefix`.
    fn owner(&self, prefix: Prefix) -> Option<Fingerprint> {
        let is_visible = |peer: &Fingerprint| {
            self.metadata.contains_key(peer) && self.overlay.get(*peer).is_none()
        };
        self.overlay.owner(prefix).or_else(|| self.configured.owner(prefix).filter(is_visible))
    }
}

/// An interface with nothing but its keys. `wg` knows only the classical one.
fn keys_in_use(interface: &Interface, overlay: &Option<Option<PrivateKey>>) -> Interface {
    let mut private_keys = interface.private_keys.clone();
    if let Some(classical) = overlay {
        private_keys.retain(|key| key.suite() != Suite::WireGuard);
        private_keys.extend(classical.clone());
    }
    let old_private_keys = interface.old_private_keys.clone();
    Interface { private_keys, old_private_keys, ..Interface::default() }
}
