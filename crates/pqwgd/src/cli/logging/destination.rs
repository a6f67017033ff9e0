//! Where the log goes besides standard error: a file, or syslog.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::syslog::{Facility, Priority, Severity, syslog};
use rustix::stdio;

use super::writer::{flush, start_writer};
use crate::sys::clock::wait_until;

/// How long hooks' last words are waited for. A helper that one started may never close the pipe.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);

static HAS_LEFT_CALLER: AtomicBool = AtomicBool::new(false);
/// Relays to the log what hooks write to standard error.
static CAPTURE: OnceLock<JoinHandle<()>> = OnceLock::new();

pub enum Destination {
    File(File),
    /// With the tunnel's name, for each line.
    Syslog(String),
}

impl Destination {
    pub fn file(path: &Path) -> Result<Destination, String> {
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        file.map(Destination::File).map_err(|it| format!("cannot open {}: {it}", path.display()))
    }

    fn write_line(&mut self, line: &[u8]) -> io::Result<()> {
        match self {
            Destination::File(file) => file.write_all(line),
            Destination::Syslog(name) => {
                let line = String::from_utf8_lossy(line);
                let (severity, text) = split_severity(line.trim_end());
                let priority = Priority::new(severity, Facility::LOG_DAEMON);
                Ok(syslog(priority, &format!("{name}: {text}"))?)
            }
        }
    }
}

/// syslog has its own time and level. Hooks' output and JSON go as they are.
fn split_severity(line: &str) -> (Severity, &str) {
    let levels = [
        ("ERROR ", Severity::LOG_ERR),
        ("WARN  ", Severity::LOG_WARNING),
        ("INFO  ", Severity::LOG_INFO),
        ("DEBUG ", Severity::LOG_DEBUG),
        ("TRACE ", Severity::LOG_DEBUG),
    ];
    if let Some(failure) = line.strip_prefix("pqwgd: ") {
        return (Severity::LOG_ERR, failure);
    }
    let after_time = line.split_once(' ').map_or("", |(_, rest)| rest);
    let split = |(label, severity)| Some((severity, after_time.strip_prefix::<&str>(label)?));
    levels.into_iter().find_map(split).unwrap_or((Severity::LOG_INFO, line))
}

/// Takes a line with each write.
struct Outputs {
    caller: Option<File>,
    destination: Destination,
}

impl Write for Outputs {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.flush()?;
        if let Some(caller) = &mut self.caller {
            let _ = caller.write_all(line);
        }
        self.destination.write_line(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.caller.take_if(|_| HAS_LEFT_CALLER.load(Ordering::Relaxed));
        Ok(())
    }
}

/// Writes the log to standard error, and to any `destination`. A daemon that `will_detach` takes
/// its hooks' output into the log too.
pub fn start(destination: Option<Destination>, will_detach: bool) -> io::Result<()> {
    let Some(destination) = destination else { return start_writer(io::stderr()) };
    let caller = Some(io::stderr().as_fd().try_clone_to_owned()?.into());
    start_writer(Outputs { caller, destination })?;
    if will_detach {
        let (output, pipe) = io::pipe()?;
        let relay =
            thread::Builder::new().name("pqwg-hooks".into()).spawn(|| super::relay(output))?;
        CAPTURE.get_or_init(|| relay);
        stdio::dup2_stderr(pipe)?;
    }
    Ok(())
}

/// Lets go of the caller's standard error. As in wireguard-go, whoever sets `LOG_LEVEL` and no
/// destination keeps the log there.
pub fn detach() -> io::Result<()> {
    flush();
    if CAPTURE.get().is_some() {
        HAS_LEFT_CALLER.store(true, Ordering::Relaxed);
        flush();
    } else if std::env::var_os("LOG_LEVEL").is_none_or(|level| level.is_empty()) {
        close_stderr()?;
    }
    Ok(())
}

/// Call it once the last hook has run.
pub fn end_capture() {
    if let Some(relay) = CAPTURE.get()
        && close_stderr().is_ok()
    {
        wait_until(DRAIN_TIMEOUT, || relay.is_finished());
    }
}

fn close_stderr() -> io::Result<()> {
    Ok(stdio::dup2_stderr(crate::sys::process::open_null()?)?)
}
