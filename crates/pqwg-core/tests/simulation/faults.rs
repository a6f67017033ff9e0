//! What goes wrong. Each fault strikes at one end of a link.

use std::time::Duration;

use pqwg_core::{PresharedKey, Probing, Suite};

use crate::wire::{Datagram, Weather};
use crate::world::{Task, World};
use pqwg_tests::protocol::fixtures::{KEYS_PER_SUITE, key};
use pqwg_tests::protocol::insider;

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub link: usize,
    pub node: usize,
    pub other: usize,
}

type Fault = fn(&mut World, Target);

/// Each with its weight.
pub const FAULTS: [(&str, usize, Fault); 15] = [
    ("weather", 12, World::change_weather),
    ("partition", 6, World::partition),
    ("narrowing", 3, World::narrow),
    ("restart", 5, World::restart),
    ("clock step", 5, World::step_clock),
    ("suspend", 4, World::suspend),
    ("roaming", 6, World::roam),
    ("crossing", 8, World::cross),
    ("reload", 3, World::change_keepalive),
    ("new preshared key", 3, World::change_preshared_key),
    ("new private key", 3, World::change_private_key),
    ("peer removed", 3, World::remove_peer),
    ("forged source", 4, World::forge_source),
    ("bulk to a dead peer", 1, World::send_bulk),
    ("flood", 1, World::flood),
];

impl World {
    fn change_weather(&mut self, _: Target) {
        self.weather = Weather {
            loss: self.dice.pick(&[0, 0, 5, 30]),
            duplication: self.dice.pick(&[0, 5, 30]),
            jitter: self.dice.pick(&[0, 0, 50, 800, 5_995]),
            mischief: self.dice.pick(&[0, 3, 15]),
            dagger_failure: self.dice.pick(&[0, 40]),
        };
    }

    fn until(&mut self, limits: &[usize]) -> Duration {
        self.heals_at.min(self.time + self.dice.time(limits))
    }

    /// One way or both.
    fn partition(&mut self, Target { node, other, .. }: Target) {
        let until = self.until(&[20_000, 250_000]);
        self.cut_until[node][other] = until;
        if self.dice.percent(60) {
            self.cut_until[other][node] = until;
        }
    }

    /// Every handshake still fits.
    pub fn narrow(&mut self, Target { node, other, .. }: Target) {
        self.limits[node][other] = 1232 + self.dice.below(300);
    }

    pub fn any_probing(&mut self) -> Probing {
        self.dice.pick(&[Probing::Off, Probing::Reciprocal, Probing::On])
    }

    pub fn boot(&mut self, node: usize) {
        self.count_drops(node);
        self.nodes[node].boot(std::array::from_fn(|_| self.dice.byte()));
        self.reload(node);
    }

    fn restart(&mut self, Target { node, .. }: Target) {
        self.boot(node);
    }

    fn step_clock(&mut self, Target { node, .. }: Target) {
        let (step, epoch) = (self.dice.time(&[2_000, 86_400_000]), self.nodes[node].epoch);
        self.nodes[node].epoch = if self.dice.percent(60) { epoch - step } else { epoch + step };
    }

    fn suspend(&mut self, Target { node, .. }: Target) {
        self.nodes[node].asleep_until = self.until(&[10_000, 300_000]);
    }

    /// To a new port, or a new address of either family.
    fn roam(&mut self, Target { node, .. }: Target) {
        let port = 1024 + self.dice.below(60_000) as u16;
        let (old, number) = (self.nodes[node].address.ip(), self.dice.byte());
        let v4 = [198, 18, node as u8, number].into();
        let v6 = [0x2001, 0xdb8, node as u16, number.into(), 0, 0, 0, 1].into();
        self.nodes[node].address = (self.dice.pick(&[old, v4, v6]), port).into();
    }

    fn connect(&mut self, node: usize, other: usize) {
        let peer = self.nodes[node].peers.iter().find(|(_, peer)| peer.node == other);
        if let Some((&peer, _)) = peer {
            self.act(node, |device, now, out| device.connect(peer, now, out));
        }
    }

    fn cross(&mut self, Target { node, other, .. }: Target) {
        self.connect(node, other);
        self.connect(other, node);
    }

    /// Operators never reach all hosts at the same moment.
    fn reload_soon(&mut self, nodes: impl IntoIterator<Item = usize>) {
        for node in nodes {
            let delay = self.until(&[100, 20_000]) - self.time;
            self.after(delay, node, Task::Reload);
        }
    }

    pub fn any_keepalive(&mut self) -> Option<Duration> {
        self.dice.pick(&[None, None, None, Some(Duration::from_secs(25))])
    }

    fn change_keepalive(&mut self, Target { link, node, other }: Target) {
        self.links[link].keepalives = [self.any_keepalive(), self.any_keepalive()];
        self.reload_soon([node, other]);
    }

    /// The keys are static, so that no device is booked for freeing one.
    pub fn any_preshared_key(&mut self) -> Option<PresharedKey> {
        static KEYS: std::sync::LazyLock<[PresharedKey; 3]> =
            std::sync::LazyLock::new(|| [1, 2, 3].map(|byte| PresharedKey::from_bytes([byte; 32])));
        KEYS.get(self.dice.below(5)).cloned()
    }

    fn change_preshared_key(&mut self, Target { link, node, other }: Target) {
        self.links[link].psk = self.any_preshared_key();
        self.reload_soon([node, other]);
    }

    /// Gives a node a key that nobody has had. Classic McEliece keys are slow, so there are few.
    pub fn take_new_key(&mut self, node: usize, suite: Suite) {
        let numbers = self.nodes.iter().filter_map(|node| node.keys.get(&suite));
        let next = numbers.max().map_or(0, |highest| highest + 1);
        if next < if suite.uses_mceliece() { 3 } else { KEYS_PER_SUITE } {
            // Made here, so that no device is booked for it.
            key(suite, next).public_key();
            self.nodes[node].keys.insert(suite, next);
        }
    }

    fn change_private_key(&mut self, Target { link, node, .. }: Target) {
        self.take_new_key(node, self.links[link].suite);
        self.reload_soon(0..self.nodes.len());
    }

    /// Or puts it back.
    fn remove_peer(&mut self, Target { link, node, other }: Target) {
        self.links[link].enabled ^= true;
        self.reload_soon([node, other]);
    }

    fn forge_source(&mut self, Target { node, other, .. }: Target) {
        let victim = (node + 1 + self.dice.below(self.nodes.len() - 1)) % self.nodes.len();
        self.send([node, other, victim], 2, 10);
    }

    /// Three times what one peer may hold, just after a restart has taken the session away.
    fn send_bulk(&mut self, Target { node, other, .. }: Target) {
        self.boot(node);
        self.nodes[node].allowance += 512 << 10;
        self.send([node, other, node], 170, 9_000);
    }

    /// First halves of InitHellos from forged sources, while a peer starts a handshake.
    fn flood(&mut self, Target { link, node, other }: Target) {
        let suite = self.links[link].suite;
        let sizes = suite.init_hello_sizes();
        if sizes.len() == 1 {
            return;
        }
        let mut bytes = vec![0; sizes[0]];
        bytes[..2].copy_from_slice(&[5, pqwg_tests::protocol::fixtures::index_of(suite) as u8 - 1]);
        let public = key(suite, self.nodes[node].keys[&suite]).public_key();
        insider::fix_mac1(&mut bytes, &insider::public_mac1_key(&public));
        let forged = |port| Datagram {
            from: ([203, 0, 113, 1], port).into(),
            bytes: bytes.clone(),
            is_damaged: false,
        };
        self.nodes[node].allowance += 512 * (sizes.iter().sum::<usize>() as i64 + 400);
        self.after(Duration::ZERO, node, Task::Receive((1..=520).map(forged).collect()));
        self.connect(other, node);
    }
}
