//! Trying other endpoints while the link goes on.
//!
//! A handshake does not show that an endpoint is good: a firewall may pass nothing else, and the
//! peer may prefer the path in use. So the trial's session is only a *candidate*, until something
//! comes on it: the echo of a probe, or the keepalive that stock WireGuard owes for one. In a
//! post-quantum suite that probe is also what confirms the session.

use std::sync::Arc;
use std::time::Duration;

use super::locked::LockedPeer;
use crate::Path;
use crate::limits::{KEEPALIVE_DUE_WITHIN, REKEY_AFTER_TIME, REKEY_TIMEOUT};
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
        if self.state.watch.as_ref().is_some_and(|watch| !watch.ignores_probes()) {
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

    /// Whether the session that our handshake has just made by `path` is only a candidate.
    ///
    /// If the endpoint in use ignores probes, a handshake must do for a better one. That may be the
    /// same host, which would send all its packets back by the way that our data takes.
    pub fn needs_proof(&self, path: Path) -> bool {
        let watch = self.state.watch.as_ref().filter(|_| self.state.retries.is_trial);
        let is_judged = watch.is_some_and(|it| it.speaks_probes() || !self.is_preferred(path));
        is_judged && !self.state.sessions.is_empty()
    }

    pub fn add_candidate(&mut self, session: Arc<Session>, path: Path) {
        session.leave();
        self.state.retries.candidates.push(session.local_sid);
        self.state.retries.ends = Some(self.now + KEEPALIVE_DUE_WITHIN);
        self.add_session(session.clone(), 1);
        self.send_probe_on(session, path);
    }

    /// Something has come on `session`, by `path`. If that is a candidate, it may now be adopted.
    pub fn hear_candidate(&mut self, session: &Session, path: Path) {
        let (state, sid) = (&*self.state, session.local_sid);
        if !state.retries.candidates.contains(&sid) {
            return;
        }
        // Then the host in use has taken these keys, and a few more trials would push its old ones out.
        let stays = self.is_in_use(path);
        let is_wanted =
            stays || self.is_preferred(path) || state.watch.as_ref().is_some_and(|it| it.is_mute());
        let at = state.sessions.iter().position(|it| it.local_sid == sid).filter(|_| is_wanted);
        let suite = state.pairings.iter().find(|it| it.id == session.pairing).map(|it| it.suite());
        let Some((at, suite)) = at.zip(suite) else { return };
        let session = self.state.sessions.remove(at);
        if stays {
            self.state.retries.candidates.retain(|&other| other != sid);
        } else {
            self.end_retries();
            self.heard_handshake(path, 0, true);
        }
        session.come_back();
        self.install(session, suite, Some(REKEY_AFTER_TIME));
    }
}
