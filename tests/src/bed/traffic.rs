//! Ping and iperf3.

use std::sync::atomic::{AtomicU16, Ordering};

use serde_json::Value;

use crate::{Host, Process, wait_until};

/// What a run of `ping` counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ping {
    /// Requests sent.
    pub sent: u32,
    /// Requests answered.
    pub received: u32,
}

impl Ping {
    /// Reads ping's summary. Without one, as when there is no route, both counts are zero.
    pub fn parse(output: &str) -> Self {
        let summary = output.lines().find(|line| line.contains("packets transmitted"));
        let mut counts =
            summary.unwrap_or("").split_whitespace().filter_map(|word| word.parse().ok());
        Self { sent: counts.next().unwrap_or(0), received: counts.next().unwrap_or(0) }
    }

    /// The round trips that ping printed, in milliseconds.
    pub fn times(output: &str) -> impl Iterator<Item = f64> {
        output
            .lines()
            .filter_map(|line| line.split_once("time=")?.1.split(' ').next()?.parse().ok())
    }
}

/// What a run of iperf3 measured.
#[derive(Clone, Debug)]
pub struct Iperf {
    /// The bytes that arrived.
    pub bytes: u64,
    /// The rate at which they arrived.
    pub bits_per_second: f64,
    /// The client's whole report.
    pub report: Value,
}

/// Pings, for as long as something else goes on.
pub struct Pinger(Process);

impl Pinger {
    /// Fifty a second. Returns once the first answer has come.
    pub fn start(host: &Host, target: &str) -> Pinger {
        Pinger::every(0.02, host, target)
    }

    /// The same, at this interval in seconds.
    pub fn every(interval: f64, host: &Host, target: &str) -> Pinger {
        let process = host.spawn(&format!("ping -n -i {interval} -c 6000 {target}"));
        process.wait_for_log("bytes from");
        Pinger(process)
    }

    /// Waits until there have been this many answers.
    #[track_caller]
    pub fn wait_for_answers(&self, count: usize) {
        wait_until("more pings are answered", || self.answers().len() >= count);
    }

    /// Requires exactly one answer to each ping sent until now.
    #[track_caller]
    pub fn assert_no_loss(self) {
        self.wait_for_answers(self.answers().len() + 3);
        let mut answers = self.answers();
        answers.sort_unstable();
        let gaps: Vec<_> = answers.windows(2).filter(|pair| pair[1] != pair[0] + 1).collect();
        assert!(answers[0] == 1 && gaps.is_empty(), "from {}, with gaps {gaps:?}", answers[0]);
    }

    fn answers(&self) -> Vec<u32> {
        let sequence =
            |line: &str| line.split_once("icmp_seq=")?.1.split_once(" ttl")?.0.parse().ok();
        self.0.stdout().lines().filter_map(sequence).collect()
    }
}

impl Host {
    /// Sends `count` pings in turn. `target` may hold more options, as in `-s 1400 10.0.0.1`.
    #[track_caller]
    pub fn ping(&self, target: &str, count: u32) -> Ping {
        // Once it has had an answer, ping ignores `-W`, and gives the last only two round trips.
        let one = || Ping::parse(&self.try_run(&format!("ping -nq -c 1 -W 1 {target}")).stdout);
        (0..count).map(|_| one()).fold(Ping { sent: 0, received: 0 }, |sum, it| Ping {
            sent: sum.sent + it.sent,
            received: sum.received + it.received,
        })
    }

    /// Whether one ping is answered within a second.
    #[track_caller]
    pub fn can_ping(&self, target: &str) -> bool {
        self.ping(target, 1).received == 1
    }

    /// Pings until an answer comes.
    #[track_caller]
    pub fn wait_for_ping(&self, target: &str) {
        wait_until(&format!("{} pings {target}", self.name()), || self.can_ping(target));
    }

    /// Runs iperf3 from this host to `server` at `address`, with `options` such as `-t 2` or
    /// `-n 20M -R`. The run must succeed.
    #[track_caller]
    pub fn iperf3(&self, server: &Host, address: &str, options: &str) -> Iperf {
        static RUNS: AtomicU16 = AtomicU16::new(0);
        let port = 5201 + RUNS.fetch_add(1, Ordering::Relaxed);
        let listener = server.spawn(&format!("iperf3 --server --one-off --forceflush -p {port}"));
        listener.wait_for_log("listening");
        let output = self.run(&format!("iperf3 --json -c {address} -p {port} {options}"));
        let report: Value = serde_json::from_str(&output).expect("iperf3 --json prints JSON");
        let received = &report["end"]["sum_received"];
        match (received["bytes"].as_u64(), received["bits_per_second"].as_f64()) {
            (Some(bytes), Some(bits_per_second)) => Iperf { bytes, bits_per_second, report },
            _ => panic!("[{}] iperf3 failed: {}", self.name(), report["error"]),
        }
    }
}
