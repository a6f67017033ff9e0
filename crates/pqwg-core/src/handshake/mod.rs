//! The one handshake of all nine suites (protocol section 4), as pure functions.
//!
//! Each function is the specification's list of steps, in its order. A step runs only if the
//! suite has the key that it needs. Every state is consumed by the step that follows it:
//!
//! ```text
//! initiator                            responder
//! Initiator::start      -- InitHello ->  Introduced::read      who claims to call?
//!                                        Introduced::check     with that peer's keys
//! Initiator::finish     <- RespHello --  Checked::respond
//!     Outcome           -- InitConf  ->      Outcome           both know the tag in advance
//! ```
//!
//! Nothing here knows of datagrams, time, retries or tables.

mod initiator;
mod inputs;
mod responder;
mod transcript;
#[cfg(test)]
mod vectors;

pub use initiator::{InitHello, Initiator, Refused};
pub use inputs::{Ephemeral, Pair, Remote, ResponderCoins};
pub use responder::{Checked, Introduced};
use transcript::Transcript;

use crate::crypto::symmetric::Tag;
use crate::crypto::{Secret, x25519};
use crate::{DropCause, Suite};

/// A message body too short for its suite. `wire` lets none through.
const TRUNCATED: DropCause = DropCause::Malformed;

/// What a finished handshake leaves to one side.
pub struct Outcome {
    pub send_key: Secret,
    pub receive_key: Secret,
    /// The body of InitConf, in a PQ suite.
    pub confirmation: Option<Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

/// Each has a label of its own, so that no message of one can stand for a message of the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Session,
    /// It only shows that both sides hold their keys.
    Proof,
}

/// The steps after RespHello, which are the same for both sides.
fn conclude(suite: Suite, transcript: Transcript, role: Role) -> Outcome {
    let mut transcript = transcript.write();
    if suite.is_post_quantum() {
        transcript.mix(&[]);
        transcript.seal(&[]);
    }
    let (transcript, init_conf) = transcript.end_message();
    let [initiator_sends, responder_sends] = transcript.split();
    let (send_key, receive_key) = match role {
        Role::Initiator => (initiator_sends, responder_sends),
        Role::Responder => (responder_sends, initiator_sends),
    };
    Outcome { send_key, receive_key, confirmation: init_conf.try_into().ok() }
}

pub fn dh(ours: &x25519::KeyPair, theirs: &x25519::Public) -> Result<Secret, DropCause> {
    ours.agree(theirs).ok_or(DropCause::ZeroSharedSecret)
}

/// Reads the other side's ephemeral X25519 key, if the suite has one.
fn absorb_x25519(
    suite: Suite,
    transcript: &mut Transcript<&[u8]>,
) -> Result<Option<x25519::Public>, DropCause> {
    if !suite.row().x25519 {
        return Ok(None);
    }
    let public = transcript.absorb(x25519::PUBLIC_LEN).and_then(|bytes| bytes.try_into().ok());
    public.map(Some).ok_or(TRUNCATED)
}
