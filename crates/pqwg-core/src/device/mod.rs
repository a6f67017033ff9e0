//! One interface: its keys, its peers, and the behaviour of protocol section 6.
//!
//! | File | Job |
//! |---|---|
//! | `seal`, `open` | the packet path, out and in |
//! | `initiate`, `respond` | the two roles of the handshake |
//! | `work` | the public-key work that they queue |
//! | `inputs` | its long-term keys, and the values that are made ahead of time |
//! | `locked` | what both roles do to a peer |
//! | `pairings` | which of our keys go with which of a peer's |
//! | `endpoints`, `probes` | which endpoint is in use, and how its path is watched |
//! | `control`, `key_updates` | control messages, and what they ask of the caller |
//! | `drops` | the events that tell of drops |
//! | `timeout`, `configure`, `status` | the rest of the interface |
//!
//! Locks are taken in this order: `tables`, one peer's state, then any one of the rest, with
//! a generator last of all. None is held during public-key work: a handshake takes a snapshot,
//! computes, and commits only if the peer's epoch has not moved and its pairing is still there.

#[cfg(feature = "boringtun")]
pub mod boringtun;
mod configure;
mod control;
mod drops;
mod endpoints;
#[cfg(any(fuzzing, test))]
pub mod fuzzing;
mod initiate;
mod inputs;
mod key_updates;
mod locked;
mod open;
mod pairings;
mod probes;
mod respond;
mod seal;
mod status;
#[cfg(test)]
mod tests;
mod timeout;
mod trials;
mod work;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use zeroize::{Zeroize, Zeroizing};

pub use self::key_updates::KeyUpdate;
pub use self::seal::Sealer;
pub(crate) use self::seal::Staged;
pub use self::status::{Call, PeerStatus};
use self::work::Work;
use crate::Fingerprint;
use crate::admission::Admission;
use crate::counters::AtomicCounters;
use crate::crypto::{Secret, random::Random, with_stack_wiped};
use crate::keyring::Keyring;
use crate::locks::{Mutex, RwLock};
use crate::peer::{HeldBudget, Peer};
use crate::routes::Routes;
use crate::sampler::Sampler;
use crate::schedule::Schedule;
use crate::session_index::SessionIndex;
use crate::time::Stamper;
use crate::wire::Sid;

const DEFAULT_MTU: usize = 1420;

/// A WireGuard interface without its I/O: many peers, in any mix of suites.
///
/// Every call takes the time, and appends what should happen next to an [`Output`](crate::Output).
/// All calls take `&self`, and any number of threads may make them at once. The caller's loop is:
///
/// | When | Call |
/// |---|---|
/// | IP packets are to be sent | [`seal`](Self::seal) |
/// | datagrams have arrived | [`open`](Self::open) |
/// | the output [wants a handshake](crate::Output::wants_handshake) | [`run_handshake`](Self::run_handshake), until it is false |
/// | a [deadline](crate::Output::deadline) has come | [`handle_timeout`](Self::handle_timeout) |
/// | a [key update waits](crate::Event::KeyUpdateWaiting) | [`key_updates`](Self::key_updates), and store them |
///
/// The [crate's front page](crate) has an example.
pub struct Device {
    tables: RwLock<Tables>,
    session_index: RwLock<SessionIndex>,
    admission: Mutex<Admission>,
    /// Behind BoringTun's router, the device that admits our InitHellos.
    router: Option<Arc<Device>>,
    work: Mutex<Work>,
    schedule: Mutex<Schedule>,
    stamper: Mutex<Stamper>,
    /// The peers that may have a key update, by their serial numbers.
    unsaved: Mutex<BTreeMap<u64, Arc<Peer>>>,
    /// Used only where the stack is wiped afterwards: one old state yields every key drawn since.
    random: Mutex<Random>,
    entropy: Option<fn(&mut [u8; 32])>,
    /// For the packet path, whose stack is not wiped.
    cookie_random: Mutex<Random>,
    mtu: AtomicUsize,
    /// How many peers have a packet limit.
    narrow_paths: AtomicUsize,
    held: HeldBudget,
    counters: AtomicCounters,
    /// Apart, so that strangers' datagrams cannot hide what happens inside the tunnel.
    refusals: Sampler,
    packet_drops: Sampler,
}

/// What only `apply` changes.
#[derive(Default)]
struct Tables {
    keyring: Arc<Keyring>,
    peers: HashMap<Fingerprint, Arc<Peer>>,
    /// The same peers by their next keys.
    successors: HashMap<Fingerprint, Arc<Peer>>,
    /// The holders of tokens, by their throw-away keys.
    guests: HashMap<Fingerprint, Arc<Peer>>,
    routes: Routes<Arc<Peer>>,
    peers_added: u64,
}

impl Tables {
    /// Whoever may call with `key`. A guest comes first, since an invited peer starts with its key.
    fn holder_of(&self, key: Fingerprint) -> Option<&Arc<Peer>> {
        [&self.guests, &self.peers, &self.successors].into_iter().find_map(|table| table.get(&key))
    }
}

impl Device {
    /// A device with no keys and no peers. [`apply`](Self::apply) gives it both.
    ///
    /// Unless you [give it more](Self::with_entropy), all its randomness comes from `seed`. Take that
    /// from the system's secure random source, anew for each device and after any `fork`. Wipe your
    /// copy: it yields every ephemeral key.
    pub fn new(mut seed: [u8; 32]) -> Device {
        let (cookie_random, random) = with_stack_wiped(|| {
            let mut random = Random::new(&seed);
            (Random::new(&random.draw()), random)
        });
        seed.zeroize();
        Device {
            tables: RwLock::default(),
            session_index: RwLock::default(),
            admission: Mutex::default(),
            router: None,
            work: Mutex::default(),
            schedule: Mutex::default(),
            stamper: Mutex::default(),
            unsaved: Mutex::default(),
            random: Mutex::new(random),
            entropy: None,
            cookie_random: Mutex::new(cookie_random),
            mtu: AtomicUsize::new(DEFAULT_MTU),
            narrow_paths: AtomicUsize::new(0),
            held: HeldBudget::default(),
            counters: AtomicCounters::default(),
            refusals: Sampler::default(),
            packet_drops: Sampler::default(),
        }
    }

    /// Has each handshake mix in what `fill` writes, which should be the system's secure random
    /// bytes. Then a stolen or cloned generator, as in a virtual machine's snapshot, decides no key.
    ///
    /// ```
    /// # let seed = [0; 32];
    /// # fn getrandom(_: &mut [u8]) {}
    /// let device = pqwg_core::Device::new(seed).with_entropy(|bytes| getrandom(bytes));
    /// ```
    #[must_use]
    pub fn with_entropy(mut self, fill: fn(&mut [u8; 32])) -> Device {
        self.entropy = Some(fill);
        self
    }

    /// The random inputs of one handshake. `context` names its recipient, and what it answers.
    fn coins(&self, context: &[&[u8]]) -> Random {
        let mut fresh = Secret::default();
        self.entropy.inspect(|fill| fill(&mut fresh));
        let mut random = self.random.lock();
        random.reseed(&fresh);
        random.fork(context)
    }

    fn random<const N: usize>(&self) -> Zeroizing<[u8; N]> {
        self.random.lock().draw()
    }

    fn unused_sid(&self, index: &SessionIndex) -> Sid {
        index.unused_sid(|| *self.random())
    }

    /// Where the costs of an InitHello are charged and refunded.
    fn budget(&self) -> &Mutex<Admission> {
        &self.router.as_deref().unwrap_or(self).admission
    }

    fn keyring(&self) -> Arc<Keyring> {
        self.tables.read().keyring.clone()
    }

    pub(crate) fn find_peer(&self, fingerprint: Fingerprint) -> Option<Arc<Peer>> {
        self.tables.read().peers.get(&fingerprint).cloned()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("peers", &self.tables.read().peers.len())
            .finish_non_exhaustive()
    }
}
