//! Keeps the state file current.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use pqwg_core::{Device, Fingerprint};

use super::{Options, Throttle};
use crate::control::Control;
use crate::privileged::Privileged;
use crate::state::{ClockMark, State};
use crate::sys::clock;
use crate::sys::thread::{Joined, join_on_drop};

/// A change is written at once, since the process may be killed at any time. Then comes a pause,
/// which is longer for a large file, so that no peer can keep the disk busy by roaming.
const PAUSE: Duration = Duration::from_millis(200);
const PAUSE_PER_PEER: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct StateFile {
    /// `None` if the tunnel keeps no state.
    privileged: Option<Arc<dyn Privileged>>,
    /// What the file says.
    clock: Option<ClockMark>,
    last_seen: HashMap<Fingerprint, SystemTime>,
    own_keys: HashMap<Fingerprint, Fingerprint>,
    throttle: Throttle,
    /// A slow disk must not hold up the event loop. A write that is still under way is waited for,
    /// lest it follow a later one.
    writer: Option<Joined>,
}

impl StateFile {
    /// Also returns a control plane that knows what the last run learnt of its peers.
    pub fn load(options: &Options, device: &Device) -> (StateFile, Control) {
        let privileged = options.has_state_file.then(|| options.privileged.clone());
        let mut file = StateFile { privileged, ..StateFile::default() };
        let Some(state) = options.privileged.load_state() else {
            return (file, Control::new(options.has_socket, HashMap::new(), Default::default()));
        };
        if let Some(timestamp) = state.clock.resume_from(SystemTime::now()) {
            tracing::warn!("the clock has gone back; handshakes continue from the stored time");
            device.advance_timestamp(timestamp);
        }
        file.clock = Some(state.clock);
        file.last_seen = state.last_seen;
        file.own_keys = state.own_keys;
        (file, Control::new(options.has_socket, state.peers, state.promotions))
    }

    /// The key of ours that `peer` last used, in this run or before.
    pub fn own_key(&self, peer: Fingerprint) -> Option<Fingerprint> {
        self.own_keys.get(&peer).copied()
    }

    pub fn note_own_key(&mut self, peer: Fingerprint, own: Fingerprint) {
        if self.own_keys.insert(peer, own) != Some(own) {
            self.write_soon();
        }
    }

    pub fn rename(&mut self, former: Fingerprint, name: Fingerprint) {
        if let Some(own) = self.own_keys.remove(&former) {
            self.own_keys.insert(name, own);
        }
    }

    pub fn write_soon(&mut self) {
        self.throttle.is_wanted = self.privileged.is_some();
    }

    pub fn check_timestamp(&mut self, device: &Device) {
        let Some(last) = device.last_timestamp() else { return };
        if self.clock.is_none_or(|clock| clock.needs_renewal(last)) {
            self.write_soon();
        }
    }

    pub fn due(&self) -> Option<Duration> {
        self.throttle.due()
    }

    pub fn write_if_due(&mut self, now: Duration, control: &Control, device: &Device) {
        if !self.throttle.take(now, PAUSE) {
            return;
        }
        if self.writer.as_ref().is_some_and(|writer| !writer.is_finished()) {
            return self.write_soon();
        }
        let Some(privileged) = self.privileged.clone() else { return };
        let state = self.snapshot(control, device);
        self.clock = Some(state.clock);
        let peers = u32::try_from(state.peers.len().max(state.last_seen.len())).unwrap_or(u32::MAX);
        self.throttle.not_before += PAUSE_PER_PEER * peers;
        let writer = thread::Builder::new().name("pqwg-state".into());
        self.writer = writer.spawn(move || privileged.store_state(state)).ok().map(join_on_drop);
        self.throttle.is_wanted = self.writer.is_none();
    }

    /// Writes for the last time.
    pub fn close(mut self, control: &Control, device: &Device) {
        self.writer = None;
        if let Some(privileged) = self.privileged.take() {
            privileged.store_state(self.snapshot(control, device));
        }
    }

    fn snapshot(&mut self, control: &Control, device: &Device) -> State {
        let now = clock::now();
        // A tunnel that `wg` has yet to fill has lost no peers.
        if control.peers().next().is_some() {
            self.last_seen.retain(|&peer, _| control.peer(peer).is_some());
            let has_old_keys = !control.interface().old_private_keys.is_empty();
            self.own_keys.retain(|&peer, _| has_old_keys && control.peer(peer).is_some());
        }
        let peers = control.last_endpoints(|peer| {
            let status = device.peer(peer, now)?;
            self.last_seen.extend(status.last_heard.map(|time| (peer, time)));
            status.path
        });
        let clock = ClockMark::new(now.wall, device.last_timestamp());
        let (last_seen, own_keys) = (self.last_seen.clone(), self.own_keys.clone());
        State { clock, peers, last_seen, own_keys, promotions: control.promotions().clone() }
    }
}
