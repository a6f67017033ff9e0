//! One peer's control messages: what waits to be read, how fast it may come, and when we repeat.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::enrolment::{Hosting, Joining};
use super::message::Message;
use super::parts::{Assembly, Part};
use super::succession::Succession;
use super::{Input, KeyChange, Refusal, Request};
use crate::handshake::Initiator;
use crate::locks::Mutex;
use crate::rate::Rate;
use crate::time::Moment;
use crate::{DropCause, Welcome};

/// Sixteen parts a second, after a burst of 64. An honest peer sends about half as many.
const PARTS: Rate = Rate { cost: Duration::from_micros(62_500), burst: 64 };
const MAX_UNREAD: usize = 4;
/// Nothing acknowledges Ready, so it is said in this many sessions.
const READIES: u8 = 3;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// The pause doubles with each repeat, or with so many if the peer has ever answered.
const REPEATS_TO_DOUBLE: u32 = 8;
/// A session ends before a peer that has left is asked this seldom. So a pause up to this long may
/// be the network's fault, and a new session cuts it short.
const DOUBTFUL_PAUSE: Duration = Duration::from_secs(512);

/// A peer uses one of them, by what it has to do with an invitation.
#[derive(Default)]
pub struct Machine {
    pub succession: Succession<Box<Initiator>>,
    pub hosting: Hosting,
    pub joining: Joining,
}

#[derive(Default)]
pub struct Channel {
    /// It does public-key work, so it has a lock of its own. A step counts only if the machine that
    /// took it is still this one.
    pub machine: Option<Arc<Mutex<Machine>>>,
    inputs: VecDeque<Input>,
    /// A step is queued, or being taken.
    pub is_busy: bool,
    /// Until the caller collects it.
    pub request: Option<Request>,
    pub outcome: Option<Box<Result<Welcome, Refusal>>>,

    assembly: Assembly,
    bucket: Moment,

    pub has_said_ready: bool,
    readies: u8,
    has_answered: bool,
    repeats: u32,
    next_repeat: Moment,
    /// The latest refusal by either side.
    pub refusal: Option<KeyChange>,
}

impl Channel {
    /// Forgets all that belongs to the sessions so far.
    pub fn clear(&mut self) {
        (self.machine, self.request) = (None, None);
        (self.inputs, self.assembly) = Default::default();
    }

    /// Something has changed, so earlier tries do not count.
    pub fn start_afresh(&mut self) {
        (self.repeats, self.refusal) = (0, None);
    }

    pub fn note_ready(&mut self) {
        self.has_said_ready = true;
        self.readies = self.readies.saturating_add(1);
    }

    pub fn note_session(&mut self) {
        self.has_said_ready &= self.readies >= READIES;
    }

    /// Returns the message that `part` completes.
    pub fn receive(&mut self, part: &Part, now: Moment) -> Result<Option<Message>, DropCause> {
        if !PARTS.allows(self.bucket, now) || self.inputs.len() >= MAX_UNREAD {
            return Err(DropCause::Overloaded);
        }
        PARTS.charge(&mut self.bucket, now);
        if !std::mem::replace(&mut self.has_answered, true) {
            self.repeats = 0;
        }
        let Some(bytes) = self.assembly.add(part) else { return Ok(None) };
        let message = Message::decode(&bytes).ok_or(DropCause::NotIp)?;
        if message == Message::Ready {
            self.start_afresh();
        }
        Ok(Some(message))
    }

    pub fn push(&mut self, input: Input) {
        if !self.inputs.contains(&input) {
            self.inputs.push_back(input);
        }
    }

    pub fn pop(&mut self) -> Option<Input> {
        self.inputs.pop_front()
    }

    pub fn has_input(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// Returns when to repeat what is being sent now.
    pub fn note_try(&mut self, now: Moment, is_repeat: bool) -> Moment {
        self.next_repeat = now + self.pause();
        self.repeats = self.repeats.saturating_add(is_repeat.into());
        self.next_repeat
    }

    /// When to go on in a session that begins now.
    pub fn resumes_at(&self, now: Moment) -> Moment {
        if self.pause() <= DOUBTFUL_PAUSE { now } else { self.next_repeat.max(now) }
    }

    pub fn is_unanswered(&self) -> bool {
        !self.has_answered && self.repeats > 1
    }

    fn pause(&self) -> Duration {
        let doublings = self.repeats / if self.has_answered { REPEATS_TO_DOUBLE } else { 1 };
        FIRST_PAUSE.saturating_mul(2u32.saturating_pow(doublings)).min(LONGEST_PAUSE)
    }
}
