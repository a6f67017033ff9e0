//! A [`Tunn`] with BoringTun's calls and result types, for keys of any suite, and a [`Router`] for
//! many of them on one socket.
//!
//! This module needs the `boringtun` feature. Unlike the rest of the crate, it reads the system's
//! clocks and random source, as BoringTun does.

mod clock;
mod members;
mod pending;
mod router;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use ::boringtun::noise::errors::WireGuardError;
pub use ::boringtun::noise::{
    HandshakeInit, HandshakeResponse, Packet, PacketCookieReply, PacketData, TunnResult,
};

use self::clock::Clock;
use self::members::Membership;
use self::pending::Pending;
pub use self::router::Router;
use super::{Device, Staged};
use crate::control::probe::Probe;
use crate::handshake::Role;
use crate::limits::EARLY_RETRIES;
use crate::peer::{Next, Peer};
use crate::wire::{Datagram, Handshake, TRANSPORT_OVERHEAD};
use crate::{Change, Counters, DropCause, Event, Now, Output, Path, PeerConfig, Prefix};
use crate::{PresharedKey, PrivateKey, PublicKey, ip};

/// The caller owns the socket, so the device is given addresses that mean nothing.
const NOWHERE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// A tunnel to one peer, driven like `boringtun::noise::Tunn`.
///
/// Each call returns one result. When a handshake message has several datagrams, the rest come from
/// [`drain`](Self::drain), or by BoringTun's rule: after `WriteToNetwork`, call
/// [`decapsulate`](Self::decapsulate) with an empty datagram until it is `Done`. A loop that does so
/// only after `decapsulate` gets one from each call to [`update_timers`](Self::update_timers).
///
/// The calls that end in `_at` take the time, and can be mixed with the others. A time earlier than
/// one already given counts as that one. Time that the machine spent suspended is added.
///
/// In a post-quantum suite, `dst` must hold 1232 bytes.
///
/// ```
/// use pqwg_core::boringtun::{Tunn, TunnResult};
/// use pqwg_core::{PrivateKey, Suite};
///
/// # let private = PrivateKey::from_bytes(Suite::default(), [1; 32]);
/// # let peer = PrivateKey::from_bytes(Suite::default(), [2; 32]).public_key();
/// let mut tunn = Tunn::new(private, peer, None, Some(25), 0)?;
/// let (mut buffer, mut sizes) = ([0; 2048], Vec::new());
/// let mut result = tunn.format_handshake_initiation(&mut buffer, false);
/// while let TunnResult::WriteToNetwork(datagram) = result {
///     sizes.push(datagram.len());
///     result = tunn.decapsulate(None, &[], &mut buffer);
/// }
/// assert_eq!(sizes, [1232, 1228]);
/// # Ok::<(), pqwg_core::boringtun::NewError>(())
/// ```
pub struct Tunn {
    device: Arc<Device>,
    peer: Arc<Peer>,
    clock: Clock,
    /// Set if a router made this tunnel.
    membership: Option<Membership>,
    out: Output,
    /// The device has public-key work, which was put off so as not to delay a packet.
    has_work: bool,
    pending: Pending,
    /// Datagrams are decrypted in place, and the caller's are read-only.
    scratch: Vec<u8>,
    counters: Counters,
    expired: bool,
    tx_bytes: usize,
    rx_bytes: usize,
    round_trip: Option<Duration>,
}

/// Why a [`Tunn`] or a [`Router`] could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NewError {
    /// No private key is of the suite of the peer's key.
    SuiteMismatch,
    /// The peer's key is our own.
    OwnKey,
    /// The system gave no random bytes.
    NoRandomness,
    /// A router was given two private keys of one suite.
    DuplicateSuite,
    /// Another of the router's tunnels has this peer.
    DuplicatePeer,
    /// Another of the router's tunnels has an index with the same low 24 bits.
    DuplicateIndex,
}

impl fmt::Display for NewError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            NewError::SuiteMismatch => "the private key and the peer's key are of different suites",
            NewError::OwnKey => "the peer's key is our own",
            NewError::NoRandomness => "the system gave no random bytes",
            NewError::DuplicateSuite => "a router takes one private key of each suite",
            NewError::DuplicatePeer => "the router has a tunnel to this peer already",
            NewError::DuplicateIndex => "the router has a tunnel with this index already",
        })
    }
}

impl std::error::Error for NewError {}

impl Tunn {
    /// Takes BoringTun's arguments, but for the rate limiter, which is built in.
    ///
    /// As there, the low 24 bits of `index` are the high 24 of every receiver index.
    pub fn new(
        private_key: PrivateKey,
        peer_key: PublicKey,
        preshared_key: Option<[u8; 32]>,
        persistent_keepalive: Option<u16>,
        index: u32,
    ) -> Result<Tunn, NewError> {
        if private_key.suite() != peer_key.suite() {
            return Err(NewError::SuiteMismatch);
        }
        let preshared_key = preshared_key.map(PresharedKey::from_bytes);
        let keys = (private_key, peer_key, preshared_key);
        let mut tunn = Tunn::on(new_device()?, Clock::new(), keys, index)?;
        if tunn.set_keepalive(persistent_keepalive) {
            tunn.device.lock(&tunn.peer, tunn.clock.last(), &mut tunn.out).send_keepalive();
            tunn.has_work = true;
        }
        Ok(tunn)
    }

    fn on(
        device: Device,
        clock: Clock,
        (private_key, peer_key, preshared_key): (PrivateKey, PublicKey, Option<PresharedKey>),
        index: u32,
    ) -> Result<Tunn, NewError> {
        device.session_index.write().sid_suffix = index.to_le_bytes().first_chunk().copied();

        let fingerprint = peer_key.fingerprint();
        let mut config = PeerConfig::new(peer_key);
        config.preshared_key = preshared_key;
        config.endpoint = Some((NOWHERE, 0).into());
        config.allowed_ips.extend(
            [NOWHERE, Ipv6Addr::UNSPECIFIED.into()].iter().flat_map(|&any| Prefix::new(any, 0)),
        );
        let change =
            Change::new().set_private_key(private_key).set_mtu(NO_PADDING).set_peer(config);
        let mut out = Output::new();
        device.apply(change, clock.last(), &mut out).expect("a first key and peer are valid");

        Ok(Tunn {
            peer: device.find_peer(fingerprint).ok_or(NewError::OwnKey)?,
            counters: device.counters(),
            device: Arc::new(device),
            clock,
            membership: None,
            out,
            has_work: false,
            pending: Pending::default(),
            scratch: Vec::new(),
            expired: false,
            tx_bytes: 0,
            rx_bytes: 0,
            round_trip: None,
        })
    }

    /// Unlike a `Change`, this sends none at once. True if there is a keepalive.
    fn set_keepalive(&mut self, seconds: Option<u16>) -> bool {
        let seconds = seconds.filter(|&seconds| seconds != 0);
        let mut locked = self.device.lock(&self.peer, self.clock.last(), &mut self.out);
        let interval = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        locked.state.persistent_keepalive = interval;
        locked.state.timers.persistent_keepalive = interval.map(|interval| locked.now + interval);
        interval.is_some()
    }

    /// Encrypts a packet into `dst`, which needs 32 bytes more than `src`. An empty one is a keepalive.
    ///
    /// Without a session the packet waits, and the result is the handshake's next datagram.
    pub fn encapsulate<'a>(&mut self, src: &[u8], dst: &'a mut [u8]) -> TunnResult<'a> {
        self.encapsulate_at(src, dst, Instant::now())
    }

    /// [`encapsulate`](Self::encapsulate), at the given time.
    pub fn encapsulate_at<'a>(
        &mut self,
        src: &[u8],
        dst: &'a mut [u8],
        now: Instant,
    ) -> TunnResult<'a> {
        if dst.len() < src.len() + TRANSPORT_OVERHEAD {
            return WireGuardError::DestinationBufferTooSmall.into();
        }
        let now = self.clock.at(now);
        if src.is_empty() {
            self.device.lock(&self.peer, now, &mut self.out).send_keepalive();
        } else {
            let run = [Staged::new(src.len(), NO_PADDING.into(), &mut self.out, |slot| {
                slot.copy_from_slice(src)
            })];
            self.device.seal_run(&self.peer, &run, now, &mut self.out);
        }
        // The packet goes ahead of the queue, so that a rekey delays no data.
        let sealed = self.out.transmits().next().map(|transmit| transmit.data);
        let Some(len) = sealed.map(|datagram| copy(datagram, dst).len()) else {
            return self.advance(now, dst);
        };
        self.tx_bytes += src.len();
        self.has_work |= self.out.wants_handshake();
        self.out.clear();
        TunnResult::WriteToNetwork(&mut dst[..len])
    }

    /// Takes a datagram from the network. An empty one fetches the next datagram to send.
    ///
    /// A tunnel from a [`Router`] leaves InitHellos to it, and calls them `UnexpectedPacket`.
    pub fn decapsulate<'a>(
        &mut self,
        src_addr: Option<IpAddr>,
        datagram: &[u8],
        dst: &'a mut [u8],
    ) -> TunnResult<'a> {
        self.decapsulate_at(src_addr, datagram, dst, Instant::now())
    }

    /// [`decapsulate`](Self::decapsulate), at the given time.
    pub fn decapsulate_at<'a>(
        &mut self,
        src_addr: Option<IpAddr>,
        datagram: &[u8],
        dst: &'a mut [u8],
        now: Instant,
    ) -> TunnResult<'a> {
        let now = self.clock.at(now);
        if datagram.is_empty() {
            return self.advance(now, dst);
        }
        if self.membership.is_some() && is_init_hello(datagram) {
            return WireGuardError::UnexpectedPacket.into();
        }
        let is_transport = matches!(Datagram::parse(datagram), Some(Datagram::Transport { .. }));
        if is_transport && dst.len() < datagram.len() - TRANSPORT_OVERHEAD {
            return WireGuardError::DestinationBufferTooSmall.into();
        }
        datagram.clone_into(&mut self.scratch);
        let arrival =
            (Path::new(SocketAddr::new(src_addr.unwrap_or(NOWHERE), 0)), &mut self.scratch[..]);
        let mut len = 0;
        self.device.open([arrival], now, &mut self.out, |_, packet| len = copy(packet, dst).len());
        self.rx_bytes += len;
        self.work(now);

        match ip::Header::parse(&dst[..len]).map(|header| header.source) {
            Some(IpAddr::V4(source)) => TunnResult::WriteToTunnelV4(&mut dst[..len], source),
            Some(IpAddr::V6(source)) => TunnResult::WriteToTunnelV6(&mut dst[..len], source),
            None => self.new_error().map_or_else(|| self.dequeue(now, dst), TunnResult::Err),
        }
    }

    /// Runs the timers. Call it at [`next_timer_update`](Self::next_timer_update), or at least
    /// once a second.
    ///
    /// `IncorrectPacketLength` means that the datagrams of an InitHello were fetched 2 s or more
    /// apart, which is longer than a responder waits. Call this more often, or [`drain`](Self::drain).
    pub fn update_timers<'a>(&mut self, dst: &'a mut [u8]) -> TunnResult<'a> {
        self.update_timers_at(dst, Instant::now())
    }

    /// [`update_timers`](Self::update_timers), at the given time.
    pub fn update_timers_at<'a>(&mut self, dst: &'a mut [u8], now: Instant) -> TunnResult<'a> {
        let now = self.clock.at(now);
        if self.pending.drop_late_init_hello(now.monotonic) {
            return WireGuardError::IncorrectPacketLength.into();
        }
        // An InitHello that has not left yet cannot have gone unanswered.
        if self.pending.has_init_hello()
            && let Next::At(retry) = &mut self.peer.state.lock().retries.next
        {
            *retry = (*retry).max(now.monotonic + EARLY_RETRIES[0]);
        }
        self.device.handle_timeout(now, &mut self.out);
        match self.advance(now, dst) {
            TunnResult::Done if self.expired => WireGuardError::ConnectionExpired.into(),
            result => result,
        }
    }

    /// When [`update_timers`](Self::update_timers) should next be called. Any other call can
    /// bring that forward. While a datagram waits to be fetched, it is the time of the last call.
    pub fn next_timer_update(&self) -> Option<Instant> {
        if self.has_work || !self.pending.is_empty() {
            return Some(self.clock.instant_of(self.clock.last().monotonic));
        }
        let deadline = self.device.schedule.lock().promise(None)?;
        Some(self.clock.instant_of(deadline))
    }

    /// Takes the datagrams that wait to be sent. Send them after the result of any other call.
    pub fn drain(&mut self) -> impl Iterator<Item = Vec<u8>> {
        let now = self.clock.last();
        if self.has_work {
            self.work(now);
        }
        std::iter::from_fn(move || self.take_pending(usize::MAX, now))
    }

    /// Starts a handshake. If one is running, only `force_resend` makes a new InitHello.
    pub fn format_handshake_initiation<'a>(
        &mut self,
        dst: &'a mut [u8],
        force_resend: bool,
    ) -> TunnResult<'a> {
        self.format_handshake_initiation_at(dst, force_resend, Instant::now())
    }

    /// [`format_handshake_initiation`](Self::format_handshake_initiation), at the given time.
    pub fn format_handshake_initiation_at<'a>(
        &mut self,
        dst: &'a mut [u8],
        force_resend: bool,
        now: Instant,
    ) -> TunnResult<'a> {
        let now = self.clock.at(now);
        let mut locked = self.device.lock(&self.peer, now, &mut self.out);
        if force_resend || !locked.state.retries.is_retrying() {
            self.pending.drop_init_hellos();
            locked.restart_handshake();
        }
        drop(locked);
        self.advance(now, dst)
    }

    /// The time since the last handshake, the packet bytes sent and received, the share of the
    /// newest session's packets that were lost, and the last handshake's round trip in milliseconds.
    pub fn stats(&self) -> (Option<Duration>, usize, usize, f32, Option<u32>) {
        let loss = self
            .peer
            .state
            .lock()
            .sessions
            .last()
            .map_or(0.0, |session| session.replay.lock().loss());
        let round_trip = self.round_trip.map(|time| time.as_millis() as u32);
        (self.time_since_last_handshake(), self.tx_bytes, self.rx_bytes, loss, round_trip)
    }

    /// The age of the newest session, if it is alive. It is taken now, or at the latest time that
    /// a call was given, if that is later.
    pub fn time_since_last_handshake(&self) -> Option<Duration> {
        let now = self.clock.peek().monotonic;
        let state = self.peer.state.lock();
        state
            .sessions
            .last()
            .filter(|session| session.is_alive(now))
            .map(|session| session.age(now))
    }

    /// The persistent keepalive, in seconds.
    pub fn persistent_keepalive(&self) -> Option<u16> {
        self.peer.state.lock().persistent_keepalive.map(|interval| interval.as_secs() as u16)
    }

    /// Whether the last handshake was given up or the keys were erased, with nothing since.
    pub fn is_expired(&self) -> bool {
        self.expired
    }

    /// An IP packet's destination.
    pub fn dst_address(packet: &[u8]) -> Option<IpAddr> {
        ::boringtun::noise::Tunn::dst_address(packet)
    }

    /// BoringTun's own parser. It knows no post-quantum handshake: see [`index_of`](Self::index_of).
    pub fn parse_incoming_packet(src: &[u8]) -> Result<Packet<'_>, WireGuardError> {
        ::boringtun::noise::Tunn::parse_incoming_packet(src)
    }

    /// The `index` of the tunnel that a datagram of any suite is for. An InitHello names none.
    pub fn index_of(datagram: &[u8]) -> Option<u32> {
        let receiver = match Datagram::parse(datagram)? {
            Datagram::Transport { receiver, .. } => receiver,
            Datagram::Handshake(Handshake::InitHello { .. }) => return None,
            Datagram::Handshake(Handshake::RespHello { sid_i, .. }) => sid_i,
            Datagram::Handshake(Handshake::InitConf(init_conf)) => init_conf.sid_r,
            Datagram::Handshake(Handshake::CookieReply(reply)) => reply.receiver,
        };
        Some(u32::from_le_bytes(receiver) >> 8)
    }

    fn advance<'a>(&mut self, now: Now, dst: &'a mut [u8]) -> TunnResult<'a> {
        self.work(now);
        self.dequeue(now, dst)
    }

    /// Does the device's waiting work, and moves its datagrams to `pending`.
    fn work(&mut self, now: Now) {
        while self.device.run_handshake(now, &mut self.out) {}
        self.has_work = false;
        for event in self.out.events() {
            match event {
                Event::GaveUp { .. } | Event::Expired { .. } => self.expired = true,
                Event::Connected { .. } => {
                    let state = self.peer.state.lock();
                    let ours =
                        state.sessions.last().filter(|session| session.role == Role::Initiator);
                    let measured = ours
                        .zip(state.retries.last_sent)
                        .map(|(session, sent)| session.born.saturating_sub(sent));
                    (self.round_trip, self.expired) = (measured.or(self.round_trip), false);
                }
                _ => {}
            }
        }
        for datagram in self.out.transmits().flat_map(|transmit| transmit.datagrams()) {
            self.expired &= !is_init_hello(datagram);
            self.pending.push(datagram);
        }
        self.out.clear();
    }

    /// A datagram that does not fit stays, for a call with a larger buffer.
    fn dequeue<'a>(&mut self, now: Now, dst: &'a mut [u8]) -> TunnResult<'a> {
        match self.take_pending(dst.len(), now) {
            Some(datagram) => TunnResult::WriteToNetwork(copy(&datagram, dst)),
            None if self.pending.is_empty() => TunnResult::Done,
            None => WireGuardError::DestinationBufferTooSmall.into(),
        }
    }

    fn take_pending(&mut self, room: usize, now: Now) -> Option<Vec<u8>> {
        let datagram = self.pending.pop(room, now.monotonic)?;
        // An echo of the peer's probe is too short for an IP packet, and is not the caller's data.
        if let Some(Datagram::Transport { .. }) = Datagram::parse(&datagram)
            && datagram.len() != TRANSPORT_OVERHEAD + Probe::SHORT_LEN
        {
            self.tx_bytes += datagram.len() - TRANSPORT_OVERHEAD;
        }
        Some(datagram)
    }

    /// The device counts bad input, where BoringTun returns it.
    fn new_error(&mut self) -> Option<WireGuardError> {
        let before = std::mem::replace(&mut self.counters, self.device.counters());
        let risen = DropCause::ALL
            .iter()
            .filter(|&&cause| self.counters.drops(cause) > before.drops(cause));
        risen.copied().find_map(error_for)
    }
}

/// BoringTun never pads, and its callers size their buffers by that.
const NO_PADDING: u16 = 0;

fn new_device() -> Result<Device, NewError> {
    let mut seed = crate::crypto::Secret::default();
    getrandom::fill(&mut *seed).map_err(|_| NewError::NoRandomness)?;
    Ok(Device::new(*seed).with_entropy(|bytes| _ = getrandom::fill(bytes)))
}

fn error_for(cause: DropCause) -> Option<WireGuardError> {
    use DropCause::*;
    Some(match cause {
        Malformed | MalformedKey | NotIp => WireGuardError::InvalidPacket,
        WrongSuite => WireGuardError::WrongPacketType,
        BadMac1 => WireGuardError::InvalidMac,
        BadHandshake | WrongPresharedKey | BadTag => WireGuardError::InvalidAeadTag,
        ZeroSharedSecret | UnknownPeer | KeyUnavailable | Disabled | WrongKeyPair => {
            WireGuardError::WrongKey
        }
        StaleTimestamp => WireGuardError::WrongTai64nTimestamp,
        Duplicate => WireGuardError::UnexpectedPacket,
        UnknownSession => WireGuardError::NoCurrentSession,
        Replay => WireGuardError::DuplicateCounter,
        // These draw a reply, or are not about the datagram at hand.
        CookieRequired | Overloaded | Incomplete | SourceNotAllowed | NoRoute | NoSession => {
            return None;
        }
    })
}

fn is_init_hello(datagram: &[u8]) -> bool {
    matches!(Datagram::parse(datagram), Some(Datagram::Handshake(Handshake::InitHello { .. })))
}

/// The caller has checked that `bytes` fit.
fn copy<'a>(bytes: &[u8], dst: &'a mut [u8]) -> &'a mut [u8] {
    let dst = &mut dst[..bytes.len()];
    dst.copy_from_slice(bytes);
    dst
}

impl fmt::Debug for Tunn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunn")
            .field("peer", &self.peer.state.lock().fingerprint())
            .finish_non_exhaustive()
    }
}
