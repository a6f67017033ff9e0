//! An invitation as one line of text.

use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, str::FromStr};

use base64ct::{Base64UrlUnpadded, Encoding};
use zeroize::Zeroizing;

use crate::crypto::symmetric::{equal, hash, kdf1};
use crate::crypto::with_stack_wiped;
use crate::keys::text;
use crate::{PresharedKey, PrivateKey, PublicKey, SecretText, Suite};

const NAME: &str = "pqwg";
const PREFIX: &str = "pqwg1-";
const CHECKSUM_LEN: usize = 4;
const MAX_ENDPOINTS_LEN: usize = 512;

/// What a client needs to reach a hub and be enrolled, once. It is a secret until then.
///
/// With endpoints of up to 71 characters, its text is under 200.
#[derive(Clone)]
pub struct Token(Arc<Inner>);

struct Inner {
    /// Without the checksum.
    bytes: Zeroizing<Vec<u8>>,
    suite: Suite,
    expires: SystemTime,
    hub: PublicKey,
    endpoints: String,
    guest: PrivateKey,
    preshared_key: PresharedKey,
}

impl Token {
    /// The suite of the hub's key in a token, and of the guest key.
    pub const CARRIER: Suite = Suite::L1MlKem768;

    /// A token for a client in `suite`. Take `seed` from a secure random source.
    ///
    /// `None` unless `hub` is in [`CARRIER`](Self::CARRIER), `suite` is without Classic McEliece,
    /// `expires` is before 2106, and `endpoints` is 1 to 512 printable ASCII characters.
    pub fn new(
        hub: &PublicKey,
        endpoints: &str,
        suite: Suite,
        expires: SystemTime,
        seed: &[u8; 32],
    ) -> Option<Token> {
        let seconds = expires.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs();
        let seconds = u32::try_from(seconds).ok()?.to_be_bytes();
        let fields = [&[suite.code()][..], &seconds, hub.as_bytes(), seed, endpoints.as_bytes()];
        Token::from_bytes(fields.concat().into()).filter(|_| hub.suite() == Token::CARRIER)
    }

    fn from_bytes(bytes: Zeroizing<Vec<u8>>) -> Option<Token> {
        let (&suite, rest) = bytes.split_first()?;
        let (&seconds, rest) = rest.split_first_chunk()?;
        let (hub, rest) = rest.split_at_checked(32)?;
        let (seed, endpoints) = rest.split_first_chunk()?;
        if !(1..=MAX_ENDPOINTS_LEN).contains(&endpoints.len())
            || !endpoints.iter().all(u8::is_ascii_graphic)
        {
            return None;
        }
        let (guest, preshared_key) = with_stack_wiped(|| {
            let derive = |purpose: &[u8]| kdf1(seed, &[b"pqwg v1 invitation ", purpose]);
            let guest = PrivateKey::from_bytes(Token::CARRIER, *derive(b"key"));
            (guest, PresharedKey::from_bytes(*derive(b"psk")))
        });
        Some(Token(Arc::new(Inner {
            suite: Suite::from_code(suite)?,
            expires: SystemTime::UNIX_EPOCH
                + Duration::from_secs(u32::from_be_bytes(seconds).into()),
            hub: PublicKey::from_bytes(Token::CARRIER, hub).ok()?,
            endpoints: str::from_utf8(endpoints).ok()?.to_owned(),
            guest,
            preshared_key,
            bytes,
        })))
    }

    /// The line to give to the client.
    pub fn expose_text(&self) -> SecretText {
        let bytes = Zeroizing::new([&self.0.bytes[..], &checksum(&self.0.bytes)].concat());
        let encoded = Zeroizing::new(Base64UrlUnpadded::encode_string(&bytes));
        SecretText([PREFIX, &encoded].concat().into())
    }

    /// The suite in which the client makes its key.
    pub fn suite(&self) -> Suite {
        self.0.suite
    }

    /// From when the hub refuses it.
    pub fn expires(&self) -> SystemTime {
        self.0.expires
    }

    /// Where the hub is, as `HOST:PORT`. Commas separate several.
    pub fn endpoints(&self) -> &str {
        &self.0.endpoints
    }

    /// The key on which the hub answers the guest.
    pub fn hub_key(&self) -> &PublicKey {
        &self.0.hub
    }

    /// The throw-away key with which the client calls.
    pub fn guest_key(&self) -> PublicKey {
        self.0.guest.public_key()
    }

    pub(crate) fn secrets(&self) -> (&PrivateKey, &PresharedKey) {
        (&self.0.guest, &self.0.preshared_key)
    }
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_LEN] {
    *hash(&[b"pqwg v1 token", bytes]).first_chunk().expect("a hash is longer than a checksum")
}

impl FromStr for Token {
    type Err = TokenError;

    /// Takes a token that mail has wrapped or quoted, too.
    fn from_str(given: &str) -> Result<Token, TokenError> {
        let mut joined = Zeroizing::new(String::with_capacity(given.len()));
        let is_kept = |c: &char| !c.is_whitespace() && !"<>\"'`“”‘’".contains(*c);
        joined.extend(text::trim(given).chars().filter(is_kept));
        let Some(encoded) = joined.strip_prefix(PREFIX) else {
            let version = joined.strip_prefix(NAME).and_then(|rest| rest.split_once('-'));
            let is_later = version.is_some_and(|(number, _)| number.parse::<u8>().is_ok());
            return Err(if is_later { TokenError::UnknownVersion } else { TokenError::NotAToken });
        };
        let mut bytes = Zeroizing::new(vec![0; encoded.len()]);
        let decoded =
            Base64UrlUnpadded::decode(encoded, &mut bytes).map_err(|_| TokenError::Mistyped)?;
        match decoded.split_last_chunk::<CHECKSUM_LEN>() {
            Some((fields, sum)) if equal(sum, &checksum(fields)) => {
                Token::from_bytes(fields.to_vec().into()).ok_or(TokenError::UnknownVersion)
            }
            _ => Err(TokenError::Mistyped),
        }
    }
}

impl PartialEq for Token {
    fn eq(&self, other: &Token) -> bool {
        equal(&self.0.bytes, &other.0.bytes)
    }
}

impl Eq for Token {}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token({}, {}, ..)", self.suite(), self.endpoints())
    }
}

/// Why a text is not a [`Token`]. It never holds any part of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenError {
    /// It does not start as a token does.
    NotAToken,
    /// Its checksum is wrong.
    Mistyped,
    /// It is of a later version than this library reads.
    UnknownVersion,
}

impl fmt::Display for TokenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            TokenError::NotAToken => "this is not a token, which starts with `pqwg1-`",
            TokenError::Mistyped => "the token is mistyped or cut short: its checksum is wrong",
            TokenError::UnknownVersion => "the token is of a later version; upgrade this program",
        })
    }
}

impl std::error::Error for TokenError {}
