//! What a handshake computes with: a snapshot of long-term keys, and values that are used once.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Device;
use crate::crypto::kem::Encapsulation;
use crate::crypto::random::Random;
use crate::crypto::{Secret, with_stack_wiped};
use crate::handshake::{Ephemeral, Pair, Purpose, Remote, dh};
use crate::keyring::LocalKey;
use crate::peer::{Pairing, PairingId, Peer, PeerState};
use crate::spare::Spare;
use crate::suite::SUITE_COUNT;
use crate::{DropCause, Fingerprint, Now, PeerKey, PresharedKey, Suite};

/// A busy device has no idle time, so longer lists would only grow stale.
const MAX_PREPARATIONS: usize = 16;

enum Preparation {
    Ephemeral(Suite, Fingerprint),
    Encapsulation(Arc<Peer>, PairingId),
}

#[derive(Default)]
pub(super) struct Ahead {
    wishes: VecDeque<(Preparation, Now)>,
    /// Each serves only the peer that was last dialled in its suite.
    ephemerals: [Option<(Fingerprint, Spare<Ephemeral>)>; SUITE_COUNT],
}

impl Ahead {
    fn wish_for(&mut self, preparation: Preparation, now: Now) {
        if self.wishes.len() < MAX_PREPARATIONS {
            self.wishes.push_back((preparation, now));
        }
    }
}

/// A snapshot of the keys that a handshake with one peer needs.
pub(super) struct Credentials {
    pub epoch: u64,
    pub pairing: PairingId,
    pub local: Arc<LocalKey>,
    pub key: PeerKey,
    pub static_dh: Option<Secret>,
    pub preshared_key: Option<PresharedKey>,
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

    /// `remote` is our `key`, loaded.
    pub fn pair<'a>(&'a self, remote: &'a Remote) -> Pair<'a> {
        Pair {
            purpose: Purpose::Session,
            local: self.local.identity(),
            remote,
            static_dh: self.static_dh.as_ref(),
            preshared_key: self.preshared_key.as_ref(),
        }
    }
}

impl Device {
    /// Makes one value that a later handshake will use once. False if none is wanted.
    ///
    /// This is optional. Call it when idle, after sending what
    /// [`run_handshake`](Self::run_handshake) gave, and the next handshake with the same peer is
    /// quicker.
    pub fn prepare(&self) -> bool {
        let wish = self.work.lock().ahead.wishes.pop_front();
        let Some((preparation, since)) = wish else { return false };
        with_stack_wiped(|| match preparation {
            Preparation::Ephemeral(suite, peer) => {
                if self.work.lock().ahead.ephemerals[suite as usize].is_none() {
                    let value = new_ephemeral(suite, &mut self.coins(&[peer.as_bytes()]));
                    self.work.lock().ahead.ephemerals[suite as usize] =
                        Some((peer, Spare { value, since }));
                }
            }
            Preparation::Encapsulation(peer, pairing) => {
                let wanted =
                    peer.state.lock().pairing(pairing).is_some_and(|it| it.spare.is_none());
                if wanted
                    && let Ok(credentials) = self.credentials(&peer, pairing, || {})
                    && let Some(remote) = self.cached_remote(&credentials.key)
                {
                    let r = self.coins(&[&remote.id]).draw();
                    let spare = remote.encapsulate(credentials.local.identity(), &r);
                    if let Some(pairing) = credentials.pairing_in(&mut peer.state.lock()) {
                        pairing.spare = spare.map(|value| Spare { value, since });
                    }
                }
            }
        });
        true
    }

    /// Calls `on_load` before it loads a large key, which it needs at most once for a pairing.
    pub(super) fn credentials(
        &self,
        peer: &Peer,
        pairing: PairingId,
        on_load: impl FnOnce(),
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

        let mut credentials = Credentials { epoch, pairing, local, key, static_dh, preshared_key };
        if let (None, Some(ours)) = (&credentials.static_dh, &credentials.local.identity().x25519) {
            let theirs = self.remote(&credentials.key, on_load)?.x25519;
            credentials.static_dh = Some(dh(ours, &theirs.ok_or(DropCause::KeyUnavailable)?)?);
            if let Some(pairing) = credentials.pairing_in(&mut peer.state.lock()) {
                pairing.static_dh.clone_from(&credentials.static_dh);
            }
        }
        Ok(credentials)
    }

    /// Calls `on_load` before it loads a large key.
    pub(super) fn remote(
        &self,
        key: &PeerKey,
        on_load: impl FnOnce(),
    ) -> Result<Arc<Remote>, DropCause> {
        if let Some(cached) = self.cached_remote(key) {
            return Ok(cached);
        }
        key.suite().uses_mceliece().then(on_load);
        let remote = key.load().and_then(|key| Remote::new(&key));
        let remote = Arc::new(remote.ok_or(DropCause::KeyUnavailable)?);
        self.work.lock().keys.insert(key, remote.clone());
        Ok(remote)
    }

    fn cached_remote(&self, key: &PeerKey) -> Option<Arc<Remote>> {
        self.work.lock().keys.get(key)
    }

    /// Ephemeral keys that nothing else will use.
    pub(super) fn ephemeral(&self, recipient: &PeerKey, coins: &mut Random, now: Now) -> Ephemeral {
        let (suite, name) = (recipient.suite(), recipient.fingerprint());
        let mut work = self.work.lock();
        let spare = work.ahead.ephemerals[suite as usize].take();
        // Where peers take turns, most would be made in vain.
        if spare.as_ref().is_none_or(|(peer, _)| *peer == name) {
            work.ahead.wish_for(Preparation::Ephemeral(suite, name), now);
        }
        drop(work);
        let spare =
            spare.filter(|(peer, _)| *peer == name).and_then(|(_, it)| it.unless_stale(now));
        spare.unwrap_or_else(|| new_ephemeral(suite, coins))
    }

    /// An encapsulation to the peer's static key, if it has one, that nothing else will use.
    pub(super) fn encapsulation(
        &self,
        (peer, credentials, remote): (&Arc<Peer>, &Credentials, &Remote),
        coins: &mut Random,
        now: Now,
    ) -> Option<Encapsulation> {
        // Only a McEliece ciphertext is small enough to keep one for every peer.
        if credentials.suite().uses_mceliece() {
            let next = Preparation::Encapsulation(peer.clone(), credentials.pairing);
            self.work.lock().ahead.wish_for(next, now);
        }
        let spare = credentials.pairing_in(&mut peer.state.lock()).and_then(|it| it.spare.take());
        let spare = spare.and_then(|spare| spare.unless_stale(now));
        spare.or_else(|| remote.encapsulate(credentials.local.identity(), &coins.draw()))
    }
}

fn new_ephemeral(suite: Suite, coins: &mut Random) -> Ephemeral {
    Ephemeral::new(suite, &coins.draw(), &coins.draw())
}
