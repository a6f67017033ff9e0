//! Public keys, their ids and their fingerprints.

use std::{fmt, str::FromStr, sync::Arc};

use super::{KeyError, text};
use crate::Suite;
use crate::crypto::symmetric::{Hash, hash};
use crate::crypto::x25519;

pub(super) const FILE_MAGIC: &str = "pqwg-public-key";
const FILE_VERSION: &str = "v1";
/// Base64 turns this many bytes into a line of 76.
const BYTES_PER_LINE: usize = 57;

/// Stands for a public key in the handshake. Its holder can probe a responder, so it is never shown.
pub(crate) type Id = Hash;

/// The name of a peer, safe to show. For WireGuard it is the public key itself.
///
/// Its text form is base64.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// The fingerprint with these bytes.
    pub fn from_bytes(bytes: [u8; 32]) -> Fingerprint {
        Fingerprint(bytes)
    }

    /// The fingerprint's bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn of(suite: Suite, id: &Id) -> Fingerprint {
        Fingerprint(if suite.is_post_quantum() { hash(&[b"pqwg v1 fingerprint", id]) } else { *id })
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&text::encode(&self.0))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

impl FromStr for Fingerprint {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Fingerprint, KeyError> {
        text::decode_32(text, |&bytes| Fingerprint(bytes))
    }
}

/// A checked public key of any suite. Clones share its bytes.
///
/// `parse` reads both [`to_inline`](Self::to_inline) and [`to_file`](Self::to_file), however
/// their lines were wrapped. `Debug` shows only the fingerprint.
#[derive(Clone)]
pub struct PublicKey(Arc<Inner>);

struct Inner {
    suite: Suite,
    bytes: Box<[u8]>,
    id: Id,
    fingerprint: Fingerprint,
}

impl PublicKey {
    /// Checks `bytes`: the X25519 key and then the KEM key, whichever the suite has.
    pub fn from_bytes(suite: Suite, bytes: &[u8]) -> Result<PublicKey, KeyError> {
        let (expected, found) = (suite.public_key_len(), bytes.len());
        if found != expected {
            return Err(KeyError::WrongLength { expected, found });
        }
        let key = PublicKey::new(suite, bytes.into());
        match suite.row().to_responder {
            Some(kem) if !kem.is_valid(key.kem_bytes()) => Err(KeyError::Malformed),
            _ => Ok(key),
        }
    }

    pub(super) fn new(suite: Suite, bytes: Box<[u8]>) -> PublicKey {
        let id = if suite.is_post_quantum() {
            hash(&[b"pqwg v1 id ", suite.name().as_bytes(), &[0], &bytes])
        } else {
            bytes[..].try_into().expect("callers give a key of its suite's length")
        };
        PublicKey(Arc::new(Inner { suite, bytes, id, fingerprint: Fingerprint::of(suite, &id) }))
    }

    /// Reads the suite and fingerprint from the start of a public key file, without its body.
    ///
    /// The first 256 bytes are enough. `None` if there is no such header, as in a WireGuard key.
    pub fn parse_header(start: &str) -> Option<(Suite, Fingerprint)> {
        let (suite, fingerprint, _) = split_file(text::trim(start)).ok()?;
        Some((suite, fingerprint))
    }

    /// The only suite in which this key works.
    pub fn suite(&self) -> Suite {
        self.0.suite
    }

    /// The key's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The name of the key's owner in status, events and logs.
    pub fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint
    }

    /// One line: `suite:base64`, or for WireGuard what `wg pubkey` prints.
    pub fn to_inline(&self) -> String {
        text::with_suite(self.suite(), &text::encode(self.as_bytes()))
    }

    /// The contents of a public key file.
    pub fn to_file(&self) -> String {
        let mut file = String::new();
        if self.suite().is_post_quantum() {
            file = format!("{FILE_MAGIC} {FILE_VERSION} {} {}\n", self.suite(), self.fingerprint());
        }
        file.extend(self.as_bytes().chunks(BYTES_PER_LINE).map(|line| text::encode(line) + "\n"));
        file
    }

    pub(crate) fn id(&self) -> &Id {
        &self.0.id
    }

    pub(crate) fn x25519(&self) -> Option<&x25519::Public> {
        self.as_bytes()[..self.suite().row().x25519_len()].first_chunk()
    }

    pub(crate) fn kem_bytes(&self) -> &[u8] {
        &self.as_bytes()[self.suite().row().x25519_len()..]
    }
}

/// Splits a key file into its suite, fingerprint and body. Mail may have broken any line.
fn split_file(file: &str) -> Result<(Suite, Fingerprint, &str), KeyError> {
    fn word(text: &str) -> Result<(&str, &str), KeyError> {
        text.trim_start().split_once(char::is_whitespace).ok_or(KeyError::BadHeader)
    }
    let (version, rest) = word(file.strip_prefix(FILE_MAGIC).ok_or(KeyError::BadHeader)?)?;
    if version != FILE_VERSION {
        return Err(KeyError::UnknownVersion);
    }
    let (name, rest) = word(rest)?;
    // The base64 of 32 bytes ends in exactly one `=`.
    let (fingerprint, body) = rest.split_at(rest.find('=').ok_or(KeyError::BadHeader)? + 1);
    Ok((name.parse()?, fingerprint.parse().map_err(|_| KeyError::BadHeader)?, body))
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<PublicKey, KeyError> {
        let text = text::trim(text);
        if text.starts_with(FILE_MAGIC) {
            let (suite, fingerprint, body) = split_file(text)?;
            let key = PublicKey::from_bytes(suite, &text::decode(body)?)?;
            return if key.fingerprint() == fingerprint { Ok(key) } else { Err(KeyError::Altered) };
        }
        let (suite, encoded) = text::split_suite(text)?;
        match PublicKey::from_bytes(suite, &text::decode(encoded)?) {
            Err(KeyError::WrongLength { found: 32, .. }) => Err(KeyError::PrivateNotPublic),
            result => result,
        }
    }
}

impl PartialEq for PublicKey {
    fn eq(&self, other: &PublicKey) -> bool {
        self.suite() == other.suite() && self.fingerprint() == other.fingerprint()
    }
}

impl Eq for PublicKey {}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PublicKey({}, fingerprint {})", self.suite(), self.fingerprint())
    }
}
