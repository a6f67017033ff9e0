//! Many tunnels on one socket.
//!
//! An InitHello names its peer only under encryption. So the router has a device with the private
//! keys and no peers, which admits each one and reads it as far as that name. The device of the
//! tunnel that is named carries on from there, and nothing is computed twice.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::clock::Clock;
use super::members::Members;
use super::pending::MAX_PENDING;
use super::{Device, NewError, Tunn, WireGuardError, error_for, new_device};
use crate::admission::Waiting;
use crate::crypto::with_stack_wiped;
use crate::handshake::{Introduced, Purpose};
use crate::limits::REJECT_AFTER_TIME;
use crate::time::{Moment, earliest};
use crate::wire::{Datagram, Handshake, Sid};
use crate::{Change, DropCause, Fingerprint, Now, Output, Path};
use crate::{PresharedKey, PrivateKey, PublicKey};

/// Finds the [`Tunn`] for each datagram that comes to a server, in any mix of suites.
///
/// It stands in for BoringTun's `parse_handshake_anon` and shared `RateLimiter`. It answers
/// InitHellos itself, on behalf of their tunnels, and with one limit on work for all of them. You
/// keep the tunnels, which other threads may use meanwhile.
///
/// ```no_run
/// use std::{collections::HashMap, net::UdpSocket, time::Instant};
/// use pqwg_core::boringtun::{Router, TunnResult};
///
/// # let private_keys: Vec<pqwg_core::PrivateKey> = Vec::new();
/// # let peer_keys: Vec<pqwg_core::PublicKey> = Vec::new();
/// let mut router = Router::new(private_keys)?;
/// let mut tunns = HashMap::new();
/// for (index, key) in (0..).zip(peer_keys) {
///     tunns.insert(index, router.new_tunn(key, None, None, index)?);
/// }
///
/// let socket = UdpSocket::bind("[::]:51820")?;
/// let (mut datagram, mut dst) = ([0; 2048], [0; 2048]);
/// loop {
///     let (len, source) = socket.recv_from(&mut datagram)?;
///     if let Ok(Some(index)) = router.route(source, &datagram[..len], Instant::now())
///         && let Some(tunn) = tunns.get_mut(&index)
///     {
///         match tunn.decapsulate(Some(source.ip()), &datagram[..len], &mut dst) {
///             TunnResult::WriteToNetwork(reply) => _ = socket.send_to(reply, source),
///             TunnResult::WriteToTunnelV4(packet, _) => println!("{} bytes", packet.len()),
///             _ => {}
///         }
///         tunn.drain().for_each(|reply| _ = socket.send_to(&reply, source));
///     }
///     router.drain().for_each(|(to, reply)| _ = socket.send_to(&reply, to));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Router {
    device: Arc<Device>,
    clock: Clock,
    members: Members,
    out: Output,
    replies: VecDeque<(SocketAddr, Vec<u8>)>,
    /// When to erase a tunnel's unconfirmed handshakes, since its owner does not know of them.
    erasures: BTreeSet<(Moment, Fingerprint)>,
    /// The peers in `erasures`, where each has one entry.
    awaiting_erasure: HashSet<Fingerprint>,
}

impl Router {
    /// A router with one private key for each suite that it serves.
    pub fn new(private_keys: impl IntoIterator<Item = PrivateKey>) -> Result<Router, NewError> {
        let (mut change, mut suites) = (Change::new(), HashSet::new());
        for key in private_keys {
            if !suites.insert(key.suite()) {
                return Err(NewError::DuplicateSuite);
            }
            change = change.set_private_key(key);
        }
        let (device, clock, mut out) = (new_device()?, Clock::new(), Output::new());
        device.apply(change, clock.last(), &mut out).expect("one key of each suite is valid");
        Ok(Router {
            device: Arc::new(device),
            clock,
            members: Members::default(),
            out,
            replies: VecDeque::new(),
            erasures: BTreeSet::new(),
            awaiting_erasure: HashSet::new(),
        })
    }

    /// [`Tunn::new`], with our key of the peer's suite. Dropping the tunnel removes the peer.
    ///
    /// A persistent keepalive first fires after its interval, since a server waits to be called.
    pub fn new_tunn(
        &mut self,
        peer_key: PublicKey,
        preshared_key: Option<[u8; 32]>,
        persistent_keepalive: Option<u16>,
        index: u32,
    ) -> Result<Tunn, NewError> {
        let private_key = self.device.keyring().current[peer_key.suite() as usize].clone();
        let private_key = private_key.ok_or(NewError::SuiteMismatch)?;
        let mut device = new_device()?;
        device.router = Some(self.device.clone());

        let peer = peer_key.fingerprint();
        let keys = (private_key, peer_key, preshared_key.map(PresharedKey::from_bytes));
        let mut tunn = Tunn::on(device, self.clock.clone(), keys, index)?;
        tunn.set_keepalive(persistent_keepalive);
        tunn.membership = Some(self.members.add(index, peer, tunn.device.clone())?);
        Ok(tunn)
    }

    /// The `index` of the tunnel that should [`decapsulate`](Tunn::decapsulate) this datagram.
    /// Anyone can write an index, so the datagram is not yet known to be authentic.
    ///
    /// `None` if it is part of an InitHello, which the router keeps: call [`drain`](Self::drain).
    pub fn route(
        &mut self,
        source: SocketAddr,
        datagram: &[u8],
        now: Instant,
    ) -> Result<Option<u32>, WireGuardError> {
        let Some(Datagram::Handshake(Handshake::InitHello { sid_i, part })) =
            Datagram::parse(datagram)
        else {
            let low_bits = Tunn::index_of(datagram).ok_or(WireGuardError::InvalidPacket)?;
            return self.members.index(low_bits).map(Some).ok_or(WireGuardError::WrongIndex);
        };
        let (now, path) = (self.clock.at(now), Path::new(source));
        let admitted = self.device.receive_init_hello(sid_i, &part, path, now, &mut self.out);
        self.collect_replies();
        let refusal = self.advance(now, Some((source, sid_i)));
        match admitted.err().or(refusal).and_then(error_for) {
            Some(error) => Err(error),
            None => Ok(None),
        }
    }

    /// Answers the InitHellos that had to wait, and erases what has expired. Call it at
    /// [`next_timer_update`](Self::next_timer_update), and then [`drain`](Self::drain).
    ///
    /// Each InitHello does this too. The tunnels have timers of their own.
    pub fn update_timers(&mut self, now: Instant) {
        self.advance(self.clock.at(now), None);
    }

    /// When [`update_timers`](Self::update_timers) should next be called. An InitHello can bring
    /// that forward.
    pub fn next_timer_update(&self) -> Option<Instant> {
        let erasure = self.erasures.first().map(|&(at, _)| at);
        let promised = self.device.schedule.lock().promise(None);
        Some(self.clock.instant_of(earliest([promised, erasure])?))
    }

    /// Takes the RespHellos and cookie replies that wait to be sent, each with its destination.
    pub fn drain(&mut self) -> impl Iterator<Item = (SocketAddr, Vec<u8>)> {
        std::iter::from_fn(|| self.replies.pop_front())
    }

    /// Does all that is due. Returns why the InitHello `latest` was refused, if it was.
    fn advance(&mut self, now: Now, latest: Option<(SocketAddr, Sid)>) -> Option<DropCause> {
        self.device.handle_timeout(now, &mut self.out);
        self.erase_expired(now.monotonic);
        let mut refusal = None;
        while let Some(hello) = self.next_hello(now.monotonic) {
            let answered = with_stack_wiped(|| self.answer(&hello, now));
            if latest == Some((hello.path.remote, hello.sid_i)) {
                refusal = answered.err();
            }
            self.collect_replies();
        }
        self.out.clear();
        refusal
    }

    fn next_hello(&mut self, now: Moment) -> Option<Waiting> {
        // No work is done for a reply that might find no room.
        if self.replies.len() >= MAX_PENDING / 2 {
            self.device.wake_by(Some(now), &mut self.out);
            return None;
        }
        let mut admission = self.device.admission.lock();
        let (hello, deadline) = (admission.next(now, &self.device.counters), admission.deadline());
        drop(admission);
        self.device.wake_by(deadline, &mut self.out);
        hello
    }

    fn answer(&mut self, hello: &Waiting, now: Now) -> Result<(), DropCause> {
        let keyring = self.device.keyring();
        let local = keyring.get(hello.recipient).ok_or(DropCause::BadMac1)?;
        let introduced = Introduced::read(local.identity(), Purpose::Session, &hello.body)?;
        let peer = Fingerprint::of(hello.suite, &introduced.id_i);
        let device = self.members.device(peer).ok_or(DropCause::UnknownPeer)?;
        device.check_and_answer((hello, introduced), (local, peer), now, &mut self.out)?;
        if self.awaiting_erasure.insert(peer) {
            self.erasures.insert((now.monotonic + REJECT_AFTER_TIME, peer));
        }
        Ok(())
    }

    fn erase_expired(&mut self, now: Moment) {
        while let Some(&(at, peer)) = self.erasures.first()
            && at <= now
        {
            self.erasures.pop_first();
            let next = self.members.device(peer).and_then(|device| {
                let mut index = device.session_index.write();
                index.expire(now);
                index.deadline()
            });
            if let Some(next) = next {
                self.erasures.insert((next, peer));
            } else {
                self.awaiting_erasure.remove(&peer);
            }
        }
    }

    fn collect_replies(&mut self) {
        let room = MAX_PENDING - self.replies.len();
        // Each datagram of a handshake is a transmit of its own.
        let replies = self.out.transmits().map(|it| (it.path.remote, it.data.to_vec()));
        self.replies.extend(replies.take(room));
        self.out.clear();
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router").field("tunnels", &self.members.len()).finish_non_exhaustive()
    }
}
