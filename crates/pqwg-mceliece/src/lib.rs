//! Classic McEliece `mceliece460896` (round 4), with keys from a seed and encapsulation from coins.
//!
//! **Its security margin shrank in 2026.** ePrint 2026/1630 gives a quasi-polynomial distinguisher,
//! and ePrint 2026/1984 estimates heuristic key recovery at 2^94 to 2^102 bit operations. No
//! practical attack is known. This code has not been audited.
//!
//! ```
//! use pqwg_mceliece::{PublicKey, keygen};
//!
//! # let (seed, coins) = ([1; 32], [2; 32]);
//! // The seed and the coins must be secret and uniformly random. Coins are used once.
//! let (bytes, secret_key) = keygen(&seed);
//! let public_key = PublicKey::from_bytes(&bytes).expect("the length is right");
//! let (ciphertext, sent) = public_key.encapsulate(&coins);
//! let received = secret_key.decapsulate(&ciphertext);
//! assert_eq!(sent.as_bytes(), received.as_bytes());
//! ```
//!
//! The secret is a binary Goppa code: a polynomial g of degree t = 96, irreducible over GF(2^13),
//! and a support of n = 4608 distinct field elements α. A ciphertext is the syndrome of an error
//! vector e of weight t. The `pq-mceliece` crate generates keys; the rest is here.
//!
//! # Encapsulation
//!
//! The standard's `FixedWeight` draws on SHAKE256(coins), 384 bytes an attempt. The syndrome is one
//! pass over the whole public key, whatever e is, at the speed of the cache.
//!
//! # Decapsulation
//!
//! 1. Pad the ciphertext with zeros to a word v of n bits. A Beneš network moves bit i to the place
//!    of α_i among all 8192 field elements.
//! 2. A transposed additive FFT gives the syndromes `S_j = Σ v_i α_i^j / g(α_i)²` for j below 2t.
//!    The weights `1 / g²` are computed once for each key.
//! 3. Berlekamp-Massey finds their shortest linear recurrence, of length L. Its characteristic
//!    polynomial is the error locator.
//! 4. An additive FFT evaluates the locator everywhere, and the network moves its roots back to
//!    give e.
//! 5. The ciphertext is valid if L = t and e has weight t. Otherwise a secret string stands in for
//!    e in the hash that gives the key, as the standard's implicit rejection demands.
//!
//! ## Why no second syndrome is needed
//!
//! The standard accepts when e has weight t and the same syndromes as v. Step 5 is equivalent.
//!
//! If such an e exists, the syndromes are a sum of t distinct geometric sequences. So L = t, and
//! the roots are exactly the places of e.
//!
//! Conversely, let L = t, with t distinct roots in the support. Then the syndromes are those of a
//! vector y over GF(2^13) that is zero away from the roots, and nonzero at each, or L would be
//! less. It remains to show that y is binary. Equal syndromes mean that `Y = Σ y_i / (x - α_i)` and
//! `V = Σ v_i / (x - α_i)` agree modulo g². As v is binary, V' = V². As the derivative of g² is
//! zero, also Y' ≡ Y² modulo g². Now Y' + Y² is the square of `D = Σ √(y_i + y_i²) / (x - α_i)`, so
//! g divides the numerator of D, whose degree is below t. Hence D = 0, and every y_i is 0 or 1.
//!
//! # Instruction sets and side channels
//!
//! The algorithms are written once, over the operations in `src/cpu`, and compiled as portable
//! code, for AVX2, and for AVX-512 with GFNI. The first call picks the fastest that the CPU has and
//! that agrees with the portable code on fixed inputs.
//!
//! No branch or index depends on a key, coins or a ciphertext, with one exception: whether an
//! attempt at sampling is thrown away. Key generation likewise retries a varying number of times.
//!
//! Secrets live on the heap, so that moving them leaves no copy, and are wiped on drop. Each call
//! ends by overwriting the stack that it may have used. Registers are not cleared. Nothing here
//! starts a thread or opens a file, and 128 KiB of stack is enough even without optimisation.
//!
//! With the feature `library-crypto`, PQClean's code decapsulates in place of ours, and only the
//! portable code encapsulates. That decoder needs up to 256 KiB of stack.

mod cpu;
mod decode;
mod encapsulate;
mod field;
mod keccak;
mod kernel;
#[cfg(feature = "library-crypto")]
mod pqclean;
#[cfg(test)]
mod tests;

use std::fmt;

use pq_mceliece::Algorithm;
use zeroize::Zeroize;

use encapsulate::Matrix;
#[cfg(not(feature = "library-crypto"))]
use kernel::Decapsulator;
#[cfg(feature = "library-crypto")]
use pqclean::Decapsulator;

/// Bytes in a public key.
pub const PUBLIC_KEY_LEN: usize = 524_160;
/// Bytes in a ciphertext.
pub const CIPHERTEXT_LEN: usize = 156;

/// The code's length.
const N: usize = 4608;
/// The number of errors.
const T: usize = 96;

/// The standard's `SeededKeyGen`. Returns the encoded public key and the secret key.
///
/// This is slow: a few tenths of a second on average, and several times that for some seeds.
#[must_use]
pub fn keygen(seed: &[u8; 32]) -> (Vec<u8>, SecretKey) {
    let (public, secret) = kernel::then_wipe_stack(|| {
        let keys = Algorithm::McEliece460896.generate_keypair_from_seed(seed);
        keys.expect("the seed has 32 bytes")
    });
    let secret = secret.value().try_into().expect("the standard fixes its length");
    (public.value().to_vec(), SecretKey(Decapsulator::new(secret)))
}

/// A public key, rearranged for encapsulation. It takes 512 KiB.
pub struct PublicKey(Matrix);

impl PublicKey {
    /// Reads the standard encoding. Any [`PUBLIC_KEY_LEN`] bytes are a key; other lengths give `None`.
    #[must_use]
    pub fn from_bytes(bytes: &[u8]) -> Option<PublicKey> {
        (bytes.len() == PUBLIC_KEY_LEN).then(|| PublicKey(Matrix::from_rows(bytes)))
    }

    /// Derives a ciphertext and its shared key from fresh coins.
    #[must_use]
    pub fn encapsulate(&self, coins: &[u8; 32]) -> ([u8; CIPHERTEXT_LEN], SharedKey) {
        kernel::best().encapsulate(&self.0, coins)
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PublicKey").finish_non_exhaustive()
    }
}

/// A secret key, with the 39 KiB of tables that decoding needs. It is wiped on drop.
pub struct SecretKey(Decapsulator);

impl SecretKey {
    /// Recovers the shared key. An invalid ciphertext gives a pseudorandom one, in the same time.
    #[must_use]
    pub fn decapsulate(&self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        self.0.decapsulate(ciphertext)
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
