//! Which pairs of keys a link accepts, and how it moves from one to the next (protocol section 7).
//!
//! Throughout, `own` lists our public keys from the oldest to the newest.

use crate::{Fingerprint, PeerKey, PublicKey, Suite};

/// The keys of the link to one peer: a current pair, and at most one next pair.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(Hash))]
#[non_exhaustive]
pub struct PeerKeys {
    /// The peer's public key. Its fingerprint is the peer's name.
    pub key: PeerKey,
    /// Our half of the current pair. `None`, or a key that we lack, means our oldest in that suite.
    pub own_key: Option<Fingerprint>,
    /// The key that the peer will move to. The first confirmed session with it ends the old one.
    pub next_key: Option<PeerKey>,
    /// Our half of the next pair, if the two sides have agreed on one.
    pub next_own_key: Option<Fingerprint>,
}

/// A pair of keys, as one side names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PairName {
    pub own: Fingerprint,
    pub theirs: Fingerprint,
}

impl PairName {
    pub fn of((own, theirs): (&PublicKey, &PeerKey)) -> PairName {
        PairName { own: own.fingerprint(), theirs: theirs.fingerprint() }
    }

    /// Whether we lead a succession.
    pub fn leads(self) -> bool {
        self.own < self.theirs
    }
}

impl PeerKeys {
    /// A link with this key of the peer's, and no next pair.
    pub fn new(key: impl Into<PeerKey>) -> PeerKeys {
        PeerKeys { key: key.into(), own_key: None, next_key: None, next_own_key: None }
    }

    /// The keys of ours that this link uses or may move to. The others can be retired.
    ///
    /// `own` lists our public keys from the oldest to the newest.
    pub fn needed_keys(&self, own: &[PublicKey]) -> Vec<Fingerprint> {
        let since_current = since(own, self.key.suite(), self.own_key);
        let in_pairs = self.pairs(own).into_iter().map(|(own, _)| own);
        since_current.chain(in_pairs).map(PublicKey::fingerprint).collect()
    }

    pub(crate) fn current<'a>(
        &'a self,
        own: &'a [PublicKey],
    ) -> Option<(&'a PublicKey, &'a PeerKey)> {
        Some((since(own, self.key.suite(), self.own_key).next()?, &self.key))
    }

    /// The next pair, if the two sides have agreed on one and we still hold our half.
    pub(crate) fn agreed<'a>(
        &'a self,
        own: &'a [PublicKey],
    ) -> Option<(&'a PublicKey, &'a PeerKey)> {
        let next = self.next_key.as_ref()?;
        let is_named = |key: &&PublicKey| Some(key.fingerprint()) == self.next_own_key;
        let ours = since(own, next.suite(), self.own_key).find(is_named)?;
        Some((ours, next)).filter(|&pair| Some(pair) != self.current(own))
    }

    /// The next key, if only the owner has named it.
    pub(crate) fn given_by_hand(&self) -> Option<&PeerKey> {
        self.next_key.as_ref().filter(|next| self.next_own_key.is_none() && **next != self.key)
    }

    /// The pairs with which we answer and dial, the newest first.
    pub(crate) fn pairs<'a>(&'a self, own: &'a [PublicKey]) -> Vec<(&'a PublicKey, &'a PeerKey)> {
        if let Some(next) = self.agreed(own) {
            // Never a mix: the other side would take it for the next pair, or for none.
            return [next].into_iter().chain(self.current(own)).collect();
        }
        let with_ours = |theirs: &'a PeerKey| {
            since(own, theirs.suite(), self.own_key).rev().map(move |ours| (ours, theirs))
        };
        self.given_by_hand().into_iter().chain([&self.key]).flat_map(with_ours).collect()
    }

    /// The keys in force once a session of `pair` is confirmed.
    ///
    /// Without `key_updates`, nothing records our half, so the peer may go back to an older one.
    pub(crate) fn after(&self, pair: PairName, own: &[PublicKey], key_updates: bool) -> PeerKeys {
        let moved = key_updates.then_some(pair.own);
        if let Some(next) = self.agreed(own) {
            if PairName::of(next) == pair {
                return PeerKeys { own_key: Some(pair.own), ..PeerKeys::new(next.1.clone()) };
            }
        } else if let Some(next) = self.given_by_hand().filter(|it| it.fingerprint() == pair.theirs)
        {
            let kept = self.own_key.filter(|_| next.suite() == self.key.suite());
            return PeerKeys { own_key: moved.or(kept), ..PeerKeys::new(next.clone()) };
        } else if key_updates
            && pair.theirs == self.key.fingerprint()
            && since(own, self.key.suite(), self.own_key)
                .skip(1)
                .any(|key| key.fingerprint() == pair.own)
        {
            return PeerKeys { own_key: moved, ..self.clone() };
        }
        self.clone()
    }
}

/// Our keys in `suite` that are no older than `first`.
pub(crate) fn since(
    own: &[PublicKey],
    suite: Suite,
    first: Option<Fingerprint>,
) -> impl DoubleEndedIterator<Item = &PublicKey> {
    let is_first = |key: &PublicKey| key.suite() == suite && Some(key.fingerprint()) == first;
    own[own.iter().position(is_first).unwrap_or(0)..].iter().filter(move |key| key.suite() == suite)
}

/// Our newest key in `suite`.
pub(crate) fn newest(own: &[PublicKey], suite: Suite) -> Option<&PublicKey> {
    since(own, suite, None).next_back()
}
