//! What the handshake consumes: long-term keys, and values that are used once.
//!
//! The one-use values depend on no message, so they can be made ahead of time.

use zeroize::Zeroizing;

use super::Purpose;
use crate::cookie::CookieKey;
use crate::crypto::kem::{Encapsulation, EphemeralSecret, StaticPublic};
use crate::crypto::symmetric::kdf1;
use crate::crypto::{Secret, x25519};
use crate::keys::{Id, Identity};
use crate::{PresharedKey, PublicKey, Suite, wire};

/// A peer's public key, ready for use.
pub struct Remote {
    pub id: Id,
    /// These two guard the datagrams that are sent to the peer, and its cookie replies.
    pub mac1_key: [u8; 32],
    pub cookie_key: CookieKey,
    pub x25519: Option<x25519::Public>,
    pub kem: Option<StaticPublic>,
}

impl Remote {
    pub fn new(key: &PublicKey) -> Option<Remote> {
        let kem = match key.suite().row().to_responder {
            Some(kem) => Some(kem.prepare(key.kem_bytes())?),
            None => None,
        };
        let id = *key.id();
        let (mac1_key, cookie_key) = (wire::mac1_key(&id), CookieKey::new(&id));
        Some(Remote { id, mac1_key, cookie_key, x25519: key.x25519().copied(), kem })
    }

    /// `Encaps(the peer's KEM key, KDF1(σ, r))`, or `None` if the peer has no such key.
    pub fn encapsulate(&self, local: &Identity, r: &Secret) -> Option<Encapsulation> {
        Some(self.kem.as_ref()?.encapsulate(&kdf1(&local.sigma, &[&r[..]])))
    }
}

/// The long-term keys of the two sides, as one of them sees them.
pub struct Pair<'a> {
    pub purpose: Purpose,
    pub local: &'a Identity,
    pub remote: &'a Remote,
    /// `DH(S_i, S_r)`, which never changes and so is computed once.
    pub static_dh: Option<&'a Secret>,
    pub preshared_key: Option<&'a PresharedKey>,
}

impl Pair<'_> {
    pub fn suite(&self) -> Suite {
        self.local.public.suite()
    }
}

/// `link` in a PQ suite, else `psk`.
pub(super) fn link(suite: Suite, psk: Option<&PresharedKey>, id_i: &Id, id_r: &Id) -> Secret {
    let psk = psk.map_or(&[0; 32], PresharedKey::expose_bytes);
    if suite.is_post_quantum() { kdf1(psk, &[id_i, id_r]) } else { Secret::new(*psk) }
}

/// The initiator's `e_i` and `(epk, esk)`, whichever its suite has.
pub struct Ephemeral {
    pub(super) x25519: Option<x25519::KeyPair>,
    pub(super) kem: Option<(Vec<u8>, EphemeralSecret)>,
}

impl Ephemeral {
    pub fn new(suite: Suite, e_i: &Secret, keygen_coins: &Zeroizing<[u8; 64]>) -> Ephemeral {
        Ephemeral {
            x25519: suite.row().x25519.then(|| x25519::KeyPair::new(e_i)),
            kem: suite.row().ephemeral.map(|kem| kem.keygen(keygen_coins)),
        }
    }
}

#[cfg(test)]
impl Ephemeral {
    pub fn epk_mut(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.kem.as_mut()?.0)
    }
}

/// The responder's randomness, but for `r_r`.
pub struct ResponderCoins {
    pub e_r: Secret,
    pub encaps: Secret,
}
