//! The responder's behaviour. In a PQ suite an InitHello proves nothing, so nothing about a peer
//! changes before `confirm`, but for the hints in its status.

use std::sync::Arc;
use std::time::Duration;

use super::inputs::Credentials;
use super::{Device, locked::LockedPeer};
use crate::admission::{Bill, Waiting};
use crate::crypto::symmetric::equal;
use crate::handshake::{Checked, Introduced, Purpose, ResponderCoins, Role};
use crate::keyring::LocalKey;
use crate::limits::{REJECT_AFTER_TIME, REKEY_TIMEOUT, RESPONDER_REKEYS_AFTER};
use crate::peer::{Next, Pairing, PairingId, Peer};
use crate::peer_keys::PairName;
use crate::rate::Rate;
use crate::session::Session;
use crate::session_index::{Answered, Slot};
use crate::time::Timestamp;
use crate::wire::{self, CookieReply, Hello, INIT_CONF_LEN, InitConf, Macs, Part, Sid};
use crate::{DropCause, Fingerprint, Now, Outcome, Output, Path, Suite};

/// For one peer's confirmed handshakes: 100 a second, after a burst of 128. Only the peer can spend it.
const PER_PEER: Rate = Rate { cost: Duration::from_millis(10), burst: 128 };

impl Device {
    /// The cheap checks on one datagram of an InitHello. What passes them waits for `respond`.
    pub(super) fn receive_init_hello(
        &self,
        sid_i: Sid,
        part: &Part,
        path: Path,
        now: Now,
        out: &mut Output,
    ) -> Result<(), DropCause> {
        let mut refuse = |cause| {
            self.report_refusal(cause, (path, part.suite), None, now, out);
            Err(cause)
        };
        let keyring = self.keyring();
        if keyring.in_suite(part.suite).next().is_none() {
            return refuse(DropCause::WrongSuite);
        }
        let local = keyring.in_suite(part.suite).find(|it| part.macs.has_valid_mac1(&it.mac1_key));
        let Some(local) = local else { return refuse(DropCause::BadMac1) };

        let mut admission = self.admission.lock();
        let fresh = || self.cookie_random.lock().draw();
        let cookie = admission.cookies.cookie_for(path.remote, now.monotonic, fresh);
        let has_cookie = part.macs.has_valid_mac2(&cookie);
        if !has_cookie && admission.is_under_load(now.monotonic) {
            drop(admission);
            if part.index == 0 {
                let nonce = *self.cookie_random.lock().draw();
                let reply = local.cookie_key.seal(&cookie, sid_i, nonce, &part.macs.mac1());
                out.send(path, None, &reply.to_bytes());
            }
            return Err(DropCause::CookieRequired);
        }
        if admission.admit(
            (path, local.fingerprint(), sid_i),
            part,
            has_cookie,
            now.monotonic,
            &self.counters,
        ) {
            out.request_handshake();
        }
        let deadline = admission.deadline();
        drop(admission);
        self.wake_by(deadline, out);
        Ok(())
    }

    /// Reads one InitHello, and answers it or says why not.
    pub(super) fn respond(&self, hello: &Waiting, now: Now, out: &mut Output) {
        let mut caller = None;
        if let Err(cause) = self.read_and_answer(hello, &mut caller, now, out) {
            self.refuse(hello.suite, cause);
            self.report_refusal(cause, (hello.path, hello.suite), caller, now, out);
        }
    }

    /// Sets `caller` as soon as the message has named one.
    fn read_and_answer(
        &self,
        hello: &Waiting,
        caller: &mut Option<Fingerprint>,
        now: Now,
        out: &mut Output,
    ) -> Result<(), DropCause> {
        let local = self.keyring().get(hello.recipient).cloned().ok_or(DropCause::BadMac1)?;
        let introduced = Introduced::read(local.identity(), Purpose::Session, &hello.body)?;
        let named = *caller.insert(Fingerprint::of(hello.suite, &introduced.id_i));
        self.check_and_answer((hello, introduced), (&local, named), now, out)
    }

    /// The rest of an InitHello to `local`, which has been read as far as its caller's name.
    pub(super) fn check_and_answer(
        &self,
        (hello, introduced): (&Waiting, Introduced),
        (local, named): (&LocalKey, Fingerprint),
        now: Now,
        out: &mut Output,
    ) -> Result<(), DropCause> {
        let peer = self.tables.read().holder_of(named).cloned().ok_or(DropCause::UnknownPeer)?;
        let pair = PairName { own: hello.recipient, theirs: named };
        let pairing = self.lock(&peer, now, out).find_pairing(pair, hello.suite)?;
        let mut bill = hello.bill();
        let on_load = || self.budget().lock().charge_key_load(&mut bill, now.monotonic);
        let answered = self.credentials(&peer, pairing, on_load).and_then(|credentials| {
            let Credentials { static_dh, preshared_key, .. } = &credentials;
            let checked =
                introduced.check(local.identity(), static_dh.as_ref(), preshared_key.as_ref())?;
            self.answer((hello, bill), checked, &peer, &credentials, now, out)
        });
        answered.inspect_err(|&cause| self.lock(&peer, now, out).note_refusal(cause))
    }

    fn answer(
        &self,
        (hello, mut bill): (&Waiting, Bill),
        checked: Checked,
        peer: &Arc<Peer>,
        credentials: &Credentials,
        now: Now,
        out: &mut Output,
    ) -> Result<(), DropCause> {
        let suite = hello.suite;
        let (timestamp, transcript_hash, mac_key) =
            (checked.timestamp, checked.transcript_hash(), checked.mac_key.clone());
        // Checked here to spare the work, and again below where it cannot race.
        let made_in = (credentials.epoch, credentials.pairing);
        self.lock(peer, now, out).check_current(made_in, timestamp)?;
        if self.session_index.read().has_answered(&transcript_hash) {
            return Err(DropCause::Duplicate);
        }

        if !PER_PEER.allows(peer.state.lock().handshake_bucket, now.monotonic) {
            return Err(DropCause::Overloaded);
        }

        let on_load = || self.budget().lock().charge_key_load(&mut bill, now.monotonic);
        let remote = &*self.remote(&credentials.key, on_load)?;
        let random = &mut self.coins(&[&remote.id, &transcript_hash]);
        let coins = ResponderCoins { e_r: random.draw(), encaps: random.draw() };
        let to_initiator = suite.row().to_initiator;
        let to_initiator =
            to_initiator.and_then(|_| self.encapsulation((peer, credentials, remote), random, now));
        let (body, outcome) = checked.respond(&credentials.pair(remote), coins, to_initiator)?;

        let mut locked = self.lock(peer, now, out);
        locked.check_current(made_in, timestamp)?;
        let mut index = self.session_index.write();
        if index.has_answered(&transcript_hash) {
            return Err(DropCause::Duplicate);
        }
        let (sid_i, sid_r) = (hello.sid_i, self.unused_sid(&index));
        let datagrams = Hello::Resp.frame(suite, &[sid_r, sid_i], &body, &mac_key);
        let answered = Answered {
            peer: peer.clone(),
            epoch: credentials.epoch,
            pairing: credentials.pairing,
            suite,
            sid_i,
            sid_r,
            sent: now.monotonic,
            timestamp,
            transcript_hash,
            outcome,
            mac_key,
            our_id_is_greater: *credentials.local.identity().public.id() > remote.id,
            bill,
            cookie_reply: (!suite.is_post_quantum())
                .then(|| (remote.cookie_key, Macs::of_first(&datagrams).mac1())),
        };
        index.insert(sid_r, Slot::Answered(Arc::new(answered)));
        drop(index);

        if suite.is_post_quantum() {
            locked.out.send(hello.path, None, &datagrams);
        } else {
            locked.answer_as_wireguard(
                credentials.pairing,
                hello.path,
                timestamp,
                sid_r,
                datagrams,
            );
        }
        locked.note_answer(hello.path.remote);
        drop(locked);
        self.counters.handshake(suite, Outcome::Answered);
        self.wake_by(Some(now.monotonic + REJECT_AFTER_TIME), out);
        Ok(())
    }

    pub(super) fn receive_init_conf(
        &self,
        answered: &Arc<Answered>,
        init_conf: &InitConf,
        path: Path,
        now: Now,
        out: &mut Output,
    ) -> Result<(), DropCause> {
        let expected = answered.outcome.confirmation.filter(|_| init_conf.suite == answered.suite);
        let expected = expected.ok_or(DropCause::WrongSuite)?;
        if !init_conf.macs.has_valid_mac1(&answered.mac_key) {
            return Err(DropCause::BadMac1);
        }
        if init_conf.sid_i != answered.sid_i || !equal(&init_conf.tag, &expected) {
            return Err(DropCause::BadHandshake);
        }
        let mut locked = self.lock(&answered.peer, now, out);
        locked.confirm(answered, answered.session(), path)?;
        locked.state.rx_bytes += INIT_CONF_LEN as u64;
        Ok(())
    }
}

impl LockedPeer<'_> {
    fn find_pairing(&self, pair: PairName, suite: Suite) -> Result<PairingId, DropCause> {
        let keys = self.state.keys.as_ref().ok_or(DropCause::UnknownPeer)?;
        // A classical key is its own fingerprint, so it can pose as any other.
        let mut keys = keys.next_key.iter().chain([&keys.key]);
        if !keys.any(|key| (key.fingerprint(), key.suite()) == (pair.theirs, suite)) {
            return Err(DropCause::WrongSuite);
        }
        let pairing = self.state.pairings.iter().find(|pairing| pairing.name() == pair);
        Ok(pairing.ok_or(DropCause::WrongKeyPair)?.id)
    }

    /// The pairing of a handshake that began so, and is stamped so, if it may still make a session.
    fn check_current(
        &mut self,
        (epoch, pairing): (u64, PairingId),
        timestamp: Timestamp,
    ) -> Result<&mut Pairing, DropCause> {
        if self.state.epoch != epoch {
            return Err(DropCause::UnknownPeer);
        }
        let pairing = self.state.pairing(pairing).ok_or(DropCause::WrongKeyPair)?;
        match timestamp.cmp(&pairing.last_timestamp) {
            std::cmp::Ordering::Greater => Ok(pairing),
            std::cmp::Ordering::Equal => Err(DropCause::Duplicate),
            std::cmp::Ordering::Less => Err(DropCause::StaleTimestamp),
        }
    }

    /// WireGuard trusts an InitHello: it commits the timestamp and the endpoint at once, and keeps
    /// one unconfirmed session for each pair of keys.
    fn answer_as_wireguard(
        &mut self,
        pairing: PairingId,
        path: Path,
        timestamp: Timestamp,
        sid_r: Sid,
        mut resp_hello: Vec<u8>,
    ) {
        let is_followed = self.follows_call(path, pairing);
        let Some(pairing) = self.state.pairing(pairing) else { return };
        pairing.last_timestamp = timestamp;
        if let Some(earlier) = pairing.answered.replace(sid_r).filter(|&earlier| earlier != sid_r) {
            self.device.session_index.write().remove_answered(earlier, self.peer);
        }
        if is_followed {
            self.heard_handshake(path, Hello::Init.layout(Suite::WireGuard).wire_len(), false);
        }
        if let Some(cookie) = self.state.fresh_cookie(self.now) {
            wire::set_mac2(&mut resp_hello, &cookie);
        }
        self.send_handshake_by(path, &resp_hello);
    }

    pub fn receive_cookie_for_answer(
        &mut self,
        answered: &Answered,
        reply: &CookieReply,
    ) -> Result<(), DropCause> {
        let (key, mac1) = answered.cookie_reply.ok_or(DropCause::UnknownSession)?;
        self.state.cookie =
            Some((key.open(reply, &mac1).ok_or(DropCause::BadHandshake)?, self.now));
        Ok(())
    }

    /// The initiator has proved that it holds `answered`'s keys, of which `session` is made.
    ///
    /// Returns the one session that these keys will ever have: if another thread confirmed first,
    /// its counters and replay window are the ones that count.
    pub fn confirm(
        &mut self,
        answered: &Arc<Answered>,
        session: Arc<Session>,
        path: Path,
    ) -> Result<Arc<Session>, DropCause> {
        let slot = self.device.session_index.read().get(answered.sid_r);
        match slot {
            Some(Slot::Answered(listed))
                if Arc::ptr_eq(&listed, answered) && session.is_alive(self.now) => {}
            Some(Slot::Session(peer, first))
                if Arc::ptr_eq(&peer, self.peer) && first.born == answered.sent =>
            {
                return Ok(first);
            }
            _ => return Err(DropCause::UnknownSession),
        }

        if self.state.pairing(answered.pairing).is_none() {
            return self.confirm_late(answered, session);
        }
        let suite = answered.suite;
        if suite.is_post_quantum() {
            let pairing =
                self.check_current((answered.epoch, answered.pairing), answered.timestamp)?;
            pairing.last_timestamp = answered.timestamp;
            self.state.rx_bytes += Hello::Init.layout(suite).wire_len() as u64;
            self.state.tx_bytes += Hello::Resp.layout(suite).wire_len() as u64;
        }
        if self.follows_call(path, answered.pairing) {
            self.heard_handshake(path, 0, false);
            self.take_call(answered, session.clone());
        } else {
            self.note_declined(path);
            session.leave();
            self.add_session(session.clone(), 1);
            self.state.unconfirmed = None;
            self.device.counters.handshake(suite, Outcome::Completed);
        }
        // Those that were answered at once may be more than its rate, and are not given back.
        let is_within_rate = PER_PEER.allows(self.state.handshake_bucket, self.now);
        PER_PEER.charge(&mut self.state.handshake_bucket, self.now);
        if is_within_rate && self.device.budget().lock().refund(answered.bill, self.now) {
            self.out.request_handshake();
        }
        Ok(session)
    }

    /// Sends on the session of a call that was confirmed.
    fn take_call(&mut self, answered: &Answered, session: Arc<Session>) {
        let suite = answered.suite;

        let crossed = self.state.sessions.last().is_some_and(|last| {
            last.role == Role::Initiator && last.born.abs_diff(session.born) < REKEY_TIMEOUT
        });
        // Plain WireGuard's responder leaves rekeying to the initiator, but a crossing can leave
        // a pair with no initiator.
        let rekey_after = RESPONDER_REKEYS_AFTER[usize::from(answered.our_id_is_greater)];
        self.install(session, suite, (crossed || suite.is_post_quantum()).then_some(rekey_after));
        // Keepalives that stayed in step would make every rekey cross again.
        if crossed && !answered.our_id_is_greater {
            let early = self.state.persistent_keepalive.map(|interval| self.now + interval / 2);
            self.state.timers.persistent_keepalive = early;
        }

        // Our own attempts stay answerable, but no more are needed.
        (self.state.retries.next, self.state.retries.awaits_reply) = (Next::Never, false);
        self.send_held();
    }
}
