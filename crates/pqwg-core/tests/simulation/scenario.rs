//! One seed: a random mesh in all nine suites lives through faults, heals, and goes idle.

use std::time::Duration;

use pqwg_core::Suite;

use crate::faults::{FAULTS, Target};
use crate::node::Node;
use crate::wire::Weather;
use crate::world::{Counts, Link, MAX_NODES, Task, World};

const TROUBLE_LASTS: Duration = Duration::from_secs(400);
/// Datagrams in flight take 6 s, silence is noticed in 15 s, and a stale address costs two tries.
const RESUMES_WITHIN: Duration = Duration::from_secs(35);
/// The last attempts end after 90 s, and the last keys are erased after 540 s.
const AT_REST_AFTER: Duration = Duration::from_secs(700);

const BYTES_PER_NODE: i64 = 48 << 10;
const BYTES_PER_PEER: i64 = 96 << 10;
/// For the peer's key and for its successor.
const BYTES_PER_MCELIECE_PEER: i64 = 2 * (530 << 10);

pub fn run(seed: u64, verbose: bool) -> Counts {
    let mut world = World::new(seed, TROUBLE_LASTS);
    world.build();
    while world.time < TROUBLE_LASTS {
        world.strike(verbose);
        let pause = world.dice.time(&[500, 40_000]).min(TROUBLE_LASTS - world.time);
        world.run_for(pause);
    }
    world.check_that_traffic_resumes();
    world.check_that_memory_returns();
    (0..world.nodes.len()).for_each(|node| world.count_drops(node));
    world.counts
}

impl World {
    fn build(&mut self) {
        let count = 5 + self.dice.below(MAX_NODES - 4);
        self.nodes =
            (0..count).map(|node| Node::new(([192, 0, 2, node as u8], 51820).into())).collect();
        let mut pairs: Vec<_> = (0..count).flat_map(|a| (0..a).map(move |b| [a, b])).collect();
        // One suite has a second link, so that a key can serve two peers.
        let again = self.dice.pick(&[Suite::WireGuard, Suite::L1MlKem768, Suite::L3MlKem768]);
        for &suite in Suite::ALL.iter().chain([&again]) {
            let ends = pairs.swap_remove(self.dice.below(pairs.len()));
            self.add_link(ends, suite);
        }
        (0..count).for_each(|node| self.nodes[node].allowance += BYTES_PER_NODE);
        (0..count).for_each(|node| self.boot(node));
    }

    fn add_link(&mut self, ends: [usize; 2], suite: Suite) {
        for (node, other) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            if !self.nodes[node].keys.contains_key(&suite) {
                self.take_new_key(node, suite);
            }
            self.nodes[node].allowance +=
                BYTES_PER_PEER + i64::from(suite.uses_mceliece()) * BYTES_PER_MCELIECE_PEER;
            if self.dice.percent(75) {
                let delay = self.dice.time(&[0, 20_000]);
                self.after(delay, node, Task::Chat(other));
            }
        }
        let link = Link {
            ends,
            suite,
            psk: self.any_preshared_key(),
            keepalives: [self.any_keepalive(), self.any_keepalive()],
            both_named: self.dice.percent(70),
            enabled: true,
            probing: [self.any_probing(), self.any_probing()],
        };
        self.links.push(link);
    }

    fn strike(&mut self, verbose: bool) {
        let weighted = FAULTS.iter().flat_map(|fault| std::iter::repeat_n(*fault, fault.1));
        let (name, _, fault) = self.dice.pick(&weighted.collect::<Vec<_>>());
        let (link, end) = (self.dice.below(self.links.len()), self.dice.below(2));
        let Link { ends, suite, .. } = self.links[link];
        let target = Target { link, node: ends[end], other: ends[1 - end] };
        if verbose {
            println!("{:8.3} s  {name}: {target:?} in {suite}", self.time.as_secs_f64());
        }
        self.count(name);
        fault(self, target);
    }

    /// Nothing is restarted or told to reconnect: the devices must find each other unaided.
    fn check_that_traffic_resumes(&mut self) {
        self.weather = Weather::default();
        self.limits = [[usize::MAX; MAX_NODES]; MAX_NODES];
        self.links.iter_mut().for_each(|link| link.enabled = true);
        (0..self.nodes.len()).for_each(|node| self.reload(node));

        // An end that has no name for the other can only be heard once the other has spoken.
        let mut flows = Vec::new();
        for &Link { ends: [a, b], both_named, .. } in &self.links {
            let choices: [&[_]; 3] = [&[(a, b)], &[(a, b), (b, a)], &[(b, a)]];
            flows.extend(self.dice.pick(&choices[..2 + usize::from(both_named)]));
        }
        let step = Duration::from_millis(2500);
        while self.time < TROUBLE_LASTS + RESUMES_WITHIN + 2 * step {
            let sent_at = self.time;
            flows.iter().for_each(|&(from, to)| self.send([from, to, from], 1, 0));
            self.run_for(step);
            for flow in flows.iter().filter(|_| sent_at >= TROUBLE_LASTS + RESUMES_WITHIN) {
                let arrived = self.monitor.progress.get(flow).is_some_and(|p| p.sent_at == sent_at);
                assert!(arrived, "traffic did not resume between nodes {flow:?}");
            }
        }
    }

    /// Tables may keep their room, but no session, handshake, packet or timer may remain.
    fn check_that_memory_returns(&mut self) {
        self.links.iter_mut().for_each(|link| link.keepalives = [None; 2]);
        (0..self.nodes.len()).for_each(|node| self.reload(node));
        self.run_for(AT_REST_AFTER);
        for node in 0..self.nodes.len() {
            assert_eq!(self.nodes[node].deadline, None, "an idle device still has a timer");
            self.act(node, |device, _, _| while device.prepare() {});
            let Node { heap, ref keys, .. } = self.nodes[node];
            // A spare ephemeral key in each suite. For each peer, what probes have found, its
            // cached KEM key if it has one, and for McEliece a spare ciphertext.
            let peers = self.links.iter().filter(|link| link.ends.contains(&node));
            let cached = peers.map(|link| match link.suite.public_key_len() {
                32 => 1,
                _ => 4 + i64::from(link.suite.uses_mceliece()),
            });
            let spares = 4 * keys.len() as i64 + cached.sum::<i64>();
            self.boot(node);
            let extra = heap.blocks - self.nodes[node].heap.blocks - spares;
            assert!(extra <= TABLES, "memory did not return: {extra} blocks are left");
        }
    }
}

/// The tables and queues of a device that allocate on first use.
const TABLES: i64 = 20;
