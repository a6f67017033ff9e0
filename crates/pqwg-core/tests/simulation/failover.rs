//! One seed: a client lists three hubs that share a key, while they die, come back and restart, and
//! the paths to them narrow.

use std::time::Duration;

use pqwg_core::{PeerStatus, Probing, Suite};

use crate::faults::Target;
use crate::node::{Node, inner_address};
use crate::world::{Counts, Link, World};

const CLIENT: usize = 0;
const HUBS: [usize; 3] = [1, 2, 3];
const FAULTS: usize = 12;
const STEP: Duration = Duration::from_millis(200);
const RESUMES_WITHIN: Duration = Duration::from_secs(5);
/// The longest hold-down, and a pause between trials.
const RETURNS_WITHIN: Duration = Duration::from_secs(660);
pub const EFFECTS: [&str; 6] = [
    "hub died",
    "hub came back",
    "hub restarted",
    "path narrowed",
    "packet limit changed",
    "returned",
];

struct Scenario {
    world: World,
    /// From the client, to it, or both.
    directions: [bool; 2],
    is_up: [bool; 4],
}

pub fn run(seed: u64, verbose: bool) -> Counts {
    let mut scenario = Scenario::new(World::new(seed, Duration::MAX));
    scenario.world.send([CLIENT, HUBS[0], CLIENT], 1, 0);
    scenario.talk_for(RESUMES_WITHIN);
    for _ in 0..FAULTS {
        let name = scenario.strike();
        if verbose {
            println!("{:8.3} s  {name}: {:?}", scenario.world.time.as_secs_f64(), scenario.is_up);
        }
        scenario.world.count(name);
        scenario.check_that_traffic_resumes();
        // A return to a narrower path has as long again to find its limit.
        let pause = RESUMES_WITHIN + scenario.world.dice.time(&[1_000, 40_000]);
        scenario.talk_for(pause);
    }
    scenario.check_that_the_best_hub_is_kept();
    scenario.world.run_for(Duration::from_secs(700));
    assert!(
        scenario.world.nodes.iter().all(|it| it.deadline.is_none()),
        "an idle link has a timer"
    );
    scenario.world.counts
}

impl Scenario {
    fn new(mut world: World) -> Scenario {
        let suite = world.dice.pick(&[Suite::WireGuard, Suite::L1MlKem768, Suite::L3MlKem768]);
        world.nodes = (0..4).map(|node| Node::new(([192, 0, 2, node], 51820).into())).collect();
        world.take_new_key(CLIENT, suite);
        world.take_new_key(HUBS[0], suite);
        for hub in HUBS {
            world.stands_for[hub] = HUBS[0];
            world.nodes[hub].keys = world.nodes[HUBS[0]].keys.clone();
        }
        let link = Link {
            ends: [CLIENT, HUBS[0]],
            suite,
            psk: world.any_preshared_key(),
            keepalives: [None; 2],
            both_named: false,
            enabled: true,
            probing: [Probing::On, Probing::Reciprocal],
        };
        world.links.push(link);
        for node in 0..4 {
            world.nodes[node].allowance = 1 << 20;
            world.boot(node);
        }
        world.weather.jitter = world.dice.pick(&[0, 10]);
        world.weather.duplication = world.dice.pick(&[0, 10]);
        let directions = world.dice.pick(&[[true, false], [false, true], [true, true]]);
        Scenario { world, directions, is_up: [true; 4] }
    }

    fn status(&self, node: usize) -> PeerStatus {
        let node = &self.world.nodes[node];
        node.device.peers(pqwg_core::Now::new(self.world.time, node.epoch)).remove(0)
    }

    /// The network behind the hubs routes through this one.
    fn hub_in_use(&self) -> usize {
        let endpoint = self.status(CLIENT).config.endpoint;
        HUBS.into_iter().find(|&hub| Some(self.world.nodes[hub].address) == endpoint).unwrap()
    }

    fn flows(&self) -> Vec<[usize; 2]> {
        let both = [[CLIENT, self.hub_in_use()], [self.hub_in_use(), CLIENT]];
        both.into_iter().zip(self.directions).filter(|it| it.1).map(|it| it.0).collect()
    }

    /// With packets as long as each sender allows.
    fn talk_for(&mut self, duration: Duration) {
        let end = self.world.time + duration;
        while self.world.time < end {
            for [from, to] in self.flows() {
                let destination = inner_address(self.world.stands_for[to]);
                let limit = self.world.nodes[from].device.packet_limit(destination);
                self.world.send([from, to, from], 1, limit.unwrap_or(1420) - 24);
            }
            self.world.run_for(STEP);
        }
    }

    fn strike(&mut self) -> &'static str {
        let any = self.world.dice.pick(&HUBS);
        let hub = self.world.dice.pick(&[any, self.hub_in_use()]);
        let others_up = HUBS.iter().any(|&other| other != hub && self.is_up[other]);
        let (name, is_up) = match self.world.dice.below(4) {
            _ if !self.is_up[hub] => ("hub came back", true),
            0 | 1 if others_up => ("hub died", false),
            2 => {
                self.world.boot(hub);
                return "hub restarted";
            }
            _ => {
                let [node, other] = self.world.dice.pick(&[[CLIENT, hub], [hub, CLIENT]]);
                self.world.narrow(Target { link: 0, node, other });
                return "path narrowed";
            }
        };
        self.is_up[hub] = is_up;
        let until = if is_up { Duration::ZERO } else { Duration::MAX };
        self.world.cut_until[CLIENT][hub] = until;
        self.world.cut_until[hub][CLIENT] = until;
        name
    }

    fn has_delivered_since(&self, start: Duration) -> bool {
        self.flows().into_iter().all(|flow| {
            let [from, to] = flow.map(|node| self.world.stands_for[node]);
            self.world.monitor.progress.get(&(from, to)).is_some_and(|it| it.sent_at >= start)
        })
    }

    fn check_that_traffic_resumes(&mut self) {
        let start = self.world.time;
        while !self.has_delivered_since(start) {
            assert!(self.world.time < start + RESUMES_WITHIN, "traffic did not resume in 5 s");
            self.talk_for(STEP);
        }
    }

    fn check_that_the_best_hub_is_kept(&mut self) {
        let (best, start) =
            (HUBS.into_iter().find(|&hub| self.is_up[hub]).unwrap(), self.world.time);
        while self.hub_in_use() != best {
            assert!(self.world.time < start + RETURNS_WITHIN, "the best hub was not returned to");
            self.talk_for(STEP);
            self.world.count("returned");
        }
        let moves = self.world.counts.get("endpoint changed").copied();
        self.talk_for(Duration::from_secs(150));
        assert_eq!(self.world.counts.get("endpoint changed").copied(), moves, "the endpoint flaps");
        for [from, to] in self.flows() {
            let expected = self.world.limits[from][to].min(1452) + 28;
            assert_eq!(self.status(from).path_mtu, Some(expected), "the path's MTU was not found");
        }
    }
}
