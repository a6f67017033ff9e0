//! A whole configuration as a file that reads back the same.

use std::ops::Deref;
use std::path::Path;

use super::settings::{Model, Setting};
use super::text::Text;
use super::writer::{self, lines, secrets};
use super::{Config, Error, Interface, Peer, time, validate};
use crate::sys::file;

impl Config {
    /// Writes [`expose_text`](Self::expose_text) to a file that only this user can read. It
    /// replaces what is at `path` in one step, a symbolic link too. A failure leaves that as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, text) = (path.as_ref(), self.expose_text()?);
        file::replace_among_others(path, text.as_bytes()).map_err(|error| {
            Error::new(format!("it cannot be written: {error}")).caused_by(error).in_file(path)
        })
    }

    /// The text of a file, secrets included, which is wiped when dropped. [`Config::parse`] gives
    /// the same `interface` and `peers` from it. It names no other file, and has no comments.
    ///
    /// This loads or derives every public key, which is slow in the Classic McEliece suites.
    ///
    /// # Errors
    /// If a file could not say the same: a hook of several lines, say, or a name with `#`.
    pub fn expose_text(&self) -> Result<impl Deref<Target = str> + Send + Sync + use<>, Error> {
        validate::config(self)?;
        let about = |peer: &Peer, error| validate::about_peer(error, peer.key.fingerprint());
        let mut text = section(&self.interface)?;
        for peer in &self.peers {
            text.push("\n");
            text.push(&load_keys(peer).and_then(|it| section(&it)).map_err(|it| about(peer, it))?);
        }
        // The parser alone knows all that a value must avoid.
        let read = Config::parse(text.as_bytes(), "").map_err(Error::without_line)?;
        compare(&self.interface, &read.interface)?;
        for (peer, read) in self.peers.iter().zip(&read.peers) {
            compare(peer, read).map_err(|error| about(peer, error))?;
        }
        Ok(text)
    }
}

trait Exported: Model + PartialEq {
    /// As [`Model::written`], but it leaves nothing out and alters nothing.
    fn exact(&self, setting: Setting) -> Vec<Text>;

    /// A setting that differs from `other`'s though both are spelled alike.
    fn unseen_difference(&self, other: &Self) -> Option<Setting>;
}

impl Exported for Interface {
    fn exact(&self, setting: Setting) -> Vec<Text> {
        let commands = match setting {
            Setting::PreUp => &self.pre_up,
            Setting::PostUp => &self.post_up,
            Setting::PreDown => &self.pre_down,
            Setting::PostDown => &self.post_down,
            _ => return self.written(setting),
        };
        // A command may hold a key.
        secrets(commands.iter().map(String::as_str))
    }

    fn unseen_difference(&self, other: &Self) -> Option<Setting> {
        let table = (self.table != other.table).then_some(Setting::Table);
        table.or((self.dns_search != other.dns_search).then_some(Setting::DNS))
    }
}

impl Exported for Peer {
    fn exact(&self, setting: Setting) -> Vec<Text> {
        match setting {
            Setting::Name => lines(&self.name),
            Setting::Expires => lines(self.expires.map(time::to_exact_text)),
            _ => self.written(setting),
        }
    }

    fn unseen_difference(&self, other: &Self) -> Option<Setting> {
        let keepalive = self.persistent_keepalive != other.persistent_keepalive;
        let endpoint = (self.endpoint != other.endpoint).then_some(Setting::Endpoint);
        endpoint.or(keepalive.then_some(Setting::PersistentKeepalive))
    }
}

fn load_keys(peer: &Peer) -> Result<Peer, Error> {
    let mut peer = peer.clone();
    for key in [&mut peer.key].into_iter().chain(&mut peer.next_key) {
        let loaded = key.load().ok_or_else(|| Error::new("its public key cannot be loaded"))?;
        *key = loaded.into();
    }
    Ok(peer)
}

fn section<M: Exported>(model: &M) -> Result<Text, Error> {
    let mut text = Text::from(format!("[{:?}]\n", M::SECTION));
    for setting in writer::file_order(M::SECTION) {
        for value in model.exact(setting) {
            // Before the parser sees it, which would follow an `Include` on the next line.
            if value.contains(['\n', '\r']) {
                return Err(Error::new("a file cannot hold a line break in it").about(setting));
            }
            text.push(&writer::entry(setting, &value));
            text.push("\n");
        }
    }
    Ok(text)
}

fn compare<M: Exported>(given: &M, read: &M) -> Result<(), Error> {
    if given == read {
        return Ok(());
    }
    let spelled = Setting::of(M::SECTION).find(|&it| given.exact(it) != read.exact(it));
    let setting = spelled.or_else(|| given.unseen_difference(read));
    let fix = match setting {
        Some(Setting::Name) => "; give some text with no `#`, and no space at either end",
        Some(Setting::AllowedIPs) => "; list each prefix once, for one peer",
        Some(Setting::PersistentKeepalive) => "; give whole seconds, or None for off",
        Some(Setting::ListenPort | Setting::ListenTCP | Setting::FwMark) => "; give None for 0",
        _ => "",
    };
    let error = Error::new(format!("it would read back from a file as something else{fix}"));
    Err(match setting {
        Some(setting) => error.about(setting),
        None => error,
    })
}
