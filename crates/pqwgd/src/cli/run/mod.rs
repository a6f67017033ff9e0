//! `pqwgd --config FILE`, `pqwgd up` and `pqwgd IFACE`: one tunnel, until a signal or its own end.

mod background;
mod restart;
mod setup;
mod signals;
mod supervisor;
pub(super) mod systemd;

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{self, PathBuf};

use restart::Invocation;
use setup::Source;
pub use setup::state_directory;
use signals::Stop;
use supervisor::Ended;

use super::args::{DaemonArgs, RunArgs};
use super::logging::{self, Destination};
use super::privsep::Child;
use super::run_file::{Claim, Run, Stage};
use super::{Outcome, wrong_usage};
use crate::{config, sys};

pub fn run(args: &RunArgs) -> Outcome {
    let name = args.config.as_deref().map(config::name::of_file).or(args.interface.clone());
    let name = name.ok_or_else(|| wrong_usage("give --config FILE or an interface"))?;
    if args.tun_fd().is_some() && args.tun_fd() == args.uapi_fd() {
        return Err(wrong_usage("the TUN device and the control socket are the same descriptor"));
    }
    // Before anything is opened, so that a wrong number can't name a descriptor of our own.
    let tun = args.tun_fd().map(inherit).transpose()?;
    let control = args.uapi_fd().map(inherit).transpose()?;
    let source = Source { name, file: args.config.clone(), tun, control, threads: args.threads() };
    // boringtun-cli ignores the log file in the foreground, even one that can't be opened.
    let log = args.daemon.log.as_deref().filter(|_| args.config.is_some() || !args.foreground());
    let destination = log.map(Destination::file).transpose()?;
    serve(source, &args.daemon, destination, !args.foreground())
}

pub fn in_background(file: PathBuf, args: &DaemonArgs) -> Outcome {
    let name = config::name::of_file(&file);
    let destination = args.log.as_deref().map(Destination::file).transpose()?;
    let destination = destination.unwrap_or_else(|| Destination::Syslog(name.clone()));
    let source = Source { name, file: Some(file), tun: None, control: None, threads: args.threads };
    serve(source, args, Some(destination), true)
}

fn serve(
    source: Source,
    args: &DaemonArgs,
    destination: Option<Destination>,
    will_detach: bool,
) -> Outcome {
    config::name::check(&source.name)
        .map_err(|_| crate::Error::InvalidName(source.name.clone()))?;
    sys::process::forbid_core_dumps()?;
    let caller = will_detach.then(background::fork).transpose()?;
    logging::init(args.log_level(), args.log_format);
    sys::memory::keep_little();
    // Each name lookup takes a few, and macOS starts with 256.
    sys::process::allow_descriptors(1024);
    let invocation = Invocation::own().filter(|_| source.can_start_again());
    let can_restart = invocation.is_some();

    let child = Child::start()?;
    logging::start(destination, will_detach)?;
    let mut claim = None;
    let prepared = claim_name(&source, args, invocation.as_ref()).and_then(|claimed| {
        claim = claimed;
        setup::prepare(source)
    });
    let ended = match prepared {
        Ok(setup) => supervisor::supervise(setup, child, caller, claim.as_mut(), can_restart),
        Err(error) => {
            let _ = child.handle.end(false);
            Err(error)
        }
    };
    let Ended { mut outcome, stop } =
        ended.unwrap_or_else(|it| Ended { outcome: Err(it), stop: None });
    logging::end_capture();
    if let Some(invocation) = invocation.filter(|_| stop == Some(Stop::AndRestart)) {
        if let Err(error) = &outcome {
            tracing::error!("{error}");
        }
        logging::flush();
        claim.iter_mut().for_each(|claim| claim.set_stage(Stage::Restarting));
        outcome = Err(invocation.repeat().into());
    }
    let failure = outcome.as_ref().err().map(ToString::to_string);
    // Standard error may be stuck, so the error goes through the log's queue too.
    if let Some(failure) = &failure {
        logging::write_line(format!("pqwgd: {failure}\n"));
    }
    if let Some(claim) = &mut claim {
        claim.end(failure, stop == Some(Stop::ForGood));
    }
    logging::exit(outcome.unwrap_or(1))
}

/// A read-only /run is no reason to stay down.
fn claim_name(
    source: &Source,
    args: &DaemonArgs,
    invocation: Option<&Invocation>,
) -> Outcome<Option<Claim>> {
    let Some(file) = source.file.as_ref().filter(|_| source.can_start_again()) else {
        return Ok(None);
    };
    let run = Run {
        config_file: path::absolute(file)?,
        state_directory: state_directory(),
        program: invocation.map(|it| it.program.clone()),
        log_file: args.log.as_deref().map(path::absolute).transpose()?,
        ..Run::default()
    };
    match Claim::new(&source.name, run) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(format!("{} is already running", source.name).into())
        }
        claim => Ok(claim.ok()),
    }
}

fn inherit(fd: RawFd) -> Outcome<OwnedFd> {
    if fd <= libc::STDERR_FILENO {
        return Err(wrong_usage(&format!("descriptor {fd} is a standard stream; use 3 or above")));
    }
    sys::process::claim_inherited(fd).ok_or_else(|| format!("descriptor {fd} is not open").into())
}
