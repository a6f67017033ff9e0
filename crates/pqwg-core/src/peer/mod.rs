//! What a device knows of one peer.

mod held;
mod pairing;
mod retries;
mod timers;
mod unconfirmed;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrayvec::ArrayVec;

pub use self::held::{Held, HeldBudget};
pub use self::pairing::{Pairing, PairingId};
pub use self::retries::{Attempt, Next, Reply, Retries};
pub use self::timers::{InitConfResends, Timers};
pub use self::unconfirmed::UnconfirmedCalls;
use crate::control::Channel;
use crate::control::enrolment::Enrolment;
use crate::keyring::Keyring;
use crate::limits::COOKIE_LIFETIME;
use crate::locks::Mutex;
use crate::path::{Endpoints, Watch};
use crate::peer_keys::PairName;
use crate::session::Session;
use crate::time::{Moment, Timestamp, earliest};
use crate::wire::Cookie;
use crate::{
    Failure, Fingerprint, Invitation, Path, PeerKeys, Prefix, PresharedKey, Probing, Protocol,
};

pub struct Peer {
    /// Numbers peers in the order in which they were added.
    pub serial: u64,
    /// Never held during public-key work, nor while a batch is encrypted.
    pub state: Mutex<PeerState>,
}

#[derive(Default)]
pub struct PeerState {
    /// The fingerprint of `keys`, at hand for the packet path.
    pub name: [u8; 32],
    /// As configured. `None` once the peer is removed.
    pub keys: Option<PeerKeys>,
    pub preshared_key: Option<PresharedKey>,
    /// May still list a prefix that another peer has taken since: the routes have the last word.
    pub allowed_ips: Vec<Prefix>,
    pub persistent_keepalive: Option<Duration>,
    pub disabled: bool,
    pub has_fixed_endpoint: bool,
    pub endpoints: Endpoints,
    pub probing: Probing,
    pub enrolment: Option<Arc<Enrolment>>,
    /// It is disabled, or has yet to get its key, so no handshake with it can go ahead.
    pub is_closed: bool,

    pub keyring: Arc<Keyring>,
    /// The pair of the last confirmed session, if that was not the current pair of `keys`.
    pub confirmed: Option<Box<PairName>>,
    /// Those with which we answer and dial, the newest first.
    pub pairings: Vec<Pairing>,
    pub pairings_made: PairingId,
    /// Those that the last promotion ended.
    pub promoted_away: Box<[PairingId]>,
    /// Where its key's timestamps stood when the last pairing went. Its successors start there.
    pub last_timestamp: Timestamp,
    /// Advances when its secrets change, which voids work begun before.
    pub epoch: u64,
    /// `None` until a control message comes or goes.
    pub channel: Option<Box<Channel>>,

    pub path: Option<Path>,
    /// `None` until we probe it.
    pub watch: Option<Box<Watch>>,
    /// Counts the probes that we answered.
    pub probe_bucket: Moment,
    pub cookie: Option<(Cookie, Moment)>,
    pub retries: Retries,
    /// Counts the handshakes that it started and confirmed.
    pub handshake_bucket: Moment,
    /// In order of confirmation. We send on the last.
    pub sessions: ArrayVec<Arc<Session>, 3>,
    /// The age of the last session at which sending on it starts a handshake.
    pub rekey_after: Option<Duration>,
    pub held: Held,
    pub timers: Timers,
    /// The time under which the schedule lists this peer.
    pub scheduled: Option<Moment>,

    // The rest is only shown.
    pub last_handshake: Option<SystemTime>,
    pub last_heard: Option<SystemTime>,
    pub failure: Option<Failure>,
    /// A handshake of ours timed out after a long silence, which still lasts.
    pub is_silent: bool,
    pub unconfirmed: Option<Box<UnconfirmedCalls>>,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}

impl PeerState {
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::from_bytes(self.name)
    }

    /// The configured keys, with any promotion that the caller has yet to store.
    pub fn keys_in_force(&self) -> Option<PeerKeys> {
        let (keys, Keyring { public, policy, .. }) = (self.keys.as_ref()?, &*self.keyring);
        let promoted =
            self.confirmed.as_ref().map(|pair| keys.after(**pair, public, policy.key_updates));
        Some(promoted.unwrap_or_else(|| keys.clone()))
    }

    pub fn pairing(&mut self, id: PairingId) -> Option<&mut Pairing> {
        self.pairings.iter_mut().find(|pairing| pairing.id == id)
    }

    pub fn pairing_ids(&self) -> Vec<PairingId> {
        self.pairings.iter().map(|pairing| pairing.id).collect()
    }

    pub fn invitation(&self) -> Option<&Invitation> {
        let Enrolment::Invited(invitation) = self.enrolment.as_deref()? else { return None };
        Some(invitation)
    }

    /// The key of an invited peer's guest.
    pub fn guest_key(&self) -> Option<Fingerprint> {
        Some(self.invitation()?.token.guest_key().fingerprint())
    }

    /// Whether it only stands for the holder of a token.
    pub fn is_guest(&self) -> bool {
        matches!(self.enrolment.as_deref(), Some(Enrolment::Guest(_)))
    }

    pub fn deadline(&self) -> Option<Moment> {
        let watch = self.watch.as_ref().and_then(|watch| watch.deadline(&self.endpoints));
        earliest([self.timers.deadline(), self.retries.deadline(), watch])
    }

    pub fn is_connected(&self, now: Moment) -> bool {
        self.sessions.last().is_some_and(|session| session.is_alive(now))
    }

    pub fn fresh_cookie(&self, now: Moment) -> Option<Cookie> {
        self.cookie
            .filter(|&(_, received)| now < received + COOKIE_LIFETIME)
            .map(|(cookie, _)| cookie)
    }

    /// A connection can't change its address.
    pub fn forget_local_address(&mut self) {
        if let Some(path) = self.path.as_mut().filter(|path| path.protocol == Protocol::Udp) {
            *path = Path::new(path.remote);
        }
    }
}
