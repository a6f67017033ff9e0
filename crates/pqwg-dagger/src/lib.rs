//! Dagger, the ephemeral KEM of PQ-WireGuard (Hülsing, Ning, Schwabe, Weber and Zimmermann, 2021).
//!
//! Dagger is Saber's public-key encryption without the Fujisaki-Okamoto transform, rounded harder
//! so that a key and a ciphertext each fit in one datagram. It is **only CPA-secure**: a secret key
//! may decapsulate once, which [`SecretKey::decapsulate`] enforces by consuming it. Honest parties
//! disagree on the key with probability 2<sup>-25.25</sup>. This code has not been audited.
//!
//! ```
//! # let (keygen_coins, encapsulation_coins) = ([1; 64], [2; 32]);
//! // Coins must be secret, uniformly random and used once.
//! let (public_key, secret_key) = pqwg_dagger::keygen(&keygen_coins);
//! let (ciphertext, sent) = pqwg_dagger::encapsulate(&public_key, &encapsulation_coins);
//! let received = secret_key.decapsulate(&ciphertext);
//! assert_eq!(sent.as_bytes(), received.as_bytes());
//! ```
//!
//! # The scheme
//!
//! The ring is `Z[x]/(x^256 + 1)`, with rank 3, q = 2^13, p = 2^9 and T = 2^3. The matrix `A` is
//! expanded from a seed by SHAKE128, and so are secrets, which are centred binomial in -4..=4.
//!
//! ```text
//! KeyGen(seedA ‖ seedS)   s = Secret(seedS)
//!                         b = ((Aᵀs + 8) mod q) >> 4                  pk = b ‖ seedA
//! Encaps(pk, coins)       m ‖ r = SHA3-512(coins);  s' = Secret(r)
//!                         b' = ((As' + 8) mod q) >> 4
//!                         c = ((bᵀs' + 8 - 256m) mod p) >> 6          ct = b' ‖ c
//! Decaps(s, ct)           m = ((b'ᵀs + 104 - 64c) mod p) >> 8
//! ```
//!
//! The shared key is `SHA3-256(m)`. It binds neither the public key nor the ciphertext, so a
//! protocol must hash both into its transcript.
//!
//! # The implementation
//!
//! One C file, `c/saber.c`, takes p, T and a vector width as parameters. It is compiled for the
//! baseline CPU (which gives NEON on ARM), for AVX2 and for AVX-512. The first call picks the
//! widest build that the CPU has and that agrees with the baseline on a fixed exchange.
//!
//! No branch or index depends on any input. Secrets live on the heap, so that moving them leaves no
//! copy, and are wiped on drop. Each call ends by overwriting the 24 KiB of stack that it may have
//! used. Registers are not cleared.

mod kernel;
#[cfg(test)]
mod tests;

use std::fmt;

use zeroize::Zeroize;

use kernel::Kernel;

/// Bytes in a public key.
pub const PUBLIC_KEY_LEN: usize = 896;
/// Bytes in a ciphertext.
pub const CIPHERTEXT_LEN: usize = 960;

const SECRET_LEN: usize = 768;

/// Derives a key pair from fresh coins. The first 32 of them become part of the public key.
#[must_use]
pub fn keygen(coins: &[u8; 64]) -> ([u8; PUBLIC_KEY_LEN], SecretKey) {
    Kernel::best().keygen(coins)
}

/// Derives a ciphertext and its shared key from fresh coins. Any bytes are a valid public key.
#[must_use]
pub fn encapsulate(
    public_key: &[u8; PUBLIC_KEY_LEN],
    coins: &[u8; 32],
) -> ([u8; CIPHERTEXT_LEN], SharedKey) {
    Kernel::best().encapsulate(public_key, coins)
}

/// A secret key that decapsulates once. It is wiped on drop.
pub struct SecretKey(Box<[u8; SECRET_LEN]>);

impl SecretKey {
    /// Recovers the shared key. A bad ciphertext is not detected: it gives some other key.
    ///
    /// A second decapsulation could reveal the secret key, so it does not compile:
    ///
    /// ```compile_fail,E0382
    /// let (_, secret_key) = pqwg_dagger::keygen(&[1; 64]);
    /// let first = secret_key.decapsulate(&[0; 960]);
    /// let second = secret_key.decapsulate(&[1; 960]);
    /// ```
    #[must_use]
    pub fn decapsulate(self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        Kernel::best().decapsulate(&self, ciphertext)
    }
}

impl Drop for SecretKey {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretKey").finish_non_exhaustive()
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

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedKey").finish_non_exhaustive()
    }
}
