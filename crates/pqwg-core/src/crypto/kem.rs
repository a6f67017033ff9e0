//! The two roles that a KEM plays. An ephemeral secret decapsulates once; a static one, always.

use super::Secret;
use super::mlkem::{self, MlKem};
#[cfg(pqwg_insecure_fuzzing)]
use super::stand_ins::{pqwg_dagger, pqwg_mceliece};

/// Both results of `Encaps`.
pub struct Encapsulation {
    pub ciphertext: Vec<u8>,
    /// Boxed, so that moving it out of a long-lived place leaves no copy there.
    pub shared: Box<Secret>,
}

impl Encapsulation {
    pub fn new(ciphertext: &[u8], shared: &[u8; 32]) -> Encapsulation {
        Encapsulation { ciphertext: ciphertext.to_vec(), shared: Box::new(Secret::new(*shared)) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EphemeralKem {
    Dagger,
    MlKem(MlKem),
}

pub enum EphemeralSecret {
    Dagger(pqwg_dagger::SecretKey),
    MlKem(mlkem::SecretKey),
}

impl EphemeralKem {
    pub fn public_len(self) -> usize {
        match self {
            EphemeralKem::Dagger => pqwg_dagger::PUBLIC_KEY_LEN,
            EphemeralKem::MlKem(size) => size.public_len(),
        }
    }

    pub fn ciphertext_len(self) -> usize {
        match self {
            EphemeralKem::Dagger => pqwg_dagger::CIPHERTEXT_LEN,
            EphemeralKem::MlKem(size) => size.ciphertext_len(),
        }
    }

    pub fn keygen(self, coins: &[u8; 64]) -> (Vec<u8>, EphemeralSecret) {
        match self {
            EphemeralKem::Dagger => {
                let (public, secret) = pqwg_dagger::keygen(coins);
                (public.to_vec(), EphemeralSecret::Dagger(secret))
            }
            EphemeralKem::MlKem(size) => {
                let (public, secret) = size.keygen(coins);
                (public, EphemeralSecret::MlKem(secret))
            }
        }
    }

    /// `None` if the key is malformed.
    pub fn encapsulate(self, public: &[u8], coins: &[u8; 32]) -> Option<Encapsulation> {
        match self {
            EphemeralKem::Dagger => {
                let (ciphertext, shared) = pqwg_dagger::encapsulate(public.try_into().ok()?, coins);
                Some(Encapsulation::new(&ciphertext, shared.as_bytes()))
            }
            EphemeralKem::MlKem(size) => Some(size.public_key(public)?.encapsulate(coins)),
        }
    }
}

impl EphemeralSecret {
    /// Saves memory, at a cost in time should the key be used after all.
    pub fn shrink(&mut self) {
        if let EphemeralSecret::MlKem(secret) = self {
            secret.shrink();
        }
    }

    /// Consumes the key, because Dagger is not secure against a second, chosen ciphertext.
    pub fn decapsulate(self, ciphertext: &[u8]) -> Option<Secret> {
        match self {
            EphemeralSecret::Dagger(secret) => {
                Some(Secret::new(*secret.decapsulate(ciphertext.try_into().ok()?).as_bytes()))
            }
            EphemeralSecret::MlKem(secret) => secret.decapsulate(ciphertext),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaticKem {
    McEliece,
    MlKem(MlKem),
}

pub enum StaticSecret {
    McEliece(pqwg_mceliece::SecretKey),
    MlKem(mlkem::SecretKey),
}

/// A static public key, in the form that encapsulates fastest.
pub enum StaticPublic {
    McEliece(pqwg_mceliece::PublicKey),
    MlKem(mlkem::PublicKey),
}

impl StaticKem {
    pub fn public_len(self) -> usize {
        match self {
            StaticKem::McEliece => pqwg_mceliece::PUBLIC_KEY_LEN,
            StaticKem::MlKem(size) => size.public_len(),
        }
    }

    pub fn ciphertext_len(self) -> usize {
        match self {
            StaticKem::McEliece => pqwg_mceliece::CIPHERTEXT_LEN,
            StaticKem::MlKem(size) => size.ciphertext_len(),
        }
    }

    pub fn keygen(self, coins: &[u8; 64]) -> (Vec<u8>, StaticSecret) {
        match self {
            StaticKem::McEliece => {
                let delta = coins.first_chunk().expect("64 bytes begin with 32");
                let (public, secret) = pqwg_mceliece::keygen(delta);
                (public, StaticSecret::McEliece(secret))
            }
            StaticKem::MlKem(size) => {
                let (public, secret) = size.keygen(coins);
                (public, StaticSecret::MlKem(secret))
            }
        }
    }

    pub fn is_valid(self, public: &[u8]) -> bool {
        match self {
            StaticKem::McEliece => public.len() == self.public_len(),
            StaticKem::MlKem(size) => size.is_valid(public),
        }
    }

    /// About how much memory a prepared key takes.
    pub fn prepared_len(self) -> usize {
        match self {
            StaticKem::McEliece => self.public_len(),
            StaticKem::MlKem(size) => 7 * size.public_len(),
        }
    }

    pub fn prepare(self, public: &[u8]) -> Option<StaticPublic> {
        match self {
            StaticKem::McEliece => {
                pqwg_mceliece::PublicKey::from_bytes(public).map(StaticPublic::McEliece)
            }
            StaticKem::MlKem(size) => size.public_key(public).map(StaticPublic::MlKem),
        }
    }
}

impl StaticPublic {
    pub fn encapsulate(&self, coins: &[u8; 32]) -> Encapsulation {
        match self {
            StaticPublic::McEliece(public) => {
                let (ciphertext, shared) = public.encapsulate(coins);
                Encapsulation::new(&ciphertext, shared.as_bytes())
            }
            StaticPublic::MlKem(public) => public.encapsulate(coins),
        }
    }
}

impl StaticSecret {
    /// `None` only for a wrong length: both KEMs reject a bad ciphertext implicitly.
    pub fn decapsulate(&self, ciphertext: &[u8]) -> Option<Secret> {
        #[cfg(test)]
        super::OPERATIONS.with(|count| count.update(|count| count + 1));
        match self {
            StaticSecret::McEliece(secret) => {
                Some(Secret::new(*secret.decapsulate(ciphertext.try_into().ok()?).as_bytes()))
            }
            StaticSecret::MlKem(secret) => secret.decapsulate(ciphertext),
        }
    }
}
