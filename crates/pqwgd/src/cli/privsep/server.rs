//! The parent's side of the boundary. A call that is malformed, too large, one too many or out of
//! turn is a violation, which ends the daemon as a crash would.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::{mem, thread};

use parking_lot::Mutex;
use pqwg_core::{Fingerprint, PeerKey, PrivateKey, Suite};
use serde::Serialize;

use super::frame::{self, invalid};
use super::messages::{
    Loaded, Notice, ParentCall, Peer, Reply, Report, Text, check_saved, from_texts, to_texts,
};
use super::{User, lookup};
use crate::Error;
use crate::config::{Config, Endpoint};
use crate::control::HostChange;
use crate::datapath::UdpSockets;
use crate::privileged::{Binding, HostEvent, Local, Privileged};
use crate::sys::memory;

/// Calls at a time. An honest child has 128 lookups and a few others.
const MAX_CALLS: usize = 256;
/// Calls above this size are taken one at a time.
const SMALL_CALL: usize = 16 << 10;
/// Enough for the state file of a million peers.
const LARGEST_CALL: usize = 256 << 20;
const PEERS_PER_FRAME: usize = 64;

/// What the parent's main thread waits for.
pub enum Event {
    Report(Report),
    Violation(String),
    /// A signal asked for this.
    Stop(&'static str),
    ChildEnded,
}

/// Each call that moves the tunnel on is taken once, and in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    New,
    Open,
    PastPreUp,
    Configured,
    Running,
    Stopping,
    Saved,
    Closed,
}

pub struct Server {
    pub local: Local,
    user: User,
    has_socket: bool,
    notices: UnixStream,
    events: mpsc::SyncSender<Event>,
    stage: Mutex<Stage>,
    large_call: Mutex<()>,
    /// What the parent read at the start, for the first `Load`. A file may be a pipe.
    first_config: Mutex<Option<Config>>,
    keys: Mutex<OnDemandKeys>,
    /// By a signal, or by the removal of the control socket.
    was_asked_to_stop: AtomicBool,
    /// A file that we loaded had a `tcp://` endpoint. A socket for one could reach any service.
    may_dial: AtomicBool,
}

#[derive(Default)]
struct OnDemandKeys {
    applied: HashMap<Fingerprint, PeerKey>,
    loaded: HashMap<Fingerprint, PeerKey>,
}

impl Server {
    /// `notices` must not block.
    pub fn new(
        local: Local,
        config: Config,
        user: User,
        has_socket: bool,
        notices: UnixStream,
        events: mpsc::SyncSender<Event>,
    ) -> Arc<Server> {
        Arc::new(Server {
            local,
            user,
            has_socket,
            notices,
            events,
            stage: Mutex::new(Stage::New),
            large_call: Mutex::default(),
            first_config: Mutex::new(Some(config)),
            keys: Mutex::default(),
            was_asked_to_stop: AtomicBool::new(false),
            may_dial: AtomicBool::new(false),
        })
    }

    /// A child that reads no notices misses them.
    pub fn notify(&self, notice: Notice) {
        let _ = frame::send(&self.notices, &notice, &[]);
    }

    pub fn ask_to_stop(&self, notice: Notice) {
        self.was_asked_to_stop.store(true, Ordering::Relaxed);
        self.local.note_stop();
        self.notify(notice);
    }

    /// Whether the parent can see for itself that the tunnel should end. Nothing else lifts a kill
    /// switch, or runs the hooks that may.
    pub fn sees_a_reason_to_stop(&self) -> bool {
        self.was_asked_to_stop.load(Ordering::Relaxed) || !self.local.has_interface()
    }

    /// Takes no more calls, and restores the host.
    pub fn close(&self, is_broken: bool) -> Result<(), Error> {
        *self.stage.lock() = Stage::Closed;
        self.local.close(is_broken)
    }

    /// Answers each byte on `requests` with a connection for one call, until the child is gone.
    pub fn serve(self: &Arc<Self>, mut requests: &UnixStream) {
        let in_progress = Arc::new(());
        let mut connect = || {
            requests.read_exact(&mut [0])?;
            if Arc::strong_count(&in_progress) > MAX_CALLS {
                return Err(invalid("too many calls at once"));
            }
            let (server, counted) = (self.clone(), in_progress.clone());
            let started = UnixStream::pair().and_then(|(ours, theirs)| {
                thread::Builder::new().name("pqwg-call".into()).spawn(move || {
                    server.blame(server.answer(&ours));
                    drop(counted);
                })?;
                Ok(theirs)
            });
            // Short of descriptors or threads, only this call fails.
            frame::send(requests, &(), started.as_ref().map(AsFd::as_fd).ok().as_slice())
        };
        let failure = std::iter::repeat_with(&mut connect).find(Result::is_err);
        self.blame(failure.unwrap_or(Ok(())));
    }

    fn blame(&self, outcome: io::Result<()>) {
        if let Some(error) = outcome.err().filter(|it| it.kind() == io::ErrorKind::InvalidData) {
            let _ = self.events.send(Event::Violation(error.to_string()));
        }
    }

    fn advance(&self, from: &[Stage], to: Option<Stage>) -> io::Result<()> {
        let mut stage = self.stage.lock();
        if !from.contains(&stage) {
            return Err(invalid(format!("a call out of turn, at the stage {:?}", *stage)));
        }
        *stage = to.unwrap_or(*stage);
        Ok(())
    }

    fn answer(self: &Arc<Self>, mut child: &UnixStream) -> io::Result<()> {
        use Stage::*;
        let length = frame::read_length(&mut child, LARGEST_CALL)?;
        let _one_at_a_time = (length > SMALL_CALL).then(|| self.large_call.lock());
        let local = &self.local;
        match frame::read_body(&mut child, length)? {
            ParentCall::Load => self.load(child),
            ParentCall::Review => reply(child, Ok(local.review())),
            ParentCall::Open => {
                self.advance(&[New], Some(Open))?;
                self.open(child)
            }
            ParentCall::LoadState => {
                self.advance(&[New], None)?;
                let _one_at_a_time = self.first_config.lock();
                reply(child, Ok(local.load_state().map(Text)))
            }
            ParentCall::PreUp => {
                self.advance(&[Open], Some(PastPreUp))?;
                reply(child, local.pre_up())
            }
            ParentCall::ListenForMetrics => {
                reply_with(child, local.listen_for_metrics().map(|it| ((), vec![it.into()])))
            }
            ParentCall::Apply(endpoints) => {
                self.advance(&[PastPreUp, Running], None)?;
                let binding = local.apply(HostChange::Configuration, from_texts(endpoints));
                if binding.is_ok() {
                    let _ = self.advance(&[PastPreUp], Some(Configured));
                    let mut keys = self.keys.lock();
                    keys.applied = mem::take(&mut keys.loaded);
                }
                memory::release();
                reply_with(child, binding.map(binding_parts))
            }
            ParentCall::PostUp => {
                self.advance(&[Configured], Some(Running))?;
                reply(child, local.post_up())
            }
            ParentCall::Rebind(..) if !self.has_socket => {
                Err(invalid("a change that only wg makes"))
            }
            ParentCall::Rebind(port, mark) => {
                reply_with(child, local.rebind(port, mark).map(binding_parts))
            }
            ParentCall::ReplaceSourcePort => {
                let fds =
                    |sockets: Option<_>| sockets.map(UdpSockets::into_fds).unwrap_or_default();
                reply_with(child, local.replace_source_port().map(|sockets| ((), fds(sockets))))
            }
            ParentCall::TcpSocket(_) if !self.may_dial.load(Ordering::Relaxed) => {
                Err(invalid("a TCP socket, though no endpoint needs one"))
            }
            ParentCall::TcpSocket(is_ipv6) => {
                let socket = local.tcp_socket(is_ipv6).map_err(Error::Network);
                reply_with(child, socket.map(|socket| ((), vec![socket.into()])))
            }
            ParentCall::LinkState => reply(child, Ok(local.link_state())),
            ParentCall::Unforwarded(Text(source), Text(destination)) => {
                reply(child, Ok(local.unforwarded(source, destination)))
            }
            ParentCall::InterfaceIndex(name) => reply(child, Ok(local.interface_index(&name))),
            ParentCall::Resolve(host, port) => {
                let run = |lookup| lookup::run(lookup, &host, port, &self.user);
                let found = local.resolver().resolve(&host, run);
                reply(child, found.map(to_texts).map_err(Error::Host))
            }
            ParentCall::FollowEndpoints(endpoints) => {
                local.follow_endpoints(from_texts(endpoints));
                reply(child, Ok(()))
            }
            ParentCall::StoreState(state) => {
                local.store_state(state.0);
                reply(child, Ok(()))
            }
            ParentCall::StoreKeys(edits) => {
                self.advance(&[Running], None)?;
                let _one_configuration_in_memory = self.first_config.lock();
                let outcomes = local.store_keys(&edits.into_edits()?);
                memory::release();
                reply(child, outcomes)
            }
            ParentCall::PreDown => {
                self.advance(&[Running], Some(Stopping))?;
                let _ = self.events.send(Event::Report(Report::Stopping));
                if self.sees_a_reason_to_stop() {
                    local.pre_down();
                }
                reply(child, Ok(()))
            }
            ParentCall::Save(key, peers, promoted) => {
                self.advance(&[Stopping], Some(Saved))?;
                let key = key.map(|key| PrivateKey::from_ref(Suite::WireGuard, key.bytes()));
                reply(child, local.save(key, check_saved(peers)?, from_texts(promoted)))
            }
            ParentCall::PublicKey(Text(peer)) => {
                let keys = self.keys.lock();
                let key = keys.applied.get(&peer).or(keys.loaded.get(&peer)).cloned();
                drop(keys);
                let key = key.and_then(|key| key.load());
                reply(child, Ok(key.as_ref().map(|key| key.as_bytes())))
            }
            ParentCall::Report(report) => {
                let _ = self.events.send(Event::Report(report));
                reply(child, Ok(()))
            }
        }
    }

    fn load(&self, child: &UnixStream) -> io::Result<()> {
        // Held throughout, so that only one configuration is in memory.
        let mut first = self.first_config.lock();
        let config = match first.take().map_or_else(|| self.local.load(), Ok) {
            Ok(config) => config,
            Err(error) => return reply::<()>(child, Err(error)),
        };
        let has_tcp = config.peers.iter().flat_map(|peer| &peer.endpoint).any(Endpoint::has_tcp);
        self.may_dial.fetch_or(has_tcp, Ordering::Relaxed);
        let on_demand = config
            .peers
            .iter()
            .flat_map(|peer| peer.public_keys())
            .filter(|key| key.is_on_demand());
        self.keys.lock().loaded = on_demand.map(|key| (key.fingerprint(), key.clone())).collect();

        reply(child, Ok(Loaded::of(&config.interface)))?;
        for peers in config.peers.chunks(PEERS_PER_FRAME).chain([&[][..]]) {
            let peers = peers.iter().map(|peer| Peer::of(peer, |key| !key.is_on_demand()));
            frame::send(child, &peers.collect::<Vec<_>>(), &[])?;
        }
        drop(config);
        memory::release();
        Ok(())
    }

    fn open(self: &Arc<Self>, child: &UnixStream) -> io::Result<()> {
        let server = self.clone();
        let opened = self.local.open(Box::new(move |event| match event {
            HostEvent::PathsChanged => server.notify(Notice::PathsChanged),
            HostEvent::SocketRemoved => server.ask_to_stop(Notice::SocketRemoved),
        }));
        let parts = opened.and_then(|opened| {
            let (tun, format) = opened.tun.ok_or(Error::Stopped)?.into_parts();
            let mut fds = opened.sockets.into_fds();
            fds.push(tun);
            Ok(((format, opened.link_name, opened.has_pre_up), fds))
        });
        reply_with(child, parts)
    }
}

/// The listeners come last, and are counted.
fn binding_parts(binding: Binding) -> ((u32, Option<u16>, Option<usize>), Vec<OwnedFd>) {
    let mut fds = binding.sockets.map(UdpSockets::into_fds).unwrap_or_default();
    let listeners = binding.listeners.as_ref().map(Vec::len);
    fds.extend(binding.listeners.into_iter().flatten().map(OwnedFd::from));
    ((binding.fwmark, binding.mtu, listeners), fds)
}

fn reply<T: Serialize>(child: &UnixStream, outcome: Result<T, Error>) -> io::Result<()> {
    reply_with(child, outcome.map(|value| (value, Vec::new())))
}

fn reply_with<T: Serialize>(
    child: &UnixStream,
    outcome: Result<(T, Vec<OwnedFd>), Error>,
) -> io::Result<()> {
    let (reply, fds): (Reply<T>, _) = match outcome {
        Ok((value, fds)) => (Ok(value), fds),
        Err(error) => (Err(error.into()), Vec::new()),
    };
    frame::send(child, &reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::privileged::{LinkSource, Mark};

    /// What a parent that has just started makes of these bytes.
    fn violation(bytes: &[u8]) -> Option<String> {
        let (events, heard) = mpsc::sync_channel(1);
        let (notices, _unread) = UnixStream::pair().unwrap();
        let local = Local::new("test", LinkSource::Channel, None);
        let user = User::find(None).unwrap();
        let server = Server::new(local, Config::default(), user, false, notices, events);
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).unwrap();
        server.blame(server.answer(&ours));
        let Event::Violation(why) = heard.try_recv().ok()? else { return None };
        Some(why)
    }

    #[test]
    fn calls_that_an_honest_child_never_makes_are_violations() {
        let encoded = |call| frame::encode(&call).unwrap().to_vec();
        assert_eq!(violation(&encoded(ParentCall::LinkState)), None);
        for call in [
            ParentCall::PreUp,
            ParentCall::PostUp,
            ParentCall::PreDown,
            ParentCall::Apply(vec![]),
            ParentCall::Save(None, vec![], vec![]),
        ] {
            assert!(violation(&encoded(call)).unwrap().contains("out of turn"));
        }
        assert!(
            violation(&encoded(ParentCall::Rebind(Some(53), Mark::Keep))).unwrap().contains("wg")
        );
        assert!(violation(&encoded(ParentCall::TcpSocket(false))).unwrap().contains("TCP"));
        assert!(violation(&u32::MAX.to_ne_bytes()).unwrap().contains("bytes"));
        assert!(violation(&[&1u32.to_ne_bytes()[..], &[99]].concat()).is_some());
    }
}
