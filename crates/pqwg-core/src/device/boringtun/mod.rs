//! A [`Tunn`] with BoringTun's calls and result types, for keys of any suite.
//!
//! This module needs the `boringtun` feature. Unlike the rest of the crate, it reads the system's
//! clocks and random source, as BoringTun does.

mod clock;

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::{fmt, time::Duration};

pub use ::boringtun::noise::errors::WireGuardError;
pub use ::boringtun::noise::{Packet, TunnResult};

use self::clock::Clock;
use super::{Device, Staged};
use crate::handshake::Role;
use crate::peer::Peer;
use crate::wire::{Datagram, Handshake, TRANSPORT_OVERHEAD};
use crate::{Change, Counters, DropCause, Event, Now, Output, Path, PeerConfig, Prefix};
use crate::{PresharedKey, PrivateKey, PublicKey, ip};

/// The caller owns the socket, so the device is given addresses that mean nothing.
const NOWHERE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
/// Datagrams that the caller has yet to fetch. Past this, the oldest go.
const MAX_QUEUED: usize = 1024;

/// A tunnel to one peer, driven like `boringtun::noise::Tunn`.
///
/// Each call returns one result. When a handshake message has several datagrams, the rest come by
/// BoringTun's rule: after `WriteToNetwork`, call [`decapsulate`](Self::decapsulate) with an empty
/// datagram until it is `Done`. A loop that does so only after `decapsulate` gets them from its
/// next calls to [`update_timers`](Self::update_timers), which should then be at most 250 ms apart.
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
    device: Device,
    peer: Arc<Peer>,
    clock: Clock,
    out: Output,
    queue: VecDeque<Vec<u8>>,
    /// Datagrams are decrypted in place, and the caller's are read-only.
    scratch: Vec<u8>,
    counters: Counters,
    expired: bool,
    tx_bytes: usize,
    rx_bytes: usize,
    round_trip: Option<Duration>,
}

/// Why a [`Tunn`] could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NewError {
    /// The two keys are of different suites.
    SuiteMismatch,
    /// The peer's key is our own.
    OwnKey,
    /// The system gave no random bytes.
    NoRandomness,
}

impl fmt::Display for NewError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            NewError::SuiteMismatch => "the private key and the peer's key are of different suites",
            NewError::OwnKey => "the peer's key is our own",
            NewError::NoRandomness => "the system gave no random bytes",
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
        let mut seed = crate::crypto::Secret::default();
        getrandom::fill(&mut *seed).map_err(|_| NewError::NoRandomness)?;
        let device = Device::new(*seed).with_entropy(|bytes| _ = getrandom::fill(bytes));
        let mut clock = Clock::new();
        device.session_index.write().sid_suffix = index.to_le_bytes().first_chunk().copied();

        let (fingerprint, now) = (peer_key.fingerprint(), clock.read());
        let mut config = PeerConfig::new(peer_key);
        config.preshared_key = preshared_key.map(PresharedKey::from_bytes);
        config.endpoint = Some((NOWHERE, 0).into());
        config.allowed_ips.extend(
            [NOWHERE, Ipv6Addr::UNSPECIFIED.into()].iter().flat_map(|&any| Prefix::new(any, 0)),
        );
        config.persistent_keepalive =
            persistent_keepalive.map(|seconds| Duration::from_secs(seconds.into()));
        let change =
            Change::new().set_private_key(private_key).set_mtu(NO_PADDING).set_peer(config);
        let mut out = Output::new();
        device.apply(change, now, &mut out).expect("a first peer with a 16-bit keepalive is valid");

        Ok(Tunn {
            peer: device.find_peer(fingerprint).ok_or(NewError::OwnKey)?,
            counters: device.counters(),
            device,
            clock,
            out,
            queue: VecDeque::new(),
            scratch: Vec::new(),
            expired: false,
            tx_bytes: 0,
            rx_bytes: 0,
            round_trip: None,
        })
    }

    /// Encrypts a packet into `dst`, which needs 32 bytes more than `src`. An empty one is a keepalive.
    ///
    /// Without a session the packet waits, and the result is the handshake's next datagram.
    pub fn encapsulate<'a>(&mut self, src: &[u8], dst: &'a mut [u8]) -> TunnResult<'a> {
        if dst.len() < src.len() + TRANSPORT_OVERHEAD {
            return WireGuardError::DestinationBufferTooSmall.into();
        }
        let now = self.clock.read();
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
        self.out.clear();
        TunnResult::WriteToNetwork(&mut dst[..len])
    }

    /// Takes a datagram from the network. An empty one fetches the next datagram to send.
    pub fn decapsulate<'a>(
        &mut self,
        src_addr: Option<IpAddr>,
        datagram: &[u8],
        dst: &'a mut [u8],
    ) -> TunnResult<'a> {
        let now = self.clock.read();
        if datagram.is_empty() {
            return self.advance(now, dst);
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
            None => self.new_error().map_or_else(|| self.dequeue(dst), TunnResult::Err),
        }
    }

    /// Runs the timers. Call it every 250 ms.
    pub fn update_timers<'a>(&mut self, dst: &'a mut [u8]) -> TunnResult<'a> {
        let now = self.clock.read();
        self.device.handle_timeout(now, &mut self.out);
        match self.advance(now, dst) {
            TunnResult::Done if self.expired => WireGuardError::ConnectionExpired.into(),
            result => result,
        }
    }

    /// Starts a handshake. If one is running, only `force_resend` makes a new InitHello.
    pub fn format_handshake_initiation<'a>(
        &mut self,
        dst: &'a mut [u8],
        force_resend: bool,
    ) -> TunnResult<'a> {
        let now = self.clock.read();
        let mut locked = self.device.lock(&self.peer, now, &mut self.out);
        if force_resend || !locked.state.retries.is_retrying() {
            self.queue.retain(|datagram| !is_init_hello(datagram));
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

    /// The age of the newest session, if it is alive.
    pub fn time_since_last_handshake(&self) -> Option<Duration> {
        let (state, now) = (self.peer.state.lock(), self.clock.peek().monotonic);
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
        self.dequeue(dst)
    }

    /// Does the device's waiting work, and moves its output to the queue.
    fn work(&mut self, now: Now) {
        while self.device.run_handshake(now, &mut self.out) {}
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
            if self.queue.len() == MAX_QUEUED {
                self.queue.pop_front();
            }
            self.expired &= !is_init_hello(datagram);
            self.queue.push_back(datagram.to_vec());
        }
        self.out.clear();
    }

    /// A datagram that does not fit stays, for a call with a larger buffer.
    fn dequeue<'a>(&mut self, dst: &'a mut [u8]) -> TunnResult<'a> {
        let Some(datagram) = self.queue.pop_front_if(|datagram| datagram.len() <= dst.len()) else {
            let too_small = !self.queue.is_empty();
            return if too_small {
                WireGuardError::DestinationBufferTooSmall.into()
            } else {
                TunnResult::Done
            };
        };
        if let Some(Datagram::Transport { .. }) = Datagram::parse(&datagram) {
            self.tx_bytes += datagram.len() - TRANSPORT_OVERHEAD;
        }
        TunnResult::WriteToNetwork(copy(&datagram, dst))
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
