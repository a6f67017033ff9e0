//! Trying other endpoints while the link goes on.
//!
//! A handshake does not show that an endpoint is good: a firewall may pass nothing else, and the
//! peer may prefer the path in use. So the trial's session is only a *candidate*, until a probe on
//! it is echoed. In a post-quantum suite that probe is also what confirms the session.

use std::sync::Arc;
use std::time::Duration;

use super::locked::LockedPeer;
use crate::Path;
use crate::limits::{REKEY_AFTER_TIME, REKEY_TIMEOUT};
use crate::peer::Next;
use crate::session::Session;

impl LockedPeer<'_> {
    /// Calls each endpoint that is preferred to the one in use.
    pub fn try_preferred(&mut self) {
        self.start_trial(self.preferred_paths());
    }

    /// Calls all but the one in use, from which only a handshake has come.
    pub fn try_others(&mut self) {
        let others = self.state.endpoints.paths().filter(|&path| !self.is_in_use(path));
        self.start_trial(others.collect());
    }

    fn start_trial(&mut self, paths: Vec<Path>) {
        let pairing = self.state.sessions.last().map(|last| last.pairing);
        if self.state.retries.next != Next::Never || pairing.is_none() || paths.is_empty() {
            return;
        }
        // A peer that prefers the path in use declines the call only if it has just heard us there.
        if self.state.watch.as_ref().is_some_and(|watch| watch.round_trip.is_some()) {
            self.send_probes(&[]);
        }
        let retries = &mut self.state.retries;
        if retries.next == Next::Never {
            retries.is_trial = true;
            retries.turn = (pairing, Duration::ZERO);
            retries.untried = paths.into();
            retries.candidates.clear();
            retries.ends = Some(self.now + REKEY_TIMEOUT);
            self.queue_try();
        }
    }

    /// Whether a session that our handshake has just made is only a candidate. Between hubs that
    /// answer no probes, the handshake has to do.
    pub fn needs_echo(&self) -> bool {
        let watch = self.state.watch.as_ref().filter(|_| self.state.retries.is_trial);
        let is_judged = watch.is_some_and(|it| it.round_trip.is_some() || it.is_mute());
        is_judged && !self.state.sessions.is_empty()
    }

    pub fn add_candidate(&mut self, session: Arc<Session>, path: Path) {
        session.leave();
        self.state.retries.candidates.push(session.local_sid);
        self.add_session(session.clone(), 1);
        self.send_probe_on(session, path);
    }

    /// An echo has come on `session`, by `path`. Moves there if that was awaited, and says so.
    pub fn adopt_candidate(&mut self, session: &Session, path: Path) -> bool {
        let state = &*self.state;
        let is_better = self.preferred_paths().iter().any(|it| it.has_endpoint_of(path));
        let is_wanted = is_better || state.watch.as_ref().is_some_and(|it| it.is_mute());
        let is_candidate =
            state.retries.is_trial && state.retries.candidates.contains(&session.local_sid);
        let at = state.sessions.iter().position(|it| it.local_sid == session.local_sid);
        let suite = state.pairings.iter().find(|it| it.id == session.pairing).map(|it| it.suite());
        let Some((at, suite)) = at.zip(suite).filter(|_| is_candidate && is_wanted) else {
            return false;
        };
        let session = self.state.sessions.remove(at);
        session.come_back();
        self.end_retries();
        self.heard_handshake(path, 0, true);
        self.install(session, suite, Some(REKEY_AFTER_TIME));
        true
    }
}
