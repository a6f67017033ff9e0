//! One proof of possession, from either side.
//!
//! A repeated message draws the same reply, so that a slow link does not start the proof over
//! and over, and the parts of several replies add up.

use super::message::{Message, Reference};
use super::proof::Prover;
use crate::crypto::symmetric::{Mac, equal, hash};
use crate::peer_keys::PairName;
use crate::{Fingerprint, PublicKey};

/// A pair that no configuration holds yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(Hash))]
pub struct NewPair {
    pub own: Fingerprint,
    pub theirs: PublicKey,
}

impl NewPair {
    pub fn name(&self) -> PairName {
        PairName { own: self.own, theirs: self.theirs.fingerprint() }
    }
}

#[derive(Default)]
#[cfg_attr(test, derive(Clone, PartialEq, Eq, Hash))]
pub enum Exchange<Initiator> {
    #[default]
    Idle,
    Answered {
        pair: NewPair,
        init_hello: Vec<u8>,
        initiator: Initiator,
    },
    Responded {
        pair: NewPair,
        reference: Reference,
        resp_hello: Vec<u8>,
        expected: Mac,
    },
}

impl<Initiator> Exchange<Initiator> {
    /// Answers an offer of `theirs` with `own`.
    pub fn answer(
        &mut self,
        own: &PublicKey,
        theirs: PublicKey,
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Message> {
        let wanted = NewPair { own: own.fingerprint(), theirs };
        if !matches!(self, Exchange::Answered { pair, .. } if *pair == wanted) {
            let (initiator, init_hello) = prover.start(&wanted)?;
            *self = Exchange::Answered { pair: wanted, init_hello, initiator };
        }
        let Exchange::Answered { pair, init_hello, .. } = self else { return None };
        let to = pair.theirs.fingerprint();
        Some(Message::Answer { key: own.clone(), to, init_hello: init_hello.clone() })
    }

    /// `None` if the answer is false.
    pub fn respond(
        &mut self,
        wanted: NewPair,
        init_hello: &[u8],
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<Message> {
        let asked = reference_to(init_hello);
        if !matches!(self, Exchange::Responded { pair, reference, .. } if (&*pair, *reference) == (&wanted, asked))
        {
            let (resp_hello, expected) = prover.respond(&wanted, init_hello)?;
            *self = Exchange::Responded { pair: wanted, reference: asked, resp_hello, expected };
        }
        let Exchange::Responded { resp_hello, .. } = self else { return None };
        Some(Message::Response { reference: asked, resp_hello: resp_hello.clone() })
    }

    /// Reads the response to our answer, once. Returns the pair, and our confirmation unless the
    /// response is false.
    pub fn finish(
        &mut self,
        reference: Reference,
        resp_hello: &[u8],
        prover: &mut impl Prover<Initiator = Initiator>,
    ) -> Option<(NewPair, Option<Mac>)> {
        match std::mem::take(self) {
            Exchange::Answered { pair, init_hello, initiator }
                if reference_to(&init_hello) == reference =>
            {
                let confirmation = prover.finish(&pair, initiator, resp_hello);
                Some((pair, confirmation))
            }
            other => {
                *self = other;
                None
            }
        }
    }

    /// The pair that `confirmation` proves.
    pub fn confirm(&self, confirmation: &Mac) -> Option<NewPair> {
        let Exchange::Responded { pair, expected, .. } = self else { return None };
        equal(expected, confirmation).then(|| pair.clone())
    }
}

fn reference_to(init_hello: &[u8]) -> Reference {
    *hash(&[init_hello]).first_chunk().expect("a hash is longer than a reference")
}
