//! The thread that watches the host: it puts back rules that others removed, and reports new paths
//! and the removal of the control socket.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::local::Watched;
use super::socket::SocketFile;
use super::{HostEvent, Notify};
use crate::Error;
use crate::host::{Host, NetworkMonitor};
use crate::sys::alarm::Alarm;
use crate::sys::clock;
use crate::sys::thread::{Joined, join_on_drop};

/// Changes come in bursts. After each repair comes this pause, and more after a slow one, so that a
/// busy routing table costs a small share of a core.
const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_PER_WORK: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// How often the control socket's file is looked at, where nothing reports its removal.
const SOCKET_CHECK: Duration = Duration::from_secs(1);

/// Dropping it stops and joins the thread.
pub(super) struct Monitor {
    flags: Arc<Flags>,
    _thread: Joined,
}

struct Flags {
    alarm: Alarm,
    wants_repair: AtomicBool,
    is_closed: AtomicBool,
}

impl Monitor {
    pub fn start(shared: Arc<Watched>, host: Option<&Host>, notify: Notify) -> Result<Self, Error> {
        let network = match NetworkMonitor::new(host) {
            // Only a tunnel that must keep its own rules in place can't do without.
            Err(error) if host.is_none() => {
                tracing::debug!("changes to the network will go unnoticed: {error}");
                None
            }
            network => Some(network?),
        };
        let alarm = Alarm::new().map_err(Error::System)?;
        let flags = Arc::new(Flags { alarm, wants_repair: false.into(), is_closed: false.into() });
        let watched = flags.clone();
        let thread = thread::Builder::new().name("pqwg-monitor".into()).spawn(move || {
            if let Err(error) = watch(&shared, &watched, network, &notify) {
                tracing::error!("changes to the network go unnoticed from now on: {error}");
            }
        });
        Ok(Monitor { flags, _thread: join_on_drop(thread.map_err(Error::System)?) })
    }

    pub fn repair_soon(&self) {
        self.flags.wants_repair.store(true, Ordering::Release);
        self.flags.alarm.wake();
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.flags.is_closed.store(true, Ordering::Release);
        self.flags.alarm.wake();
    }
}

fn watch(
    shared: &Watched,
    flags: &Flags,
    mut network: Option<NetworkMonitor>,
    notify: &Notify,
) -> io::Result<()> {
    let file_changes = shared.socket_file.lock().as_ref().and_then(SocketFile::watch);
    let mut paused_until = Duration::ZERO;
    while !flags.is_closed.load(Ordering::Acquire) {
        let now = clock::monotonic();
        if now < paused_until {
            flags.alarm.wait(&[], Some(paused_until))?;
            continue;
        }
        if let Some(changes) = &file_changes {
            let _ = rustix::io::read(changes, &mut [0; 512]);
        }
        if shared.socket_file.lock().take_if(|file| !file.exists()).is_some() {
            notify(HostEvent::SocketRemoved);
        }
        let changes = network.as_mut().map(NetworkMonitor::read).transpose()?.flatten();
        if flags.wants_repair.swap(false, Ordering::AcqRel) || changes.is_some() {
            let work = repair(shared);
            if changes.is_some_and(|changes| changes.paths) {
                notify(HostEvent::PathsChanged);
            }
            paused_until = clock::monotonic() + (PAUSE + work * PAUSE_PER_WORK).min(LONGEST_PAUSE);
            continue;
        }
        let must_look = file_changes.is_none() && shared.socket_file.lock().is_some();
        let mut sources = network.as_ref().map(NetworkMonitor::sockets).unwrap_or_default();
        sources.extend(file_changes.as_ref().map(AsFd::as_fd));
        flags.alarm.wait(&sources, must_look.then_some(now + SOCKET_CHECK))?;
    }
    Ok(())
}

/// Returns how long the work took, waiting aside.
fn repair(shared: &Watched) -> Duration {
    let mut host = shared.host.lock();
    let Some(host) = host.as_mut() else { return Duration::ZERO };
    let start = clock::monotonic();
    let sockets = shared.sockets.lock();
    let (mark, endpoints) = (sockets.fwmark, sockets.endpoints.clone());
    drop(sockets);
    match host.follow_fwmark(mark) {
        Ok(true) => shared.sockets.lock().host_mark = mark,
        Ok(false) => {}
        Err(error) => tracing::warn!("the host's rules keep the old mark: {error}"),
    }
    if let Err(error) = host.repair(&endpoints) {
        tracing::warn!("cannot restore the host's settings: {error}");
    }
    shared.sockets.lock().set_uplinks(host.uplinks());
    clock::monotonic().saturating_sub(start)
}
