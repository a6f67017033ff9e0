//! Classic McEliece 460896 with seeded keys and explicit coins.

mod encapsulate;
mod keccak;

use pq_mceliece::{Algorithm, Ciphertext, PreparedDecapsulationKey};
use zeroize::Zeroize;

/// Bytes in a public key.
pub const PUBLIC_KEY_LEN: usize = 524_160;
/// Bytes in a ciphertext.
pub const CIPHERTEXT_LEN: usize = 156;

/// The code's length.
const N: usize = 4608;
/// The number of errors.
const T: usize = 96;

/// Derives a key pair from a seed.
#[must_use]
pub fn keygen(seed: &[u8; 32]) -> (Vec<u8>, SecretKey) {
    let (public, secret) = Algorithm::McEliece460896
        .generate_keypair_from_seed(seed)
        .expect("the seed has 32 bytes");
    (public.value().to_vec(), SecretKey(secret.prepare()))
}

/// A public key, rearranged for encapsulation.
pub struct PublicKey(encapsulate::Matrix);

impl PublicKey {
    /// Reads the standard encoding, or returns `None` if the length is wrong.
    #[must_use]
    pub fn from_bytes(bytes: &[u8]) -> Option<PublicKey> {
        encapsulate::Matrix::new(bytes).map(PublicKey)
    }

    /// Derives a ciphertext and its shared key from fresh coins.
    #[must_use]
    pub fn encapsulate(&self, coins: &[u8; 32]) -> ([u8; CIPHERTEXT_LEN], SharedKey) {
        let mut key = SharedKey(Box::default());
        (encapsulate::encapsulate(&self.0, coins, &mut key.0), key)
    }
}

/// A secret key. It is wiped on drop.
pub struct SecretKey(PreparedDecapsulationKey);

impl SecretKey {
    /// Recovers the shared key. An invalid ciphertext gives a pseudorandom one.
    #[must_use]
    pub fn decapsulate(&self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        let secret = Ciphertext::from_bytes(Algorithm::McEliece460896, ciphertext)
            .and_then(|ciphertext| self.0.decapsulate(&ciphertext))
            .expect("the length is right, and these ciphertexts have no padding");
        let mut key = SharedKey(Box::default());
        key.0.copy_from_slice(secret.value());
        key
    }
}

/// The key that both sides end with. It is wiped on drop.
pub struct SharedKey(Box<[u8; 32]>);

impl SharedKey {
    /// The secret bytes.
    #[must_use]
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl Drop for SharedKey {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}
