//! [`Privileged`], in this process.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use nix::sys::socket::SockaddrStorage;
use parking_lot::Mutex;
use pqwg_core::{Fingerprint, PrivateKey, Suite};
use socket2::Socket;

use super::monitor::Monitor;
use super::review::{Review, Reviewer};
use super::socket::SocketFile;
use super::sockets::{Ports, Sockets};
use super::{Binding, Mark, Notify, Opened, Privileged};
use crate::config::key_edits::{KeyEdits, Outcomes};
use crate::config::save::save;
use crate::config::{Config, Interface, Peer, backup};
use crate::control::HostChange;
use crate::datapath::{LinkState, Tun, UdpSockets};
use crate::host::{Host, Resolver, Settings};
use crate::state::State;
use crate::sys::socket::SocketFactory;
use crate::sys::thread::Confinement;
use crate::{DEFAULT_STATE_DIRECTORY, Error};

/// Where a tunnel's packets come from.
pub(crate) enum LinkSource {
    /// A new TUN device, on a host that is ours to set up.
    Create,
    Given(Tun),
    Channel,
}

#[derive(Default)]
pub(crate) struct Local {
    name: String,
    config_file: Option<PathBuf>,
    state_directory: Option<PathBuf>,
    confinement: Confinement,
    factory: SocketFactory,
    /// Whether we make the link, and so set up the host.
    manages_host: bool,
    shared: Arc<Watched>,
    staged: Mutex<Option<Staged>>,
    reviewer: Mutex<Reviewer>,
    /// The last `Metrics` address that was staged.
    metrics: Mutex<Option<SocketAddr>>,
    to_save: Mutex<ToSave>,
    tun: Mutex<Option<Tun>>,
    resolver: OnceLock<Resolver>,
    monitor: Mutex<Option<Monitor>>,
    state_write_failed: AtomicBool,
    is_stopping: AtomicBool,
    /// Whether the file has a second name, which is ours to remove.
    has_backup: AtomicBool,
}

/// What the monitor's thread uses too. The locks are taken in this order.
#[derive(Default)]
pub(super) struct Watched {
    /// Hooks run under this lock and may call `wg`, so nothing that serves `wg` takes it.
    pub host: Mutex<Option<Host>>,
    pub sockets: Mutex<Sockets>,
    pub socket_file: Mutex<Option<SocketFile>>,
}

struct Staged {
    ports: Ports,
    settings: Settings,
    is_post_quantum: bool,
    to_save: ToSave,
}

#[derive(Default)]
struct ToSave {
    /// Kept only for `SaveConfig`, since it holds keys.
    interface: Option<Interface>,
    /// `None` for typed values, which say nothing about the file.
    baseline: Option<Config>,
}

impl Local {
    pub fn new(name: &str, link: LinkSource, socket_file: Option<SocketFile>) -> Local {
        let local = Local {
            name: name.to_owned(),
            manages_host: matches!(link, LinkSource::Create),
            ..Local::default()
        };
        *local.shared.host.lock() = (!local.manages_host).then(Host::unmanaged);
        if let LinkSource::Given(tun) = link {
            *local.tun.lock() = Some(tun);
        }
        *local.shared.socket_file.lock() = socket_file;
        local
    }

    pub fn files(self, config_file: Option<PathBuf>, state_directory: Option<PathBuf>) -> Local {
        Local { config_file, state_directory, ..self }
    }

    /// Name servers' answers are network input, so they are parsed under `confinement`.
    pub fn confined_by(self, confinement: Confinement) -> Local {
        Local { confinement, ..self }
    }

    pub fn sockets_from(self, factory: SocketFactory) -> Local {
        Local { factory, ..self }
    }

    #[cfg(test)]
    pub fn on_host(self, host: Host) -> Local {
        *self.shared.host.lock() = Some(host);
        self
    }

    /// Whether a hook, a save or other work on the host is under way.
    #[cfg(feature = "cli")]
    pub fn is_busy(&self) -> bool {
        self.shared.host.is_locked()
    }

    /// Ends a start that an up hook is holding up.
    #[cfg(feature = "cli")]
    pub fn note_stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    #[cfg(feature = "cli")]
    pub fn expect_restart(&self) {
        if let Some(host) = self.shared.host.lock().as_mut() {
            host.expect_restart();
        }
    }

    /// Takes back [`Local::expect_restart`], once the tunnel is closed.
    #[cfg(feature = "cli")]
    pub fn lift_kill_switch(&self) -> Result<(), Error> {
        if let Some(journals) = self.state_directory.as_ref().filter(|_| self.manages_host) {
            Host::clean_up(&self.name, None, journals)?;
        }
        Ok(())
    }

    pub fn resolver(&self) -> Resolver {
        self.resolver.get().cloned().unwrap_or_default()
    }

    fn stage_with(&self, config: &Config, baseline: Option<Config>) {
        let interface = &config.interface;
        if interface.kill_switch && !self.manages_host {
            tracing::warn!("KillSwitch has no effect on a tunnel that does not set up the host");
        }
        if interface.key_updates && self.config_file.is_none() {
            tracing::warn!(
                "KeyUpdates needs a file to write to, so changes of keys will be refused"
            );
        }
        self.reviewer.lock().stage(config);
        *self.metrics.lock() = interface.metrics;
        let named = |port: Option<u16>| port.filter(|&port| port != 0);
        *self.staged.lock() = Some(Staged {
            ports: Ports { udp: named(interface.listen_port), tcp: named(interface.listen_tcp) },
            settings: Settings::new(interface, config.peers.iter()),
            is_post_quantum: backup::is_post_quantum(config),
            to_save: ToSave {
                interface: interface.save_config.then(|| interface.clone()),
                baseline,
            },
        });
    }

    pub fn link_name(&self) -> Option<String> {
        self.tun.lock().as_ref()?.name().map(str::to_owned)
    }

    #[cfg(feature = "cli")]
    pub fn has_interface(&self) -> bool {
        self.tun.lock().as_ref().is_some_and(Tun::is_interface)
    }

    fn state_file(&self) -> Option<PathBuf> {
        Some(State::path(self.state_directory.as_ref()?, &self.name))
    }

    fn apply_staged(&self, host: &mut Host, endpoints: Vec<SocketAddr>) -> Result<Binding, Error> {
        let staged = self.staged.lock().take().ok_or(Error::Stopped)?;
        let fwmark = host.fwmark(&staged.settings)?.unwrap_or(0);
        let binding = self.update(host, &staged.settings, Some(staged.ports), fwmark, endpoints)?;
        self.reviewer.lock().commit();
        if staged.is_post_quantum {
            self.keep_backup();
        }
        let mut to_save = self.to_save.lock();
        let baseline = staged.to_save.baseline.or(to_save.baseline.take());
        *to_save = ToSave { baseline, ..staged.to_save };
        Ok(binding)
    }

    fn update(
        &self,
        host: &mut Host,
        settings: &Settings,
        ports: Option<Ports>,
        fwmark: u32,
        endpoints: Vec<SocketAddr>,
    ) -> Result<Binding, Error> {
        let mut sockets = self.shared.sockets.lock();
        let ports = ports.unwrap_or(sockets.ports_with(None));
        let new = sockets.bind(ports, fwmark)?;
        // Datagrams must carry a mark for as long as routes that expect it are in place.
        let old_mark = sockets.fwmark;
        if fwmark != 0 {
            sockets.set_mark(fwmark)?;
        }
        let updated = host.update(settings, &endpoints);
        if let Err(error) = sockets.set_mark(if updated.is_ok() { fwmark } else { old_mark }) {
            tracing::warn!("{error}");
        }
        let mut mtu = updated?;
        if self.manages_host {
            sockets.host_mark = fwmark;
        } else if let Some(link) = self.link_state() {
            mtu = link.mtu;
        }
        sockets.endpoints = endpoints;
        sockets.is_port_fixed |= ports.udp.is_some();
        let binding = sockets.switch_to(new);
        sockets.set_uplinks(host.uplinks());
        Ok(Binding { mtu: Some(mtu), ..binding })
    }

    fn keep_backup(&self) {
        // wg-quick can reach a tunnel only through its socket.
        let is_at_risk = self.shared.socket_file.lock().is_some();
        if let Some(path) = self.config_file.as_ref().filter(|_| is_at_risk) {
            backup::keep(path);
            self.has_backup.store(true, Ordering::Relaxed);
        }
    }

    fn wake_monitor(&self) {
        if let Some(monitor) = &*self.monitor.lock() {
            monitor.repair_soon();
        }
    }
}

impl Privileged for Local {
    fn load(&self) -> Result<Config, Error> {
        let load = |path| backup::load(path, Config::load);
        let config = self.config_file.as_deref().map(load).transpose()?.unwrap_or_default();
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        self.stage_with(&config, config.interface.save_config.then(|| config.clone()));
        Ok(config)
    }

    fn stage(&self, config: &Config) -> Result<(), Error> {
        self.stage_with(config, None);
        Ok(())
    }

    fn review(&self) -> Review {
        self.reviewer.lock().latest.clone()
    }

    fn open(&self, notify: Notify) -> Result<Opened, Error> {
        let mut host = self.shared.host.lock();
        let staged = self.staged.lock();
        let staged = staged.as_ref().ok_or(Error::Stopped)?;
        if self.manages_host {
            let journals = self.state_directory.as_deref();
            let journals = journals.unwrap_or(Path::new(DEFAULT_STATE_DIRECTORY));
            *host = Some(Host::prepare(&self.name, &staged.settings, journals)?);
            *self.tun.lock() = Some(Tun::create(&self.name).map_err(Error::Link)?);
        }
        let host = host.as_mut().ok_or(Error::Stopped)?;
        let link = self.link_name().unwrap_or_else(|| self.name.clone());
        host.attach(&link)?;
        if self.manages_host
            && link != self.name
            && let Some(Err(error)) =
                self.shared.socket_file.lock().as_mut().map(|it| it.add_alias(&link))
        {
            tracing::warn!("`wg` will not find this tunnel as {link}: {error}");
        }
        self.resolver.get_or_init(|| host.resolver()).use_sockets_from(self.factory.clone());
        let managed = self.manages_host.then_some(&*host);
        *self.monitor.lock() = Some(Monitor::start(self.shared.clone(), managed, notify)?);

        let fwmark = host.fwmark(&staged.settings)?.unwrap_or(0);
        // A hook may have yet to free the port. `apply` moves to it.
        let has_pre_up = host.has_pre_up();
        let port = staged.ports.udp.filter(|_| !has_pre_up).unwrap_or(0);
        let sockets = UdpSockets::open(&self.factory, port, fwmark).map_err(Error::Network)?;
        let ours = sockets.try_clone().map_err(Error::Network)?;
        *self.shared.sockets.lock() = Sockets::new(self.factory.clone(), ours, fwmark);
        let tun = self.tun.lock().as_ref().map(Tun::try_clone).transpose().map_err(Error::Link)?;
        Ok(Opened { tun, link_name: self.link_name(), sockets, has_pre_up })
    }

    fn load_state(&self) -> Option<State> {
        let mut state = State::load(&self.state_file()?)?;
        // Another hub may have the address by now, and a call from here would take its clients.
        if let Ok(mut ours) = own_addresses() {
            ours.retain(|&address| self.factory.may_send_from(address));
            state.peers.retain(|_, last| last.local.is_none_or(|local| ours.contains(&local)));
        }
        Some(state)
    }

    fn pre_up(&self) -> Result<(), Error> {
        let mut host = self.shared.host.lock();
        Ok(host.as_mut().map_or(Ok(()), |host| host.pre_up(&self.is_stopping))?)
    }

    fn listen_for_metrics(&self) -> Result<TcpListener, Error> {
        let address = self.metrics.lock().ok_or(Error::Stopped)?;
        TcpListener::bind(address).map_err(|error| Error::Metrics(address, error))
    }

    fn apply(&self, change: HostChange, endpoints: Vec<SocketAddr>) -> Result<Binding, Error> {
        let mut host = self.shared.host.lock();
        let host = host.as_mut().ok_or(Error::Stopped)?;
        match change {
            HostChange::Configuration => self.apply_staged(host, endpoints),
            HostChange::Settings(settings) => {
                // Unless the new routes need another, the mark may be one that `wg` set.
                let in_use = self.shared.sockets.lock().fwmark;
                let needed = host.fwmark(&settings)?.filter(|_| self.manages_host);
                self.update(host, &settings, None, needed.unwrap_or(in_use), endpoints)
            }
            HostChange::Routes { add, remove } => {
                host.change_routes(&add, &remove)?;
                let mut sockets = self.shared.sockets.lock();
                sockets.set_uplinks(host.uplinks());
                Ok(sockets.switch_to(Default::default()))
            }
        }
    }

    fn post_up(&self) -> Result<(), Error> {
        let mut host = self.shared.host.lock();
        Ok(host.as_mut().map_or(Ok(()), |host| host.post_up(&self.is_stopping))?)
    }

    fn rebind(&self, port: Option<u16>, mark: Mark) -> Result<Binding, Error> {
        let mut sockets = self.shared.sockets.lock();
        let (fwmark, to_save) = match mark {
            Mark::Keep => (sockets.fwmark, None),
            Mark::Set(mark) => (mark, Some(mark)),
            Mark::Default => (sockets.host_mark, Some(0)),
        };
        let new = sockets.bind(sockets.ports_with(port), fwmark)?;
        sockets.set_mark(fwmark)?;
        sockets.is_port_fixed |= port.is_some_and(|port| port != 0);
        if let Some((interface, mark)) = self.to_save.lock().interface.as_mut().zip(to_save) {
            interface.fwmark = Some(mark).filter(|&mark| mark != 0);
        }
        // The host's rules must follow.
        self.wake_monitor();
        Ok(sockets.switch_to(new))
    }

    fn replace_source_port(&self) -> Result<Option<UdpSockets>, Error> {
        let mut sockets = self.shared.sockets.lock();
        let port = (!sockets.is_port_fixed).then_some(0);
        let new = sockets.bind(sockets.ports_with(port), sockets.fwmark)?;
        Ok(sockets.switch_to(new).sockets)
    }

    fn tcp_socket(&self, is_ipv6: bool) -> io::Result<Socket> {
        self.shared.sockets.lock().tcp_socket(is_ipv6)
    }

    fn admit(&self, connection: &Socket) -> io::Result<()> {
        self.factory.show(connection)
    }

    fn link_state(&self) -> Option<LinkState> {
        self.tun.lock().as_ref()?.state().ok()
    }

    fn unforwarded(&self, source: IpAddr, destination: IpAddr) -> Option<u64> {
        self.tun.lock().as_ref()?.unforwarded(source, destination)
    }

    fn interface_index(&self, name: &str) -> Option<u32> {
        nix::net::if_::if_nametoindex(name).ok()
    }

    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.resolver().resolve(host, |lookup| lookup.run(host, port, &self.confinement))
    }

    fn follow_endpoints(&self, endpoints: Vec<SocketAddr>) {
        self.shared.sockets.lock().endpoints = endpoints;
        self.wake_monitor();
    }

    fn store_state(&self, state: State) {
        let Some(path) = self.state_file() else { return };
        let outcome = state.store(&path);
        let has_warned = self.state_write_failed.swap(outcome.is_err(), Ordering::Relaxed);
        if !has_warned && let Err(error) = outcome {
            tracing::warn!(
                "restarts will be slower, and forget promotions: cannot write {}: {error}",
                path.display()
            );
        }
    }

    fn store_keys(&self, edits: &KeyEdits) -> Result<Outcomes, Error> {
        let outcomes = edits.write(self.config_file.as_ref().ok_or(Error::NoFile)?)?;
        let mut made = edits.clone();
        made.retain_made(&outcomes);
        let has_new_key = made.new_keys.iter().any(|key| key.suite().is_post_quantum());
        if has_new_key || self.has_backup.load(Ordering::Relaxed) {
            self.keep_backup();
        }
        // `SaveConfig` must not take these for the owner's changes.
        let ToSave { interface, baseline } = &mut *self.to_save.lock();
        interface.iter_mut().for_each(|it| it.private_keys.extend(made.new_keys.iter().cloned()));
        baseline.iter_mut().for_each(|baseline| made.apply_to(baseline));
        Ok(outcomes)
    }

    fn pre_down(&self) {
        if let Some(host) = self.shared.host.lock().as_mut() {
            host.pre_down();
        }
    }

    fn save(
        &self,
        classical_key: Option<PrivateKey>,
        peers: Vec<Peer>,
        promoted: Vec<Fingerprint>,
    ) -> Result<(), Error> {
        let ToSave { interface, baseline } = std::mem::take(&mut *self.to_save.lock());
        let Some((path, interface)) = self.config_file.as_ref().zip(interface) else {
            return Ok(());
        };
        // Held to the end, so that a stop waits for the file.
        let mut host = self.shared.host.lock();
        let mut live = Config::default();
        live.interface = interface;
        live.peers = peers;
        live.interface.private_keys.retain(|key| key.suite() != Suite::WireGuard);
        live.interface.private_keys.extend(classical_key);
        live.interface.listen_port = self.shared.sockets.lock().udp_port();
        // A deleted link has no addresses, and the file must not lose them.
        if self.manages_host
            && self.link_state().is_some()
            && let Some(Ok(addresses)) = host.as_mut().map(Host::addresses)
        {
            live.interface.addresses = addresses;
        }
        let saved = save(path, &live, baseline.as_ref(), &promoted.into_iter().collect());
        saved.map_err(|error| Error::Save(path.clone(), io::Error::other(error)))
    }

    fn close(&self, is_broken: bool) -> Result<(), Error> {
        let monitor = self.monitor.lock().take();
        drop(monitor);
        let mut host = self.shared.host.lock();
        // Nobody serves it any more, and a hook that called `wg` would wait for ever.
        drop(self.shared.socket_file.lock().take());
        if !is_broken && let Some(host) = host.as_mut() {
            host.pre_down();
        }
        *self.shared.sockets.lock() = Sockets::default();
        drop(self.tun.lock().take());
        let has_backup = self.has_backup.swap(false, Ordering::Relaxed);
        if let Some(path) = self.config_file.as_ref().filter(|_| has_backup) {
            backup::release(path);
        }
        Ok(host.take().map_or(Ok(()), |mut host| host.down(is_broken))?)
    }
}

fn own_addresses() -> nix::Result<HashSet<IpAddr>> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
        v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(|link| ip(link.address?)).collect())
}
