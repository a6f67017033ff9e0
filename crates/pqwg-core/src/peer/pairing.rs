//! One of our keys with one of a peer's, and what handshakes between those two share.

use std::sync::Arc;

use crate::crypto::{Secret, kem::Encapsulation};
use crate::keyring::LocalKey;
use crate::peer_keys::PairName;
use crate::spare::Spare;
use crate::time::Timestamp;
use crate::wire::Sid;
use crate::{PeerKey, Suite};

/// Numbers a peer's pairings. One that comes back after it was dropped gets a new number.
pub type PairingId = u32;

pub struct Pairing {
    pub id: PairingId,
    pub local: Arc<LocalKey>,
    pub remote: PeerKey,
    pub static_dh: Option<Secret>,
    /// The next handshake's static encapsulation, made ahead of time.
    pub spare: Option<Spare<Encapsulation>>,
    /// Of the last confirmed InitHello; in `wireguard`, of the last valid one. Each pairing has its
    /// own, so that a stolen old key cannot lock out a new one.
    pub last_timestamp: Timestamp,
    /// In `wireguard`, the one answered InitHello that may still be confirmed.
    pub answered: Option<Sid>,
}

impl Pairing {
    pub fn name(&self) -> PairName {
        PairName { own: self.local.fingerprint(), theirs: self.remote.fingerprint() }
    }

    pub fn suite(&self) -> Suite {
        self.remote.suite()
    }
}
