//! The event loop. It treats each device as a real driver would, and calls it only when asked to.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::time::Duration;

use pqwg_core::{Change, Device, DropCause, Event, Failure, Now, Output, Path};
use pqwg_core::{PeerConfig, PresharedKey, Probing, Suite};

use crate::monitor::Monitor;
use crate::node::{Known, Node, inner_address};
use crate::wire::{Datagram, Weather};
use pqwg_tests::protocol::dice::Dice;
use pqwg_tests::protocol::fixtures::{Header, Sid, key};
use pqwg_tests::protocol::stored::Stored;

/// How often each thing happened.
pub type Counts = BTreeMap<&'static str, u64>;

pub const MAX_NODES: usize = 7;

/// Two nodes that should be peers, as their operator now wants it. Each follows at its next reload.
pub struct Link {
    /// The first knows the second's name.
    pub ends: [usize; 2],
    pub suite: Suite,
    pub psk: Option<PresharedKey>,
    pub keepalives: [Option<Duration>; 2],
    /// Whether the second knows the first's name too.
    pub both_named: bool,
    pub enabled: bool,
    pub probing: [Probing; 2],
}

pub enum Task {
    Receive(Vec<Datagram>),
    /// Sends to this node, now and then, until the network heals.
    Chat(usize),
    Work,
    Timeout,
    Reload,
    SaveKeys,
}

pub struct World {
    pub dice: Dice,
    pub time: Duration,
    pub heals_at: Duration,
    pub nodes: Vec<Node>,
    pub links: Vec<Link>,
    /// Each node's disk, where keys are updated. Otherwise `links` is the configuration.
    pub stored: Vec<Stored>,
    /// In percent.
    pub failed_writes: usize,
    pub weather: Weather,
    /// By sender and receiver.
    pub cut_until: [[Duration; MAX_NODES]; MAX_NODES],
    /// The longest datagram that gets through, likewise.
    pub limits: [[usize; MAX_NODES]; MAX_NODES],
    /// The node whose keys, peers and inner address each has. Hubs may share them.
    pub stands_for: [usize; MAX_NODES],
    /// The InitHellos of the Dagger suites, and their recipients.
    pub dagger_init_hellos: HashMap<Sid, (Known, Vec<u8>)>,
    pub monitor: Monitor,
    pub counts: Counts,
    tasks: BTreeMap<(Duration, u64), (usize, Task)>,
    tasks_made: u64,
}

impl World {
    pub fn new(seed: u64, heals_at: Duration) -> World {
        World {
            dice: Dice(seed),
            time: Duration::ZERO,
            heals_at,
            nodes: Vec::new(),
            links: Vec::new(),
            stored: Vec::new(),
            failed_writes: 0,
            weather: Weather::default(),
            cut_until: Default::default(),
            limits: [[usize::MAX; MAX_NODES]; MAX_NODES],
            stands_for: std::array::from_fn(|node| node),
            dagger_init_hellos: HashMap::new(),
            monitor: Monitor::default(),
            counts: Counts::new(),
            tasks: BTreeMap::new(),
            tasks_made: 0,
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    /// Adds a device's counters to the counts, before it goes.
    pub fn count_drops(&mut self, node: usize) {
        let counters = self.nodes[node].device.counters();
        for &cause in DropCause::ALL.iter().filter(|&&cause| counters.drops(cause) > 0) {
            *self.counts.entry(cause.name()).or_default() += counters.drops(cause);
        }
    }

    pub fn after(&mut self, delay: Duration, node: usize, task: Task) {
        self.tasks_made += 1;
        self.tasks.insert((self.time + delay, self.tasks_made), (node, task));
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.time + duration;
        while let Some(first) = self.tasks.first_entry().filter(|first| first.key().0 <= end) {
            let ((at, _), (node, task)) = first.remove_entry();
            self.time = at;
            match self.nodes[node].asleep_until.checked_sub(at).filter(|left| !left.is_zero()) {
                // On waking, packets may come before the timers that should have run.
                Some(left) => {
                    let delay = left + self.dice.time(&[2]);
                    // Minutes of InitHellos then come at once, and each part may open a slot.
                    if let Task::Receive(batch) = &task {
                        let parts = batch.iter().filter(|datagram| datagram.bytes[0] == 5);
                        self.nodes[node].allowance += parts.count() as i64 * (4 << 10);
                    }
                    self.after(delay, node, task);
                }
                None => self.perform(node, task),
            }
        }
        self.time = end;
    }

    fn perform(&mut self, node: usize, task: Task) {
        match task {
            Task::Receive(batch) => self.receive(node, batch),
            Task::Chat(to) if self.time < self.heals_at => {
                let (count, len) = (self.dice.pick(&[1, 1, 2, 5]), self.dice.pick(&[0, 100, 1396]));
                self.send([node, to, node], count, len);
                let pause = self.dice.time(&[300, 3_000, 30_000, 30_000, 250_000]);
                self.after(pause, node, Task::Chat(to));
            }
            Task::Work => {
                let is_idle = self.dice.percent(20);
                self.act(node, |device, now, out| {
                    while device.run_handshake(now, out) || is_idle && device.prepare() {}
                });
            }
            Task::Timeout if self.nodes[node].deadline.is_some_and(|at| at <= self.time) => {
                let mut next = None;
                self.nodes[node].deadline = None;
                self.act(node, |device, now, out| next = device.handle_timeout(now, out));
                assert!(next.is_none_or(|next| next > self.time), "a timer would spin");
                self.wake_by(node, next);
            }
            Task::Reload => self.reload(node),
            Task::SaveKeys => self.save_keys(node),
            Task::Chat(_) | Task::Timeout => {}
        }
    }

    /// Sends packets from one node to another, with the source address of a third.
    pub fn send(&mut self, nodes: [usize; 3], count: usize, len: usize) {
        let named = nodes.map(|node| self.stands_for[node]);
        let packets: Vec<_> =
            (0..count).map(|_| self.monitor.packet(named, len, self.time)).collect();
        self.act(nodes[0], |device, now, out| {
            device.seal(packets.iter().map(Vec::as_slice), now, out)
        });
    }

    /// Takes with it whatever else has just come, so that batches are opened too.
    fn receive(&mut self, node: usize, mut batch: Vec<Datagram>) {
        while let Some(first) = self.tasks.first_entry()
            && first.key().0 == self.time
            && matches!(first.get(), (to, Task::Receive(_)) if *to == node)
            && let (_, Task::Receive(more)) = first.remove()
        {
            batch.extend(more);
        }
        for datagram in batch.iter().filter(|datagram| !datagram.is_damaged) {
            self.monitor.arriving(node, &datagram.bytes, self.time);
        }
        let mut delivered = Vec::with_capacity(batch.len());
        self.act(node, |device, now, out| {
            let arrivals = batch.iter_mut().map(|one| (Path::new(one.from), &mut one.bytes[..]));
            device.open(arrivals, now, out, |peer, packet| {
                delivered.push((peer, packet.as_ptr_range()))
            });
        });

        for (peer, place) in delivered {
            let within = |one: &&Datagram| one.bytes.as_ptr_range().contains(&place.start);
            let datagram = &batch.iter().find(within).expect("packets are opened in place").bytes;
            let Some(Header::Transport { receiver, .. }) = Header::read(datagram) else {
                panic!("a packet came out of a handshake message");
            };
            let packet = &datagram[16..][..place.end.addr() - place.start.addr()];
            let peer = self.nodes[node].peers.get(&peer).cloned();
            if !self.monitor.delivered(
                [node, self.stands_for[node]],
                peer.as_ref(),
                receiver,
                packet,
                self.time,
            ) {
                self.count("delivered out of order");
            }
            peer.into_iter().for_each(|peer| self.count(peer.suite.name()));
        }
    }

    /// Calls a device, then does what its output asks.
    pub fn act(&mut self, node: usize, call: impl FnOnce(&Device, Now, &mut Output)) {
        let effects = self.nodes[node].call(self.time, call);
        let Node { heap, allowance, .. } = self.nodes[node];
        assert!(heap.bytes <= allowance, "memory grew to {} bytes, past {allowance}", heap.bytes);

        for (to, peer, bytes) in effects.datagrams {
            let peer = peer.and_then(|peer| self.nodes[node].peers.get(&peer).cloned());
            self.monitor.sent(node, peer.as_ref(), &bytes, self.time);
            self.carry(node, to, peer.as_ref(), bytes);
        }
        if effects.wants_handshake {
            // Other things happen between queueing public-key work and doing it.
            let delay = self.dice.time(&[0, 1, 200]);
            self.after(delay, node, Task::Work);
        }
        self.wake_by(node, effects.deadline);
        effects.events.into_iter().for_each(|event| self.react(node, event));
    }

    fn wake_by(&mut self, node: usize, deadline: Option<Duration>) {
        let earlier = |at: &Duration| self.nodes[node].deadline.is_none_or(|old| *at < old);
        if let Some(at) = deadline.filter(earlier) {
            self.nodes[node].deadline = Some(at);
            self.after(at.saturating_sub(self.time), node, Task::Timeout);
        }
    }

    fn react(&mut self, node: usize, event: Event) {
        match event {
            Event::Connected { .. } => self.count("handshake confirmed"),
            Event::EndpointChanged { .. } => self.count("endpoint changed"),
            Event::KeyUpdateWaiting { .. } => self.save_keys_soon(node),
            Event::PacketLimitChanged { .. } => self.count("packet limit changed"),
            Event::GaveUp { .. } => self.count("gave up"),
            // The daemon looks the peer's name up again.
            Event::HandshakeFailed { peer, reason: Failure::NoReply, .. } => {
                if let Some(address) = self.look_up(&self.nodes[node].peers[&peer]) {
                    self.act(node, |device, now, out| device.set_endpoint(peer, address, now, out));
                }
            }
            _ => {}
        }
    }

    /// Hubs that share a key are listed by their addresses.
    fn look_up(&self, peer: &Known) -> Option<SocketAddr> {
        let is_alone = self.stands_for.iter().filter(|&&it| it == peer.node).count() == 1;
        (peer.has_name && is_alone).then(|| self.nodes[peer.node].address)
    }

    /// Applies the whole configuration that the node should now have.
    pub fn reload(&mut self, node: usize) {
        if !self.stored.is_empty() {
            return self.load_stored(node);
        }
        let old = std::mem::take(&mut self.nodes[node].peers);
        let keys = self.nodes[node].keys.iter().map(|(&suite, &number)| key(suite, number));
        let mut change = keys.fold(Change::new(), Change::set_private_key);
        for link in self.links.iter().filter(|link| link.enabled) {
            let Some(end) = link.ends.iter().position(|&end| end == self.stands_for[node]) else {
                continue;
            };
            let (suite, other) = (link.suite, link.ends[1 - end]);
            let keys = [node, other].map(|node| self.nodes[node].keys[&suite]);
            let public = key(suite, keys[1]).public_key();
            let before = old.get(&public.fingerprint());
            let known = Known {
                node: other,
                suite,
                may_move: false,
                keys,
                psk: link.psk.clone(),
                has_name: end == 0 || link.both_named,
                since: before.filter(|old| old.keys == keys).map_or(self.time, |old| old.since),
            };
            let mut config = PeerConfig::new(public.clone());
            config.allowed_ips.push(inner_address(other).into());
            let hubs = (0..self.nodes.len()).filter(|&hub| self.stands_for[hub] == other);
            let addresses = hubs.filter(|_| known.has_name).map(|hub| self.nodes[hub].address);
            config.endpoints = addresses.map(|address| vec![address.into()]).collect();
            config.probing = link.probing[end];
            (config.preshared_key, config.persistent_keepalive) =
                (link.psk.clone(), link.keepalives[end]);
            change = change.set_peer(config);
            self.nodes[node].peers.insert(public.fingerprint(), known);
        }
        let change = change.retain_peers(self.nodes[node].peers.keys().copied());
        // Cloned within the call, so that what the device frees was booked to it.
        self.act(node, |device, now, out| device.apply(change.clone(), now, out).unwrap());
    }
}
