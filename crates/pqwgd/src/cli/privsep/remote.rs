//! The network process's side of the boundary: [`Privileged`], by asking the parent.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use pqwg_core::{Fingerprint, PeerKey, PrivateKey, PublicKey, Suite};
use serde::de::DeserializeOwned;
use socket2::Socket;

use super::frame;
use super::messages::{
    self, Loaded, ParentCall, Peer, Reply, Report, Secret, Text, from_texts, to_texts,
};
use crate::Error;
use crate::config::key_edits::{KeyEdits, Outcomes};
use crate::config::{self, Config};
use crate::control::HostChange;
use crate::datapath::{LinkState, Tun, UdpSockets};
use crate::privileged::{Binding, HostEvent, Mark, Notify, Opened, Privileged, Review};
use crate::state::State;

#[derive(Clone)]
pub(super) struct Remote(Arc<Inner>);

struct Inner {
    parent: Mutex<UnixStream>,
    notify: Mutex<Option<Notify>>,
}

impl Remote {
    pub fn new(parent: UnixStream) -> Remote {
        Remote(Arc::new(Inner { parent: Mutex::new(parent), notify: Mutex::default() }))
    }

    pub fn pass_on(&self, event: HostEvent) {
        if let Some(notify) = &*self.0.notify.lock() {
            notify(event);
        }
    }

    pub fn report(&self, report: Report) {
        let _ = self.call::<()>(ParentCall::Report(report));
    }

    /// Sends `call` on a connection of its own.
    fn begin(&self, call: ParentCall) -> io::Result<UnixStream> {
        let mut parent = self.0.parent.lock();
        parent.write_all(&[1])?;
        let ((), mut fds) = frame::receive(&parent)?;
        drop(parent);
        let connection = fds.pop().ok_or_else(|| io::Error::other("no descriptor is left"))?.into();
        frame::send(&connection, &call, &[])?;
        Ok(connection)
    }

    fn call_for_fds<T: DeserializeOwned>(
        &self,
        call: ParentCall,
    ) -> Result<(T, Vec<OwnedFd>), Error> {
        finish(&self.begin(call).map_err(Error::System)?)
    }

    fn call<T: DeserializeOwned>(&self, call: ParentCall) -> Result<T, Error> {
        self.call_for_fds(call).map(|(value, _)| value)
    }

    fn call_for_binding(&self, call: ParentCall) -> Result<Binding, Error> {
        let ((fwmark, mtu, listeners), mut fds): ((_, _, Option<usize>), _) =
            self.call_for_fds(call)?;
        let last = |count| fds.drain(fds.len().saturating_sub(count)..).map(Socket::from).collect();
        let listeners = listeners.map(last);
        Ok(Binding { sockets: udp_sockets(fds)?, listeners, fwmark, mtu })
    }

    fn key_on_demand(&self, suite: Suite, fingerprint: Fingerprint) -> PeerKey {
        let remote = self.clone();
        PeerKey::on_demand(suite, fingerprint, move || {
            let bytes: Option<Vec<u8>> =
                remote.call(ParentCall::PublicKey(Text(fingerprint))).ok()?;
            PublicKey::from_bytes(suite, &bytes?).ok()
        })
    }

    fn receive_peers(&self, connection: &UnixStream) -> io::Result<Vec<config::Peer>> {
        let mut all = Vec::new();
        loop {
            let (peers, _): (Vec<Peer>, _) = frame::receive(connection)?;
            if peers.is_empty() {
                return Ok(all);
            }
            for peer in peers {
                all.push(
                    peer.into_peer(|suite, fingerprint| self.key_on_demand(suite, fingerprint))?,
                );
            }
        }
    }
}

fn finish<T: DeserializeOwned>(connection: &UnixStream) -> Result<(T, Vec<OwnedFd>), Error> {
    let (reply, fds): (Reply<T>, _) = frame::receive(connection).map_err(Error::System)?;
    Ok((reply?, fds))
}

fn udp_sockets(fds: Vec<OwnedFd>) -> Result<Option<UdpSockets>, Error> {
    (!fds.is_empty()).then(|| UdpSockets::from_fds(fds)).transpose().map_err(Error::Network)
}

fn only_from_the_file() -> Error {
    Error::Host(io::Error::other("the daemon takes the host's settings from its file alone"))
}

impl Privileged for Remote {
    fn load(&self) -> Result<Config, Error> {
        let connection = self.begin(ParentCall::Load).map_err(Error::System)?;
        let interface = finish::<Loaded>(&connection)?.0.into_interface();
        Ok(Config::parsed(interface, self.receive_peers(&connection).map_err(Error::System)?))
    }

    fn stage(&self, _: &Config) -> Result<(), Error> {
        Err(only_from_the_file())
    }

    fn review(&self) -> Review {
        self.call(ParentCall::Review).unwrap_or_default()
    }

    fn open(&self, notify: Notify) -> Result<Opened, Error> {
        *self.0.notify.lock() = Some(notify);
        let ((format, link_name, has_pre_up), mut fds) = self.call_for_fds(ParentCall::Open)?;
        let tun = fds.pop().map(|fd| Tun::from_parts(fd, format));
        let sockets = UdpSockets::from_fds(fds).map_err(Error::Network)?;
        Ok(Opened { tun, link_name, sockets, has_pre_up })
    }

    fn load_state(&self) -> Option<State> {
        Some(self.call::<Option<Text<State>>>(ParentCall::LoadState).ok()??.0)
    }

    fn pre_up(&self) -> Result<(), Error> {
        self.call(ParentCall::PreUp)
    }

    fn listen_for_metrics(&self) -> Result<TcpListener, Error> {
        let ((), mut fds) = self.call_for_fds(ParentCall::ListenForMetrics)?;
        fds.pop().map(TcpListener::from).ok_or(Error::Stopped)
    }

    fn apply(&self, change: HostChange, endpoints: Vec<SocketAddr>) -> Result<Binding, Error> {
        match change {
            HostChange::Configuration => {
                self.call_for_binding(ParentCall::Apply(to_texts(endpoints)))
            }
            _ => Err(only_from_the_file()),
        }
    }

    fn post_up(&self) -> Result<(), Error> {
        self.call(ParentCall::PostUp)
    }

    fn rebind(&self, port: Option<u16>, mark: Mark) -> Result<Binding, Error> {
        self.call_for_binding(ParentCall::Rebind(port, mark))
    }

    fn replace_source_port(&self) -> Result<Option<UdpSockets>, Error> {
        udp_sockets(self.call_for_fds::<()>(ParentCall::ReplaceSourcePort)?.1)
    }

    fn tcp_socket(&self, is_ipv6: bool) -> io::Result<Socket> {
        let ((), mut fds) =
            self.call_for_fds(ParentCall::TcpSocket(is_ipv6)).map_err(io::Error::other)?;
        fds.pop().map(Socket::from).ok_or_else(|| io::Error::other("no descriptor is left"))
    }

    fn link_state(&self) -> Option<LinkState> {
        self.call(ParentCall::LinkState).ok()?
    }

    fn unforwarded(&self, source: IpAddr, destination: IpAddr) -> Option<u64> {
        self.call(ParentCall::Unforwarded(Text(source), Text(destination))).ok()?
    }

    fn interface_index(&self, name: &str) -> Option<u32> {
        self.call(ParentCall::InterfaceIndex(name.to_owned())).ok()?
    }

    fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.call(ParentCall::Resolve(host.to_owned(), port))
            .map(from_texts)
            .map_err(io::Error::other)
    }

    fn follow_endpoints(&self, endpoints: Vec<SocketAddr>) {
        let _ = self.call::<()>(ParentCall::FollowEndpoints(to_texts(endpoints)));
    }

    fn store_state(&self, state: State) {
        let _ = self.call::<()>(ParentCall::StoreState(Text(state)));
    }

    fn store_keys(&self, edits: &KeyEdits) -> Result<Outcomes, Error> {
        self.call(ParentCall::StoreKeys(messages::KeyEdits::of(edits)))
    }

    fn pre_down(&self) {
        let _ = self.call::<()>(ParentCall::PreDown);
    }

    fn save(
        &self,
        key: Option<PrivateKey>,
        peers: Vec<config::Peer>,
        promoted: Vec<Fingerprint>,
    ) -> Result<(), Error> {
        let peers = peers.iter().map(|peer| Peer::of(peer, |key| !key.suite().is_post_quantum()));
        let key = key.map(|key| Secret::new(key.expose_bytes()));
        self.call(ParentCall::Save(key, peers.collect(), to_texts(promoted)))
    }

    /// The parent does this once we have exited, and judges for itself whether we broke.
    fn close(&self, _: bool) -> Result<(), Error> {
        Ok(())
    }
}
