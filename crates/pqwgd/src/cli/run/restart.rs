//! Starting again in the same process, so that whoever supervises the daemon keeps hold of it.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

use crate::sys::explain;
use crate::sys::process::own_program;

/// How we were started. An upgrade may replace the binary, the folder, or a link that leads to
/// either, so this is noted before one can.
pub struct Invocation {
    pub program: PathBuf,
    folder: Option<PathBuf>,
}

impl Invocation {
    pub fn own() -> Option<Invocation> {
        Some(Invocation { program: own_path()?, folder: env::current_dir().ok() })
    }

    /// Returns only if it fails.
    pub fn repeat(self) -> io::Error {
        // Only relative arguments need it.
        let _ = self.folder.map(env::set_current_dir);
        let error = Command::new(&self.program).args(env::args_os().skip(1)).exec();
        explain(error, format!("cannot run {}", self.program.display()))
    }
}

fn own_path() -> Option<PathBuf> {
    let real = fs::canonicalize(own_program().ok()?).ok()?;
    let called = PathBuf::from(env::args_os().next()?);
    let search_path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&search_path).map(|folder| folder.join(&called));
    let mut candidates = found.chain(std::path::absolute(&called));
    candidates.find(|path| fs::canonicalize(path).is_ok_and(|it| it == real)).or(Some(real))
}
