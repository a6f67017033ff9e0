//! The network process: it confines itself, and then runs the tunnel.

use std::io;
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use tokio::sync::Notify;

use super::messages::{Notice, Report, Start};
use super::remote::Remote;
use super::{frame, sandbox};
use crate::api::metrics;
use crate::cli::Outcome;
use crate::privileged::{Channel, HostEvent};
use crate::runtime::Options;
use crate::sys::{memory, process};
use crate::{Ending, Error, Tunnel};

/// For peers that come over TCP. macOS refuses more than its `OPEN_MAX`.
const DESCRIPTORS: u64 = if cfg!(target_os = "linux") { 1 << 17 } else { 10_240 };

/// What signals to the parent have asked for.
#[derive(Default)]
struct Asked {
    stop: Notify,
    reload: Notify,
}

/// Returns the exit status.
pub(super) fn main(parent: UnixStream, is_process: bool) -> u8 {
    // A parent that cannot start says why itself.
    let Ok((start, fds)) = frame::receive::<Start>(&parent) else { return 1 };
    let mut fds = fds.into_iter();
    let Some(notices) = fds.next() else { return 1 };
    let socket = fds.next().map(|socket| {
        if start.is_one_conversation {
            Channel::Stream(socket.into())
        } else {
            Channel::Listener(socket.into())
        }
    });
    let remote = Remote::new(parent);
    let Err(error) = run(start, remote.clone(), notices.into(), socket, is_process) else {
        return 0;
    };
    remote.report(Report::Failed(error.to_string()));
    1
}

fn run(
    start: Start,
    remote: Remote,
    notices: UnixStream,
    socket: Option<Channel>,
    is_process: bool,
) -> Outcome {
    // These need files and system calls that the sandbox refuses. They start no thread.
    let cores = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // Only now, so that hooks do not inherit it.
    if is_process {
        process::allow_descriptors(DESCRIPTORS);
    }
    let max_connections = crate::sys::tcp::room_for_connections();
    let isolation = sandbox::enter(&start.user, is_process)?;

    let asked = Arc::new(Asked::default());
    listen(notices, remote.clone(), asked.clone())?;
    let options = Options {
        config_file: start.config_file(),
        name: start.name,
        privileged: Arc::new(remote.clone()),
        has_socket: socket.is_some(),
        has_state_file: true,
        threads: start.threads,
        cores,
        max_connections,
        confinement: Default::default(),
        isolation: Some(isolation.clone()),
        after_large_change: memory::release,
        serve_metrics: metrics::serve,
    };
    runtime.block_on(async {
        let tunnel = Tunnel::start(options, None, None, socket).await?;
        remote.report(Report::Ready { port: tunnel.port_for_now(), isolation });
        attend(&tunnel, &remote, &asked).await;
        Ok(tunnel.shutdown().await?)
    })
}

fn listen(notices: UnixStream, remote: Remote, asked: Arc<Asked>) -> io::Result<()> {
    let listen = move || {
        loop {
            match frame::receive(&notices) {
                Ok((Notice::Stop, _)) => asked.stop.notify_one(),
                Ok((Notice::Reload, _)) => asked.reload.notify_one(),
                Ok((Notice::PathsChanged, _)) => remote.pass_on(HostEvent::PathsChanged),
                Ok((Notice::SocketRemoved, _)) => remote.pass_on(HostEvent::SocketRemoved),
                // The parent is dead, and nobody would restore the host after us.
                Err(_) => std::process::exit(1),
            }
        }
    };
    thread::Builder::new().name("pqwg-parent".into()).spawn(listen).map(drop)
}

/// Returns when it is time to stop.
async fn attend(tunnel: &Tunnel, remote: &Remote, asked: &Asked) {
    let ending = loop {
        tokio::select! {
            biased;
            () = asked.stop.notified() => return,
            ending = tunnel.stopped() => break ending,
            () = asked.reload.notified() => {}
        }
        remote.report(Report::Reloading);
        // The tunnel has logged the outcome of any reload that it tried.
        let failure = match tunnel.reload().await {
            Err(Error::NoFile) => {
                tracing::info!("ignoring SIGHUP: there is no file to reload");
                None
            }
            outcome => outcome.err().map(|error| error.to_string()),
        };
        remote.report(Report::Reloaded(failure));
    };
    let why = match ending {
        Ending::LinkGone => "the interface was deleted",
        Ending::SocketRemoved => "the control socket was removed",
        // The shutdown returns the details, as its error.
        Ending::Died(_) => "a worker died",
        Ending::ShutDown => "it was shut down",
    };
    tracing::info!("stopping: {why}");
}
