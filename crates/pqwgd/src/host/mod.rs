//! What a tunnel changes on its host, and how each change is undone.
//!
//! A tunnel's life, in the order of the calls:
//!
//! 1. [`Host::prepare`] claims the name, and cleans up after a run that was killed.
//! 2. The caller makes the link for [`Host::attach`], and sockets that carry [`Host::fwmark`].
//! 3. [`Host::pre_up`]; [`Host::update`] sets addresses, routes, firewall and DNS; [`Host::post_up`].
//! 4. A reload is another update, and [`Host::repair`] follows the [`NetworkMonitor`].
//! 5. [`Host::pre_down`], then the caller closes the link, then [`Host::down`].
//!
//! A change that would outlive the process is written to the [`Journal`] before it is made.
//! Every call may block, and must come from a thread that holds the process's privileges.
#![cfg_attr(
    any(target_os = "android", target_os = "ios"),
    allow(dead_code, reason = "a phone sets up its own host")
)]

mod allowed;
mod backend;
pub(crate) mod dns_query;
mod error;
#[cfg(test)]
pub(crate) mod fake;
mod hook_process;
mod hooks;
mod journal;
#[cfg(target_os = "linux")]
mod linux;
mod lookup;
#[cfg(any(target_os = "macos", test))]
mod macos;
mod name_servers;
#[cfg(any(target_os = "android", target_os = "ios"))]
mod phone;
mod program;
#[cfg(target_os = "linux")]
mod resolv_conf;
mod resolve;
mod settings;

use std::net::SocketAddr;
#[cfg(not(any(target_os = "android", target_os = "ios")))]
use std::path::Path;
use std::sync::atomic::AtomicBool;

use pqwg_core::Prefix;

use backend::{Backend, Unmanaged};
pub(crate) use error::Error;
use error::{log_failed_rollback, warn_on_failure};
use hooks::Hooks;
#[cfg(not(any(target_os = "android", target_os = "ios")))]
use journal::Journal;
#[cfg(target_os = "linux")]
use linux as os;
#[cfg(feature = "cli")]
pub(crate) use lookup::Lookup;
#[cfg(target_os = "macos")]
use macos as os;
pub(crate) use os::NetworkMonitor;
#[cfg(any(target_os = "android", target_os = "ios"))]
use phone as os;
pub(crate) use resolve::Resolver;
pub(crate) use settings::Settings;
#[cfg(all(target_os = "linux", feature = "cli"))]
pub(crate) use {error::Context, linux::routing::Routing};

use crate::config::Address;
use crate::sys::udp::Uplinks;

/// The tunnel's MTU where nothing is known about the path.
pub(crate) const DEFAULT_MTU: u16 = 1420;

/// The ICMPv6 types that a kill switch lets out: multicast listener reports of both versions,
/// router solicitations, and neighbour solicitations and advertisements.
const NEIGHBOUR_DISCOVERY: [u8; 5] = [131, 143, 133, 135, 136];

/// What the [`NetworkMonitor`] saw. Whatever it holds, call [`Host::repair`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Changes {
    /// A link, address or route changed, so remembered source addresses may be stale.
    pub paths: bool,
}

/// How far the hooks have got.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// A killed run's down hooks may still be owed.
    Claimed,
    Starting,
    Running,
    Stopping,
    Stopped,
}

/// Whether the kernel holds a kill switch for the interface `name`, with or without a daemon.
/// Without the permission to ask, the answer is no.
#[cfg(feature = "cli")]
pub(crate) fn has_kill_switch(name: &str) -> bool {
    os::has_kill_switch(name)
}

/// Interfaces that have a kill switch, though maybe no file is left to tell of them. On macOS only
/// root has one, and root always leaves a file.
#[cfg(feature = "cli")]
pub(crate) fn kill_switches() -> Vec<String> {
    #[cfg(target_os = "linux")]
    return os::kill_switches();
    #[cfg(not(target_os = "linux"))]
    Vec::new()
}

/// Tells this network namespace from others that share the file system.
#[cfg(feature = "cli")]
pub(crate) fn network_namespace() -> Option<u64> {
    os::scope().network
}

/// One tunnel's hold on the host. Dropping it is [`Host::down`].
pub(crate) struct Host {
    backend: Box<dyn Backend>,
    hooks: Hooks,
    resolver: Resolver,
    progress: Progress,
    /// A killed run left its kill switch on, and a start that fails must leave it so.
    inherited_kill_switch: bool,
    is_restarting: bool,
}

impl Host {
    /// Claims `name`, and undoes what a killed run left behind.
    ///
    /// Touches nothing if the interface is running, or if the process lacks the permission.
    #[cfg(not(any(target_os = "android", target_os = "ios")))]
    pub fn prepare(name: &str, settings: &Settings, state_dir: &Path) -> Result<Self, Error> {
        os::check_can_start(name)?;
        let journal = Journal::open(state_dir, name, &os::scope())?;
        let hooks = Hooks::new(name, settings.interface.clone());
        let (backend, inherited_kill_switch) = os::System::recover(name, settings, journal)?;
        let mut host = Self::new(Box::new(backend), hooks, Resolver::new());
        host.inherited_kill_switch = inherited_kill_switch;
        host.update_resolver();
        Ok(host)
    }

    /// Undoes what a killed run left, its kill switch too, and returns whether there was anything.
    /// Its down hooks run if `settings` are given, and else stay owed.
    #[cfg(feature = "cli")]
    pub fn clean_up(
        name: &str,
        settings: Option<&Settings>,
        state_dir: &Path,
    ) -> Result<bool, Error> {
        os::check_can_start(name)?;
        let has_entries = !Journal::open(state_dir, name, &os::scope())?.entries().is_empty();
        let found_changes = has_entries || has_kill_switch(name);
        let mut host = Host::prepare(name, &Settings::default(), state_dir)?;
        if let Some(settings) = settings {
            let hooks = Hooks::new(name, settings.interface.clone());
            hooks.finish_killed_run(host.backend.journal(), &AtomicBool::new(false));
        }
        host.down(false).map(|()| found_changes)
    }

    /// For a tunnel whose link is not the host's. It changes nothing, and runs no hooks.
    pub fn unmanaged() -> Self {
        Self::new(Box::new(Unmanaged), Hooks::default(), Resolver::default())
    }

    fn new(backend: Box<dyn Backend>, hooks: Hooks, resolver: Resolver) -> Self {
        let progress = Progress::Claimed;
        Self {
            backend,
            hooks,
            resolver,
            progress,
            inherited_kill_switch: false,
            is_restarting: false,
        }
    }

    fn update_resolver(&self) {
        self.resolver.follow_tunnel(self.backend.bypass(), self.backend.dns_servers());
    }

    /// The mark that the tunnel's sockets must carry under `settings`: its FwMark, or one chosen
    /// for a full tunnel or a kill switch. Set it before [`Host::update`].
    pub fn fwmark(&mut self, settings: &Settings) -> Result<Option<u32>, Error> {
        self.backend.fwmark(settings)
    }

    /// Where there are no marks, the links that the tunnel's sockets must be bound to instead. Any
    /// change of routes, and any repair, may choose others.
    pub fn uplinks(&self) -> Uplinks {
        self.backend.uplinks()
    }

    /// A handle that resolves endpoint names, from any thread, for the life of the tunnel.
    pub fn resolver(&self) -> Resolver {
        self.resolver.clone()
    }

    /// Learns the link's name, once it exists.
    pub fn attach(&mut self, link: &str) -> Result<(), Error> {
        link.clone_into(&mut self.hooks.link);
        self.backend.attach(link)
    }

    pub fn has_pre_up(&mut self) -> bool {
        self.hooks.has_pre_up(self.backend.journal())
    }

    /// Runs the down hooks that a killed run owes, and the PreUp hooks. Hooks may call `wg`, so the
    /// control socket must be served meanwhile. A slow one is killed once the tunnel `is_stopping`.
    pub fn pre_up(&mut self, is_stopping: &AtomicBool) -> Result<(), Error> {
        self.hooks.finish_killed_run(self.backend.journal(), is_stopping);
        self.progress = Progress::Starting;
        self.hooks.pre_up(is_stopping)
    }

    /// The same for the PostUp hooks.
    pub fn post_up(&mut self, is_stopping: &AtomicBool) -> Result<(), Error> {
        self.hooks.post_up(self.backend.journal(), is_stopping)?;
        self.backend.after_post_up()?;
        self.progress = Progress::Running;
        Ok(())
    }

    /// Moves the host to `settings`, all or nothing, and leaves alone what did not change.
    /// `endpoints` are the peers' addresses as far as they are known. Returns the link's MTU.
    pub fn update(&mut self, settings: &Settings, endpoints: &[SocketAddr]) -> Result<u16, Error> {
        let mtu = self.backend.update(settings, endpoints)?;
        self.update_resolver();
        Ok(mtu)
    }

    /// Routes the prefixes in `add`, which no peer had, and stops routing those in `remove`, which
    /// no peer has any more. It is all or nothing, and its cost follows the change alone. Use it
    /// unless [`Settings::needs_full_update`].
    pub fn change_routes(&mut self, add: &[Prefix], remove: &[Prefix]) -> Result<(), Error> {
        let changed = self.backend.change_routes(add, remove);
        changed.inspect_err(|_| log_failed_rollback(self.backend.change_routes(remove, add)))
    }

    /// Puts back what another program removed, and follows the host's own routes. Changes nothing
    /// when all is well. Call it after the [`NetworkMonitor`] fires and after an endpoint changes.
    pub fn repair(&mut self, endpoints: &[SocketAddr]) -> Result<(), Error> {
        let repaired = self.backend.repair(endpoints);
        self.update_resolver();
        repaired
    }

    /// Moves a full tunnel's rules and the kill switch to the mark that `wg set` gave the sockets,
    /// or the tunnel's datagrams would loop back into it. Returns whether they had to move.
    pub fn follow_fwmark(&mut self, mark: u32) -> Result<bool, Error> {
        let moved = self.backend.follow_fwmark(mark)?;
        self.update_resolver();
        Ok(moved)
    }

    /// The link's addresses now, with those that others added, for SaveConfig.
    pub fn addresses(&mut self) -> Result<Vec<Address>, Error> {
        self.backend.addresses()
    }

    /// Runs the PreDown hooks, once. They may call `wg`, so call this while the tunnel still runs.
    pub fn pre_down(&mut self) {
        if self.progress == Progress::Running {
            self.progress = Progress::Stopping;
            self.hooks.pre_down();
        }
    }

    /// Has [`Host::down`] leave the kill switch for the next start.
    #[cfg(feature = "cli")]
    pub fn expect_restart(&mut self) {
        self.is_restarting = true;
    }

    /// Undoes every change and runs the down hooks. Carries on past a failure, and returns the
    /// first. A tunnel that `is_broken` is left as a crash leaves it: the kill switch stays, and so
    /// does one that hooks made, until the next start runs the down hooks.
    pub fn down(&mut self, is_broken: bool) -> Result<(), Error> {
        if !is_broken {
            self.pre_down();
        }
        let progress = std::mem::replace(&mut self.progress, Progress::Stopped);
        let must_hold = match progress {
            Progress::Stopped => return Ok(()),
            Progress::Claimed | Progress::Starting => self.inherited_kill_switch,
            Progress::Running | Progress::Stopping => is_broken,
        };
        let undone = self.backend.undo(must_hold || self.is_restarting);
        self.resolver.follow_tunnel(None, &[]);
        if progress == Progress::Stopping {
            self.hooks.post_down();
        }
        let owes_hooks = matches!(progress, Progress::Claimed | Progress::Running);
        if let Some(journal) = self.backend.journal().filter(|_| !owes_hooks) {
            self.hooks.forget(journal);
        }
        undone
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        warn_on_failure(self.down(std::thread::panicking()));
    }
}
