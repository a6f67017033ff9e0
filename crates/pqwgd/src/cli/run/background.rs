//! Going into the background. wg-quick configures the interface as soon as our process returns,
//! so the parent stays until the child has its link and socket, and fails if the child does.

use std::fs::{File, OpenOptions};
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::stdio;

use crate::cli::Outcome;

/// The child's hold on its waiting parent.
pub struct Parent {
    ready: PipeWriter,
    log: Option<File>,
}

/// Returns only in the child. The process must not have started a thread yet.
pub fn fork(log: Option<&Path>) -> Outcome<Parent> {
    let open = |path: &Path| {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
        file.map_err(|error| format!("cannot open {}: {error}", path.display()))
    };
    let log = log.map(open).transpose()?;
    let (mut readiness, ready) = io::pipe()?;

    // SAFETY: the process has one thread, so the child inherits no lock that another holds.
    match unsafe { libc::fork() } {
        -1 => Err(format!("cannot fork: {}", io::Error::last_os_error()).into()),
        0 => {
            rustix::process::setsid()?;
            Ok(Parent { ready, log })
        }
        child => {
            drop(ready);
            let is_ready = readiness.read_exact(&mut [0]).is_ok();
            if !is_ready {
                // Lets the child say why before the caller carries on.
                let child = rustix::process::Pid::from_raw(child);
                let _ = rustix::process::waitpid(child, rustix::process::WaitOptions::empty());
            }
            std::process::exit(if is_ready { 0 } else { 1 })
        }
    }
}

impl Parent {
    /// Lets go of the caller's streams, which it may be reading to their end, and lets the parent
    /// exit. As in wireguard-go, whoever sets `LOG_LEVEL` keeps the log on standard error.
    pub fn release(mut self) -> io::Result<()> {
        let nothing = OpenOptions::new().read(true).write(true).open("/dev/null")?;
        stdio::dup2_stdin(&nothing)?;
        stdio::dup2_stdout(&nothing)?;
        let wants_log = std::env::var_os("LOG_LEVEL").is_some_and(|level| !level.is_empty());
        if self.log.is_some() || !wants_log {
            stdio::dup2_stderr(self.log.as_ref().unwrap_or(&nothing))?;
        }
        // A parent that was killed needs no answer.
        let _ = self.ready.write_all(&[1]);
        Ok(())
    }
}
