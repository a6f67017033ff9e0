//! Carrying out calls. Every change takes the same path: it is planned, all that can fail is done
//! on the side, with the host last, and only then does the tunnel switch.

use std::collections::HashMap;
use std::net::SocketAddr;

use pqwg_core::{Change, Fingerprint, PrivateKey};

use super::handle::{Call, Reloaded, Reply};
use super::{Calls, Event, Options, Runtime, address_of};
use crate::Error;
use crate::config::{self, Config, Interface, validate};
use crate::control::{HostChange, Plan, Request, wg};
use crate::privileged::{Binding, Mark, Privileged, Review};
use crate::sys::clock;

/// Peers that the core takes in well under a millisecond.
pub(super) const SHORT_CHANGE: usize = 256;

/// The slow part of taking a whole configuration: reading the file if none is given, and deriving
/// public keys, which takes a good part of a second in McEliece. Keys in `known` have theirs.
pub(super) fn prepare(
    privileged: &dyn Privileged,
    given: Option<Config>,
    known: &[PrivateKey],
) -> Result<Request, Error> {
    let is_given = given.is_some();
    let mut config = Box::new(given.map_or_else(|| privileged.load(), Ok)?);
    validate::section(&config.interface)?;
    let Interface { private_keys, old_private_keys, .. } = &mut config.interface;
    for key in private_keys.iter_mut().chain(old_private_keys) {
        if let Some(same) = known.iter().find(|known| *known == key) {
            *key = same.clone();
        }
        key.public_key();
    }
    if is_given {
        privileged.stage(&config)?;
    }
    Ok(Request::Configure(config))
}

impl Runtime {
    pub(super) fn answer(&mut self, call: Call, reply: Reply) {
        let outcome = match call {
            Call::Change(Request::Wg(set)) => self.set_for_wg(set),
            // A hook is running, and holds the host.
            _ if !self.handle.is_running() => Err(Error::Stopped),
            Call::Change(Request::Configure(config)) => self.configure(Some(*config)).map(drop),
            Call::Change(request) => self.plan(request).and_then(|plan| self.carry_out(plan)),
            Call::Reload(to) => self.reload().map(|report| _ = to.map(|to| to.send(report))),
            Call::Connect(peer) => return self.connect(peer, reply),
        };
        let _ = reply.send(outcome);
    }

    fn plan(&self, request: Request) -> Result<Plan, Error> {
        self.control.plan(request, |peer| address_of(&self.device, peer))
    }

    fn reload(&mut self) -> Result<Reloaded, Error> {
        let path = self.options.config_file.clone().ok_or(Error::NoFile)?;
        let outcome = self.configure(None);
        (self.options.after_large_change)();
        match &outcome {
            Ok(Reloaded { changes, .. }) => {
                let changes = if changes.is_empty() { "no change" } else { &changes.join("; ") };
                tracing::info!("reloaded {}: {changes}", path.display());
            }
            Err(error) => tracing::error!("the reload failed, and nothing has changed: {error}"),
        }
        outcome
    }

    fn configure(&mut self, given: Option<Config>) -> Result<Reloaded, Error> {
        let known: Vec<_> = self.control.interface().all_private_keys().cloned().collect();
        let request = self.wait_for(Calls::Wait, |it| prepare(it, given, &known))??;
        let Review { warnings, changed_settings } = self.options.privileged.review();
        let plan = self.plan(request)?;
        let changes = self.control.summarize(&plan, changed_settings);
        self.carry_out(plan).map(|()| Reloaded { warnings, changes })
    }

    /// The owner's changes.
    pub(super) fn carry_out(&mut self, mut plan: Plan) -> Result<(), Error> {
        let serving = self.metrics.as_ref().map(|(address, _)| *address);
        let wanted = plan.interface.as_ref().map_or(serving, |interface| interface.metrics);
        let mut metrics = None;
        if let Some(address) = wanted.filter(|_| wanted != serving) {
            let Options { privileged, serve_metrics, confinement, .. } = &self.options;
            let server =
                serve_metrics(privileged.listen_for_metrics()?, self.handle.clone(), confinement);
            metrics = Some((address, server.map_err(|error| Error::Metrics(address, error))?));
        }

        let outcome = self.change_host(&mut plan).map(|()| self.commit(plan));
        if outcome.is_ok() && wanted != serving {
            std::mem::swap(&mut self.metrics, &mut metrics);
        }
        if let Some(unwanted) = metrics {
            // Dropping it joins its thread, which may be waiting for us to answer a query.
            let _ = self.wait_for(Calls::Wait, |_| drop(unwanted));
        }
        outcome
    }

    pub(super) fn change_host(&mut self, plan: &mut Plan) -> Result<(), Error> {
        let Some(change) = plan.host.take() else { return Ok(()) };
        if plan.uses_tcp() {
            self.enable_tcp().map_err(Error::System)?;
        }
        let endpoints = match change {
            HostChange::Routes { .. } => Vec::new(),
            _ => self.addresses().into_iter().chain(plan.addresses()).collect(),
        };
        self.datapath.set_peers_pending(true);
        let binding = self.wait_for(Calls::Wait, |it| it.apply(change, endpoints)).flatten();
        self.adopt(binding.inspect_err(|_| self.datapath.set_peers_pending(false))?);
        Ok(())
    }

    fn set_for_wg(&mut self, mut set: wg::Set) -> Result<(), Error> {
        self.resolve_scopes(&mut set)?;
        if let Some(early_changes) = &mut self.early_changes {
            early_changes.push(set.split_off_for_later());
        }
        // Any port will do for a file that names none, and the present one disturbs nobody.
        let is_whole_file = set.is_whole_file();
        let port = set.listen_port.filter(|&port| port != 0 || !is_whole_file);
        let mark = match set.fwmark {
            None => Mark::Keep,
            Some(None) if is_whole_file => Mark::Default,
            Some(mark) => Mark::Set(mark.unwrap_or(0)),
        };
        let plan = self.plan(Request::Wg(set))?;
        if port.is_some() || mark != Mark::Keep {
            self.adopt(self.options.privileged.rebind(port, mark)?);
        }
        self.commit(plan);
        if is_whole_file {
            (self.options.after_large_change)();
        }
        Ok(())
    }

    /// As in wg-quick, the configuration is added to what the PreUp hooks set, and its key wins.
    pub(super) fn repeat_early_changes(&mut self) -> Result<(), Error> {
        let has_key = self.control.classical_key().is_some();
        for mut set in self.early_changes.take().unwrap_or_default() {
            set.private_key.take_if(|_| has_key);
            self.set_for_wg(set)?;
        }
        Ok(())
    }

    fn resolve_scopes(&self, set: &mut wg::Set) -> Result<(), config::Error> {
        let mut indexes = HashMap::new();
        for (_, peer) in &mut set.peers {
            if let (Some(name), Some(SocketAddr::V6(address))) = (&peer.scope, &mut peer.endpoint) {
                let look_up = || self.options.privileged.interface_index(name);
                let index = *indexes.entry(name.clone()).or_insert_with(look_up);
                let unknown = || config::Error::new(format!("no interface is named {name:?}"));
                address.set_scope_id(index.ok_or_else(unknown)?);
            }
        }
        Ok(())
    }

    fn adopt(&mut self, Binding { sockets, listeners, fwmark, mtu }: Binding) {
        if let Some(sockets) = sockets {
            self.handle.set_port(sockets.port());
            self.datapath.edit_transports(|transports| transports.replace_udp(sockets));
            self.device.forget_local_addresses();
        }
        if let Some(listeners) = listeners {
            // The connections that the old ones accepted go on.
            self.tcp.listeners = listeners;
        }
        if self.fwmark != fwmark {
            self.fwmark = fwmark;
            // Another mark can mean other routes.
            self.device.forget_local_addresses();
            self.tcp.follow_mark();
        }
        self.set_mtu(mtu.unwrap_or(self.mtu));
    }

    pub(super) fn commit(&mut self, plan: Plan) {
        // Before, so that a new peer is judged by the present time, and after, for the timer.
        self.apply_expiries();
        let actions = self.control.commit(plan);
        self.change_core(actions.change);
        self.datapath.set_peers_pending(false);
        for peers in actions.new_loaders.chunks(SHORT_CHANGE) {
            let peers = peers.iter().map(|&peer| self.control.peer_config(peer));
            self.change_core(peers.fold(Change::new(), Change::set_peer));
        }
        for (peer, path) in actions.connect {
            self.drive(|device, now, out| {
                path.into_iter().for_each(|path| device.set_path(peer, path, now, out));
                device.connect(peer, now, out);
            });
        }
        for (peer, name) in actions.lookups {
            self.dns.look_up(peer, &name);
        }
        for (peer, former) in actions.renamed {
            self.state_file.rename(former, peer);
            [peer, former].into_iter().for_each(|name| self.follow_tcp_path(name));
            if let Some(callers) = self.connecting.remove(&former) {
                self.connecting.insert(peer, callers);
            }
            let _ = self.subscribers.send(Event::KeyChanged { peer, former });
        }
        for peer in actions.removed {
            self.follow_tcp_path(peer);
            self.settle_connects(peer, || Err(Error::UnknownPeer(peer)));
        }
        for peer in actions.ignored {
            tracing::warn!("ignoring the peer {peer}: it has our own key");
        }
        self.apply_expiries();
        self.state_file.write_soon();
    }

    fn connect(&mut self, peer: Fingerprint, reply: Reply) {
        match self.device.peer(peer, clock::now()) {
            None => _ = reply.send(Err(Error::UnknownPeer(peer))),
            Some(status) if status.connected && !status.unresponsive => _ = reply.send(Ok(())),
            Some(status) if status.config.disabled => _ = reply.send(Err(Error::Unreachable(peer))),
            Some(_) => {
                let waiting = self.connecting.entry(peer).or_default();
                waiting.retain(|caller| !caller.is_closed());
                waiting.push(reply);
                self.drive(|device, now, out| device.connect(peer, now, out));
            }
        }
    }

    pub(super) fn settle_connects(
        &mut self,
        peer: Fingerprint,
        outcome: impl Fn() -> Result<(), Error>,
    ) {
        for caller in self.connecting.remove(&peer).unwrap_or_default() {
            let _ = caller.send(outcome());
        }
    }
}
