//! The tunnel's event loop: one thread that owns [`Control`] and carries out what it decides.
//!
//! ```text
//! Handle ──calls, in order──▶ Runtime ──▶ Control, core, datapath
//!        ──queries─────────▶    │  ▲
//!                               ▼  └── timers, the core's events, lookups, the host's events
//!                          Privileged
//! ```
//!
//! Whatever may take long runs on another thread, through [`Runtime::wait_for`]. Timers, events
//! and queries are served meanwhile, and calls wait their turn.

mod calls;
mod dns;
mod drops;
mod events;
mod expiry;
#[cfg(feature = "sockets")]
mod for_sockets;
mod handle;
mod keys;
mod life_cycle;
mod peers;
mod queries;
mod source_port;
mod state_file;
mod tcp;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use pqwg_core::{Change, Device, Fingerprint, Now, Output};
use tokio::sync::broadcast;

use dns::Dns;
use drops::RecentDrops;
pub use events::{Ending, Event, Events};
pub(crate) use handle::{Call, Handle, Phase, Reloaded};
use handle::{Message, Reply};
use keys::KeyWrites;
pub(crate) use life_cycle::{Options, Running, Started, spawn};
pub(crate) use queries::{Overview, Page};
use source_port::SourcePort;
use state_file::StateFile;
use tcp::Tcp;

use crate::Error;
use crate::control::{Control, wg};
use crate::datapath::{Datapath, Notice};
use crate::privileged::{HostEvent, Privileged};
use crate::sys::clock;

/// Timers run at most this often, so that those of many peers are served in batches.
const TIMER_SLACK: Duration = Duration::from_millis(10);
/// Messages, and notices, that are taken at a time, so that neither can starve the rest.
const BATCH: usize = 256;

/// Where sockets have no mark, each endpoint has a route of its own around a full tunnel.
const ROUTES_FOLLOW_PEERS: bool = cfg!(not(target_os = "linux"));
const ROUTES_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Runtime {
    options: Options,
    handle: Handle,
    inbox: mpsc::Receiver<Message>,
    calls: VecDeque<(Call, Reply)>,
    /// While the PreUp hooks run: what they ask of `wg`, to be done once the peers are there.
    early_changes: Option<Vec<wg::Set>>,
    subscribers: broadcast::Sender<Event>,
    /// The callers of `connect` that wait for each peer.
    connecting: HashMap<Fingerprint, Vec<Reply>>,

    control: Control,
    device: Arc<Device>,
    datapath: Datapath,
    /// 0 is no mark.
    fwmark: u32,
    mtu: u16,
    metrics: Option<(SocketAddr, Box<dyn Send>)>,

    next_timeout: Option<Duration>,
    next_expiry: Option<Duration>,
    dns: Dns,
    tcp: Tcp,
    source_port: SourcePort,
    state_file: StateFile,
    key_writes: KeyWrites,
    host_routes: Throttle,
    drops: RecentDrops,
}

/// Work that is done as soon as it is wanted, but not again for a while.
#[derive(Default)]
struct Throttle {
    is_wanted: bool,
    not_before: Duration,
}

impl Throttle {
    fn due(&self) -> Option<Duration> {
        self.is_wanted.then_some(self.not_before)
    }

    fn take(&mut self, now: Duration, pause: Duration) -> bool {
        let is_due = self.due().is_some_and(|due| due <= now);
        if is_due {
            *self = Throttle { is_wanted: false, not_before: now + pause };
        }
        is_due
    }
}

/// Whether calls are answered during a [`Runtime::wait_for`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Calls {
    Wait,
    /// A hook may call `wg`.
    Proceed,
}

impl Runtime {
    /// Runs `job` on a thread of its own, and keeps the tunnel going until it is done.
    fn wait_for<T: Send>(
        &mut self,
        calls: Calls,
        job: impl FnOnce(&dyn Privileged) -> T + Send,
    ) -> Result<T, Error> {
        let (privileged, handle) = (self.options.privileged.clone(), self.handle.clone());
        let (done, outcome) = mpsc::channel();
        let work = move || {
            let _ = done.send(catch_unwind(AssertUnwindSafe(|| job(&*privileged))));
            handle.wake();
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("pqwg-job".into());
            thread.spawn_scoped(scope, work).map_err(Error::System)?;
            loop {
                match outcome.try_recv() {
                    Ok(outcome) => return Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic))),
                    Err(_) => self.step(calls),
                }
            }
        })
    }

    /// Answers a call, or else sleeps until there is work. Then it does all else that is due.
    fn step(&mut self, calls: Calls) {
        // Like a call, it changes the configuration.
        let may_store_keys = calls == Calls::Proceed && self.handle.is_running();
        if may_store_keys && self.key_writes.throttle.take(clock::monotonic(), Duration::ZERO) {
            self.store_keys();
        } else if calls == Calls::Proceed
            && let Some((call, reply)) = self.calls.pop_front()
        {
            self.answer(call, reply);
        } else {
            let timers =
                [self.next_timeout, self.next_expiry, self.dns.due(), self.host_routes.due()];
            let writes =
                [self.state_file.due(), self.key_writes.throttle.due().filter(|_| may_store_keys)];
            let now = clock::monotonic();
            let deadline =
                timers.into_iter().chain(writes).chain([self.tcp.due(now)]).flatten().min();
            if let Err(error) = self.handle.alarm().wait(&self.tcp.poll_fds(now), deadline) {
                self.handle.end(Ending::Died(format!("cannot wait for a timer: {error}")));
            }
        }
        let has_more = (0..BATCH).all(|_| self.take_message());
        if (0..BATCH).all(|_| self.take_notice()) || has_more {
            self.handle.wake();
        }
        self.run_timers(clock::monotonic());
    }

    fn take_message(&mut self) -> bool {
        let Ok(message) = self.inbox.try_recv() else { return false };
        match message {
            Message::Call(call, reply) => self.calls.push_back((call, reply)),
            Message::Query(query) => query(self),
            Message::Host(HostEvent::SocketRemoved) => self.handle.end(Ending::SocketRemoved),
            Message::Host(HostEvent::PathsChanged) => {
                self.drive(Device::network_changed);
                self.dns.cut_pauses_short();
                self.follow_link();
            }
        }
        true
    }

    fn take_notice(&mut self) -> bool {
        let Some(notice) = self.datapath.next_notice() else { return false };
        match notice {
            Notice::Event(event) => self.on_event(&event),
            Notice::Sample(sample) => self.on_sample(sample),
            Notice::Deadline(due) => {
                self.next_timeout = Some(self.next_timeout.map_or(due, |old| old.min(due)));
            }
            Notice::CheckLink => self.follow_link(),
            Notice::LinkGone => self.handle.end(Ending::LinkGone),
            Notice::Failed(why) => self.handle.end(Ending::Died(why)),
        }
        true
    }

    fn run_timers(&mut self, now: Duration) {
        if self.next_timeout.is_some_and(|due| due <= now) {
            let due = self.drive(Device::handle_timeout);
            self.next_timeout = due.map(|due| due.max(now + TIMER_SLACK));
        }
        if self.next_expiry.is_some_and(|due| due <= now) {
            self.apply_expiries();
        }
        while let Some(answer) = self.dns.next_answer(Duration::ZERO) {
            for &peer in &answer.peers {
                self.on_resolved(peer, &answer.name, &answer.addresses);
            }
        }
        self.dns.start_due(now);
        self.serve_tcp(now);
        self.state_file.write_if_due(now, &self.control, &self.device);
        if self.host_routes.take(now, ROUTES_PAUSE) && ROUTES_FOLLOW_PEERS {
            self.options.privileged.follow_endpoints(self.addresses());
        }
    }

    /// Calls into the core, and sends what that produced.
    fn drive<T>(&self, call: impl FnOnce(&Device, Now, &mut Output) -> T) -> T {
        let mut out = Output::new();
        let outcome = call(&self.device, clock::now(), &mut out);
        self.datapath.dispatch(&mut out);
        outcome
    }

    fn change_core(&self, change: Change) {
        let applied = self.drive(|device, now, out| device.apply(change, now, out));
        applied.expect("a plan refuses all that the core would");
    }

    /// Follows a change that somebody else made to the link.
    fn follow_link(&mut self) {
        if let Some(link) = self.options.privileged.link_state() {
            self.set_mtu(link.mtu);
        }
    }

    fn set_mtu(&mut self, mtu: u16) {
        if self.mtu != mtu {
            self.mtu = mtu;
            self.change_core(Change::new().set_mtu(mtu));
        }
    }

    /// The addresses that all peers have or may be called at, each once.
    fn addresses(&self) -> Vec<SocketAddr> {
        let in_use = |peer: &crate::config::Peer| address_of(&self.device, peer.key.fingerprint());
        let mut addresses: Vec<_> = self.control.peers().filter_map(in_use).collect();
        addresses.extend(self.control.configured_addresses());
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}

/// The address in use for `peer`.
fn address_of(device: &Device, peer: Fingerprint) -> Option<SocketAddr> {
    device.peer(peer, clock::now())?.config.endpoint
}
