//! Private keys, and the long-term secrets that a seed derives.

use std::sync::{Arc, OnceLock};
use std::{fmt, str::FromStr};

use zeroize::Zeroizing;

use super::{KeyError, PublicKey, SecretText, public::FILE_MAGIC, text};
use crate::Suite;
use crate::crypto::kem::StaticSecret;
use crate::crypto::symmetric::{equal, kdf1};
use crate::crypto::{Secret, with_stack_wiped, x25519};

/// A suite and a 32-byte secret. It is wiped with its last clone, and `Debug` does not show it.
///
/// ```
/// use pqwg_core::{PrivateKey, Suite};
///
/// # let random_bytes = [7; 32];
/// let key = PrivateKey::from_bytes(Suite::default(), random_bytes);
/// assert!(key.expose_text().starts_with("l3-mlkem768:"));
/// assert_eq!(key.expose_text().parse::<PrivateKey>()?, key);
/// println!("{}", key.public_key().to_file());
/// # Ok::<(), pqwg_core::KeyError>(())
/// ```
#[derive(Clone)]
pub struct PrivateKey(Arc<Inner>);

struct Inner {
    suite: Suite,
    seed: Secret,
    identity: OnceLock<Arc<Identity>>,
}

impl PrivateKey {
    /// How many keys of one suite an interface can hold, its old ones included.
    pub const MAX_PER_SUITE: usize = 4;

    /// Makes a key of 32 bytes from a secure random source.
    pub fn from_bytes(suite: Suite, bytes: [u8; 32]) -> PrivateKey {
        PrivateKey::from_ref(suite, &Secret::new(bytes))
    }

    /// The same, without the copies that passing an array can leave on the stack.
    pub fn from_ref(suite: Suite, bytes: &[u8; 32]) -> PrivateKey {
        let mut inner =
            Arc::new(Inner { suite, seed: Secret::default(), identity: OnceLock::new() });
        Arc::get_mut(&mut inner).expect("it is new").seed.copy_from_slice(bytes);
        PrivateKey(inner)
    }

    /// The only suite in which this key works.
    pub fn suite(&self) -> Suite {
        self.0.suite
    }

    /// The secret itself.
    pub fn expose_bytes(&self) -> &[u8; 32] {
        &self.0.seed
    }

    /// The secret as `suite:base64`, or for WireGuard as `wg genkey` prints it.
    pub fn expose_text(&self) -> SecretText {
        SecretText::new(self.0.suite, &self.0.seed)
    }

    /// The public key. For Classic McEliece, the first call takes a fraction of a second.
    pub fn public_key(&self) -> PublicKey {
        self.identity().public.clone()
    }

    pub(crate) fn identity(&self) -> &Arc<Identity> {
        let derive = || Arc::new(Identity::derive(self.0.suite, &self.0.seed));
        self.0.identity.get_or_init(|| with_stack_wiped(derive))
    }
}

/// Everything that a private key stands for.
pub(crate) struct Identity {
    pub public: PublicKey,
    pub x25519: Option<x25519::KeyPair>,
    pub kem: Option<StaticSecret>,
    /// Hedges the coins of static encapsulations against a leaking random generator.
    pub sigma: Secret,
}

impl Identity {
    fn derive(suite: Suite, seed: &Secret) -> Identity {
        let derive = |purpose: &str| {
            kdf1(seed, &[b"pqwg v1 ", suite.name().as_bytes(), b" ", purpose.as_bytes()])
        };
        let x25519 = suite.row().x25519.then(|| {
            let secret = if suite.is_post_quantum() { &derive("x25519") } else { seed };
            x25519::KeyPair::new(secret)
        });
        let mut public: Vec<u8> = x25519.iter().flat_map(|pair| pair.public).collect();
        let kem = suite.row().to_responder.map(|kem| {
            let mut coins = Zeroizing::new([0; 64]);
            coins[..32].copy_from_slice(&*derive("kem"));
            coins[32..].copy_from_slice(&*derive("kem z"));
            let (kem_public, secret) = kem.keygen(&coins);
            public.extend_from_slice(&kem_public);
            secret
        });
        Identity {
            public: PublicKey::new(suite, public.into()),
            x25519,
            kem,
            sigma: derive("sigma"),
        }
    }
}

impl FromStr for PrivateKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<PrivateKey, KeyError> {
        let text = text::trim(text);
        if text.starts_with(FILE_MAGIC) {
            return Err(KeyError::PublicNotPrivate);
        }
        let (suite, encoded) = text::split_suite(text)?;
        match text::decode_32(encoded, |seed| PrivateKey::from_ref(suite, seed)) {
            Err(KeyError::WrongLength { found, .. }) if found == suite.public_key_len() => {
                Err(KeyError::PublicNotPrivate)
            }
            outcome => outcome,
        }
    }
}

impl PartialEq for PrivateKey {
    fn eq(&self, other: &PrivateKey) -> bool {
        self.suite() == other.suite() && equal(self.expose_bytes(), other.expose_bytes())
    }
}

impl Eq for PrivateKey {}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateKey({}, ..)", self.suite())
    }
}
