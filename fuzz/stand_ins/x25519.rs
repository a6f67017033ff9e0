//! In place of the core's `crypto::x25519`: the shared secret is a hash of the two public keys.

use super::Secret;
use super::symmetric::hash;

pub const PUBLIC_LEN: usize = 32;

pub type Public = [u8; PUBLIC_LEN];

pub struct KeyPair {
    pub public: Public,
}

impl KeyPair {
    pub fn new(secret: &[u8; 32]) -> KeyPair {
        KeyPair { public: hash(&[secret]) }
    }

    /// Zero stands for the points of low order.
    pub fn agree(&self, public: &Public) -> Option<Secret> {
        let both = [*public.min(&self.public), *public.max(&self.public)];
        (*public != [0; 32]).then(|| hash(&[both.as_flattened()]).into())
    }
}
