//! Going into the background. wg-quick configures the interface as soon as our process returns,
//! so that stays until the daemon has its link and socket, and fails if the daemon does.

use std::io::{self, PipeWriter, Read, Write};

use rustix::stdio;

use crate::cli::{Outcome, logging};
use crate::sys;

/// The process that was started, which waits for the daemon to be ready.
pub struct Caller {
    ready: PipeWriter,
}

/// Returns only in the daemon. The process must not have started a thread yet.
pub fn fork() -> Outcome<Caller> {
    // Needed only later, when a failure could no longer end the start.
    sys::process::open_null()?;
    let (mut readiness, ready) = io::pipe()?;
    let forked = sys::process::fork().map_err(|error| format!("cannot fork: {error}"))?;
    let Some(daemon) = forked else { return Ok(Caller { ready }) };
    drop(ready);
    let is_ready = readiness.read_exact(&mut [0]).is_ok();
    if !is_ready {
        // Lets the daemon say why before the caller carries on.
        let _ = rustix::process::waitpid(Some(daemon), rustix::process::WaitOptions::empty());
    }
    std::process::exit(if is_ready { 0 } else { 1 })
}

impl Caller {
    /// Lets go of the caller's streams, which it may be reading to their end, and lets it exit.
    /// Until now a hook could ask its terminal for a passphrase, and Ctrl-C ended the start.
    pub fn release(mut self) -> io::Result<()> {
        let detached = detach();
        // The tunnel runs either way. A caller that was killed needs no answer.
        let _ = self.ready.write_all(&[1]);
        detached
    }
}

fn detach() -> io::Result<()> {
    rustix::process::setsid()?;
    let nothing = sys::process::open_null()?;
    stdio::dup2_stdin(&nothing)?;
    stdio::dup2_stdout(&nothing)?;
    logging::detach()
}
