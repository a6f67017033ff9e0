//! In place of the libraries behind the core's `crypto::kem`. Keys and ciphertexts have their real
//! lengths, and a shared secret is a hash of the two.

use super::symmetric::hash;

#[derive(Clone, Copy)]
pub struct Key([u8; 32]);

impl Key {
    fn generate(coins: &[u8], len: usize) -> (Vec<u8>, Key) {
        let public = padded(&hash(&[coins]), len);
        let key = Key::of(&public);
        (public, key)
    }

    /// Only the start of a large key counts.
    fn of(public: &[u8]) -> Key {
        Key(hash(&[&public[..public.len().min(2048)]]))
    }

    fn seal(&self, coins: &[u8; 32], len: usize) -> (Vec<u8>, Key) {
        let ciphertext = padded(coins, len);
        let shared = self.open(&ciphertext);
        (ciphertext, shared)
    }

    fn open(&self, ciphertext: &[u8]) -> Key {
        Key(hash(&[&self.0, &hash(&[ciphertext])]))
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

fn padded(bytes: &[u8; 32], len: usize) -> Vec<u8> {
    let mut padded = vec![0; len];
    padded[2..34].copy_from_slice(bytes);
    padded
}

pub mod pqwg_dagger {
    pub use ::pqwg_dagger::{CIPHERTEXT_LEN, PUBLIC_KEY_LEN};

    use super::Key;

    pub struct SecretKey(Key);

    pub fn keygen(coins: &[u8; 64]) -> (Vec<u8>, SecretKey) {
        let (public, key) = Key::generate(coins, PUBLIC_KEY_LEN);
        (public, SecretKey(key))
    }

    pub fn encapsulate(public: &[u8; PUBLIC_KEY_LEN], coins: &[u8; 32]) -> (Vec<u8>, Key) {
        Key::of(public).seal(coins, CIPHERTEXT_LEN)
    }

    impl SecretKey {
        pub fn decapsulate(self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> Key {
            self.0.open(ciphertext)
        }
    }
}

pub mod pqwg_mceliece {
    pub use ::pqwg_mceliece::{CIPHERTEXT_LEN, PUBLIC_KEY_LEN};

    pub use super::{Key as PublicKey, Key as SecretKey};

    pub fn keygen(seed: &[u8; 32]) -> (Vec<u8>, SecretKey) {
        SecretKey::generate(seed, PUBLIC_KEY_LEN)
    }

    impl PublicKey {
        pub fn from_bytes(public: &[u8]) -> Option<PublicKey> {
            (public.len() == PUBLIC_KEY_LEN).then(|| PublicKey::of(public))
        }

        pub fn encapsulate(&self, coins: &[u8; 32]) -> (Vec<u8>, SecretKey) {
            self.seal(coins, CIPHERTEXT_LEN)
        }

        pub fn decapsulate(&self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SecretKey {
            self.open(ciphertext)
        }
    }
}

pub mod mlkem {
    use super::Key;
    use crate::crypto::{Secret, kem::Encapsulation};

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum MlKem {
        K768,
        K1024,
    }

    pub struct PublicKey(MlKem, Key);
    pub struct SecretKey(MlKem, Key);

    impl MlKem {
        pub fn public_len(self) -> usize {
            [1184, 1568][self as usize]
        }

        pub fn ciphertext_len(self) -> usize {
            [1088, 1568][self as usize]
        }

        pub fn keygen(self, coins: &[u8; 64]) -> (Vec<u8>, SecretKey) {
            let (public, key) = Key::generate(coins, self.public_len());
            (public, SecretKey(self, key))
        }

        /// The first coefficient stands for all.
        pub fn is_valid(self, public: &[u8]) -> bool {
            public.len() == self.public_len() && public[1] & 15 < 14
        }

        pub fn public_key(self, bytes: &[u8]) -> Option<PublicKey> {
            self.is_valid(bytes).then(|| PublicKey(self, Key::of(bytes)))
        }
    }

    impl PublicKey {
        pub fn encapsulate(&self, coins: &[u8; 32]) -> Encapsulation {
            let (ciphertext, shared) = self.1.seal(coins, self.0.ciphertext_len());
            Encapsulation::new(&ciphertext, &shared.0)
        }
    }

    impl SecretKey {
        pub fn shrink(&mut self) {}

        pub fn decapsulate(&self, ciphertext: &[u8]) -> Option<Secret> {
            (ciphertext.len() == self.0.ciphertext_len()).then(|| self.1.open(ciphertext).0.into())
        }
    }
}
