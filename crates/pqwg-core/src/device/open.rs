//! The way in: sort datagrams by type, and decrypt transport packets in place.

use std::net::IpAddr;
use std::sync::Arc;

use arrayvec::ArrayVec;
use pqwg_aead::{MAX_BATCH, Packet, TAG_LEN};

use super::{Device, locked::LockedPeer};
use crate::control::probe::Probe;
use crate::handshake::Role;
use crate::limits::REKEY_ON_RECEIVE_AFTER;
use crate::peer::Peer;
use crate::session::Session;
use crate::session_index::Slot;
use crate::wire::{Datagram, Handshake, Sid, TRANSPORT_HEADER_LEN};
use crate::{DropCause, Fingerprint, Now, Output, Path, ip};

/// Transport packets in a row that came by one path, for one session.
type Run<'d> = ArrayVec<Packet<'d>, MAX_BATCH>;

/// Where a run came from.
struct Opened {
    peer: Arc<Peer>,
    name: Fingerprint,
    session: Arc<Session>,
    path: Path,
    /// The mask of its packets that are authentic and new.
    fresh: u64,
}

impl Device {
    /// Takes datagrams from the network, each with the path that it came by.
    ///
    /// `deliver` gets each IP packet that is authentic, new, and from an address that its peer may
    /// use. Packets come in order, decrypted within their datagrams. Everything else is dealt with
    /// or [counted](Self::counters). No public-key work is done here.
    pub fn open<'d>(
        &self,
        datagrams: impl IntoIterator<Item = (Path, &'d mut [u8])>,
        now: Now,
        out: &mut Output,
        mut deliver: impl FnMut(Fingerprint, &'d mut [u8]),
    ) {
        let (mut run, mut run_of) = (Run::new(), None);
        let mut flush = |run: &mut Run<'d>, run_of: Option<(Sid, Path)>, out: &mut Output| {
            let Some((sid, path)) = run_of else { return };
            match self.open_run(sid, path, run, now, out) {
                Ok(opened) => self.deliver_run(opened, run, now, out, &mut deliver),
                Err(cause) => self.counters.dropped(cause, run.len()),
            }
            run.clear();
        };
        for (path, bytes) in datagrams {
            match Datagram::parse(bytes) {
                Some(Datagram::Transport { receiver, counter }) => {
                    if run.is_full() || run_of != Some((receiver, path)) {
                        flush(&mut run, run_of.replace((receiver, path)), out);
                    }
                    run.push(Packet { counter, data: &mut bytes[TRANSPORT_HEADER_LEN..] });
                }
                Some(Datagram::Handshake(message)) => {
                    flush(&mut run, run_of.take(), out);
                    if let Err(cause) = self.receive_handshake(message, path, now, out) {
                        self.counters.dropped(cause, 1);
                    }
                }
                None => self.counters.dropped(DropCause::Malformed, 1),
            }
        }
        flush(&mut run, run_of, out);
    }

    fn receive_handshake(
        &self,
        message: Handshake,
        path: Path,
        now: Now,
        out: &mut Output,
    ) -> Result<(), DropCause> {
        let slot = |sid| self.session_index.read().get(sid);
        match message {
            Handshake::InitHello { sid_i, part } => {
                self.receive_init_hello(sid_i, &part, path, now, out)
            }
            Handshake::RespHello { sid_r, sid_i, part } => match slot(sid_i) {
                Some(Slot::Attempt(peer)) => {
                    self.lock(&peer, now, out).receive_resp_hello(sid_i, sid_r, &part, path)
                }
                _ => Err(DropCause::UnknownSession),
            },
            Handshake::InitConf(init_conf) => match slot(init_conf.sid_r) {
                Some(Slot::Answered(answered)) => {
                    self.receive_init_conf(&answered, &init_conf, path, now, out)
                }
                Some(Slot::Session(..)) => Err(DropCause::Duplicate),
                _ => Err(DropCause::UnknownSession),
            },
            Handshake::CookieReply(reply) => match slot(reply.receiver) {
                Some(Slot::Attempt(peer)) => {
                    self.lock(&peer, now, out).receive_cookie_for_attempt(&reply)
                }
                Some(Slot::Answered(answered)) => {
                    self.lock(&answered.peer, now, out).receive_cookie_for_answer(&answered, &reply)
                }
                _ => Err(DropCause::UnknownSession),
            },
        }
    }

    fn open_run(
        &self,
        sid: Sid,
        path: Path,
        run: &mut Run,
        now: Now,
        out: &mut Output,
    ) -> Result<Opened, DropCause> {
        let slot = self.session_index.read().get(sid);
        let (peer, mut session, unconfirmed) = match slot {
            Some(Slot::Session(peer, session)) => (peer, session, None),
            Some(Slot::Answered(answered)) => {
                (answered.peer.clone(), answered.session(), Some(answered))
            }
            _ => return Err(DropCause::UnknownSession),
        };
        if !session.is_alive(now.monotonic) {
            return Err(DropCause::UnknownSession);
        }
        let authentic = session.open(run);
        if authentic == 0 {
            return Err(DropCause::BadTag);
        }

        let mut locked = self.lock(&peer, now, out);
        if let Some(answered) = unconfirmed {
            session = locked.confirm(&answered, session, path)?;
        } else if !locked.state.sessions.iter().any(|kept| Arc::ptr_eq(kept, &session)) {
            return Err(DropCause::UnknownSession);
        }
        let fresh = session.reject_replays(run, authentic);
        if fresh != 0 {
            locked.transport_received(&session, path, selected(run.iter(), fresh));
        }
        let name = locked.state.fingerprint();
        drop(locked);

        self.counters.dropped(DropCause::BadTag, run.len() - authentic.count_ones() as usize);
        self.counters.dropped(DropCause::Replay, (authentic & !fresh).count_ones() as usize);
        Ok(Opened { peer, name, session, path, fresh })
    }

    fn deliver_run<'d>(
        &self,
        Opened { ref peer, name, session, path, fresh }: Opened,
        run: &mut Run<'d>,
        now: Now,
        out: &mut Output,
        deliver: &mut impl FnMut(Fingerprint, &'d mut [u8]),
    ) {
        let mut last_allowed: Option<IpAddr> = None;
        for Packet { data, .. } in selected(run.drain(..), fresh).filter(carries_data) {
            let len = data.len() - TAG_LEN;
            let Some(header) = ip::Header::parse(&data[..len]) else {
                self.receive_control((peer, &session, path), &mut data[..len], now, out);
                continue;
            };
            if last_allowed == Some(header.source) || self.owns(peer, header.source) {
                last_allowed = Some(header.source);
                deliver(name, &mut data[..header.len]);
            } else {
                self.drop_packet(DropCause::SourceNotAllowed, Some(name), header, now, out);
            }
        }
    }

    fn owns(&self, peer: &Arc<Peer>, address: IpAddr) -> bool {
        self.tables.read().routes.lookup(address).is_some_and(|owner| Arc::ptr_eq(owner, peer))
    }
}

impl LockedPeer<'_> {
    fn transport_received<'p, 'd: 'p>(
        &mut self,
        session: &Session,
        path: Path,
        packets: impl Iterator<Item = &'p Packet<'d>>,
    ) {
        let (mut bytes, mut any_data) = (0, false);
        for packet in packets {
            bytes += TRANSPORT_HEADER_LEN + packet.data.len();
            any_data = any_data || carries_data(packet) && Probe::decode(packet.data).is_none();
        }
        if self.state.retries.is_trial {
            self.hear_candidate(session, path);
        }
        if self.follows_packet(path, session) {
            let before = self.state.path;
            self.heard_from(path, bytes);
            self.note_move(before, false);
            if let Some(watch) = &mut self.state.watch {
                watch.note_transport();
            }
        } else {
            self.state.rx_bytes += bytes as u64;
        }
        self.state.timers.transport_received(session.local_sid);
        if any_data {
            self.state.timers.data_received(self.now);
            if let Some(watch) = &mut self.state.watch {
                watch.note_data(self.now);
            }
        }
        let ageing = |last: &Arc<Session>| {
            last.role == Role::Initiator && last.age(self.now) >= REKEY_ON_RECEIVE_AFTER
        };
        if self.state.sessions.last().is_some_and(ageing) {
            self.request_handshake();
        }
    }
}

/// False for a keepalive.
fn carries_data(packet: &Packet) -> bool {
    packet.data.len() > TAG_LEN
}

fn selected<T>(items: impl Iterator<Item = T>, mask: u64) -> impl Iterator<Item = T> {
    items.enumerate().filter(move |(i, _)| mask >> i & 1 == 1).map(|(_, item)| item)
}
