//! The limit against a simulated interface, in simulated time.

use pqwg_core::Path;

use super::*;

const DATAGRAM: usize = 1452;
const TICK: Duration = Duration::from_micros(100);
static DATA: [u8; 44 * DATAGRAM] = {
    let mut data = [0; _];
    data[0] = TRANSPORT_MESSAGE[0];
    data
};

fn message(peer: u8, length: usize) -> Message<'static> {
    Message {
        path: Path::new(([192, 0, 2, peer], 1).into()),
        peer: Some(Fingerprint::from_bytes([peer; 32])),
        data: &DATA[..length],
        ecn: Default::default(),
        segment_size: Some(DATAGRAM as u16),
        wants_timestamps: false,
    }
}

/// A queue without bound, which drains at a fixed rate.
#[derive(Default)]
struct Interface {
    /// `None` is a neighbour that never answers.
    bytes_per_second: Option<f64>,
    busy_until: Duration,
    departures: VecDeque<Timestamp>,
    /// Another program fills the queue up to this wait.
    crowded_to: Duration,
}

/// A peer that is sent bursts of four datagrams, whatever becomes of them.
#[derive(Default)]
struct Flow {
    interface: usize,
    heard_on: u32,
    bytes_per_second: f64,
    credit: f64,
    /// It saves up for this long, as video does for a frame.
    pause: Duration,
    next_burst: Duration,
    offered: f64,
    admitted: f64,
    longest_wait: Duration,
}

struct Simulation {
    backlogs: Backlogs,
    interfaces: Vec<Interface>,
    flows: Vec<Flow>,
    now: Duration,
    next_id: u32,
}

impl Simulation {
    /// Rates are in Mbit/s. Each flow names its interface.
    fn new(interfaces: &[Option<f64>], flows: &[(usize, f64)]) -> Simulation {
        let bytes = |megabits| megabits * 125_000.0;
        let interface = |rate: &Option<f64>| Interface {
            bytes_per_second: rate.map(bytes),
            ..Interface::default()
        };
        let flow = |&(interface, rate)| Flow {
            interface,
            heard_on: 1 + interface as u32,
            bytes_per_second: bytes(rate),
            ..Flow::default()
        };
        Simulation {
            backlogs: Backlogs::new(),
            interfaces: interfaces.iter().map(interface).collect(),
            flows: flows.iter().map(flow).collect(),
            now: Duration::from_secs(1),
            next_id: 0,
        }
    }

    /// Runs for two seconds, and leaves the flows' figures for those.
    fn run(&mut self) {
        for flow in &mut self.flows {
            (flow.offered, flow.admitted, flow.longest_wait) = Default::default();
        }
        let end = self.now + Duration::from_secs(2);
        while self.now < end {
            self.now += TICK;
            for interface in &mut self.interfaces {
                interface.busy_until = interface.busy_until.max(self.now + interface.crowded_to);
                while let Some(stamp) = interface.departures.pop_front_if(|s| s.time <= self.now) {
                    self.backlogs.note(stamp, self.now);
                }
            }
            for index in 0..self.flows.len() {
                self.flows[index].credit += self.flows[index].bytes_per_second * TICK.as_secs_f64();
                if self.now < self.flows[index].next_burst {
                    continue;
                }
                self.flows[index].next_burst = self.now + self.flows[index].pause;
                while self.flows[index].credit > 0.0 {
                    self.send(index);
                }
            }
        }
    }

    fn send(&mut self, index: usize) {
        let (flow, mut message) = (&mut self.flows[index], message(index as u8, 4 * DATAGRAM));
        message.path.interface = flow.heard_on;
        let [head, _] = self.backlogs.admit(message, self.now);
        flow.credit -= message.data.len() as f64;
        flow.offered += message.data.len() as f64;
        flow.admitted += head.data.len() as f64;
        let id = self.next_id;
        self.next_id += u32::from(head.wants_timestamps);

        let interface = &mut self.interfaces[flow.interface];
        let Some(rate) = interface.bytes_per_second else { return };
        let leaves = interface.busy_until.max(self.now);
        interface.busy_until = leaves + Duration::from_secs_f64(head.data.len() as f64 / rate);
        flow.longest_wait = flow.longest_wait.max(leaves - self.now);
        if head.wants_timestamps {
            self.backlogs
                .note(Timestamp { id, stage: Milestone::Queued, time: self.now }, self.now);
            interface.departures.push_back(Timestamp { id, stage: Milestone::Sent, time: leaves });
        }
    }
}

impl Flow {
    #[track_caller]
    fn assert_gets(&self, megabits: f64) {
        let got = self.admitted / 2.0 / 125_000.0;
        assert!(got > 0.95 * megabits, "{got} of {megabits} Mbit/s");
        assert!(self.longest_wait < Duration::from_millis(25), "{:?}", self.longest_wait);
    }
}

#[test]
fn the_queue_is_short_and_never_empty_at_any_rate_and_follows_a_new_one() {
    let mut simulation = Simulation::new(&[None], &[(0, 0.0)]);
    for megabits in [10.0, 1000.0, 100.0, 10.0] {
        simulation.interfaces[0].bytes_per_second = Some(megabits * 125_000.0);
        simulation.flows[0].bytes_per_second = 1.5 * megabits * 125_000.0;
        simulation.run();
        simulation.run();
        simulation.flows[0].assert_gets(megabits);
    }
}

#[test]
fn dead_and_slow_peers_cost_a_fast_one_nothing() {
    let interfaces = [None, Some(10.0), Some(1000.0)];
    let mut simulation = Simulation::new(&interfaces, &[(0, 310.0), (1, 23.0), (2, 500.0)]);
    for _ in 0..2 {
        simulation.run();
        assert_eq!(simulation.flows[2].admitted, simulation.flows[2].offered);
    }
    simulation.flows[1].assert_gets(10.0);
}

#[test]
fn heavy_peers_share_an_uplink_and_a_light_one_loses_nothing() {
    let mut simulation = Simulation::new(&[Some(100.0)], &[(0, 190.0), (0, 83.0), (0, 1.0)]);
    simulation.run();
    simulation.run();
    simulation.flows[..2].iter().for_each(|flow| flow.assert_gets(40.0));
    assert_eq!(simulation.flows[2].admitted, simulation.flows[2].offered);
}

#[test]
fn a_queue_that_others_fill_does_not_starve_the_tunnel_and_is_short_once_they_stop() {
    for milliseconds in [12, 50, 200] {
        let mut simulation = Simulation::new(&[Some(100.0)], &[(0, 30.0)]);
        simulation.interfaces[0].crowded_to = Duration::from_millis(milliseconds);
        let shares = [(); 10].map(|()| {
            simulation.run();
            simulation.flows[0].admitted / simulation.flows[0].offered
        });
        assert!(shares.iter().sum::<f64>() > 8.5, "{milliseconds} ms: {shares:?}");

        simulation.interfaces[0].crowded_to = Duration::ZERO;
        simulation.flows[0].bytes_per_second = 110.0 * 125_000.0;
        (0..5).for_each(|_| simulation.run());
        simulation.flows[0].assert_gets(100.0);
    }
}

#[test]
fn a_crowded_uplink_and_a_busy_one_are_judged_apart() {
    let mut simulation = Simulation::new(&[Some(20.0), Some(20.0)], &[(0, 8.0), (1, 30.0)]);
    simulation.interfaces[0].crowded_to = Duration::from_millis(200);
    simulation.run();
    let shares = [(); 10].map(|()| {
        simulation.run();
        simulation.flows[1].assert_gets(20.0);
        simulation.flows[0].admitted / simulation.flows[0].offered
    });
    assert!(shares.iter().sum::<f64>() > 8.5, "{shares:?}");
}

#[test]
fn peers_that_are_heard_on_two_interfaces_and_answered_on_one_keep_its_queue_short() {
    let flows: Vec<_> = (0..12).map(|index| (0, 15.0 + f64::from(index))).collect();
    let mut simulation = Simulation::new(&[Some(100.0)], &flows);
    simulation.flows[..6].iter_mut().for_each(|flow| flow.heard_on = 2);
    simulation.run();
    for _ in 0..5 {
        simulation.run();
        simulation.flows.iter().for_each(|flow| flow.assert_gets(5.0));
    }
}

#[test]
fn the_other_peers_of_a_hub_do_not_count_as_other_programs() {
    let flows: Vec<_> = (0..12).map(|index| (0, 15.0 + f64::from(index))).collect();
    let mut simulation = Simulation::new(&[Some(100.0)], &flows);
    simulation.run();
    for _ in 0..5 {
        simulation.run();
        simulation.flows.iter().for_each(|flow| flow.assert_gets(5.0));
    }
}

#[test]
fn bursts_that_fit_the_link_lose_nothing_once_an_overload_is_over() {
    let mut simulation = Simulation::new(&[Some(50.0)], &[(0, 80.0)]);
    simulation.run();
    simulation.flows[0].bytes_per_second = 30.0 * 125_000.0;
    simulation.flows[0].pause = Duration::from_millis(50);
    (0..3).for_each(|_| simulation.run());
    assert_eq!(simulation.flows[0].admitted, simulation.flows[0].offered);
}

#[test]
fn a_full_queue_still_takes_small_datagrams_and_handshakes_and_its_limit_ends() {
    let mut simulation = Simulation::new(&[Some(10.0)], &[(0, 20.0)]);
    simulation.run();
    let Simulation { backlogs, now, .. } = &mut simulation;
    let mut admit = |message, now| backlogs.admit(message, now).map(|part| part.data.len());
    admit(message(0, DATA.len()), *now);

    assert_eq!(admit(message(0, DATAGRAM + 1000), *now), [0, 0]);
    assert_eq!(admit(message(0, DATAGRAM + 128), *now), [0, 128]);
    assert_eq!(admit(Message { segment_size: None, ..message(0, 128) }, *now), [128, 0]);
    assert_eq!(admit(Message { data: &[1; 1200], ..message(0, 0) }, *now), [1200, 0]);
    assert_eq!(admit(message(0, DATA.len()), *now + LIFETIME), [DATA.len(), 0]);
}

#[test]
fn a_link_on_which_one_datagram_is_a_long_wait_is_not_taken_for_a_crowded_one() {
    for megabits in [2.0, 3.0, 4.0, 6.0] {
        for milliseconds in [0, 3, 7, 12] {
            let mut simulation = Simulation::new(&[Some(megabits)], &[(0, 2.0 * megabits)]);
            simulation.flows[0].pause = Duration::from_millis(milliseconds);
            simulation.run();
            for _ in 0..5 {
                simulation.run();
                let wait = simulation.flows[0].longest_wait;
                assert!(wait.as_millis() < 75, "{megabits} Mbit/s, {milliseconds} ms: {wait:?}");
            }
        }
    }
}
