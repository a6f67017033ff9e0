//! From typed values to text: a section for a file, or the normal form.

use std::fmt::{self, Display};
use std::ops::Deref;
use std::time::Duration;

use pqwg_core::{PeerKey, PrivateKey, Suite};

use super::settings::{Model, Section, Setting};
use super::text::Text;
use super::{Config, Escaped, Interface};

/// A section as it goes into a file. A `key_file` is named in place of its private or public key.
pub(crate) fn section<M: Model>(model: &M, key_file: Option<&str>) -> Text {
    write(model, file_order(M::SECTION), M::written, key_file)
}

pub(super) fn file_order(section: Section) -> Vec<Setting> {
    let mut settings: Vec<_> = Setting::of(section).collect();
    // A peer's keys come last, since the public one may fill a screen.
    settings.sort_by_key(|setting| match setting {
        Setting::Name | Setting::Endpoint => 0,
        Setting::PresharedKey => 2,
        Setting::PublicKey | Setting::PublicKeyFile | Setting::NextPublicKey => 3,
        _ => 1,
    });
    settings
}

/// The normal form, which `pqwgd check` prints. Secrets are hidden, and a post-quantum public key
/// shows as its fingerprint, so it cannot be read back.
impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&show(&self.interface, None))?;
        for peer in &self.peers {
            let key_file = self.classical_key_files.get(&peer.key.fingerprint());
            let key_file = key_file.map(|path| Escaped(path).to_string());
            write!(f, "\n{}", &*show(peer, key_file.as_deref()))?;
        }
        Ok(())
    }
}

fn show<M: Model>(model: &M, key_file: Option<&str>) -> Text {
    write(model, Setting::of(M::SECTION), M::shown, key_file)
}

fn write<M: Model>(
    model: &M,
    settings: impl IntoIterator<Item = Setting>,
    values: fn(&M, Setting) -> Vec<Text>,
    key_file: Option<&str>,
) -> Text {
    let mut text = Text::from(format!("[{:?}]\n", M::SECTION));
    for setting in settings {
        let values = match setting {
            Setting::PrivateKey | Setting::PublicKey if key_file.is_some() => continue,
            Setting::PrivateKeyFile | Setting::PublicKeyFile => lines(key_file),
            _ => values(model, setting),
        };
        for value in values {
            text.push(&entry(setting, &value));
            text.push("\n");
        }
    }
    text
}

/// A line without its ending.
pub(super) fn entry(setting: Setting, value: &str) -> Text {
    Text::from_iter([setting.name(), " = ", value])
}

/// A line for each item. They must not be secret.
pub(super) fn lines(items: impl IntoIterator<Item: Display>) -> Vec<Text> {
    items.into_iter().map(|item| item.to_string().into()).collect()
}

/// A line for each item, with no copy that is not wiped.
pub(super) fn secrets(items: impl IntoIterator<Item: Deref<Target = str>>) -> Vec<Text> {
    items.into_iter().map(|item| Text::from_iter([&*item])).collect()
}

/// One line with commas between the items, or none if there are no items.
pub(super) fn list(items: impl IntoIterator<Item: Display>) -> Vec<Text> {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    lines((!items.is_empty()).then(|| items.join(", ")))
}

pub(super) fn seconds(interval: &Option<Duration>) -> Vec<Text> {
    lines(interval.map(|interval| interval.as_secs()))
}

pub(super) fn dns(interface: &Interface) -> Vec<Text> {
    let servers = interface.dns_servers.iter().map(ToString::to_string);
    list(servers.chain(interface.dns_search.clone()))
}

pub(super) fn hidden_private_key(key: &PrivateKey) -> String {
    match key.suite() {
        Suite::WireGuard => "(hidden)".to_owned(),
        suite => format!("{suite}:(hidden)"),
    }
}

pub(super) fn inline_public_key(key: Option<&PeerKey>) -> Vec<Text> {
    lines(key.and_then(PeerKey::load).map(|key| key.to_inline()))
}

pub(super) fn short_public_key(key: &PeerKey) -> String {
    match key.suite() {
        Suite::WireGuard => key.fingerprint().to_string(),
        suite => format!("{suite}:(fingerprint {})", key.fingerprint()),
    }
}
