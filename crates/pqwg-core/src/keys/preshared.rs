//! The optional secret that two peers share.

use std::{fmt, str::FromStr, sync::Arc};

use super::{KeyError, SecretText, text};
use crate::Suite;
use crate::crypto::{Secret, symmetric::equal};

/// A 32-byte secret that both peers mix into every handshake. It is wiped with its last clone.
#[derive(Clone)]
pub struct PresharedKey(Arc<Secret>);

impl PresharedKey {
    /// Makes a key of 32 bytes from a secure random source.
    pub fn from_bytes(bytes: [u8; 32]) -> PresharedKey {
        PresharedKey::from_ref(&Secret::new(bytes))
    }

    /// The same, without the copies that passing an array can leave on the stack.
    pub fn from_ref(bytes: &[u8; 32]) -> PresharedKey {
        let mut secret = Arc::<Secret>::default();
        Arc::make_mut(&mut secret).copy_from_slice(bytes);
        PresharedKey(secret)
    }

    /// The secret itself.
    pub fn expose_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The secret in base64, as `wg genpsk` prints it.
    pub fn expose_text(&self) -> SecretText {
        SecretText::new(Suite::WireGuard, &self.0)
    }
}

impl FromStr for PresharedKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<PresharedKey, KeyError> {
        text::decode_32(text::trim(text), PresharedKey::from_ref)
    }
}

impl PartialEq for PresharedKey {
    fn eq(&self, other: &PresharedKey) -> bool {
        equal(self.expose_bytes(), other.expose_bytes())
    }
}

impl Eq for PresharedKey {}

impl fmt::Debug for PresharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PresharedKey(..)")
    }
}
