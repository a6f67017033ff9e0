//! One simulated host: a device, its clocks, its configuration, and the memory that it holds.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use allocation_counter::{measure, opt_out};
use pqwg_core::{Device, Event, Fingerprint, Now, Output, PresharedKey, Suite};

/// What a node's running configuration says of one peer.
#[derive(Clone)]
pub struct Known {
    pub node: usize,
    pub suite: Suite,
    /// Whether it may go on to a stronger suite.
    pub may_move: bool,
    /// The numbers of our key and of the peer's.
    pub keys: [usize; 2],
    pub psk: Option<PresharedKey>,
    /// Whether the peer has a name, by which its address can be looked up.
    pub has_name: bool,
    /// Since when both keys have been configured.
    pub since: Duration,
}

/// What one call asked for.
#[derive(Default)]
pub struct Effects {
    pub datagrams: Vec<(SocketAddr, Option<Fingerprint>, Vec<u8>)>,
    pub events: Vec<Event>,
    pub wants_handshake: bool,
    pub deadline: Option<Duration>,
}

/// What is allocated from Rust's heap.
#[derive(Clone, Copy, Default)]
pub struct Heap {
    pub bytes: i64,
    pub blocks: i64,
}

pub struct Node {
    pub device: Device,
    pub address: SocketAddr,
    /// The wall clock's reading at time zero.
    pub epoch: SystemTime,
    /// The numbers of the keys that its next reload will set.
    pub keys: BTreeMap<Suite, usize>,
    pub peers: BTreeMap<Fingerprint, Known>,
    pub deadline: Option<Duration>,
    pub asleep_until: Duration,
    pub heap: Heap,
    /// The bytes that the faults so far entitle it to hold.
    pub allowance: i64,
}

impl Node {
    pub fn new(address: SocketAddr) -> Node {
        Node {
            device: Device::new([0; 32]),
            address,
            epoch: SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000),
            keys: BTreeMap::new(),
            peers: BTreeMap::new(),
            deadline: None,
            asleep_until: Duration::ZERO,
            heap: Heap::default(),
            allowance: 0,
        }
    }

    /// Loses all but the last timestamp, which the daemon keeps in its state file.
    pub fn boot(&mut self, seed: [u8; 32]) {
        let last_timestamp = self.device.last_timestamp();
        self.device = Device::new(seed);
        last_timestamp.into_iter().for_each(|floor| self.device.advance_timestamp(floor));
        (self.peers, self.deadline, self.heap) = Default::default();
    }

    /// Calls the device, and books what it allocates and frees meanwhile.
    pub fn call(
        &mut self,
        time: Duration,
        call: impl FnOnce(&Device, Now, &mut Output),
    ) -> Effects {
        let mut effects = Effects::default();
        let change = measure(|| {
            let mut out = Output::new();
            call(&self.device, Now::new(time, self.epoch + time), &mut out);
            opt_out(|| {
                for transmit in out.transmits() {
                    let sent = |bytes: &[u8]| (transmit.path.remote, transmit.peer, bytes.to_vec());
                    effects.datagrams.extend(transmit.datagrams().map(sent));
                }
                effects.events.extend(out.events());
            });
            (effects.wants_handshake, effects.deadline) = (out.wants_handshake(), out.deadline());
        });
        self.heap.bytes += change.bytes_current;
        self.heap.blocks += change.count_current;
        effects
    }
}

pub fn inner_address(node: usize) -> IpAddr {
    pqwg_tests::protocol::fixtures::inner_address(node).into()
}
