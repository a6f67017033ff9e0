//! Handing over next keys inside a session of the current pair (protocol section 9).
//!
//! ```text
//! leader X                            follower Y
//!             <- Offer(Y') --------   a request, if Y is the one who wants a change
//!             -- Offer(X') ------->
//!             <- Answer(Y', X') ---
//!             -- Response -------->   stores the next pair
//! stores it   <- Confirmation -----
//! dials with it. Each side promotes the pair when that session is confirmed.
//! ```
//!
//! The follower stores first, so the leader never holds a next pair that the follower lacks.

use std::collections::BTreeSet;

use super::exchange::Exchange;
use super::message::Message;
use super::proof::Prover;
use super::{Action, Input, KeyChange, NewPair, Refusal, Request};
use crate::crypto::symmetric::Mac;
use crate::keyring::Policy;
use crate::peer_keys::{PairName, newest, since};
use crate::{Fingerprint, PeerKeys, PublicKey, Suite};

/// What is configured.
pub struct View<'a> {
    /// With any promotion, stored or not.
    pub keys: &'a PeerKeys,
    pub is_stored: bool,
    /// The oldest first.
    pub own: &'a [PublicKey],
    pub policy: Policy,
    pub has_fixed_endpoint: bool,
}

impl<'a> View<'a> {
    /// The keys of ours that we would like this link to have, the best first.
    pub fn wishes(&self) -> Vec<&'a PublicKey> {
        let View { keys, own, policy, .. } = *self;
        let current = keys.current(own).filter(|_| policy.key_updates);
        let Some((current, _)) = current.filter(|_| keys.given_by_hand().is_none()) else {
            return Vec::new();
        };
        if let Some((next, _)) = keys.agreed(own) {
            return [next].into_iter().filter(|next| self.allows(next.suite())).collect();
        }
        let suites = policy.upgrade_to.into_iter().chain([current.suite()]);
        let candidates = suites.filter(|&it| self.allows(it)).filter_map(|it| newest(own, it));
        candidates.filter(|&key| key != current).collect()
    }

    fn allows(&self, suite: Suite) -> bool {
        self.keys.key.suite().can_move_to(suite) && !suite.uses_mceliece()
    }

    fn current(&self) -> Option<PairName> {
        self.keys.current(self.own).map(PairName::of)
    }

    fn agreed(&self) -> Option<PairName> {
        self.keys.agreed(self.own).map(PairName::of)
    }

    fn holds(&self, key: Fingerprint) -> bool {
        self.own.iter().any(|own| own.fingerprint() == key)
    }

    fn leads(&self) -> bool {
        self.current().is_some_and(PairName::leads)
    }

    fn check(&self, suite: Suite) -> Result<(), Refusal> {
        if !self.policy.key_updates {
            Err(Refusal::KeyUpdatesOff)
        } else if self.keys.given_by_hand().is_some() {
            Err(Refusal::NextKeySet)
        } else if !self.allows(suite) {
            Err(Refusal::Weaker)
        } else {
            Ok(())
        }
    }
}

/// It lasts while the current pair does.
#[cfg_attr(test, derive(Clone, PartialEq, Eq, Hash))]
pub struct Succession<Initiator> {
    exchange: Exchange<Initiator>,
    waiting: Option<Waiting>,
    /// The suites that were refused in this session, which we offer no more.
    refused: BTreeSet<Suite>,
}

/// What goes on once the caller has met our request.
#[cfg_attr(test, derive(Clone, PartialEq, Eq, Hash))]
enum Waiting {
    /// An offer, for a key of ours in its suite.
    Offer(PublicKey),
    /// The follower's confirmation, for the pair to be stored.
    Confirmation(NewPair, Mac),
    /// The leader's handshake, for a pair in this suite to be stored.
    Dial(Suite),
}

impl<Initiator> Default for Succession<Initiator> {
    fn default() -> Self {
        Succession { exchange: Exchange::Idle, waiting: None, refused: BTreeSet::new() }
    }
}

impl<Initiator> Succession<Initiator> {
    /// The key that we keep offering.
    pub fn wish<'a>(&self, view: &View<'a>) -> Option<&'a PublicKey> {
        view.wishes().into_iter().find(|key| !self.refused.contains(&key.suite()))
    }

    pub fn step(
        &mut self,
        view: &View,
        input: Input,
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Action> {
        match input {
            Input::Tick => self.offer(view),
            Input::Connected => {
                self.refused.clear();
                None
            }
            Input::Configured => {
                self.refused.clear();
                self.resume(view, prover).or_else(|| self.offer(view))
            }
            Input::NotGranted(why) => {
                let suite = match self.waiting.take()? {
                    Waiting::Offer(key) => key.suite(),
                    Waiting::Confirmation(pair, _) => pair.theirs.suite(),
                    Waiting::Dial(suite) => suite,
                };
                self.refused.insert(suite);
                refuse(suite, why)
            }
            // The peer could otherwise get two pairs ahead of our disk.
            Input::Received(_) if view.policy.key_updates && !view.is_stored => None,
            Input::Received(message) => self.receive(view, message, prover),
        }
    }

    fn offer(&self, view: &View) -> Option<Action> {
        let key = self.wish(view)?;
        if view.leads() && view.agreed().is_some() {
            return Some(Action::Dial);
        }
        Some(Action::Send(Message::Offer(key.clone())))
    }

    fn resume(
        &mut self,
        view: &View,
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Action> {
        let is_over = |waiting: &mut Waiting| match waiting {
            Waiting::Offer(key) => newest(view.own, key.suite()).is_some(),
            Waiting::Confirmation(pair, _) => view.agreed().is_some() || !view.holds(pair.own),
            Waiting::Dial(_) => view.agreed().is_some(),
        };
        match self.waiting.take_if(is_over)? {
            Waiting::Offer(key) => self.on_offer(view, key, prover),
            Waiting::Confirmation(pair, tag) => (view.agreed() == Some(pair.name()))
                .then_some(Action::Send(Message::Confirmation(tag))),
            Waiting::Dial(_) => None,
        }
    }

    fn receive(
        &mut self,
        view: &View,
        message: Message,
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Action> {
        match message {
            Message::Ready => {
                self.refused.clear();
                self.offer(view)
            }
            Message::Offer(key) => self.on_offer(view, key, prover),
            Message::Answer { key, to, init_hello } if view.leads() => {
                self.on_answer(view, NewPair { own: to, theirs: key }, &init_hello, prover)
            }
            Message::Response { reference, resp_hello } => {
                let (pair, confirmation) = self.exchange.finish(reference, &resp_hello, prover)?;
                let suite = pair.theirs.suite();
                match view.check(suite).and(confirmation.ok_or(Refusal::BadProof)) {
                    _ if !view.holds(pair.own) => None,
                    Ok(tag) if view.agreed() == Some(pair.name()) => {
                        Some(Action::Send(Message::Confirmation(tag)))
                    }
                    Ok(tag) => {
                        self.waiting = Some(Waiting::Confirmation(pair.clone(), tag));
                        Some(Action::Ask(Request::StoreNext(pair)))
                    }
                    Err(why) => refuse(suite, why),
                }
            }
            Message::Confirmation(tag) => {
                let pair = self.exchange.confirm(&tag)?;
                let suite = pair.theirs.suite();
                if let Err(why) = view.check(suite) {
                    return refuse(suite, why);
                }
                self.waiting = Some(Waiting::Dial(suite));
                Some(Action::Ask(Request::StoreNext(pair)))
            }
            // The leader can never use our next pair, which would otherwise block every other.
            Message::Retired(key) if view.policy.key_updates && !view.leads() => {
                Some(Action::Ask(Request::Withdraw(key)))
            }
            Message::Refusal(suite, _) => self.refused.insert(suite).then(|| self.offer(view))?,
            _ => None,
        }
    }

    fn on_offer(
        &mut self,
        view: &View,
        offered: PublicKey,
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Action> {
        let suite = offered.suite();
        if let Err(why) = view.check(suite) {
            return refuse(suite, why);
        }
        if let Some((own, theirs)) = view.keys.agreed(view.own) {
            if view.leads() {
                return Some(Action::Dial);
            }
            return self.answer(own, theirs.load().filter(|it| view.allows(it.suite()))?, prover);
        }
        if let Some(Waiting::Confirmation(pair, _)) = &self.waiting {
            return Some(Action::Ask(Request::StoreNext(pair.clone())));
        }

        let stronger =
            self.wish(view).filter(|wish| view.leads() && !wish.suite().can_move_to(suite));
        let Some(own) = stronger.or_else(|| newest(view.own, suite)) else {
            if !view.has_fixed_endpoint {
                return refuse(suite, Refusal::NoKey);
            }
            self.waiting = Some(Waiting::Offer(offered));
            return Some(Action::Ask(Request::MakeKey(suite)));
        };
        if view.leads() {
            return Some(Action::Send(Message::Offer(own.clone())));
        }
        let pair = PairName { own: own.fingerprint(), theirs: offered.fingerprint() };
        if view.current() == Some(pair) {
            return None;
        }
        self.answer(own, offered, prover)
    }

    fn answer(
        &mut self,
        own: &PublicKey,
        theirs: PublicKey,
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Action> {
        let answer = self.exchange.answer(own, theirs, prover);
        answer.map(Action::Send).or_else(|| refuse(own.suite(), Refusal::BadProof))
    }

    fn on_answer(
        &mut self,
        view: &View,
        pair: NewPair,
        init_hello: &[u8],
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Action> {
        let suite = pair.theirs.suite();
        if let Err(why) = view.check(suite) {
            return refuse(suite, why);
        }
        if view.agreed().is_some() {
            return Some(Action::Dial);
        }
        if !view.holds(pair.own) {
            return Some(Action::Send(Message::Retired(pair.own)));
        }
        // It need not be the key that we last offered: the follower may have stored an earlier one.
        if !since(view.own, suite, view.keys.own_key).any(|key| key.fingerprint() == pair.own) {
            return refuse(suite, Refusal::Weaker);
        }
        if view.current() == Some(pair.name()) {
            return None;
        }
        let response = self.exchange.respond(pair, init_hello, prover);
        response.map(Action::Send).or_else(|| refuse(suite, Refusal::BadProof))
    }
}

fn refuse(suite: Suite, why: Refusal) -> Option<Action> {
    Some(Action::Send(Message::Refusal(suite, why)))
}

/// What a step means for status, if it is a refusal by either side.
pub fn refusal_in(input: &Input, action: Option<&Action>) -> Option<KeyChange> {
    match (input, action) {
        (_, Some(Action::Send(Message::Refusal(_, why)))) => Some(KeyChange::Declined(*why)),
        (Input::Received(Message::Refusal(_, why)), _) => Some(KeyChange::Refused(*why)),
        _ => None,
    }
}
