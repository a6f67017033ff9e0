//! Public-key work: its queues, its inputs, and what is made ahead of time.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Device, initiate::Answer};
use crate::background::BackgroundLine;
use crate::crypto::kem::Encapsulation;
use crate::crypto::{Secret, with_stack_wiped};
use crate::handshake::{Ephemeral, Pair, Purpose, Remote, dh};
use crate::key_cache::KeyCache;
use crate::keyring::LocalKey;
use crate::peer::{Pairing, PairingId, Peer, PeerState};
use crate::suite::SUITE_COUNT;
use crate::{DropCause, Now, Outcome, Output, PeerKey, PresharedKey, Suite};

/// A busy device has no idle time, so longer lists would only grow stale.
const MAX_PREPARATIONS: usize = 16;

/// Each attempt queues each of these at most once, which bounds the queues.
pub(super) enum Job {
    Initiate(Arc<Peer>),
    Background(Arc<Peer>),
    Finish(Arc<Peer>, Box<Answer>),
    Control(Arc<Peer>),
}

enum Preparation {
    Ephemeral(Suite),
    Encapsulation(Arc<Peer>, PairingId),
}

#[derive(Default)]
pub(super) struct Work {
    answers: VecDeque<(Arc<Peer>, Box<Answer>)>,
    initiations: VecDeque<Arc<Peer>>,
    initiations_go_first: bool,
    control_steps: VecDeque<Arc<Peer>>,
    pub background: BackgroundLine<Arc<Peer>>,
    preparations: VecDeque<Preparation>,
    spare_ephemerals: [Option<Ephemeral>; SUITE_COUNT],
    pub keys: KeyCache,
}

impl Work {
    /// Our handshakes take turns with InitHellos, so that a stream of those cannot starve them.
    fn initiation_whose_turn_it_is(&mut self) -> Option<Arc<Peer>> {
        self.initiations_go_first ^= true;
        self.initiations.pop_front_if(|_| self.initiations_go_first)
    }

    fn wish_for(&mut self, preparation: Preparation) {
        if self.preparations.len() < MAX_PREPARATIONS {
            self.preparations.push_back(preparation);
        }
    }
}

/// A snapshot of the keys that a handshake with one peer needs.
pub(super) struct Credentials {
    pub epoch: u64,
    pub pairing: PairingId,
    pub local: Arc<LocalKey>,
    pub remote: Arc<Remote>,
    static_dh: Option<Secret>,
    preshared_key: Option<PresharedKey>,
}

impl Credentials {
    pub fn suite(&self) -> Suite {
        self.local.private.suite()
    }

    /// The pairing of which this is a snapshot, unless the keys have changed since.
    pub fn pairing_in<'a>(&self, state: &'a mut PeerState) -> Option<&'a mut Pairing> {
        let is_current = state.epoch == self.epoch;
        state.pairing(self.pairing).filter(|_| is_current)
    }

    pub fn pair(&self) -> Pair<'_> {
        Pair {
            purpose: Purpose::Session,
            local: self.local.identity(),
            remote: &self.remote,
            static_dh: self.static_dh.as_ref(),
            preshared_key: self.preshared_key.as_ref(),
        }
    }
}

impl Device {
    /// Does one piece of the waiting public-key work. False if there is none to do now.
    ///
    /// A piece takes a few hundred microseconds at most, unless it must load a key, and blocks no
    /// packet. A simple loop calls this until it is false after every other call. A fast one
    /// leaves it to other threads, and wakes them when [`Output::wants_handshake`].
    pub fn run_handshake(&self, now: Now, out: &mut Output) -> bool {
        // Work that completes a session comes first.
        let answer = self.work.lock().answers.pop_front();
        if let Some((peer, answer)) = answer {
            with_stack_wiped(|| self.finish(&peer, *answer, now, out));
            return true;
        }
        let initiate = |peer| with_stack_wiped(|| self.initiate(&peer, now, out));
        let peer = self.work.lock().initiation_whose_turn_it_is();
        if peer.map(initiate).is_some() {
            return true;
        }

        let mut admission = self.admission.lock();
        let (hello, deadline) =
            (admission.next(now.monotonic, &self.counters), admission.deadline());
        drop(admission);
        self.wake_by(deadline, out);
        if let Some(hello) = hello {
            with_stack_wiped(|| self.respond(&hello, now, out));
            return true;
        }

        let peer = self.work.lock().initiations.pop_front();
        let peer = peer.or_else(|| self.next_background_initiation(now, out));
        if peer.map(|peer| with_stack_wiped(|| self.initiate(&peer, now, out))).is_some() {
            return true;
        }
        let peer = self.work.lock().control_steps.pop_front();
        peer.map(|peer| with_stack_wiped(|| self.step_control(&peer, now, out))).is_some()
    }

    fn next_background_initiation(&self, now: Now, out: &mut Output) -> Option<Arc<Peer>> {
        let next = || self.work.lock().background.pop(now.monotonic);
        let peer =
            std::iter::from_fn(next).find(|peer| self.lock(peer, now, out).take_background_turn());
        let deadline = self.work.lock().background.deadline();
        self.wake_by(deadline, out);
        peer
    }

    /// Makes one value that a later handshake will use once. False if none is wanted.
    ///
    /// This is optional, and moves work without adding to it. Call it when idle, after sending
    /// what [`run_handshake`](Self::run_handshake) gave, and the next handshake is quicker.
    pub fn prepare(&self) -> bool {
        let preparation = self.work.lock().preparations.pop_front();
        let Some(preparation) = preparation else { return false };
        with_stack_wiped(|| match preparation {
            Preparation::Ephemeral(suite) => {
                if self.work.lock().spare_ephemerals[suite as usize].is_none() {
                    let spare = self.new_ephemeral(suite);
                    self.work.lock().spare_ephemerals[suite as usize] = Some(spare);
                }
            }
            Preparation::Encapsulation(peer, pairing) => {
                let wanted =
                    peer.state.lock().pairing(pairing).is_some_and(|it| it.spare.is_none());
                if wanted && let Ok(credentials) = self.credentials(&peer, pairing) {
                    let spare = self.new_encapsulation(&credentials);
                    if let Some(pairing) = credentials.pairing_in(&mut peer.state.lock()) {
                        pairing.spare = spare;
                    }
                }
            }
        });
        true
    }

    pub(super) fn queue(&self, job: Job, out: &mut Output) {
        match job {
            Job::Initiate(peer) => self.work.lock().initiations.push_back(peer),
            Job::Background(peer) => {
                if !self.work.lock().background.push(peer) {
                    return;
                }
            }
            Job::Finish(peer, answer) => self.work.lock().answers.push_back((peer, answer)),
            Job::Control(peer) => self.work.lock().control_steps.push_back(peer),
        }
        out.request_handshake();
    }

    pub(super) fn refuse(&self, suite: Suite, cause: DropCause) {
        self.counters.dropped(cause, 1);
        self.counters.handshake(suite, Outcome::Refused);
    }

    pub(super) fn credentials(
        &self,
        peer: &Peer,
        pairing: PairingId,
    ) -> Result<Credentials, DropCause> {
        let mut state = peer.state.lock();
        if state.is_closed {
            return Err(if state.keys.is_some() {
                DropCause::Disabled
            } else {
                DropCause::UnknownPeer
            });
        }
        let (epoch, preshared_key) = (state.epoch, state.preshared_key.clone());
        let listed = state.pairing(pairing).ok_or(DropCause::WrongKeyPair)?;
        let (local, key, static_dh) =
            (listed.local.clone(), listed.remote.clone(), listed.static_dh.clone());
        drop(state);

        let remote = self.remote(&key).ok_or(DropCause::KeyUnavailable)?;
        let mut credentials =
            Credentials { epoch, pairing, local, remote, static_dh, preshared_key };
        if let (None, Some(ours), Some(theirs)) = (
            &credentials.static_dh,
            &credentials.local.identity().x25519,
            &credentials.remote.x25519,
        ) {
            credentials.static_dh = Some(dh(ours, theirs)?);
            if let Some(pairing) = credentials.pairing_in(&mut peer.state.lock()) {
                pairing.static_dh.clone_from(&credentials.static_dh);
            }
        }
        Ok(credentials)
    }

    fn remote(&self, key: &PeerKey) -> Option<Arc<Remote>> {
        let cached = self.work.lock().keys.get(key);
        cached.or_else(|| {
            let remote = Arc::new(Remote::new(&key.load()?)?);
            self.work.lock().keys.insert(key, remote.clone());
            Some(remote)
        })
    }

    /// Ephemeral keys that nothing else will use.
    pub(super) fn ephemeral(&self, suite: Suite) -> Ephemeral {
        let mut work = self.work.lock();
        work.wish_for(Preparation::Ephemeral(suite));
        let spare = work.spare_ephemerals[suite as usize].take();
        drop(work);
        spare.unwrap_or_else(|| self.new_ephemeral(suite))
    }

    /// An encapsulation to the peer's static key, if it has one, that nothing else will use.
    pub(super) fn encapsulation(
        &self,
        peer: &Arc<Peer>,
        credentials: &Credentials,
    ) -> Option<Encapsulation> {
        // Only a McEliece ciphertext is small enough to keep one for every peer.
        if credentials.suite().uses_mceliece() {
            self.work
                .lock()
                .wish_for(Preparation::Encapsulation(peer.clone(), credentials.pairing));
        }
        let spare = credentials.pairing_in(&mut peer.state.lock()).and_then(|it| it.spare.take());
        spare.or_else(|| self.new_encapsulation(credentials))
    }

    fn new_ephemeral(&self, suite: Suite) -> Ephemeral {
        Ephemeral::new(suite, &self.random(), &self.random())
    }

    fn new_encapsulation(&self, credentials: &Credentials) -> Option<Encapsulation> {
        credentials.remote.encapsulate(credentials.local.identity(), &self.random())
    }
}
