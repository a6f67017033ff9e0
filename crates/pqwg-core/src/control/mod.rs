//! Control messages, and the changes of keys that they carry (protocol sections 7 to 10).
//!
//! | File | Job |
//! |---|---|
//! | `parts`, `message`, `probe` | the bytes |
//! | `proof` | the inner handshake, as three functions |
//! | `exchange` | the order of a proof's messages |
//! | `succession` | handing over next keys |
//! | `enrolment` | the two sides of an invitation |
//! | `channel` | one peer's queue, rates and repeats |
//!
//! The machines in `succession` and `enrolment` are pure. Each takes a view of the configuration
//! and one [`Input`], and gives at most one [`Action`]. Any message may be lost, and any machine
//! may be forgotten at any time: what lasts is in the configuration.

mod channel;
pub mod enrolment;
mod exchange;
pub mod message;
pub mod parts;
pub mod probe;
pub mod proof;
mod refusal;
pub mod succession;
#[cfg(test)]
mod tests;

pub use channel::{Channel, Machine};
pub use exchange::NewPair;
pub use refusal::{KeyChange, Refusal};

use self::message::Message;
use crate::{Fingerprint, PeerKeys, PublicKey, Suite, Welcome};

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// It is time to repeat.
    Tick,
    /// Another session of the same pair was confirmed.
    Connected,
    /// Our keys or the peer's have changed.
    Configured,
    /// The caller has turned down our request.
    NotGranted(Refusal),
    /// In a session of the current pair.
    Received(Message),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Message),
    Ask(Request),
    /// Start an ordinary handshake.
    Dial,
    /// An invitation has been taken up, or refused.
    Finish(Result<Welcome, Refusal>),
}

/// What only the caller can do, since it must reach the disk. Asking twice does no harm.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(Hash))]
pub enum Request {
    MakeKey(Suite),
    StoreNext(NewPair),
    /// Give up the next pair, if this is the peer's half.
    Withdraw(Fingerprint),
    /// Make this an invited peer's first pair.
    Bind(NewPair),
}

impl Request {
    /// What a link's keys should become. `None` if they need not change, or may no longer.
    pub fn applied_to(&self, keys: &PeerKeys, own: &[PublicKey]) -> Option<PeerKeys> {
        let has_next = keys.agreed(own).is_some() || keys.given_by_hand().is_some();
        match self {
            Request::StoreNext(pair) if !has_next => Some(PeerKeys {
                key: keys.key.clone(),
                own_key: Some(keys.current(own)?.0.fingerprint()),
                next_key: Some(pair.theirs.clone().into()),
                next_own_key: Some(pair.own),
            }),
            Request::Withdraw(key) if keys.agreed(own)?.1.fingerprint() == *key => {
                Some(PeerKeys { next_key: None, next_own_key: None, ..keys.clone() })
            }
            Request::Bind(pair) => {
                Some(PeerKeys { own_key: Some(pair.own), ..PeerKeys::new(pair.theirs.clone()) })
            }
            _ => None,
        }
    }
}
