//! Writing files so that a crash leaves the old contents or the new, and no link is followed.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};

/// A temporary file is hidden, so that no `*` matches it.
const TEMPORARY_PREFIX: &str = ".pqwgd-";
const TEMPORARY_SUFFIX: &str = ".tmp";

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes a folder, and those above it, that only their owner can enter.
pub fn create_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Opens a folder, but not a symbolic link to one.
pub fn open_real_folder(folder: &Path) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(folder, flags, Mode::empty())?.into())
}

/// Removes a file from an open folder, if it can.
pub fn remove(folder: &File, name: impl AsRef<OsStr>) {
    let _ = rustix::fs::unlinkat(folder, name.as_ref(), AtFlags::empty());
}

/// Whether both paths exist, and are the same once their links are followed.
#[cfg(feature = "cli")]
pub fn is_same_path(one: &Path, other: &Path) -> bool {
    fs::canonicalize(one).is_ok_and(|one| fs::canonicalize(other).is_ok_and(|other| one == other))
}

/// Locks `file`, or goes on without the lock if its holder keeps it for long.
#[cfg(target_os = "linux")]
pub fn lock_or_give_up(file: &File) {
    let is_held = || matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock));
    super::clock::wait_until(std::time::Duration::from_secs(2), || !is_held());
}

/// Gives an open file or folder the owner and group of `model`.
pub fn copy_owner(file: &File, model: &Metadata) -> io::Result<()> {
    let now = file.metadata()?;
    if (model.uid(), model.gid()) != (now.uid(), now.gid()) {
        fchown(file, Some(model.uid()), Some(model.gid()))?;
    }
    Ok(())
}

/// Replaces `path` in one step, with a file that only its owner can read.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    Replacement::prepare(path, contents, None)?.commit()
}

/// The same, where several writers may be at work. A crash can leave a temporary file for good.
pub fn replace_among_others(path: &Path, contents: &[u8]) -> io::Result<()> {
    let tag = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Replacement::prepare_as(&format!("{tag:016x}"), path, contents, None)?.commit()
}

/// Removes what killed processes left of their replacements in `folder`.
pub fn remove_temporary_files(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(TEMPORARY_PREFIX) && name.ends_with(TEMPORARY_SUFFIX) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// A file that did not exist before, and is removed again unless it is kept.
pub struct NewFile {
    folder: File,
    name: OsString,
    is_kept: bool,
}

impl NewFile {
    /// It gets the owner and mode of `model`. Without one, only its owner can read it.
    pub fn write(
        folder: File,
        name: impl Into<OsString>,
        contents: &[u8],
        model: Option<&Metadata>,
    ) -> io::Result<Self> {
        Self::write_with(folder, name.into(), contents, |file| {
            let Some(model) = model else { return Ok(()) };
            copy_owner(file, model)?;
            file.set_permissions(model.permissions())
        })
    }

    /// It gets the owner of `model`, who alone can read it.
    pub fn write_secret(
        folder: File,
        name: &str,
        contents: &[u8],
        model: &Metadata,
    ) -> io::Result<Self> {
        Self::write_with(folder, name.into(), contents, |file| copy_owner(file, model))
    }

    fn write_with(
        folder: File,
        name: OsString,
        contents: &[u8],
        set_access: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<Self> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file =
            File::from(rustix::fs::openat(&folder, &name, flags, Mode::RUSR | Mode::WUSR)?);
        let new = Self { folder, name, is_kept: false };
        file.write_all(contents)?;
        set_access(&file)?;
        file.sync_all()?;
        Ok(new)
    }

    pub fn keep(mut self) {
        self.is_kept = true;
        // Some file systems cannot do this, and the change is made by now.
        let _ = self.folder.sync_all();
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if !self.is_kept {
            remove(&self.folder, &self.name);
        }
    }
}

/// [`replace`] in two steps: a file's next contents, on disk beside it.
pub struct Replacement {
    temporary: NewFile,
    target: OsString,
}

impl Replacement {
    /// Takes `model` as [`NewFile::write`] does.
    pub fn prepare(path: &Path, contents: &[u8], model: Option<&Metadata>) -> io::Result<Self> {
        let stem = path.file_name().unwrap_or_default().to_string_lossy();
        Self::prepare_as(&stem, path, contents, model)
    }

    fn prepare_as(
        stem: &str,
        path: &Path,
        contents: &[u8],
        model: Option<&Metadata>,
    ) -> io::Result<Self> {
        let folder = File::open(folder_of(path))?;
        let target = path.file_name().ok_or(io::ErrorKind::InvalidFilename)?.to_owned();
        let name = format!("{TEMPORARY_PREFIX}{stem}{TEMPORARY_SUFFIX}");
        // One that a crash left is removed, not opened: it could be a link to anywhere.
        remove(&folder, &name);
        Ok(Self { temporary: NewFile::write(folder, name, contents, model)?, target })
    }

    pub fn commit(self) -> io::Result<()> {
        let NewFile { folder, name, .. } = &self.temporary;
        rustix::fs::renameat(folder, name, folder, &self.target)?;
        self.temporary.keep();
        Ok(())
    }

    /// The same, but it fails if the file exists.
    #[cfg(feature = "cli")]
    pub fn commit_as_new(self) -> io::Result<()> {
        let NewFile { folder, name, .. } = &self.temporary;
        rustix::fs::linkat(folder, name, folder, &self.target, AtFlags::empty())?;
        remove(folder, name);
        self.temporary.keep();
        Ok(())
    }
}
