//! An edit of a configuration on disk: locked against others, checked, then swapped in.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind::*};
use std::path::{Path, PathBuf};

use pqwg_core::{Fingerprint, PublicKey};

use super::document::{Block, Document};
use super::error::{DENIED_TO_ROOT, Error, unreadable};
use super::parser::{Parsed, Parser, Purpose};
use super::settings::{Model, Section, Setting};
use super::text::{Text, read_file};
use super::{Config, Peer, backup, keys, limits, name, values, writer};
use crate::sys::file::{self, NewFile, Replacement, folder_of};

const PUBLIC: &str = ".pub";

/// Creates a file that only its owner can read. It never replaces one, and removes the new one
/// unless that is kept.
#[cfg(feature = "cli")]
pub(crate) fn create(path: &Path, text: &str) -> Result<NewFile, Error> {
    let write = || {
        file::create_private_folder(folder_of(path))?;
        let name = path.file_name().unwrap_or_default();
        NewFile::write(File::open(folder_of(path))?, name, text.as_bytes(), None)
    };
    write().map_err(unwritable(path))
}

/// A configuration that is being edited. It stays as it is until [`Self::commit`].
pub(crate) struct FileEditor {
    path: PathBuf,
    pub(super) parsed: Parsed,
    /// The main file, then the included ones.
    documents: Vec<Document>,
    new_key_files: Vec<NewFile>,
    unused_key_files: Vec<String>,
    // Last, so that it is released only after unwanted files are gone.
    _lock: File,
}

impl FileEditor {
    /// Waits for other edits to end, reads the configuration, and clears up after killed edits.
    pub fn open(path: &Path) -> Result<Self, Error> {
        // On the folder, because every edit replaces the file.
        let lock = real_folder_of(path)
            .and_then(File::open)
            .and_then(|folder| folder.lock().map(|()| folder))
            .map_err(|error| unreadable(error).in_file(path))?;
        let parsed = Parser::new(Purpose::Edit).load(path);
        backup::check(path, parsed.as_ref().ok().map(|parsed| &parsed.config))?;
        let mut parsed = parsed?;
        let folders: HashSet<PathBuf> =
            parsed.files.iter().flatten().flat_map(|path| real_folder_of(path)).collect();
        folders.iter().for_each(|folder| file::remove_temporary_files(folder));
        Ok(Self {
            path: path.to_owned(),
            documents: parsed.texts.drain(..).map(Document::new).collect::<Result<_, _>>()?,
            parsed,
            new_key_files: Vec::new(),
            unused_key_files: Vec::new(),
            _lock: lock,
        })
    }

    /// The configuration as it was read.
    pub fn config(&self) -> &Config {
        &self.parsed.config
    }

    #[cfg(feature = "cli")]
    pub(super) fn main_document(&self) -> &Document {
        &self.documents[0]
    }

    pub(super) fn interface_block(&mut self) -> (&mut Document, Block) {
        let block = self.documents[0].interface();
        (&mut self.documents[0], block)
    }

    pub(super) fn peer_block(&mut self, index: usize) -> (&mut Document, Block) {
        let header = self.parsed.peer_headers[index];
        let block = self.documents[header.file].block_at(header.line);
        (&mut self.documents[header.file], block)
    }

    /// The file that holds the peer at `index`, or that would hold a new one.
    #[cfg(feature = "cli")]
    pub fn file_of_peer(&self, index: Option<usize>) -> &Path {
        let file = index.map_or(0, |index| self.parsed.peer_headers[index].file);
        self.parsed.files[file].as_deref().unwrap_or(&self.path)
    }

    pub(super) fn is_included(&self, index: usize) -> bool {
        self.parsed.peer_headers[index].file > 0
    }

    /// Appends a peer to the main file.
    pub fn add_peer(&mut self, peer: &Peer) -> Result<(), Error> {
        let key_file = self.key_file_for(peer)?;
        let section = writer::section(peer, key_file.as_deref());
        self.documents[0].append(Text::from_iter(["\n", &section]));
        Ok(())
    }

    /// Rewrites the lines in which `new` differs from the peer at `index` of [`Self::config`].
    pub fn update_peer(&mut self, index: usize, new: &Peer) -> Result<(), Error> {
        let old = self.config().peers[index].clone();
        if new.key != old.key {
            self.discard_key_file(index);
            let (setting, value) = match self.key_file_in(index, &old, new)? {
                Some(path) => (Setting::PublicKeyFile, writer::lines([path])),
                None => (Setting::PublicKey, new.written(Setting::PublicKey)),
            };
            let (document, block) = self.peer_block(index);
            document.replace(block.entries(Setting::PublicKey), block.end(), setting, value);
        }
        let (document, block) = self.peer_block(index);
        for setting in Setting::of(Section::Peer) {
            let differs = match setting {
                Setting::PublicKey => false,
                Setting::NextPublicKey => new.next_key != old.next_key,
                _ => new.written(setting) != old.written(setting),
            };
            if differs {
                document.set(&block, setting, new.written(setting));
            }
        }
        Ok(())
    }

    /// The file that holds the new key of the peer at `index`, as its section should name it.
    fn key_file_in(
        &mut self,
        index: usize,
        old: &Peer,
        new: &Peer,
    ) -> Result<Option<String>, Error> {
        let (document, block) = self.peer_block(index);
        if let Some(line) = block.entries(Setting::NextPublicKeyFile).next()
            && old.next_key.as_ref() == Some(&new.key)
        {
            return Ok(Some(document.value(line).to_owned()));
        }
        let mut key_file = self.key_file_for(new)?;
        if let Some(path) = key_file.as_mut().filter(|_| self.is_included(index)) {
            let whole = std::path::absolute(folder_of(&self.path).join(&path));
            *path = whole.map_err(unreadable)?.display().to_string();
        }
        Ok(key_file)
    }

    /// Removes the peer at `index` of [`Self::config`].
    pub fn remove_peer(&mut self, index: usize) {
        self.discard_key_file(index);
        let (document, block) = self.peer_block(index);
        document.remove(&block);
    }

    /// A McEliece key gets a file of its own, to be read on demand.
    fn key_file_for(&mut self, peer: &Peer) -> Result<Option<String>, Error> {
        let key =
            peer.key.load().ok_or_else(|| Error::new("a new peer's public key is unavailable"))?;
        key.suite().uses_mceliece().then(|| self.write_public_key(&key)).transpose()
    }

    /// Has the commit remove a peer's key file, if we wrote that.
    fn discard_key_file(&mut self, index: usize) {
        let name = key_file_name(self.config().peers[index].key.fingerprint(), PUBLIC);
        let (document, block) = self.peer_block(index);
        let path =
            block.entries(Setting::PublicKeyFile).next().map(|it| document.value(it).to_owned());
        if !self.is_included(index) {
            self.discard_if_ours(path.as_deref(), name);
        }
    }

    /// Has the commit remove the file at `path`, if that is `name` in our folder of keys.
    pub(super) fn discard_if_ours(&mut self, path: Option<&str>, name: String) {
        let ours = format!("{}/{name}", self.key_folder_name());
        if path.is_some_and(|path| values::path(path) == Ok(&ours)) {
            self.unused_key_files.push(name);
        }
    }

    fn key_folder_name(&self) -> String {
        name::as_file_name(&self.path.file_stem().unwrap_or_default().to_string_lossy()) + ".keys"
    }

    fn key_folder(&self) -> PathBuf {
        folder_of(&self.path).join(self.key_folder_name())
    }

    /// Returns its path from the main file's folder.
    fn write_public_key(&mut self, key: &PublicKey) -> Result<String, Error> {
        let name = key_file_name(key.fingerprint(), PUBLIC);
        if keys::read_public_key(&self.key_folder().join(&name)).as_ref() == Ok(key) {
            return Ok(format!("{}/{name}", self.key_folder_name()));
        }
        self.write_key_file(&name, &key.to_file())
    }

    /// Returns its path from the main file's folder. Only its owner can read a private key.
    pub(super) fn write_key_file(&mut self, name: &str, text: &str) -> Result<String, Error> {
        let path = self.key_folder();
        // Root may be editing for a user, who must not choose where it writes.
        if path.is_symlink() {
            return Err(Error::new("it is a symbolic link; make it a folder").in_file(&path));
        }
        let write = || {
            let model = fs::metadata(&self.path)?;
            file::create_private_folder(&path)?;
            let folder = file::open_real_folder(&path)?;
            file::copy_owner(&folder, &model)?;
            // A killed edit may have left part of it.
            file::remove(&folder, name);
            if name.ends_with(PUBLIC) {
                return NewFile::write(folder, name, text.as_bytes(), Some(&model));
            }
            NewFile::write_secret(folder, name, text.as_bytes(), &model)
        };
        let new = write().map_err(unwritable(&path))?;
        self.new_key_files.push(new);
        Ok(format!("{}/{name}", self.key_folder_name()))
    }

    /// Checks the result, and swaps the new files in, each in one step.
    pub fn commit(self) -> Result<(), Error> {
        self.commit_after(|| Ok(()))
    }

    /// Calls `when_ready` once the new files are checked and on disk. If it fails, nothing changes.
    pub fn commit_after<E: From<Error>>(
        mut self,
        when_ready: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let mut replacements = Vec::new();
        let files = self.documents.iter_mut().zip(self.parsed.files.iter().flatten());
        for (document, path) in files {
            let Some(text) = document.changed() else { continue };
            // A symbolic link stays one: the file that was read through it is replaced.
            let prepare = |real: PathBuf| {
                Replacement::prepare(&real, text.as_bytes(), Some(&real.metadata()?))
            };
            let replacement = fs::canonicalize(path).and_then(prepare);
            replacements.push((document, path, replacement.map_err(unwritable(path))?));
            if *path == self.path {
                let checked = Parser::new(Purpose::Run).parse(text, Some(path), folder_of(path));
                let cause = "nothing was changed, since the result is invalid";
                checked.map_err(|error| Error::new(format!("{cause}: {error}")))?;
            }
        }
        when_ready()?;
        // Text editors know nothing of our lock.
        for (document, path, _) in &replacements {
            let now = read_file(path, limits::FILE).map_err(|error| error.in_file(path))?;
            if *now != *document.original {
                let error = Error::new("another program changed it meanwhile; try again");
                return Err(error.in_file(path).into());
            }
        }
        for (_, path, replacement) in replacements {
            replacement.commit().map_err(unwritable(path))?;
            self.new_key_files.drain(..).for_each(NewFile::keep);
        }
        if let Ok(folder) = file::open_real_folder(&self.key_folder()) {
            self.unused_key_files.iter().for_each(|name| file::remove(&folder, name));
        }
        Ok(())
    }
}

fn real_folder_of(path: &Path) -> io::Result<PathBuf> {
    Ok(folder_of(&fs::canonicalize(path)?).to_owned())
}

/// The name comes from the key, so it can be no other's.
pub(crate) fn key_file_name(key: Fingerprint, extension: &str) -> String {
    format!("{:x}{extension}", base16ct::HexDisplay(&key.as_bytes()[..16]))
}

pub(crate) fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    |error| {
        let message = match error.kind() {
            PermissionDenied if rustix::process::geteuid().is_root() => DENIED_TO_ROOT,
            PermissionDenied => {
                "permission denied; run as root or as the folder's owner, who must be in the file's group"
            }
            AlreadyExists => "it exists already, and is left as it is; choose another name",
            _ => &format!("it cannot be written: {error}"),
        };
        Error::new(message).in_file(path)
    }
}
