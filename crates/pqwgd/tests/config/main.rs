//! The configuration file, through the public API.

mod errors;
mod export;
mod files;
mod grammar;
mod properties;
mod typed;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use pqwg_core::{PresharedKey, PrivateKey, Suite};
use pqwgd::config::Config;

/// Clamped, like a key from `wg genkey`.
fn private(suite: Suite, seed: u8) -> PrivateKey {
    let mut bytes = std::array::from_fn(|index| seed.wrapping_add((index as u8).wrapping_mul(37)));
    (bytes[0], bytes[31]) = (0x48, 0x48);
    PrivateKey::from_bytes(suite, bytes)
}

/// Replaces `<private>`, `<public>` and `<public2>` by classical keys, `<pq-private>` and
/// `<pq-public>` by post-quantum ones, and `<psk>` by a preshared key.
fn fill(text: &str) -> String {
    let pq = Suite::default();
    text.replace("<private>", &private(Suite::WireGuard, 1).expose_text())
        .replace("<public>", &private(Suite::WireGuard, 2).public_key().to_inline())
        .replace("<public2>", &private(Suite::WireGuard, 3).public_key().to_inline())
        .replace("<pq-private>", &private(pq, 4).expose_text())
        .replace("<pq-public>", &private(pq, 5).public_key().to_inline())
        .replace("<psk>", &PresharedKey::from_bytes(*private(pq, 6).expose_bytes()).expose_text())
}

#[track_caller]
fn parse(text: &str) -> Config {
    Config::parse(fill(text).as_bytes(), ".").unwrap_or_else(|error| panic!("{error}"))
}

/// The normal form hides secrets, so they are compared apart from it.
#[track_caller]
fn assert_same(a: &Config, b: &Config) {
    assert_eq!(a.to_string(), b.to_string());
    assert_eq!(a.interface.private_keys, b.interface.private_keys);
    assert!(a.peers.iter().zip(&b.peers).all(|(a, b)| a.preshared_key == b.preshared_key));
}

#[track_caller]
fn assert_no_secret(message: &str) {
    for secret in ["<private>", "<pq-private>", "<psk>"].map(fill) {
        let digits = &secret[secret.len() - 44..];
        let leaked = (0..=44 - 12).any(|start| message.contains(&digits[start..start + 12]));
        assert!(!leaked, "a secret is in: {message}");
    }
}

fn warnings(config: &Config) -> Vec<String> {
    config.warnings().iter().map(ToString::to_string).collect()
}

fn write(folder: &Path, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    path
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

const EVERYTHING: &str = "\
[Interface]
PrivateKey = <private>
PrivateKey = <pq-private>
ListenPort = 51820
FwMark = 0xca6c
Address = 10.0.0.1/24, fd00::1/64
DNS = 10.0.0.53, fd00::53, corp.example
MTU = 1380
Table = 1234
PreUp = echo  before %i
PostUp = echo a=b
PostUp = echo second
PreDown = echo down
PostDown = echo gone
SaveConfig = true
KillSwitch = on
KillSwitchAllow = lan, 192.0.2.0/24, 2001:db8::1/128
Gateway = nat
Metrics = 127.0.0.1:9586
PublicEndpoint = vpn.example.com:51820
User = pqwg

[Peer]
Name = Zoë's laptop
PublicKey = <pq-public>
PresharedKey = <psk>
AllowedIPs = 10.0.0.2/32, fd00::2/128
Endpoint = [fe80::1%eth0]:51820
PersistentKeepalive = 25

[Peer]
PublicKey = <public>
AllowedIPs = 192.168.0.0/16
Endpoint = 192.0.2.1:7
";
