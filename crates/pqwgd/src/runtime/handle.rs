//! How other threads and tasks reach the event loop.

use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use pqwg_core::Fingerprint;
use tokio::sync::{oneshot, watch};

use super::{Ending, Runtime};
use crate::Error;
use crate::control::Request;
use crate::privileged::HostEvent;
use crate::sys::alarm::Alarm;

#[derive(Clone)]
pub(crate) struct Handle(Arc<Shared>);

struct Shared {
    inbox: mpsc::Sender<Message>,
    alarm: Alarm,
    port: AtomicU16,
    /// The application has asked for the port, and may have told others.
    is_port_known: AtomicBool,
    wants_flush: AtomicBool,
    phase: watch::Sender<Phase>,
    ending: OnceLock<Ending>,
}

/// It only moves forward.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Opening,
    /// The link exists, with no peers yet, and the PreUp hooks run.
    Preparing,
    /// The configuration is in force, and the PostUp hooks run.
    Starting,
    Running,
    /// It is to stop, and its link must first keep the packets that it has taken.
    Closing,
    Stopping,
    /// It stopped by itself.
    Ended,
}

pub(super) enum Message {
    Call(Call, Reply),
    Query(Box<dyn FnOnce(&Runtime) + Send>),
    Host(HostEvent),
}

pub(crate) enum Call {
    Change(Request),
    /// If it succeeds, any sender gets the report first.
    Reload(Option<oneshot::Sender<Reloaded>>),
    Connect(Fingerprint),
}

/// What a reload did, a line for each item.
#[derive(Default)]
pub(crate) struct Reloaded {
    pub warnings: Vec<String>,
    pub changes: Vec<String>,
}

pub(super) type Reply = oneshot::Sender<Result<(), Error>>;

impl Handle {
    pub(super) fn new(alarm: Alarm) -> (Handle, mpsc::Receiver<Message>) {
        let (inbox, receiver) = mpsc::channel();
        let phase = watch::Sender::new(Phase::Opening);
        let (port, is_port_known, wants_flush, ending) = Default::default();
        let shared = Shared { inbox, alarm, port, is_port_known, wants_flush, phase, ending };
        (Handle(Arc::new(shared)), receiver)
    }

    pub async fn change(&self, request: Request) -> Result<(), Error> {
        self.call(Call::Change(request)).await
    }

    /// The call takes its place in the queue at the first poll, and keeps it if the caller leaves.
    pub async fn call(&self, call: Call) -> Result<(), Error> {
        let (reply, outcome) = oneshot::channel();
        self.send(Message::Call(call, reply));
        outcome.await.map_err(|_| Error::Stopped)?
    }

    /// Reads the tunnel's state. It does not wait for calls.
    pub async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Runtime) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, outcome) = oneshot::channel();
        self.send(Message::Query(Box::new(|runtime| _ = reply.send(query(runtime)))));
        outcome.await.map_err(|_| Error::Stopped)
    }

    /// [`query`](Self::query) for a plain thread. `None` if the loop has stopped or stalled.
    pub fn query_within<T: Send + 'static>(
        &self,
        limit: Duration,
        query: impl FnOnce(&Runtime) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, outcome) = mpsc::sync_channel(1);
        self.send(Message::Query(Box::new(move |runtime| _ = reply.send(query(runtime)))));
        outcome.recv_timeout(limit).ok()
    }

    /// A loop that has stopped drops the message, and with it the way to reply.
    pub(super) fn send(&self, message: Message) {
        let _ = self.0.inbox.send(message);
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.0.alarm.wake();
    }

    pub(super) fn alarm(&self) -> &Alarm {
        &self.0.alarm
    }

    pub fn port(&self) -> u16 {
        self.0.port.load(Ordering::Relaxed)
    }

    pub fn note_port_is_known(&self) {
        self.0.is_port_known.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_port_known(&self) -> bool {
        self.0.is_port_known.load(Ordering::Relaxed)
    }

    pub(super) fn set_port(&self, port: u16) {
        self.0.port.store(port, Ordering::Relaxed);
    }

    pub fn is_running(&self) -> bool {
        *self.0.phase.borrow() == Phase::Running
    }

    /// Has the tunnel stop by itself. The first reason given is the one reported.
    pub fn end(&self, ending: Ending) {
        let _ = self.0.ending.set(ending);
        self.advance_to(Phase::Ended);
    }

    /// Has the tunnel stop, once it has sent the packets that it has taken.
    pub fn flush_and_stop(&self) {
        self.0.wants_flush.store(true, Ordering::Release);
        self.advance_to(Phase::Closing);
    }

    pub(super) fn wants_flush(&self) -> bool {
        self.0.wants_flush.load(Ordering::Acquire)
    }

    pub fn advance_to(&self, next: Phase) {
        self.0.phase.send_modify(|phase| *phase = next.max(*phase));
        self.wake();
    }

    /// Waits until the tunnel is in `phase`, or past it.
    pub async fn reached(&self, phase: Phase) {
        // The sender is ours, so it can't be gone.
        let _ = self.0.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    pub fn ending(&self) -> Option<Ending> {
        self.0.ending.get().cloned()
    }
}
