//! The queues of public-key work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::inputs::Ahead;
use super::{Device, initiate::Answer};
use crate::background::BackgroundLine;
use crate::crypto::with_stack_wiped;
use crate::key_cache::KeyCache;
use crate::peer::Peer;
use crate::rate::Rate;
use crate::time::Moment;
use crate::{DropCause, Now, Outcome, Output, Suite};

/// For RespHellos that follow another to the same attempt: 250 a second, after a burst of 64.
const FURTHER_REPLIES: Rate = Rate { cost: Duration::from_millis(4), burst: 64 };

/// Does one piece of a queue's work, if it has any.
type Serve = fn(&Device, Now, &mut Output) -> Option<()>;
const QUEUES: [Serve; 5] = [
    Device::serve_answer,
    Device::serve_initiation,
    Device::serve_init_hello,
    Device::serve_background,
    Device::serve_control,
];

/// Each attempt queues each of these at most once, which bounds the queues.
pub(super) enum Job {
    Initiate(Arc<Peer>),
    Background(Arc<Peer>),
    Finish(Arc<Peer>, Box<Answer>),
    Control(Arc<Peer>),
}

#[derive(Default)]
pub(super) struct Work {
    /// The place in `QUEUES` of the one whose turn it is, so that no flood of one starves another.
    turn: usize,
    answers: VecDeque<(Arc<Peer>, Box<Answer>)>,
    /// For replies from elsewhere, and from the address that we dialled.
    reply_buckets: [Moment; 2],
    initiations: VecDeque<Arc<Peer>>,
    control_steps: VecDeque<Arc<Peer>>,
    pub background: BackgroundLine<Arc<Peer>>,
    pub ahead: Ahead,
    pub keys: KeyCache,
}

impl Work {
    /// An honest responder sends one RespHello, so any more are charged. False if none may be read.
    pub fn admit_further_reply(&mut self, is_from_endpoint: bool, now: Moment) -> bool {
        let bucket = &mut self.reply_buckets[usize::from(is_from_endpoint)];
        let is_allowed = FURTHER_REPLIES.allows(*bucket, now);
        if is_allowed {
            FURTHER_REPLIES.charge(bucket, now);
        }
        is_allowed
    }
}

impl Device {
    /// Does one piece of the waiting public-key work. False if there is none to do now.
    ///
    /// A piece takes a few hundred microseconds at most, unless it must load a key, and blocks no
    /// packet. A simple loop calls this until it is false after every other call. A fast one
    /// leaves it to other threads, and wakes them when [`Output::wants_handshake`].
    pub fn run_handshake(&self, now: Now, out: &mut Output) -> bool {
        let first = self.work.lock().turn;
        let mut turns = (first..first + QUEUES.len()).map(|turn| turn % QUEUES.len());
        let served = turns.find(|&turn| QUEUES[turn](self, now, out).is_some());
        served.inspect(|turn| self.work.lock().turn = turn + 1).is_some()
    }

    fn serve_answer(&self, now: Now, out: &mut Output) -> Option<()> {
        let (peer, answer) = self.work.lock().answers.pop_front()?;
        with_stack_wiped(|| self.finish(&peer, *answer, now, out));
        Some(())
    }

    fn serve_initiation(&self, now: Now, out: &mut Output) -> Option<()> {
        let peer = self.work.lock().initiations.pop_front()?;
        with_stack_wiped(|| self.initiate(&peer, now, out));
        Some(())
    }

    fn serve_init_hello(&self, now: Now, out: &mut Output) -> Option<()> {
        let mut admission = self.admission.lock();
        let (hello, deadline) =
            (admission.next(now.monotonic, &self.counters), admission.deadline());
        drop(admission);
        self.wake_by(deadline, out);
        hello.map(|hello| with_stack_wiped(|| self.respond(&hello, now, out)))
    }

    fn serve_background(&self, now: Now, out: &mut Output) -> Option<()> {
        let next = || self.work.lock().background.pop(now.monotonic);
        let peer =
            std::iter::from_fn(next).find(|peer| self.lock(peer, now, out).take_background_turn());
        let deadline = self.work.lock().background.deadline();
        self.wake_by(deadline, out);
        peer.map(|peer| with_stack_wiped(|| self.initiate(&peer, now, out)))
    }

    fn serve_control(&self, now: Now, out: &mut Output) -> Option<()> {
        let peer = self.work.lock().control_steps.pop_front()?;
        with_stack_wiped(|| self.step_control(&peer, now, out));
        Some(())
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
}
