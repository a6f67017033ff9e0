//! Keys in the file and in key files. No message here shows a value.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use pqwg_core::{Fingerprint, PeerKey, PresharedKey, PrivateKey, PublicKey, Suite};

use super::error::Error;
use super::limits;
use super::text::{Text, is_blank, read_file};

const FILE_HEADER: &str = "pqwg-public-key";

/// Reads a private key however it was saved.
#[cfg(feature = "cli")]
pub fn read_private_key(source: impl Read) -> Result<PrivateKey, Error> {
    private_key(&Text::read(source, 0, limits::KEY_FILE)?)
}

/// Reads an invitation's token however it was saved.
#[cfg(feature = "cli")]
pub fn read_token(source: impl Read) -> Result<pqwg_core::Token, Error> {
    let text = Text::read(source, 0, limits::KEY_FILE)?;
    let token = Text::without_blanks(&text);
    if token.is_empty() {
        return Err(Error::new("there is no token; `pqwgd peer invite` on the hub prints one"));
    }
    token.parse().map_err(|cause: pqwg_core::TokenError| Error::new(cause.to_string()))
}

pub(super) fn private_key(text: &str) -> Result<PrivateKey, Error> {
    let text = without_label(text);
    text.parse().map_err(|cause| {
        Error::new(if text.is_empty() {
            "there is no key; make one with `pqwgd genkey`".to_owned()
        } else if text.starts_with(FILE_HEADER) || text.parse::<PublicKey>().is_ok() {
            "this is a public key; give the private key that `pqwgd genkey` printed".to_owned()
        } else {
            format!("{cause}; {}", hint(&text, "pqwgd genkey"))
        })
    })
}

pub(super) fn preshared_key(text: &str) -> Result<PresharedKey, Error> {
    let text = without_label(text);
    text.parse().map_err(|cause| {
        let names_suite =
            text.split_once(':').is_some_and(|(name, _)| name.parse::<Suite>().is_ok());
        if text.starts_with(FILE_HEADER) || names_suite {
            Error::new("this is a private or public key; make a preshared one with `pqwgd genpsk`")
        } else {
            Error::new(format!("{cause}; {}", hint(&text, "pqwgd genpsk")))
        }
    })
}

pub(super) fn public_key(text: &str) -> Result<PublicKey, Error> {
    let text = text.trim_matches(is_blank);
    text.parse().or_else(|_| unwrapped(text).parse()).map_err(|cause| {
        let text = Text::without_blanks(text);
        Error::new(if text.parse::<PrivateKey>().is_ok() {
            "this is a private key, to be kept secret; `pqwgd pubkey` prints its public key".into()
        } else {
            format!("{cause}; {}", hint(&text, "pqwgd pubkey"))
        })
    })
}

pub(super) fn fingerprint(text: &str) -> Result<Option<Fingerprint>, Error> {
    let wrong =
        |_| Error::new("this is not a fingerprint; `pqwgd key list` prints those of our keys");
    text.parse().map(Some).map_err(wrong)
}

/// A public key without the quoting marks and odd spaces that mail puts in.
fn unwrapped(text: &str) -> Text {
    text.split(|c| is_blank(c) || c == '>')
        .filter(|word| !word.is_empty())
        .flat_map(|word| [word, " "])
        .collect()
}

/// The key alone, where a key file holds a comment or a whole `PrivateKey = …` line.
fn without_label(text: &str) -> Text {
    let uncommented: Text = text.lines().filter_map(|line| line.split('#').next()).collect();
    let text = Text::without_blanks(&uncommented);
    let labelled = text.strip_prefix("PrivateKey=").or_else(|| text.strip_prefix("PresharedKey="));
    labelled.map(Text::without_blanks).unwrap_or(text)
}

fn hint(text: &str, command: &str) -> String {
    if text.starts_with(['<', '(', '$']) {
        format!("replace the placeholder with what `{command}` prints")
    } else if text.contains('.') || text.starts_with("/etc/") {
        "for a path, add `File` to the setting's name".to_owned()
    } else {
        format!("paste all of what `{command}` printed")
    }
}

/// `wg genkey` clamps its keys, and only one public key in sixteen looks clamped.
pub(super) fn may_be_public(key: &PrivateKey) -> bool {
    let bytes = key.expose_bytes();
    key.suite() == Suite::WireGuard && (bytes[0] & 7 | (bytes[31] & 0xc0) ^ 0x40) != 0
}

/// Some suites' public keys are X25519 keys alone, which are spelled like private ones. Their top
/// bit is never set, and that of half of all private keys is.
pub(crate) fn may_be_private(key: &PeerKey) -> bool {
    key.suite().public_key_len() == 32 && key.load().is_some_and(|key| key.as_bytes()[31] >= 0x80)
}

/// Reads and checks a whole public key file.
pub(crate) fn read_public_key(path: &Path) -> Result<PublicKey, Error> {
    public_key(&read_file(path, limits::KEY_FILE)?)
}

/// A McEliece key is half a megabyte, so only its header is read until a handshake needs the rest.
pub(super) fn index_public_key(path: PathBuf, verify: bool) -> Result<PeerKey, Error> {
    if !verify
        && let Some((suite, fingerprint)) = header(&path).filter(|(suite, _)| suite.uses_mceliece())
    {
        return Ok(on_demand(suite, fingerprint, path));
    }
    let key = read_public_key(&path)?;
    if key.suite().uses_mceliece() && path.is_file() {
        return Ok(on_demand(key.suite(), key.fingerprint(), path));
    }
    Ok(key.into())
}

fn on_demand(suite: Suite, fingerprint: Fingerprint, path: PathBuf) -> PeerKey {
    // Opening anything but a regular file could hold a handshake thread for good.
    PeerKey::on_demand(suite, fingerprint, move || {
        let path = path.clone();
        crate::sys::thread::unconfined(move || {
            path.is_file().then(|| read_public_key(&path).ok())?
        })?
    })
}

fn header(path: &Path) -> Option<(Suite, Fingerprint)> {
    const ENOUGH: u64 = 512;
    // A pipe can be read only once.
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let start = Text::read(File::open(path).ok()?.take(ENOUGH), 0, limits::KEY_FILE).ok()?;
    PublicKey::parse_header(&unwrapped(&start))
}
