//! Keeps the state file current, and gives a new run what the last one knew.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use pqwg_core::{Device, Fingerprint};
use tokio::sync::Notify;

use super::roster::Contact;
use super::{Edit, Ending, Engine, Roster, Source};
use crate::Error;
use crate::state::{ClockMark, Sighting, State};

/// A change is written at once, since the process may be killed at any time. Then comes a pause,
/// which is longer for a large file, so that no peer can keep the disk busy by roaming.
const PAUSE: Duration = Duration::from_millis(200);
const PAUSE_PER_PEER: Duration = Duration::from_micros(100);

pub(super) struct Memory {
    path: PathBuf,
    /// From the last run, for peers that `wg` has yet to add.
    unclaimed: Mutex<HashMap<Fingerprint, Sighting>>,
    /// What the file says.
    clock: Mutex<Option<ClockMark>>,
    writer: Mutex<Writer>,
    changed: Notify,
}

#[derive(Default)]
struct Writer {
    has_warned: bool,
    is_closed: bool,
}

pub(super) async fn serve(engine: Arc<Engine>) -> Result<Ending, Error> {
    let Some(memory) = &engine.memory else { return std::future::pending().await };
    loop {
        memory.changed.notified().await;
        let start = Instant::now();
        let write = |engine: &Engine| Ok(engine.memory.as_ref().map(|it| it.write(&engine.roster)));
        let peers = engine.run(write).await?.unwrap_or(0);
        let pause = PAUSE + PAUSE_PER_PEER * u32::try_from(peers).unwrap_or(u32::MAX);
        tokio::time::sleep(pause.saturating_sub(start.elapsed())).await;
    }
}

impl Memory {
    pub fn load(directory: &Path, name: &str, device: &Device) -> Memory {
        let path = directory.join(format!("{name}.state"));
        let (clock, peers) = State::load(&path).map(|state| (state.clock, state.peers)).unzip();
        if let Some(timestamp) = clock.and_then(|clock| clock.resume_from(SystemTime::now())) {
            tracing::warn!("the clock has gone back; handshakes continue from the stored time");
            device.advance_timestamp(timestamp);
        }
        let unclaimed = Mutex::new(peers.unwrap_or_default());
        let (writer, changed) = Default::default();
        Memory { path, unclaimed, clock: Mutex::new(clock), writer, changed }
    }

    /// Points the edit's peers at where they were last heard, and returns those to call.
    pub fn recall(&self, edit: &mut Edit) -> Vec<Fingerprint> {
        let unclaimed = self.unclaimed.lock();
        let mut to_call = Vec::new();
        for (peer, label) in &mut edit.set {
            let Some(sighting) = unclaimed.get(&peer.key.fingerprint()) else { continue };
            // A name that has just resolved, or an address just given to `wg`, is newer.
            let is_given = edit.source == Source::Socket || label.endpoint_name().is_some();
            let is_fresh = is_given && peer.endpoint.is_some();
            if !is_fresh && sighting.configured == label.configured_address() {
                peer.endpoint = Some(sighting.address);
            }
            label.contact = Contact::Remembered;
            to_call.extend(peer.endpoint.map(|_| peer.key.fingerprint()));
        }
        to_call
    }

    /// The first peers to arrive are the new run's list. Sightings of any others are dropped.
    pub fn peers_changed(&self, had_arrivals: bool) {
        if had_arrivals {
            *self.unclaimed.lock() = HashMap::new();
        }
        self.write_soon();
    }

    pub fn write_soon(&self) {
        self.changed.notify_one();
    }

    pub fn check_timestamp(&self, device: &Device) {
        let Some(last) = device.last_timestamp() else { return };
        if self.clock.lock().is_none_or(|clock| clock.needs_renewal(last)) {
            self.write_soon();
        }
    }

    /// Writes for the last time: a task's write that is still queued must not follow a successor's.
    pub fn close(&self, roster: &Roster, has_run: bool) {
        if has_run {
            self.write(roster);
        }
        self.writer.lock().is_closed = true;
    }

    /// Returns how many peers the file lists.
    fn write(&self, roster: &Roster) -> usize {
        let mut writer = self.writer.lock();
        if writer.is_closed {
            return 0;
        }
        let mut peers = self.unclaimed.lock().clone();
        let known: Vec<_> = (roster.labels.read().iter())
            .filter(|(_, label)| label.contact != Contact::Never)
            .map(|(peer, label)| (*peer, label.configured_address()))
            .collect();
        peers.extend(known.into_iter().filter_map(|(peer, configured)| {
            Some((peer, Sighting { address: roster.address_of(peer)?, configured }))
        }));
        let clock = ClockMark::new(SystemTime::now(), roster.device.last_timestamp());
        *self.clock.lock() = Some(clock);

        let state = State { clock, peers };
        let outcome = state.store(&self.path);
        if let (Err(error), false) = (&outcome, writer.has_warned) {
            tracing::warn!(
                "restarts will be slower: cannot write {}: {error}",
                self.path.display()
            );
        }
        writer.has_warned = outcome.is_err();
        state.peers.len()
    }
}
