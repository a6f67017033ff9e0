//! Which of a peer's endpoints is in use: what may move it, and where handshakes go.
//!
//! Hubs that share a key are one peer to us, but share no sessions. So where we probe a peer that
//! has configured endpoints, the endpoint must stay with the session that we send on.

use std::cmp::Ordering;
use std::time::Duration;

use super::locked::LockedPeer;
use crate::limits::{NEXT_ENDPOINT_AFTER, NEXT_PAIR_AFTER};
use crate::path::{Endpoints, Failback};
use crate::peer::PairingId;
use crate::session::Session;
use crate::time::Moment;
use crate::{Path, Probing, Protocol};

/// An endpoint that works has so many rounds of a handshake to itself. It may not carry handshakes.
const ROUNDS_ON_A_WORKING_PATH: usize = 5;

impl LockedPeer<'_> {
    pub fn set_path(&mut self, path: Path) {
        let before = self.state.path;
        let is_another = !self.is_in_use(path);
        if is_another {
            self.state.cookie = None;
        } else if path.local.is_none() {
            return;
        }
        self.state.path = Some(path);
        let round_trip = self.state.watch.as_ref().and_then(|watch| watch.round_trip);
        self.restart_pending_handshake();
        self.note_move(before, false);
        if is_another && self.chooses_endpoint() && self.state.is_connected(self.now) {
            self.check_new_address(round_trip);
        }
    }

    /// It may be another host, which has none of our sessions. If the last one answered probes, in
    /// this `round_trip`, they can tell. Meanwhile the peer's packets still correct a stale address.
    fn check_new_address(&mut self, round_trip: Option<Duration>) {
        let Some(watch) = &mut self.state.watch else { return };
        watch.round_trip = round_trip;
        if round_trip.is_none() {
            watch.liveness.lose();
            self.restart_handshake();
        } else if watch.liveness.probe_now(self.now) {
            self.send_probes(&[]);
        }
    }

    /// A link that works leaves an endpoint that was taken off the list only once another answers.
    pub fn set_endpoints(&mut self, endpoints: Endpoints) {
        if self.state.endpoints == endpoints {
            return;
        }
        self.state.endpoints = endpoints;
        let is_listed = self.state.path.is_some_and(|path| self.state.endpoints.contains(path));
        let may_stay = is_listed || self.chooses_endpoint() && self.state.is_connected(self.now);
        let first = self.state.endpoints.paths().next();
        match first.filter(|_| !may_stay) {
            Some(first) => self.set_path(first),
            None => self.restart_pending_handshake(),
        }
        self.plan_trials(|failback, now| failback.displaced(now));
    }

    fn chooses_endpoint(&self) -> bool {
        let is_probed = self.state.watch.is_some() || self.state.probing == Probing::On;
        is_probed && !self.state.endpoints.is_empty()
    }

    /// The rank of `path` beside that of the one in use. The lesser is the better.
    fn compare_rank(&self, path: Path) -> Option<Ordering> {
        let endpoints = &self.state.endpoints;
        Some(endpoints.rank(path).cmp(&endpoints.rank(self.state.path?)))
    }

    pub fn is_preferred(&self, path: Path) -> bool {
        self.compare_rank(path) == Some(Ordering::Less)
    }

    fn is_worse(&self, path: Path) -> bool {
        self.compare_rank(path) == Some(Ordering::Greater)
    }

    pub fn is_in_use(&self, path: Path) -> bool {
        self.state.path.is_some_and(|in_use| in_use.has_endpoint_of(path))
    }

    fn was_heard_lately(&self) -> bool {
        self.state.watch.as_ref().is_some_and(|it| it.liveness.was_heard_lately(self.now))
    }

    /// Whether a packet that came by `path` makes that the endpoint. A peer roams as in WireGuard,
    /// but late packets don't take us back to an endpoint that we have left.
    pub fn follows_packet(&self, path: Path, session: &Session) -> bool {
        if self.is_in_use(path) || !self.chooses_endpoint() {
            return true;
        }
        !(session.is_left() || self.state.endpoints.contains(path) && self.is_worse(path))
    }

    /// The same for a handshake that the peer began. A hub that we have left calls us when its
    /// data goes unanswered, and must not win us back from a better one that works.
    pub fn follows_call(&self, path: Path, pairing: PairingId) -> bool {
        let has_its_pair = self.state.sessions.last().is_some_and(|last| last.pairing == pairing);
        !(has_its_pair && self.is_worse(path) && self.was_heard_lately())
    }

    /// A call by `path` was not followed. If the peer has just restarted on another port, the one in
    /// use is dead, and the next handshake must try this.
    pub fn note_declined(&mut self, path: Path) {
        let is_same_host = self.state.path.is_some_and(|it| it.remote.ip() == path.remote.ip());
        let is_other_port = is_same_host && path.protocol == Protocol::Udp;
        if let Some(watch) = self.state.watch.as_mut().filter(|_| is_other_port) {
            watch.other_port = Some(path);
            watch.note_data(self.now);
        }
    }

    /// The peer probes on a `session` that we have left, by another path, and the path in use is
    /// silent. Handshakes that crossed can leave the two sides so. One calls, and the other follows.
    pub fn end_split(&mut self, session: &Session) {
        let pairing = self.state.pairings.iter().find(|it| it.id == session.pairing);
        let leads = pairing.map(|it| it.name()).is_some_and(|name| name.own < name.theirs);
        if leads && !self.was_heard_lately() {
            self.request_handshake();
        }
    }

    /// A handshake came by `path`, which becomes the endpoint.
    pub fn heard_handshake(&mut self, path: Path, bytes: usize, is_ours: bool) {
        self.watch_if(Probing::On);
        let before = self.state.path;
        let was_lost = self.state.watch.as_ref().is_some_and(|it| it.liveness.is_lost());
        if was_lost || !self.is_in_use(path) {
            self.state.sessions.iter().for_each(|session| session.leave());
        }
        self.heard_from(path, bytes);
        self.note_move(before, is_ours);
    }

    /// Follows up on a new path. `by_our_handshake` means that those before it did not answer.
    pub fn note_move(&mut self, before: Option<Path>, by_our_handshake: bool) {
        let Some((before, path)) = before.zip(self.state.path) else { return };
        let Some(watch) = self.state.watch.as_mut().filter(|_| !before.has_endpoint_of(path))
        else {
            return;
        };
        watch.note_move(self.now);
        if by_our_handshake {
            watch.mtu.skip_pause(self.now);
        }
        let endpoints = &self.state.endpoints;
        let (from, to) = (endpoints.rank(before), endpoints.rank(path));
        self.plan_trials(|failback, now| match to.cmp(&from) {
            Ordering::Less => failback.returned(now),
            Ordering::Equal => {}
            Ordering::Greater if by_our_handshake => failback.failed_over(now),
            Ordering::Greater => failback.displaced(now),
        });
    }

    /// Makes a `change` to their schedule, and has trials due exactly if there is anything to try.
    pub fn plan_trials(&mut self, change: impl FnOnce(&mut Failback, Moment)) {
        let has_preferred = !self.preferred_paths().is_empty();
        let Some(watch) = &mut self.state.watch else { return };
        change(&mut watch.failback, self.now);
        if !has_preferred {
            watch.failback.next_trial = None;
        } else if watch.failback.next_trial.is_none() {
            watch.failback.displaced(self.now);
        }
    }

    pub fn preferred_paths(&self) -> Vec<Path> {
        self.state.path.map_or_else(Vec::new, |path| self.state.endpoints.preferred_to(path))
    }

    /// Whether this `round` of a handshake goes to the endpoint in use alone, though we could choose.
    pub fn keeps_to_path(&self, round: usize) -> bool {
        let is_trusted = self.state.watch.as_ref().is_some_and(|it| it.is_trusted(self.now));
        self.chooses_endpoint() && round < ROUNDS_ON_A_WORKING_PATH && is_trusted
    }

    /// Where one pair of keys is tried in this `round` of a handshake, in order.
    pub fn paths_to_try(&self, round: usize, is_classical: bool) -> Vec<Path> {
        let state = &*self.state;
        let is_chosen = self.chooses_endpoint();
        if self.keeps_to_path(round) || !is_chosen && !self.is_quiet() {
            return Vec::from_iter(state.path);
        }
        // With no session to keep, the list starts from the top.
        let is_free = is_chosen && !state.is_connected(self.now);
        let is_fallback = |path| state.endpoints.contains(path) && state.endpoints.rank(path) > 0;
        let first = state.path.filter(|&path| !(is_free && is_fallback(path)));
        let mut paths = state.endpoints.starting_with(first);
        let other_port = state.watch.as_ref().and_then(|watch| watch.other_port);
        paths.extend(other_port.filter(|&path| !state.endpoints.contains(path)));
        // In `wireguard` only the last InitHello stays answerable, so each gets to be the last.
        if (is_classical || !is_chosen) && !paths.is_empty() {
            let places = round % paths.len();
            paths.rotate_left(places);
        }
        if !is_chosen {
            paths.truncate(1);
        }
        paths
    }

    /// How long an endpoint has to answer, before the next is called too.
    pub fn head_start(&self, is_classical: bool) -> Duration {
        if is_classical {
            return NEXT_PAIR_AFTER;
        }
        let round_trip = self.state.watch.as_ref().and_then(|watch| watch.round_trip);
        (round_trip.unwrap_or_default() * 3 / 2).clamp(NEXT_ENDPOINT_AFTER, NEXT_PAIR_AFTER)
    }
}
