//! A tunnel from start to finish. However it ends, the host is restored.

use std::any::Any;
use std::io;
use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;

use pqwg_core::{Device, Protocol};
use tokio::sync::{broadcast, oneshot};

use super::handle::Message;
use super::{Calls, Dns, Ending, Event, Handle, Phase, Runtime, StateFile, events};
use crate::Error;
use crate::config::{Config, Peer};
use crate::control::endpoint_text;
use crate::datapath::{self, Datapath, Link};
use crate::host::DEFAULT_MTU;
use crate::privileged::Privileged;
use crate::status::Isolation;
use crate::sys::alarm::Alarm;
use crate::sys::clock;
use crate::sys::thread::{Confinement, Joined, join_on_drop};

/// Serves metrics until what it returns is dropped.
type ServeMetrics = fn(TcpListener, Handle, &Confinement) -> io::Result<Box<dyn Send>>;

#[derive(Clone)]
pub(crate) struct Options {
    pub name: String,
    pub config_file: Option<PathBuf>,
    pub privileged: Arc<dyn Privileged>,
    pub has_socket: bool,
    pub has_state_file: bool,
    pub threads: Option<NonZeroUsize>,
    pub cores: NonZeroUsize,
    /// Over TCP.
    pub max_connections: usize,
    pub confinement: Confinement,
    pub isolation: Option<Isolation>,
    /// Called once a whole configuration has been applied and freed.
    pub after_large_change: fn(),
    pub serve_metrics: ServeMetrics,
}

/// What a tunnel tells its starter, once its PostUp hooks have run.
pub(crate) struct Started {
    pub link_name: Option<String>,
    pub events: broadcast::Receiver<Event>,
}

/// The event loop's thread. Dropping this stops the tunnel, and waits for it.
pub(crate) struct Running {
    pub handle: Handle,
    pub finished: oneshot::Receiver<Result<(), Error>>,
    _thread: Joined,
}

/// Starts a tunnel from `config`, or else from its file, over `link`, or else over the TUN device
/// that the privileged side gives it. A start that fails drops `started`.
pub(crate) fn spawn(
    options: Options,
    config: Option<Config>,
    link: Option<Box<dyn Link>>,
    started: oneshot::Sender<Started>,
) -> Result<Running, Error> {
    let (handle, inbox) = Handle::new(Alarm::new().map_err(Error::System)?);
    let (finish, finished) = oneshot::channel();
    let ours = handle.clone();
    let thread = thread::Builder::new().name("pqwg-control".into()).spawn(move || {
        let privileged = options.privileged.clone();
        let run = || run(options, config, link, (ours.clone(), inbox), started);
        let outcome = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            ours.end(Ending::Died(describe(&*panic)));
            Ok(())
        });
        let outcome = match ours.ending() {
            Some(Ending::Died(why)) => {
                privileged.close(true).and(outcome).unwrap_or_else(|it| tracing::error!("{it}"));
                Err(Error::Died(why))
            }
            _ => outcome.and(privileged.close(false)),
        };
        if let Err(Err(unheard)) = finish.send(outcome) {
            tracing::error!("{unheard}");
        }
    });
    Ok(Running { handle, finished, _thread: join_on_drop(thread.map_err(Error::System)?) })
}

impl Drop for Running {
    fn drop(&mut self) {
        self.finished.close();
        self.handle.advance_to(Phase::Stopping);
    }
}

fn describe(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
    format!("the event loop panicked: {}", text.unwrap_or("no reason was given"))
}

fn run(
    options: Options,
    config: Option<Config>,
    link: Option<Box<dyn Link>>,
    (handle, inbox): (Handle, mpsc::Receiver<Message>),
    started: oneshot::Sender<Started>,
) -> Result<(), Error> {
    let privileged = options.privileged.clone();
    let device = Device::new(**crate::random_bytes()?);
    // Having worked once, it does not fail.
    let device = Arc::new(device.with_entropy(|bytes| _ = getrandom::fill(bytes)));
    let (state_file, control) = StateFile::load(&options, &device);
    // All that can be refused is refused before the first hook runs.
    let request = super::calls::prepare(&*privileged, config, &[])?;
    let mut plan = control.plan(request, |_| None)?;

    let notified = handle.clone();
    let opened = privileged.open(Box::new(move |event| notified.send(Message::Host(event))))?;
    let link = link.or_else(|| Some(Box::new(opened.tun?))).ok_or(Error::Stopped)?;
    handle.set_port(opened.sockets.port());
    let woken = handle.clone();
    let Options { threads, cores, confinement, .. } = options.clone();
    let wake = Arc::new(move || woken.wake());
    let datapath_options = datapath::Options { threads, cores, confinement, wake };
    let datapath = Datapath::start(device.clone(), link, opened.sockets, datapath_options);
    let datapath = datapath.map_err(Error::Network)?;

    let (subscribers, events) = broadcast::channel(events::BACKLOG);
    let mut runtime = Runtime {
        dns: Dns::new(privileged, handle.clone()),
        options,
        handle,
        inbox,
        calls: Default::default(),
        early_changes: None,
        subscribers,
        connecting: Default::default(),
        control,
        device,
        datapath,
        fwmark: 0,
        mtu: DEFAULT_MTU,
        metrics: None,
        next_timeout: None,
        next_expiry: None,
        tcp: Default::default(),
        source_port: Default::default(),
        state_file,
        key_writes: Default::default(),
        host_routes: Default::default(),
        drops: Default::default(),
    };
    if opened.has_pre_up {
        runtime.handle.advance_to(Phase::Preparing);
    }
    runtime.early_changes = Some(Vec::new());
    runtime.wait_for(Calls::Proceed, |privileged| privileged.pre_up())??;
    // Names are looked up before the host's routes and DNS change.
    plan.resolve(runtime.dns.look_up_briefly(plan.names()));
    // The metrics may listen on the tunnel's own address.
    runtime.change_host(&mut plan)?;
    runtime.carry_out(plan)?;
    runtime.repeat_early_changes()?;
    (runtime.options.after_large_change)();
    runtime.handle.advance_to(Phase::Starting);
    runtime.wait_for(Calls::Proceed, |privileged| privileged.post_up())??;

    runtime.handle.advance_to(Phase::Running);
    let _ = started.send(Started { link_name: opened.link_name, events });
    while runtime.handle.is_running() {
        runtime.step(Calls::Proceed);
    }
    let flush = runtime.handle.wants_flush().then(|| runtime.datapath.begin_flush()).flatten();
    runtime.handle.advance_to(Phase::Stopping);
    if let Some(flush) = flush
        && let Err(error) = runtime.wait_for(Calls::Proceed, |_| flush())
    {
        tracing::warn!("the last packets may not have been sent: {error}");
    }
    // A promotion must outlast the stop.
    runtime.store_keys();
    let hooks = runtime.wait_for(Calls::Proceed, |privileged| privileged.pre_down());
    hooks.and(runtime.finish())
}

impl Runtime {
    /// Writes what outlasts the run.
    fn finish(self) -> Result<(), Error> {
        let Runtime { options, inbox, calls, control, device, datapath, tcp, state_file, .. } =
            self;
        drop((inbox, calls, datapath, tcp));
        state_file.close(&control, &device);
        if !control.interface().save_config {
            return Ok(());
        }
        // A name or a list stays, and a connection that we accepted can't be called back.
        let as_it_runs = |peer: &Peer| {
            let path = device.peer(peer.key.fingerprint(), clock::now()).and_then(|it| it.path);
            let in_use =
                path.filter(|path| path.protocol == Protocol::Udp).map(|it| it.remote.into());
            let endpoint = endpoint_text(peer).cloned().or(in_use);
            // The file has these already.
            let (own_key, next_key, next_own_key, invitation) = Default::default();
            Peer { endpoint, own_key, next_key, next_own_key, invitation, ..peer.clone() }
        };
        let peers = control.peers().map(as_it_runs).collect();
        options.privileged.save(control.classical_key(), peers, control.promotions().old_keys())
    }
}
