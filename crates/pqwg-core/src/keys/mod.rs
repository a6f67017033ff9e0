//! Keys and their text forms (protocol section 3).

mod peer_key;
mod preshared;
mod private;
mod public;
pub(crate) mod text;

use std::fmt;

pub use peer_key::PeerKey;
pub use preshared::PresharedKey;
pub(crate) use private::Identity;
pub use private::PrivateKey;
pub(crate) use public::Id;
pub use public::{Fingerprint, PublicKey};
pub use text::SecretText;

use crate::Suite;

/// Why a key was refused. It never holds any part of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyError {
    /// The name is not that of a suite.
    UnknownSuite,
    /// The text is not standard, padded base64.
    NotBase64,
    /// The key is too long or too short.
    #[non_exhaustive]
    WrongLength {
        /// The right length, in bytes.
        expected: usize,
        /// The length that was given, in bytes.
        found: usize,
    },
    /// A public key stands where a private key belongs.
    PublicNotPrivate,
    /// A key of a private key's length stands where a public key belongs.
    PrivateNotPublic,
    /// An ML-KEM key fails the modulus check of FIPS 203.
    Malformed,
    /// The first line of a public key file is damaged.
    BadHeader,
    /// A public key file is of a later version than this library reads.
    UnknownVersion,
    /// A public key file's body does not match the fingerprint in its first line.
    Altered,
}

impl fmt::Display for KeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            KeyError::UnknownSuite => {
                let names: Vec<&str> = Suite::ALL.iter().map(|suite| suite.name()).collect();
                return write!(f, "unknown suite; the suites are {}", names.join(", "));
            }
            KeyError::WrongLength { expected, found } => {
                return write!(f, "the key has {found} bytes, but should have {expected}");
            }
            KeyError::NotBase64 => "the key is not valid base64",
            KeyError::PublicNotPrivate => "this is a public key, not a private key",
            KeyError::PrivateNotPublic => "this looks like a private key, not a public key",
            KeyError::Malformed => "the ML-KEM key is malformed: it fails the modulus check",
            KeyError::BadHeader => {
                "the first line should be `pqwg-public-key v1 SUITE FINGERPRINT`"
            }
            KeyError::UnknownVersion => "the public key file is of an unknown version",
            KeyError::Altered => {
                "the key was altered: it does not match the fingerprint in its first line"
            }
        })
    }
}

impl std::error::Error for KeyError {}

#[cfg(test)]
mod tests;
