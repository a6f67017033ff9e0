//! Connects a peer's control messages to its machine.
//!
//! The packet path only joins a message's parts. Each step of the machine is public-key work, and
//! like a handshake it computes on a snapshot.

use std::sync::Arc;
use std::time::Duration;

use super::work::Job;
use super::{Device, locked::LockedPeer};
use crate::control::enrolment::Enrolment;
use crate::control::message::Message;
use crate::control::parts::{self, Part};
use crate::control::probe::Probe;
use crate::control::proof::Handshakes;
use crate::control::succession::{View, refusal_in};
use crate::control::{Action, Channel, Input, Machine};
use crate::keyring::Keyring;
use crate::limits::{REKEY_ATTEMPT_TIME, SEND_UNTIL};
use crate::locks::Mutex;
use crate::peer::{Peer, PeerState};
use crate::peer_keys::PairName;
use crate::session::Session;
use crate::{DropCause, Event, KeyChange, Now, Output, Path, PeerKeys, PresharedKey, Probing};

/// A handshake's retries, and a pause.
const REDIAL: Duration = Duration::from_secs(120);

/// What one step works from.
struct Snapshot {
    machine: Arc<Mutex<Machine>>,
    input: Input,
    keys: PeerKeys,
    is_stored: bool,
    keyring: Arc<Keyring>,
    /// That of the session in use, which binds the proofs.
    pair: PairName,
    preshared_key: Option<PresharedKey>,
    has_fixed_endpoint: bool,
    enrolment: Option<Arc<Enrolment>>,
}

impl Device {
    /// Takes a packet from `session` that is not IP.
    #[cold]
    pub(super) fn receive_control(
        &self,
        (peer, session, path): (&Arc<Peer>, &Session, Path),
        packet: &mut [u8],
        now: Now,
        out: &mut Output,
    ) {
        if let Err(cause) = self.lock(peer, now, out).receive_part(session, packet, path) {
            self.counters.dropped(cause, 1);
        }
        // A welcome holds a preshared key, and the buffer is the caller's.
        packet.fill(0);
    }

    pub(super) fn step_control(&self, peer: &Arc<Peer>, now: Now, out: &mut Output) {
        let snapshot = self.lock(peer, now, out).begin_step();
        let stepped = snapshot.map(|snapshot| (self.step(&snapshot, now), snapshot));

        let mut locked = self.lock(peer, now, out);
        if let Some(((action, wants_more), snapshot)) = stepped
            && locked
                .channel()
                .machine
                .as_ref()
                .is_some_and(|it| Arc::ptr_eq(it, &snapshot.machine))
        {
            locked.end_step(&snapshot.input, action, wants_more);
        }
        locked.channel().is_busy = false;
        locked.queue_step();
    }

    /// Also says whether there is something to repeat.
    fn step(&self, snapshot: &Snapshot, now: Now) -> (Option<Action>, bool) {
        let Snapshot { ref keys, ref keyring, is_stored, has_fixed_endpoint, .. } = *snapshot;
        let (mut machine, input) = (snapshot.machine.lock(), snapshot.input.clone());
        let private_keys = match snapshot.enrolment.as_deref() {
            Some(Enrolment::Hub(key)) => vec![key.clone()],
            _ => keyring.local.iter().map(|local| local.private.clone()).collect(),
        };
        let heard = if let Input::Received(message) = &input {
            message.encode()
        } else {
            Default::default()
        };
        let mut coins = self.coins(&[snapshot.pair.theirs.as_bytes(), &heard]);
        let (link, mut random) =
            ((snapshot.pair, snapshot.preshared_key.as_ref()), || coins.draw());
        let prover = &mut Handshakes::new(private_keys, link, &mut random);

        match snapshot.enrolment.as_deref() {
            Some(Enrolment::Guest(terms)) => {
                (machine.hosting.step((terms, &keyring.public, now.wall), input, prover), false)
            }
            Some(Enrolment::Hub(key)) => {
                (machine.joining.step(&key.public_key(), input, prover), true)
            }
            _ => {
                let view = View { is_stored, has_fixed_endpoint, ..view_of(keys, keyring) };
                let action = machine.succession.step(&view, input, prover);
                (action, machine.succession.wish(&view).is_some())
            }
        }
    }
}

fn view_of<'a>(keys: &'a PeerKeys, keyring: &'a Keyring) -> View<'a> {
    View {
        keys,
        own: &keyring.public,
        policy: keyring.policy,
        is_stored: true,
        has_fixed_endpoint: false,
    }
}

impl PeerState {
    /// Whether we want this link to have other keys.
    fn wants_change(&self) -> bool {
        let has_wish = |keys| !view_of(&keys, &self.keyring).wishes().is_empty();
        self.keyring.policy.key_updates
            && !(self.is_closed || self.is_guest())
            && self.keys_in_force().is_some_and(has_wish)
    }

    /// A hub that has asked us in vain may wait an hour before it asks again, unless we speak up.
    fn owes_ready(&self) -> bool {
        self.keyring.policy.key_updates
            && self.has_fixed_endpoint
            && self.channel.as_ref().is_none_or(|channel| !channel.has_said_ready)
    }

    fn is_joining(&self) -> bool {
        matches!(self.enrolment.as_deref(), Some(Enrolment::Hub(_)))
    }

    pub(super) fn key_change(&self, now: Now) -> Option<KeyChange> {
        let channel = self.channel.as_deref();
        channel.and_then(|channel| channel.refusal).or_else(|| {
            self.wants_change().then(|| match channel {
                Some(channel) if channel.is_unanswered() => KeyChange::Unanswered,
                _ if self.is_connected(now.monotonic) => KeyChange::UnderWay,
                _ => KeyChange::Offline,
            })
        })
    }
}

impl LockedPeer<'_> {
    fn channel(&mut self) -> &mut Channel {
        self.state.channel.get_or_insert_default()
    }

    pub fn can_send(&self) -> bool {
        self.state.sessions.last().is_some_and(|last| last.age(self.now) < SEND_UNTIL)
    }

    fn has_business(&self) -> bool {
        let has_machine = self.state.channel.as_ref().is_some_and(|it| it.machine.is_some());
        has_machine
            || self.state.is_joining()
            || self.state.owes_ready()
            || self.state.wants_change()
    }

    /// A session was confirmed, of another pair than the one before it or not.
    pub fn session_began(&mut self, is_another_pair: bool) {
        let is_enrolling = self.state.is_guest() || self.state.is_joining();
        if let Some(channel) =
            self.state.channel.as_mut().filter(|_| is_another_pair || is_enrolling)
        {
            channel.clear();
            channel.start_afresh();
        }
        self.state.channel.iter_mut().for_each(|channel| channel.note_session());
        if self.has_business() {
            self.give_input(Input::Connected);
        }
    }

    /// Our keys or the peer's were configured anew.
    pub fn keys_configured(&mut self) {
        let takes_updates = self.state.keyring.policy.key_updates;
        if let Some(channel) = &mut self.state.channel {
            channel.start_afresh();
            channel.has_said_ready &= takes_updates;
        }
        self.note_unsaved();
        if self.can_send() && self.has_business() {
            self.give_input(Input::Configured);
        } else {
            self.dial_for_change();
        }
    }

    pub fn repeat_control(&mut self) {
        if self.can_send() {
            self.give_input(Input::Tick);
        } else if self.state.has_fixed_endpoint {
            self.dial_for_change();
        }
    }

    /// On an idle link, nothing else would start the session that a change needs.
    fn dial_for_change(&mut self) {
        if !self.state.wants_change() {
            return;
        }
        if self.state.path.is_some() {
            self.request_handshake();
            // Retries that were running may be about to end.
            self.state.retries.ends.iter_mut().for_each(|it| *it = self.now + REKEY_ATTEMPT_TIME);
        }
        if self.state.has_fixed_endpoint {
            self.state.timers.control = Some(self.now + REDIAL);
        }
    }

    pub fn give_input(&mut self, input: Input) {
        self.channel().push(input);
        self.queue_step();
    }

    fn queue_step(&mut self) {
        let channel = self.channel();
        if channel.has_input() && !std::mem::replace(&mut channel.is_busy, true) {
            self.device.queue(Job::Control(self.peer.clone()), self.out);
        }
    }

    /// Only the pair in use may speak for the peer, since an earlier one may have been stolen.
    fn receive_part(
        &mut self,
        session: &Session,
        packet: &[u8],
        path: Path,
    ) -> Result<(), DropCause> {
        let part = Part::parse(packet).ok_or(DropCause::NotIp)?;
        let last = self.state.sessions.last().ok_or(DropCause::UnknownSession)?;
        let is_other_guest = self.state.is_guest() && last.local_sid != session.local_sid;
        if last.pairing != session.pairing || is_other_guest {
            // A probe that crossed a change of keys is nobody's mistake.
            return Probe::decode(packet).map(drop).ok_or(DropCause::WrongKeyPair);
        }
        self.watch_if(Probing::Reciprocal);
        if let Some(probe) = Probe::decode(packet) {
            return self.receive_probe(probe, packet.len(), (session, path));
        }
        let now = self.now;
        if let Some(message) = self.channel().receive(&part, now)? {
            self.give_input(Input::Received(message));
        }
        Ok(())
    }

    fn begin_step(&mut self) -> Option<Snapshot> {
        let input = self.channel().pop()?;
        let pairing = self.state.sessions.last()?.pairing;
        let keys = self.state.keys_in_force()?;
        Some(Snapshot {
            input,
            is_stored: self.state.keys.as_ref() == Some(&keys),
            keys,
            keyring: self.state.keyring.clone(),
            pair: self.state.pairing(pairing)?.name(),
            preshared_key: self.state.preshared_key.clone(),
            has_fixed_endpoint: self.state.has_fixed_endpoint,
            enrolment: self.state.enrolment.clone(),
            machine: self.channel().machine.get_or_insert_default().clone(),
        })
    }

    fn end_step(&mut self, input: &Input, action: Option<Action>, wants_more: bool) {
        if self.state.owes_ready() {
            self.channel().note_ready();
            self.send_control(&Message::Ready);
        }
        if let Some(how) = refusal_in(input, action.as_ref())
            && self.channel().refusal.replace(how) != Some(how)
        {
            self.report(Event::KeyChangeRefused { peer: self.state.fingerprint(), how });
        }

        let (now, has_tried) = (self.now, matches!(action, Some(Action::Send(_) | Action::Dial)));
        match action {
            Some(Action::Send(message)) => self.send_control(&message),
            Some(Action::Ask(request)) => {
                self.channel().request = Some(request);
                self.note_unsaved();
            }
            Some(Action::Dial) if !self.state.retries.is_retrying() => self.restart_handshake(),
            Some(Action::Finish(outcome)) => {
                _ = self.channel().outcome.get_or_insert(Box::new(outcome))
            }
            Some(Action::Dial) | None => {}
        }

        let pending = self.state.timers.control;
        let channel = self.channel();
        self.state.timers.control = match input {
            _ if !wants_more || channel.outcome.is_some() => None,
            Input::Connected => Some(channel.resumes_at(now)),
            _ if pending.is_some() && !has_tried => pending,
            _ => Some(channel.note_try(now, matches!(input, Input::Tick | Input::Configured))),
        };
    }

    fn send_control(&mut self, message: &Message) {
        self.send_plain(parts::split(&message.encode()));
    }
}
