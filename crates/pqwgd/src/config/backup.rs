//! Keeps post-quantum keys through `wg-quick save`.
//!
//! That replaces the file with what `wg showconf` prints, which has no post-quantum private key,
//! and lists such peers' fingerprints as classical keys. So while a tunnel runs, its file has a
//! second, hidden name. A hard link takes no space, and is no second copy of a secret.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::parser::{Parser, Purpose};
use super::settings::Setting;
use super::syntax::Lines;
use super::text::read_file;
use super::{Config, Error, Warning, limits};
use crate::sys::file::folder_of;

/// Reads `path` with `read`, and says how to get back if the file has lost its post-quantum keys.
pub(crate) fn load<'a>(
    path: &'a Path,
    read: impl FnOnce(&'a Path) -> Result<Config, Error>,
) -> Result<Config, Error> {
    let mut loaded = read(path);
    let warning = check(path, loaded.as_ref().ok())?;
    if let Ok(config) = &mut loaded {
        config.warnings.extend(warning);
    }
    loaded
}

/// Fails if `path` is wg-quick's work. With no post-quantum peer to tell by, the keys may have been
/// removed on purpose, and that is only a warning.
pub(super) fn check(path: &Path, loaded: Option<&Config>) -> Result<Option<Warning>, Error> {
    if loaded.is_some_and(is_post_quantum) {
        return Ok(None);
    }
    let Some((real, backup)) = paths(path).filter(|(real, backup)| !is_same(real, backup)) else {
        return Ok(None);
    };
    let parse = |text| Parser::new(Purpose::Run).parse(text, Some(&backup), folder_of(path));
    let Ok(old) = read_file(&backup, limits::FILE).and_then(parse) else { return Ok(None) };
    let advice = format!("to get them back, run `mv {} {}`", backup.display(), real.display());
    if lists_fingerprints_of(&old.config, path) {
        let cause = "`wg-quick save` or `wg-quick down` has dropped its post-quantum keys";
        return Err(Error::new(format!("{cause}; {advice}")).in_file(path));
    }
    let cause = "its post-quantum keys are gone, as after `wg-quick save`";
    let warning = Error::new(format!("{cause}; {advice}, or else remove that file"));
    Ok(Some(Warning(warning.in_file(path))))
}

/// Gives a post-quantum file its second name.
pub(crate) fn keep(path: &Path) {
    let Some((real, backup)) = paths(path) else { return };
    if !is_same(&real, &backup) {
        let _ = fs::remove_file(&backup);
        // Where we can't make a file, wg-quick can hardly replace one.
        let _ = fs::hard_link(real, backup);
    }
}

/// Removes the second name, unless it holds keys that the file has lost.
pub(crate) fn release(path: &Path) {
    let Some((real, backup)) = paths(path).filter(|(_, backup)| backup.exists()) else { return };
    if is_same(&real, &backup) || Config::load(path).is_ok_and(|it| is_post_quantum(&it)) {
        let _ = fs::remove_file(backup);
    }
}

/// The file behind any links, which is the one that wg-quick replaces, and its second name.
fn paths(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let real = fs::canonicalize(path).ok().filter(|real| real.is_file())?;
    let backup = real.with_file_name(format!(".{}.backup", real.file_name()?.display()));
    Some((real, backup))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let inode = |path: &Path| fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()));
    inode(one) == inode(other)
}

pub(crate) fn is_post_quantum(config: &Config) -> bool {
    config.interface.all_private_keys().any(|key| key.suite().is_post_quantum())
}

/// The file may not parse as a whole, since it may have peers and no key.
fn lists_fingerprints_of(old: &Config, path: &Path) -> bool {
    let keys = old.peers.iter().map(|peer| &peer.key).filter(|key| key.suite().is_post_quantum());
    let fingerprints: HashSet<String> = keys.map(|key| key.fingerprint().to_string()).collect();
    let Ok(text) = read_file(path, limits::FILE) else { return false };
    let mut keys = Lines::new(&text).flatten().filter(|it| it.setting == Some(Setting::PublicKey));
    keys.any(|line| fingerprints.contains(&text[line.value]))
}
