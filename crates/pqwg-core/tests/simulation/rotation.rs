//! One seed: a mesh with key updates on rotates, upgrades and retires its keys through faults.

use std::time::Duration;

use pqwg_core::{KeyUpdate, PeerConfig, PrivateKey, Refusal, Suite};
use pqwg_tests::protocol::stored::Stored;

use crate::faults::{FAULTS, Target};
use crate::node::{Known, Node, inner_address};
use crate::wire::Weather;
use crate::world::{Counts, Link, Task, World};

const NODES: usize = 4;
const TROUBLE_LASTS: Duration = Duration::from_secs(200);
/// A refused change is tried again at the next rekey, and may take several steps.
const FINISHES_WITHIN: Duration = Duration::from_secs(400);

/// The faults that leave the configuration to the daemons.
const KEPT_FAULTS: [&str; 6] =
    ["weather", "partition", "restart", "suspend", "roaming", "crossing"];
pub const EFFECTS: [&str; 6] =
    ["rotated", "upgraded", "retired", "key update stored", "key update not stored", "restart"];

/// One seed in four has no faults, and then no packet may be lost.
pub fn run(seed: u64, verbose: bool) -> Counts {
    let has_faults = !seed.is_multiple_of(4);
    let mut world = World::new(seed, TROUBLE_LASTS);
    world.build_with_key_updates();
    world.failed_writes = if has_faults { 10 } else { 0 };
    let faults: Vec<_> =
        FAULTS.into_iter().filter(|(name, ..)| KEPT_FAULTS.contains(name)).collect();
    while world.time < TROUBLE_LASTS {
        let (link, end) = (world.dice.below(world.links.len()), world.dice.below(2));
        let ends = world.links[link].ends;
        let target = Target { link, node: ends[end], other: ends[1 - end] };
        let name = if has_faults && world.dice.percent(60) {
            let (name, _, fault) = world.dice.pick(&faults);
            fault(&mut world, target);
            name
        } else {
            world.change_keys(target.node)
        };
        if verbose {
            println!("{:8.3} s  {name}: {target:?}", world.time.as_secs_f64());
        }
        world.count(name);
        let pause = world.dice.time(&[50, 2_000, 30_000]).min(TROUBLE_LASTS - world.time);
        world.talk_for(pause, 4);
    }
    (world.weather, world.failed_writes) = (Weather::default(), 0);
    world.talk_for(FINISHES_WITHIN, 40);
    world.check_that_changes_finished();
    assert!(
        has_faults || world.monitor.undelivered() == 0,
        "a packet was lost to a change of keys"
    );
    world.counts
}

impl World {
    fn new_key(&mut self, suite: Suite) -> PrivateKey {
        PrivateKey::from_bytes(suite, std::array::from_fn(|_| self.dice.byte()))
    }

    /// A hub with three clients, two of which are peers too.
    fn build_with_key_updates(&mut self) {
        let suite = self.dice.pick(&[Suite::WireGuard, Suite::WireGuard, Suite::L1MlKem768]);
        for node in 0..NODES {
            self.nodes.push(Node::new(([192, 0, 2, node as u8], 51820).into()));
            self.nodes[node].allowance = 1 << 20;
            let keys = vec![self.new_key(suite)];
            self.stored.push(Stored { keys, ..Stored::default() });
        }
        for ends in [[1, 0], [2, 0], [3, 0], [1, 2]] {
            let psk = self.any_preshared_key();
            for [node, other] in [ends, [ends[1], ends[0]]] {
                let mut peer = PeerConfig::new(self.stored[other].keys[0].public_key());
                peer.allowed_ips.push(inner_address(other).into());
                (peer.preshared_key, peer.has_fixed_endpoint) = (psk.clone(), true);
                peer.probing = self.any_probing();
                self.stored[node].peers.push(peer);
            }
            self.links.push(Link {
                ends,
                suite,
                psk,
                keepalives: [None; 2],
                both_named: true,
                enabled: true,
                probing: Default::default(),
            });
        }
        (0..NODES).for_each(|node| self.boot(node));
    }

    /// Every link carries packets both ways, `times` times.
    fn talk_for(&mut self, duration: Duration, times: u32) {
        let end = self.time + duration;
        for _ in 0..times {
            for link in 0..self.links.len() {
                let [a, b] = self.links[link].ends;
                for [from, to] in [[a, b], [b, a]] {
                    if self.nodes[from].asleep_until <= self.time {
                        self.send([from, to, from], 1, 0);
                    }
                }
            }
            self.run_for(duration / times);
        }
        self.run_for(end - self.time);
    }

    fn change_keys(&mut self, node: usize) -> &'static str {
        let suites = [Suite::L1MlKem768, Suite::L2MlKem768, Suite::L3MlKem768, Suite::L1MlKem1024];
        let in_use = self
            .dice
            .pick(&self.stored[node].peers.iter().map(|it| it.key.suite()).collect::<Vec<_>>());
        let (name, suite) = match self.dice.below(5) {
            0 => ("upgraded", self.dice.pick(&suites)),
            _ => ("rotated", in_use),
        };
        let is_full = self.stored[node].in_suite(suite).count() == PrivateKey::MAX_PER_SUITE;
        let name = if is_full || self.dice.percent(30) {
            self.stored[node].retire();
            "retired"
        } else {
            let (key, stored) = (self.new_key(suite), &mut self.stored[node]);
            stored.keys.push(key);
            stored.upgrade = (name == "upgraded").then_some(suite).or(stored.upgrade);
            name
        };
        let change = self.stored[node].interface();
        self.act(node, |device, now, out| device.apply(change.clone(), now, out).unwrap());
        name
    }

    /// Starts a node from its disk.
    pub fn load_stored(&mut self, node: usize) {
        self.learn_names(node);
        let mut stored = self.stored[node].clone();
        for peer in &mut stored.peers {
            peer.endpoint =
                Some(self.nodes[self.nodes[node].peers[&peer.key.fingerprint()].node].address);
        }
        self.act(node, |device, now, out| device.apply(stored.whole(), now, out).unwrap());
    }

    /// Tells the monitor whose each stored key is.
    fn learn_names(&mut self, node: usize) {
        for peer in &self.stored[node].peers {
            let other =
                (0..NODES).find(|&other| peer.allowed_ips[0].contains(inner_address(other)));
            let known = Known {
                node: other.expect("a peer has a node's address"),
                suite: peer.key.suite(),
                may_move: true,
                keys: [0; 2],
                psk: None,
                has_name: true,
                since: Duration::ZERO,
            };
            self.nodes[node].peers.insert(peer.key.fingerprint(), known);
        }
    }

    pub fn save_keys(&mut self, node: usize) {
        let mut updates = Vec::new();
        self.act(node, |device, now, out| updates = device.key_updates(now, out));
        if self.dice.percent(self.failed_writes) {
            for update in updates {
                if let KeyUpdate::Proposed { peer, .. } | KeyUpdate::KeyWanted { peer, .. } = update
                {
                    self.count("key update not stored");
                    self.act(node, |device, now, out| {
                        device.refuse_key_update(peer, Refusal::NotStored, now, out)
                    });
                }
            }
            return;
        }
        updates.iter().for_each(|_| self.count("key update stored"));
        let change = self.stored[node].save(updates, || std::array::from_fn(|_| self.dice.byte()));
        self.learn_names(node);
        self.act(node, |device, now, out| device.apply(change.clone(), now, out).unwrap());
    }

    pub fn save_keys_soon(&mut self, node: usize) {
        let delay = self.dice.time(&[0, 500, 3_000]);
        self.after(delay, node, Task::SaveKeys);
    }

    fn check_that_changes_finished(&self) {
        for link in &self.links {
            for [node, other] in [link.ends, [link.ends[1], link.ends[0]]] {
                let is_other =
                    |peer: &&PeerConfig| peer.allowed_ips[0].contains(inner_address(other));
                let peer =
                    self.stored[node].peers.iter().find(is_other).expect("links have two ends");
                let suite = peer.key.suite();
                let newest =
                    self.stored[other].in_suite(suite).next_back().map(PrivateKey::public_key);
                let can_upgrade = self.stored[node]
                    .upgrade
                    .is_some_and(|to| to != suite && suite.can_move_to(to));
                assert!(
                    peer.key.load() == newest && peer.next_key.is_none() && !can_upgrade,
                    "a change of keys did not finish between nodes {node} and {other}"
                );
                let last = self.monitor.progress[&(node, other)].sent_at;
                assert!(self.time - last < FINISHES_WITHIN / 20, "traffic did not resume");
            }
        }
    }
}
