//! A peer's timers, except those of handshake retries. Each hook is named for the event that it records.

use std::time::Duration;

use crate::limits::{EXPIRE_AFTER, INIT_CONF_RESENDS, KEEPALIVE_TIMEOUT, UNANSWERED_TIMEOUT};
use crate::time::{Moment, earliest};
use crate::wire::Sid;

#[derive(Default)]
pub struct Timers {
    /// We owe the peer a sign of life.
    pub keepalive: Option<Moment>,
    /// The peer owes us one.
    pub unanswered: Option<Moment>,
    pub persistent_keepalive: Option<Moment>,
    /// The oldest session dies.
    pub erase_keys: Option<Moment>,
    /// The caller is told that the peer has gone idle.
    pub expiry: Option<Moment>,
    /// A control message is to be repeated.
    pub control: Option<Moment>,
    pub init_conf: Option<Box<InitConfResends>>,
}

pub struct InitConfResends {
    pub session: Sid,
    pub datagram: Vec<u8>,
    pub first_sent: Moment,
    pub resent: usize,
}

impl InitConfResends {
    pub fn deadline(&self) -> Option<Moment> {
        Some(self.first_sent + *INIT_CONF_RESENDS.get(self.resent)?)
    }
}

impl Timers {
    /// Only sending restarts the persistent keepalive: some NATs count outbound packets alone.
    pub fn anything_sent(&mut self, now: Moment, persistent_keepalive: Option<Duration>) {
        self.keepalive = None;
        self.persistent_keepalive = persistent_keepalive.map(|interval| now + interval);
    }

    pub fn data_sent(&mut self, now: Moment) {
        self.unanswered.get_or_insert(now + UNANSWERED_TIMEOUT);
    }

    pub fn anything_received(&mut self) {
        self.unanswered = None;
    }

    pub fn transport_received(&mut self, session: Sid) {
        self.init_conf.take_if(|resends| resends.session == session);
    }

    pub fn data_received(&mut self, now: Moment) {
        self.keepalive.get_or_insert(now + KEEPALIVE_TIMEOUT);
    }

    pub fn session_confirmed(&mut self, now: Moment) {
        self.expiry = Some(now + EXPIRE_AFTER);
    }

    pub fn deadline(&self) -> Option<Moment> {
        let init_conf = self.init_conf.as_ref().and_then(|resends| resends.deadline());
        earliest([
            self.keepalive,
            self.unanswered,
            self.persistent_keepalive,
            self.erase_keys,
            self.expiry,
            self.control,
            init_conf,
        ])
    }
}
