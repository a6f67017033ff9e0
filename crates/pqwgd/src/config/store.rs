//! Writing files so that a crash, a full disk or a second writer loses nothing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use super::Error;
use super::parser::folder_of;
use super::text::unreadable;

/// Waits until no other edit is under way in the file's folder. The lock is on the folder because
/// every edit replaces the file. It ends when the result is dropped.
pub(super) fn lock(path: &Path) -> Result<File, Error> {
    let locked = || {
        let folder = File::open(folder_of(&fs::canonicalize(path)?))?;
        folder.lock().map(|()| folder)
    };
    locked().map_err(|error| unreadable(error).at(Some(path), None))
}

pub(super) fn unwritable(path: &Path, error: &io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "permission denied; run as root or as the folder's owner".to_owned()
        }
        io::ErrorKind::AlreadyExists => {
            "it exists already, and is left as it is; choose another name".to_owned()
        }
        _ => format!("it cannot be written: {error}"),
    };
    Error::new(message).at(Some(path), None)
}

/// A file that is removed again unless it is kept.
pub(super) struct Provisional(Option<PathBuf>);

impl Provisional {
    /// Writes `text` durably to a new file that only its owner can read.
    pub fn create(path: &Path, text: &str) -> io::Result<(Self, File)> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        let provisional = Self(Some(path.to_owned()));
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        Ok((provisional, file))
    }

    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Provisional {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            let _ = fs::remove_file(path);
        }
    }
}

/// Hidden, so that no `Include` pattern matches it.
fn temporary_name(path: &Path) -> io::Result<PathBuf> {
    let unique = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(folder_of(path).join(format!(".pqwgd-{unique:016x}.tmp")))
}

pub(super) fn copy_owner(file: &File, model: &Path) -> io::Result<()> {
    let (model, now) = (fs::metadata(model)?, file.metadata()?);
    if (model.uid(), model.gid()) != (now.uid(), now.gid()) {
        fchown(file, Some(model.uid()), Some(model.gid()))?;
    }
    Ok(())
}

/// Gives `file` the owner and mode of `model`.
pub(super) fn make_like(file: &File, model: &Path) -> io::Result<()> {
    copy_owner(file, model)?;
    file.set_permissions(fs::metadata(model)?.permissions())
}

/// A file's next contents, on disk beside it.
pub(super) struct Replacement {
    temporary: PathBuf,
    guard: Provisional,
    target: PathBuf,
}

impl Replacement {
    /// A symbolic link stays one: its target is what gets replaced.
    pub fn prepare(path: &Path, text: &str) -> io::Result<Self> {
        let target = fs::canonicalize(path)?;
        let temporary = temporary_name(&target)?;
        let (guard, file) = Provisional::create(&temporary, text)?;
        make_like(&file, &target)?;
        Ok(Self { temporary, guard, target })
    }

    pub fn commit(self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.target)?;
        self.guard.keep();
        sync_folder(&self.target);
        Ok(())
    }
}

/// Some file systems cannot do this, and the change is made by now.
fn sync_folder(path: &Path) {
    let _ = File::open(folder_of(path)).and_then(|folder| folder.sync_all());
}

pub(super) fn create_folder(folder: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Creates a file that only its owner can read. It never replaces one.
#[cfg(feature = "cli")]
pub fn create(path: &Path, text: &str) -> Result<(), Error> {
    let created = create_folder(folder_of(path)).and_then(|()| Provisional::create(path, text));
    created.map_err(|error| unwritable(path, &error))?.0.keep();
    sync_folder(path);
    Ok(())
}
