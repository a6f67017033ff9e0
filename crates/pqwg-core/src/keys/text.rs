//! Base64 in constant time, forgiving of what mail and editors do to a key.

use std::{fmt, ops::Deref};

use base64ct::{Base64, Encoding};
use zeroize::Zeroizing;

use super::KeyError;
use crate::Suite;

/// The text form of a secret. It is wiped on drop, and `Debug` does not show it.
pub struct SecretText(pub(crate) Zeroizing<String>);

impl SecretText {
    pub(super) fn new(suite: Suite, secret: &[u8; 32]) -> SecretText {
        let encoded = Zeroizing::new(encode(secret));
        SecretText(Zeroizing::new(with_suite(suite, &encoded)))
    }
}

impl Deref for SecretText {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretText(..)")
    }
}

pub fn encode(bytes: &[u8]) -> String {
    Base64::encode_string(bytes)
}

/// Decodes base64 with any white space in it.
pub fn decode(text: &str) -> Result<Zeroizing<Vec<u8>>, KeyError> {
    // Sized once, since growing would leave unwiped copies. No base64 digit is white space, so
    // these branches go the same way for every key.
    let mut bytes = Zeroizing::new(Vec::with_capacity(text.len()));
    text.split_whitespace().for_each(|word| bytes.extend_from_slice(word.as_bytes()));
    if bytes.len() % 4 != 0 {
        return Err(KeyError::NotBase64);
    }
    let len = Base64::decode_in_place(&mut bytes).map_err(|_| KeyError::NotBase64)?.len();
    bytes.truncate(len);
    Ok(bytes)
}

pub fn decode_32<T>(text: &str, make: impl FnOnce(&[u8; 32]) -> T) -> Result<T, KeyError> {
    let bytes = decode(text)?;
    let wrong_length = |_| KeyError::WrongLength { expected: 32, found: bytes.len() };
    bytes[..].try_into().map(make).map_err(wrong_length)
}

pub fn trim(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

/// Splits `name:base64`. Bare base64 is a WireGuard key.
pub fn split_suite(text: &str) -> Result<(Suite, &str), KeyError> {
    match text.split_once(':') {
        Some((name, encoded)) => Ok((name.trim().parse()?, encoded)),
        None => Ok((Suite::WireGuard, text)),
    }
}

pub fn with_suite(suite: Suite, encoded: &str) -> String {
    if suite.is_post_quantum() { [suite.name(), ":", encoded].concat() } else { encoded.to_owned() }
}
