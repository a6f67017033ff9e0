//! From files to a [`Config`]: sections, key files and `Include`.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, mem};

use pqwg_core::{PeerKey, PrivateKey, Protocol, PublicKey, Suite};

use super::error::{Error, Warning, unreadable};
use super::prefixes::{AddressSet, drop_repeats};
use super::settings::{Section, Setting};
use super::syntax::Lines;
use super::text::{Text, read_file};
use super::values::{self, PrefixList};
use super::{Config, DEFAULT_PORT, Endpoint, Interface, Peer, consistency, keys, limits, validate};
use crate::sys::file::folder_of;

/// A line of one of the files in [`Parsed::files`]. Line 0 is the file as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Location {
    pub file: usize,
    pub line: usize,
}

/// A configuration, and where its parts came from.
#[derive(Default)]
pub(super) struct Parsed {
    pub config: Config,
    /// The main file, unless the text came from memory, and then the included ones.
    pub files: Vec<Option<PathBuf>>,
    /// Their texts, if the purpose is [`Purpose::Edit`].
    pub texts: Vec<Text>,
    /// The `[Peer]` line of each peer.
    pub peer_headers: Vec<Location>,
    /// Every line that gave a private key, also where a later one replaced it.
    pub private_keys: Vec<(Location, PrivateKey)>,
    pub old_private_keys: Vec<(Location, PrivateKey)>,
    unlisted_warnings: usize,
}

impl Parsed {
    pub fn locate(&self, error: Error, at: Location) -> Error {
        error.at(self.files[at.file].as_deref(), (at.line > 0).then_some(at.line))
    }

    pub fn warn(&mut self, message: impl Into<String>, at: Location) {
        if self.config.warnings.len() < limits::WARNINGS {
            let warning = Warning(self.locate(Error::new(message), at));
            self.config.warnings.push(warning);
        } else {
            self.unlisted_warnings += 1;
        }
    }
}

/// What goes into a [`Peer`] only once its section has ended.
#[derive(Default)]
pub(super) struct PendingPeer {
    header: Location,
    key: Option<PeerKey>,
    pub allowed: PrefixList,
    pub disallowed: PrefixList,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Purpose {
    #[default]
    Run,
    /// Also read the bodies of the key files that are otherwise read on demand.
    Verify,
    Edit,
}

#[derive(Default)]
pub(super) struct Parser {
    pub pending: PendingPeer,
    parsed: Parsed,
    purpose: Purpose,
    location: Location,
    /// Where the relative paths of the present file start.
    folder: PathBuf,
    holds_secrets: bool,
    includes: Vec<(Location, String)>,
    /// Its default ports are `ListenPort` and `ListenTCP`, which may come later.
    public_endpoint: Option<String>,
    prefix_count: usize,
}

impl Parser {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, ..Self::default() }
    }

    pub fn load(self, path: &Path) -> Result<Parsed, Error> {
        let text = read_file(path, limits::FILE).map_err(|error| error.in_file(path))?;
        self.parse(text, Some(path), folder_of(path))
    }

    pub fn parse(
        mut self,
        text: Text,
        path: Option<&Path>,
        folder: &Path,
    ) -> Result<Parsed, Error> {
        // Key files are opened again long after this, whatever the working directory is by then.
        let folder = std::path::absolute(folder.join("."))
            .map_err(|error| unreadable(error).at(path, None))?;
        let mut interface = self.read_text(text, path, &folder)?;
        self.read_included_files(path, &folder)?;

        if let Some(text) = &self.public_endpoint {
            let tcp_port = |protocol| interface.listen_tcp.filter(|_| protocol == Protocol::Tcp);
            let port = |it| tcp_port(it).or(interface.listen_port).or(Some(DEFAULT_PORT));
            interface.public_endpoint = Some(Endpoint::parse(text, port)?);
        }
        drop_repeats(&mut interface.addresses);
        let mut parsed = self.parsed;
        parsed.config.interface = interface;
        parsed.config.peers.shrink_to_fit();
        parsed.config.is_parsed = true;
        consistency::check(&mut parsed)?;
        if parsed.unlisted_warnings > 0 {
            let more = Error::new(format!("and {} more warnings", parsed.unlisted_warnings));
            parsed.config.warnings.push(Warning(more.at(path, None)));
        }
        Ok(parsed)
    }

    /// Takes in one file's peers, and returns its `[Interface]`.
    fn read_text(
        &mut self,
        text: Text,
        path: Option<&Path>,
        folder: &Path,
    ) -> Result<Interface, Error> {
        self.location = Location { file: self.parsed.files.len(), line: 0 };
        self.folder = folder.to_owned();
        self.holds_secrets = false;
        self.parsed.files.push(path.map(Path::to_owned));
        let interface =
            self.read_lines(&text).map_err(|error| self.parsed.locate(error, self.location))?;
        if let Some(path) = path {
            self.location.line = 0;
            if self.holds_secrets && others_can_read(path) {
                self.warn("the file holds keys and other users can read it; run `chmod 600` on it");
            }
            self.warn_if_writable(path, "the file");
        }
        if self.purpose == Purpose::Edit {
            self.parsed.texts.push(text);
        }
        Ok(interface)
    }

    fn read_lines(&mut self, text: &str) -> Result<Interface, Error> {
        let is_included = self.location.file > 0;
        let no_key = PublicKey::from_bytes(Suite::WireGuard, &[0; 32]).expect("it has 32 bytes");
        let blank_peer = Peer::new(no_key);
        let mut interface = Interface::default();
        let mut peer = blank_peer.clone();
        let mut section = None;
        for line in Lines::new(text) {
            let line = line?;
            self.location.line = line.number;
            if let Some(setting) = line.setting {
                if section != Some(line.section) {
                    return Err(Error::new(format!(
                        "{setting} belongs under [{:?}]; move it, or add that line above",
                        line.section
                    )));
                }
                self.holds_secrets |= matches!(
                    setting,
                    Setting::PrivateKey
                        | Setting::OldPrivateKey
                        | Setting::PresharedKey
                        | Setting::Invitation
                );
                let read = setting.read(&text[line.value], self, &mut interface, &mut peer);
                read.map_err(|error| error.about(setting))?;
            } else if is_included && line.section == Section::Interface {
                return Err(Error::new("an included file may hold only [Peer] sections"));
            } else {
                if section.replace(line.section) == Some(Section::Peer) {
                    self.finish_peer(mem::replace(&mut peer, blank_peer.clone()))?;
                }
                self.pending.header = self.location;
            }
        }
        if section == Some(Section::Peer) {
            self.finish_peer(peer)?;
        } else if section.is_none() && !is_included {
            return Err(Error::new("there is no [Interface] section; `pqwgd init` writes one"));
        }
        Ok(interface)
    }

    fn finish_peer(&mut self, mut peer: Peer) -> Result<(), Error> {
        let PendingPeer { header, key, allowed, disallowed } = mem::take(&mut self.pending);
        let at_header = |error: Error| error.at(None, header.line);
        let invitation = peer.invitation.as_ref().filter(|it| !it.is_used);
        peer.key = key.or(invitation.map(|it| it.token.guest_key().into())).ok_or_else(|| {
            at_header(Error::new("this peer has no key; add PublicKey or PublicKeyFile"))
        })?;
        validate::next_key(&peer)
            .map_err(|error| at_header(error.about(Setting::NextPublicKey)))?;
        let mut allowed = allowed.finish();
        let disallowed = disallowed.finish();
        if !disallowed.is_empty() {
            let disallowed = AddressSet::new(disallowed);
            drop_repeats(&mut allowed);
            let rest = allowed.iter().flat_map(|&prefix| disallowed.cut_from(prefix));
            allowed = rest.take(limits::PREFIXES - self.prefix_count + 1).collect();
        }
        validate::totals(self.parsed.config.peers.len() + 1, self.prefix_count + allowed.len())
            .map_err(at_header)?;
        drop_repeats(&mut allowed);
        self.prefix_count += allowed.len();
        peer.allowed_ips = allowed;
        self.parsed.peer_headers.push(header);
        self.parsed.config.peers.push(peer);
        Ok(())
    }

    /// Each file is read once, however many patterns match it, and the main file not again.
    fn read_included_files(&mut self, main: Option<&Path>, folder: &Path) -> Result<(), Error> {
        let mut seen: HashSet<PathBuf> =
            main.and_then(|path| fs::canonicalize(path).ok()).into_iter().collect();
        for (location, pattern) in mem::take(&mut self.includes) {
            let at_include = |error: Error| error.about(Setting::Include).at(main, location.line);
            let paths =
                matches(folder, &pattern).map_err(|error| at_include(error.about(&pattern)))?;
            if paths.is_empty() {
                self.parsed.warn(format!("Include: {pattern} matches no file"), location);
            }
            for path in paths {
                if fs::canonicalize(&path).is_ok_and(|real| !seen.insert(real)) {
                    continue;
                }
                let text = read_file(&path, limits::FILE).map_err(|error| match error.line() {
                    Some(_) => error.in_file(&path),
                    None => at_include(error.about(path.display())),
                })?;
                self.read_text(text, Some(&path), folder_of(&path))?;
            }
        }
        Ok(())
    }

    fn warn(&mut self, message: impl Into<String>) {
        self.parsed.warn(message, self.location);
    }

    /// Whoever can change a file can run hooks as root, or become a peer.
    fn warn_if_writable(&mut self, path: &Path, subject: &str) {
        let Some(mode) = mode_of_file(path) else { return };
        // Anybody can replace a file in a folder that is open to all and not sticky.
        let folder = fs::metadata(folder_of(path));
        if mode & 0o022 != 0 || folder.is_ok_and(|folder| folder.mode() & 0o1002 == 0o002) {
            self.warn(format!(
                "other users can change {subject}; run `chmod go-w` on it and on its folder"
            ));
        }
    }
}

/// The settings that take more than a value for a field.
impl Parser {
    pub fn include(&mut self, pattern: &str) {
        self.includes.push((self.location, pattern.to_owned()));
    }

    pub fn set_public_endpoint(&mut self, value: &str) -> Result<(), Error> {
        Endpoint::parse(value, |_| Some(DEFAULT_PORT))?;
        self.public_endpoint = Some(value.to_owned());
        Ok(())
    }

    pub fn set_private_key(&mut self, interface: &mut Interface, key: PrivateKey) {
        if keys::may_be_public(&key) {
            self.warn(
                "`wg genkey` did not make this private key; if it is a public key, replace it",
            );
        }
        self.parsed.private_keys.push((self.location, key.clone()));
        let suite = key.suite();
        if let Some(earlier) = interface.private_keys.iter_mut().find(|it| it.suite() == suite) {
            *earlier = key;
            self.warn(format!("this replaces an earlier {suite} private key; remove one"));
        } else {
            interface.private_keys.push(key);
        }
    }

    pub fn add_old_private_key(
        &mut self,
        interface: &mut Interface,
        key: PrivateKey,
    ) -> Result<(), Error> {
        if interface.old_private_keys.contains(&key) {
            return Err(Error::new("this key is listed twice; remove one"));
        }
        self.parsed.old_private_keys.push((self.location, key.clone()));
        interface.old_private_keys.push(key);
        validate::old_keys(&interface.old_private_keys)
    }

    /// wg lets the last key win, but a forgotten `[Peer]` must not hand a post-quantum peer's
    /// addresses to another key.
    pub fn set_public_key(&mut self, key: PeerKey) -> Result<(), Error> {
        const MESSAGE: &str =
            "this peer already has a public key; remove one, or add a [Peer] line above";
        if let Some(earlier) = &self.pending.key {
            if key.suite().is_post_quantum() || earlier.suite().is_post_quantum() {
                return Err(Error::new(MESSAGE));
            }
            self.warn(MESSAGE);
        }
        self.pending.key = Some(key);
        Ok(())
    }

    pub fn index_public_key(&mut self, value: &str) -> Result<PeerKey, Error> {
        let path = self.key_file(value)?;
        keys::index_public_key(path, self.purpose == Purpose::Verify).map_err(|it| it.about(value))
    }

    pub fn read_public_key_file(&mut self, value: &str) -> Result<(), Error> {
        let key = self.index_public_key(value)?;
        if key.suite() == Suite::WireGuard {
            self.parsed.config.classical_key_files.insert(key.fingerprint(), value.to_owned());
        }
        self.set_public_key(key)
    }

    pub fn read_secret_file<T>(
        &mut self,
        value: &str,
        parse: fn(&str) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let path = self.key_file(value)?;
        if others_can_read(&path) {
            self.warn(format!("other users can read the key file {value}; run `chmod 600` on it"));
        }
        let key = read_file(&path, limits::KEY_FILE).and_then(|text| parse(&text));
        key.map_err(|error| error.about(value))
    }

    fn key_file(&mut self, value: &str) -> Result<PathBuf, Error> {
        let path = self.folder.join(values::path(value)?);
        self.warn_if_writable(&path, &format!("the key file {value}"));
        Ok(path)
    }
}

pub(super) fn set_next_key(peer: &mut Peer, key: PeerKey) -> Result<(), Error> {
    match peer.next_key.replace(key) {
        Some(_) => Err(Error::new("this peer already has a next key; remove one")),
        None => Ok(()),
    }
}

/// `None` for a pipe or a terminal, whose mode says nothing about its contents.
fn mode_of_file(path: &Path) -> Option<u32> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| metadata.mode())
}

pub(super) fn others_can_read(path: &Path) -> bool {
    mode_of_file(path).is_some_and(|mode| mode & 0o044 != 0)
}

/// The files that a glob matches, in order. Like a shell's, `*` leaves out hidden files.
fn matches(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>, Error> {
    if !pattern.contains(['*', '?', '[']) {
        return Ok(vec![folder.join(pattern)]);
    }
    let full = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths =
        glob::glob_with(&full.to_string_lossy(), options).map_err(|error| Error::new(error.msg))?;
    paths
        .filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()))
        .map(|path| path.map_err(|error| unreadable(error.into())))
        .collect()
}
