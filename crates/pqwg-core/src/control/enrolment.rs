//! The two sides of an invitation, inside a session of its throw-away key (protocol section 10).
//!
//! ```text
//! hub                                  guest
//!              <- Join -------------
//!              -- Offer(hub's key) ->
//!              <- Answer ------------   with its real key, which is on disk
//!              -- Response --------->
//! binds it     <- Confirmation ------
//!              -- Welcome ---------->
//! ```
//!
//! Each machine lasts for one session, since whoever else has the token may begin another.

use std::time::SystemTime;

use super::exchange::Exchange;
use super::message::Message;
use super::proof::{Handshakes, Prover};
use super::{Action, Input, NewPair, Refusal, Request};
use crate::peer_keys::{PairName, newest};
use crate::{Invitation, PeerKeys, PresharedKey, PrivateKey, PublicKey, Welcome};

/// A guest starts a new handshake after so many requests without an answer.
const PATIENCE: u8 = 3;

type Initiator = <Handshakes<'static> as Prover>::Initiator;

/// What a peer has to do with an invitation.
pub enum Enrolment {
    /// It is the peer that the invitation is for.
    Invited(Invitation),
    /// It is whoever holds the token, and stands beside the invited peer.
    Guest(Terms),
    /// It is the hub, and this is the key that we want to enrol.
    Hub(PrivateKey),
}

/// The invited peer's settings.
pub struct Terms {
    pub invitation: Invitation,
    /// `None` until a key is bound to it.
    pub keys: Option<PeerKeys>,
    pub preshared_key: Option<PresharedKey>,
}

#[derive(Default)]
pub struct Hosting {
    exchange: Exchange<Initiator>,
    proved: Option<PairName>,
}

impl Hosting {
    pub fn step(
        &mut self,
        (terms, own, now): (&Terms, &[PublicKey], SystemTime),
        input: Input,
        prover: &mut Handshakes,
    ) -> Option<Action> {
        let suite = terms.invitation.token.suite();
        let reply = match input {
            Input::Received(Message::Refusal(..)) | Input::Tick | Input::Connected => return None,
            Input::Configured if self.proved.is_none() => return None,
            _ if terms.invitation.is_used => Err(Refusal::InvitationUsed),
            _ if terms.invitation.token.expires() <= now => Err(Refusal::InvitationExpired),
            Input::NotGranted(why) => Err(why),
            Input::Configured => self.welcome(terms, own),
            Input::Received(message) => self.receive(terms, own, message, prover),
        };
        reply.unwrap_or_else(|why| Some(Action::Send(Message::Refusal(suite, why))))
    }

    fn receive(
        &mut self,
        terms: &Terms,
        own: &[PublicKey],
        message: Message,
        prover: &mut Handshakes,
    ) -> Result<Option<Action>, Refusal> {
        let ours = match &terms.keys {
            Some(keys) => keys.current(own).map(|(ours, _)| ours),
            None => newest(own, terms.invitation.token.suite()),
        };
        let ours = ours.filter(|it| !it.suite().uses_mceliece()).ok_or(Refusal::NoKey)?;
        match message {
            Message::Join => Ok(Some(Action::Send(Message::Offer(ours.clone())))),
            Message::Answer { key, to, init_hello } if to == ours.fingerprint() => {
                let response =
                    self.exchange.respond(NewPair { own: to, theirs: key }, &init_hello, prover);
                Ok(Some(Action::Send(response.ok_or(Refusal::BadProof)?)))
            }
            Message::Confirmation(tag) => {
                let Some(pair) = self.exchange.confirm(&tag) else { return Ok(None) };
                self.proved = Some(pair.name());
                Ok(self.welcome(terms, own)?.or(Some(Action::Ask(Request::Bind(pair)))))
            }
            _ => Ok(None),
        }
    }

    /// `None` while no key is bound.
    fn welcome(&mut self, terms: &Terms, own: &[PublicKey]) -> Result<Option<Action>, Refusal> {
        let Some(keys) = &terms.keys else { return Ok(None) };
        let proved =
            self.proved.take().filter(|&it| keys.current(own).map(PairName::of) == Some(it));
        Ok(Some(Action::Send(Message::Welcome {
            hub: proved.ok_or(Refusal::InvitationUsed)?.own,
            preshared_key: terms.preshared_key.clone(),
            settings: terms.invitation.settings.clone(),
        })))
    }
}

#[derive(Default)]
pub struct Joining {
    exchange: Exchange<Initiator>,
    proved: Option<PublicKey>,
    unanswered: u8,
}

impl Joining {
    pub fn step(
        &mut self,
        own: &PublicKey,
        input: Input,
        prover: &mut Handshakes,
    ) -> Option<Action> {
        let message = match input {
            Input::Received(message) => message,
            // The hub may have restarted.
            Input::Tick if self.unanswered == PATIENCE => return Some(Action::Dial),
            Input::Tick => {
                self.unanswered += 1;
                return Some(Action::Send(Message::Join));
            }
            _ => return None,
        };
        self.unanswered = 0;
        let failed = Action::Finish(Err(Refusal::BadProof));
        match message {
            Message::Offer(key) if key.suite() != own.suite() => {
                Some(Action::Finish(Err(Refusal::Weaker)))
            }
            Message::Offer(key) => {
                Some(self.exchange.answer(own, key, prover).map_or(failed, Action::Send))
            }
            Message::Response { reference, resp_hello } => {
                let (pair, tag) = self.exchange.finish(reference, &resp_hello, prover)?;
                self.proved = tag.map(|_| pair.theirs);
                Some(tag.map_or(failed, |tag| Action::Send(Message::Confirmation(tag))))
            }
            Message::Welcome { hub, preshared_key, settings } => {
                let hub = self.proved.clone().filter(|proved| proved.fingerprint() == hub)?;
                Some(Action::Finish(Ok(Welcome { hub, preshared_key, settings })))
            }
            Message::Refusal(_, why) => Some(Action::Finish(Err(why))),
            _ => None,
        }
    }
}
