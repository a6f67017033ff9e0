//! When endpoint names are looked up: at the start, until they resolve, and whenever handshakes go
//! unanswered. A slow or dead name server delays nothing but the peers that need it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, mem, thread};

use pqwg_core::Fingerprint;

use super::Handle;
use crate::config::Endpoint;
use crate::privileged::Privileged;
use crate::sys::clock;

/// Lookups at a time. Names that failed last time get only half, so they can't crowd out the rest.
const MAX_LOOKUPS: usize = 128;
/// How long the start waits for names.
const START_WAIT: Duration = Duration::from_millis(700);
/// The least time between two lookups of a name. It doubles while they fail, up to 16 times this.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 4;
/// Pauses end in batches, at most this often.
const SLACK: Duration = Duration::from_millis(100);

type LookupResult = (Endpoint, io::Result<Vec<SocketAddr>>);

pub(super) struct Dns {
    privileged: Arc<dyn Privileged>,
    handle: Handle,
    /// A name is listed while it is queued, being looked up, or paused.
    names: HashMap<Endpoint, Name>,
    queued: VecDeque<Endpoint>,
    queued_after_failure: VecDeque<Endpoint>,
    running: usize,
    next_pause_end: Option<Duration>,
    results: (mpsc::Sender<LookupResult>, mpsc::Receiver<LookupResult>),
}

#[derive(Default)]
struct Name {
    waiting: HashSet<Fingerprint>,
    failures: u32,
    /// When its pause began, and when it ends.
    pause: Option<(Duration, Duration)>,
}

pub(super) struct Answer {
    pub name: Endpoint,
    pub peers: HashSet<Fingerprint>,
    /// None if the lookup failed.
    pub addresses: Vec<SocketAddr>,
}

impl Dns {
    pub fn new(privileged: Arc<dyn Privileged>, handle: Handle) -> Dns {
        Dns {
            privileged,
            handle,
            names: HashMap::new(),
            queued: VecDeque::new(),
            queued_after_failure: VecDeque::new(),
            running: 0,
            next_pause_end: None,
            results: mpsc::channel(),
        }
    }

    /// Has `name` looked up for `peer`, soon.
    pub fn look_up(&mut self, peer: Fingerprint, name: &Endpoint) {
        let entry = self.names.entry(name.clone()).or_insert_with(|| {
            self.queued.push_back(name.clone());
            self.handle.wake();
            Name::default()
        });
        entry.waiting.insert(peer);
    }

    /// The addresses that can be had in a moment. The other lookups carry on.
    pub fn look_up_briefly<'a>(
        &mut self,
        names: impl Iterator<Item = (Fingerprint, &'a Endpoint)>,
    ) -> HashMap<Fingerprint, Vec<(Endpoint, Vec<SocketAddr>)>> {
        names.for_each(|(peer, name)| self.look_up(peer, name));
        let (deadline, mut found) = (clock::monotonic() + START_WAIT, HashMap::<_, Vec<_>>::new());
        loop {
            let now = clock::monotonic();
            self.start_due(now);
            let wait = deadline.checked_sub(now).filter(|_| self.running > 0);
            let Some(answer) = wait.and_then(|wait| self.next_answer(wait)) else { return found };
            for peer in answer.peers.into_iter().filter(|_| !answer.addresses.is_empty()) {
                found
                    .entry(peer)
                    .or_default()
                    .push((answer.name.clone(), answer.addresses.clone()));
            }
        }
    }

    /// The network has changed, so DNS may work now.
    pub fn cut_pauses_short(&mut self) {
        for (start, end) in self.names.values_mut().filter_map(|name| name.pause.as_mut()) {
            *end = *start + PAUSE;
            self.next_pause_end = Some(Duration::ZERO);
        }
    }

    pub fn due(&self) -> Option<Duration> {
        self.next_pause_end
    }

    pub fn next_answer(&mut self, wait: Duration) -> Option<Answer> {
        let (name, result) = self.results.1.recv_timeout(wait).ok()?;
        self.running -= 1;
        let entry = self.names.get_mut(&name)?;
        match &result {
            Ok(_) => entry.failures = 0,
            Err(error) if entry.failures == 0 => tracing::warn!("cannot resolve {name}: {error}"),
            Err(error) => tracing::debug!("cannot resolve {name}: {error}"),
        }
        let now = clock::monotonic();
        let end = now + PAUSE * (1 << entry.failures.min(MAX_DOUBLINGS));
        entry.pause = Some((now, end));
        entry.failures = entry.failures.saturating_add(result.is_err().into());
        self.next_pause_end = Some(self.next_pause_end.map_or(end, |next| next.min(end)));
        let peers = mem::take(&mut entry.waiting);
        Some(Answer { name, peers, addresses: result.unwrap_or_default() })
    }

    pub fn start_due(&mut self, now: Duration) {
        if self.next_pause_end.is_some_and(|end| end <= now) {
            self.end_pauses(now);
        }
        while self.running < MAX_LOOKUPS {
            let may_retry = self.running < MAX_LOOKUPS / 2;
            let next = self.queued.pop_front();
            let next = next.or_else(|| self.queued_after_failure.pop_front_if(|_| may_retry));
            let Some(name) = next else { return };
            self.start(name);
        }
    }

    fn end_pauses(&mut self, now: Duration) {
        self.names.retain(|endpoint, name| {
            if name.pause.take_if(|(_, end)| *end <= now).is_none() {
                return true;
            }
            let is_wanted = !name.waiting.is_empty();
            let queue = match name.failures {
                0 => &mut self.queued,
                _ => &mut self.queued_after_failure,
            };
            queue.extend(is_wanted.then(|| endpoint.clone()));
            is_wanted
        });
        let ends = self.names.values().filter_map(|name| Some(name.pause?.1));
        self.next_pause_end = ends.min().map(|end| end.max(now + SLACK));
    }

    /// A lookup can't be cancelled, so it has a thread of its own, which nobody waits for.
    fn start(&mut self, name: Endpoint) {
        self.running += 1;
        let (privileged, handle) = (self.privileged.clone(), self.handle.clone());
        let (results, asked) = (self.results.0.clone(), name.clone());
        let started = thread::Builder::new().name("pqwg-dns".into()).spawn(move || {
            let result = match &asked {
                Endpoint::Name { host, port } => privileged.resolve(host, *port),
                other => Ok(other.addresses().collect()),
            };
            let _ = results.send((asked, result));
            handle.wake();
        });
        if let Err(error) = started {
            let _ = self.results.0.send((name, Err(error)));
            self.handle.wake();
        }
    }
}
