//! One ordered list of deadlines for all peers, in which an idle peer has no entry.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Output;
use crate::peer::Peer;
use crate::time::Moment;

#[derive(Default)]
pub struct Schedule {
    peers: BTreeMap<(Moment, u64), Arc<Peer>>,
    /// The time by which the caller has been asked to call `handle_timeout`.
    promised: Option<Moment>,
}

impl Schedule {
    pub fn move_peer(&mut self, peer: &Arc<Peer>, from: Option<Moment>, to: Option<Moment>) {
        if let Some(from) = from {
            self.peers.remove(&(from, peer.serial));
        }
        if let Some(to) = to {
            self.peers.insert((to, peer.serial), peer.clone());
        }
    }

    pub fn pop_due(&mut self, now: Moment) -> Option<Arc<Peer>> {
        Some(self.peers.first_entry().filter(|first| first.key().0 <= now)?.remove())
    }

    pub fn deadline(&self) -> Option<Moment> {
        Some(self.peers.first_key_value()?.0.0)
    }

    /// Tells the caller of `deadline`, unless it is to wake by then anyway.
    pub fn wake_by(&mut self, deadline: Moment, out: &mut Output) {
        if self.promised.is_none_or(|promised| deadline < promised) {
            self.promised = Some(deadline);
            out.request_timeout(deadline);
        }
    }

    /// The caller is awake, so any later deadline must be told anew.
    pub fn woke(&mut self) {
        self.promised = None;
    }

    /// Returns the time by which the caller must wake: `deadline`, unless another thread has just
    /// asked for an earlier one.
    pub fn promise(&mut self, deadline: Option<Moment>) -> Option<Moment> {
        self.promised = crate::time::earliest([self.promised, deadline, self.deadline()]);
        self.promised
    }
}
