use pqwg_benches::options::Options;
use pqwg_benches::report::Report;
use pqwg_benches::stats::figure;
use pqwg_core::Suite;
use pqwg_tests::machine;
use pqwg_tests::rivals::daemons::Daemon;

use crate::hubs::{self, Idle, Served};

const CLASSICAL: Daemon = Daemon::Pqwgd(Suite::WireGuard);
const HYBRID: Daemon = Daemon::Pqwgd(Suite::L3MlKem768);
const MCELIECE: Daemon = Daemon::Pqwgd(Suite::Pqwg);

const MANY: u32 = 10_000;
const CROWD: usize = 1_000;

/// The rows so far.
#[derive(Default)]
struct Results {
    idle: Vec<Vec<String>>,
    served: Vec<Vec<String>>,
}

pub fn main() {
    let options = Options::parse(
        &["idle", "growth", "mceliece", "restart", "wireguard-go", "changes", "rotation"],
        &[
            ("--keys-read", 1000, "of the 10,000 McEliece peers; each takes 0.7 MB of disk"),
            ("--mceliece-clients", 100, "whose keys are made first, which is slow"),
        ],
    );
    let mut versions = vec![HYBRID.provide()];
    if options.wants("changes") {
        crate::changes::report(&versions);
    }
    if options.wants("rotation") {
        crate::rotation::report(CROWD, &versions);
    }
    let rival = options.wants("wireguard-go").then_some(Daemon::WireguardGo);
    versions.extend(rival.map(Daemon::provide));

    let mut results = Results::default();
    if options.wants("idle") || options.wants("growth") {
        for daemon in [CLASSICAL, HYBRID] {
            results.idle_peers(daemon, options.wants("growth"));
        }
    }
    if let Some(rival) = rival {
        results.idle_row(rival, MANY, &hubs::idle(rival, MANY));
    }
    if options.wants("mceliece") {
        let keys_read = options.number("--keys-read").min(MANY);
        results.mceliece(keys_read, options.number("--mceliece-clients") as usize);
    }
    if options.wants("restart") {
        results.restarts();
    }
    if let Some(rival) = rival {
        results.restart_row(rival);
    }
    if !(results.idle.is_empty() && results.served.is_empty()) {
        results.publish(&versions);
    }
}

impl Results {
    fn idle_peers(&mut self, daemon: Daemon, with_growth: bool) {
        let counts: &[u32] = if with_growth { &[MANY / 10, MANY, MANY * 10] } else { &[MANY] };
        for &peers in counts {
            self.idle_row(daemon, peers, &hubs::idle(daemon, peers));
        }
    }

    fn mceliece(&mut self, keys_read: u32, clients: usize) {
        let (idle, peak_megabytes) = hubs::mceliece(MANY, keys_read);
        self.idle_row(MCELIECE, MANY, &idle);
        let called = Served { clients: keys_read as usize, seconds: f64::NAN, peak_megabytes };
        self.served_row("pqwgd, `pqwg`: calling peers whose keys are on disk", &called);
        let served = hubs::mceliece_crowd(clients);
        self.served_row("pqwgd, `pqwg`: first contact, under limits", &served);
    }

    fn restarts(&mut self) {
        // A crowd that is not all back has used up a minute.
        self.served_row(&format!("{}: restart", label(HYBRID)), &hubs::restart_with_crowd(CROWD));
        self.restart_row(HYBRID);
    }

    fn restart_row(&mut self, daemon: Daemon) {
        let served =
            Served { clients: 1, seconds: hubs::restart(daemon), peak_megabytes: f64::NAN };
        self.served_row(&format!("{}: restart", label(daemon)), &served);
    }

    fn idle_row(&mut self, daemon: Daemon, peers: u32, idle: &Idle) {
        let Idle { load_seconds, load_cpu_seconds, megabytes, peak_megabytes, cpu_percent } = *idle;
        let figures = [load_seconds, load_cpu_seconds, megabytes, peak_megabytes, cpu_percent];
        self.idle.push(row(&label(daemon), peers as usize, &figures));
    }

    fn served_row(&mut self, label: &str, served: &Served) {
        self.served.push(row(label, served.clients, &[served.seconds, served.peak_megabytes]));
    }

    fn publish(self, versions: &[String]) {
        let mut report = Report::new("scale");
        let costs = ["Load, s", "… its CPU, s", "Memory, MB", "… at its peak", "Idle CPU, %"];
        report.table(&[&["Idle hub", "Peers"][..], &costs].concat(), self.idle);
        report.table(&["Hub", "Peers", "Within, s", "Peak memory, MB"], self.served);
        report.text(machine::describe(versions));
        report.publish();
    }
}

fn label(daemon: Daemon) -> String {
    match daemon {
        Daemon::Pqwgd(suite) => format!("pqwgd, `{suite}`"),
        _ => daemon.name().into(),
    }
}

/// Also shows the row at once, since the whole run takes a while.
fn row(label: &str, count: usize, figures: &[f64]) -> Vec<String> {
    let figures = figures.iter().copied().map(figure);
    let row: Vec<String> = [label.into(), count.to_string()].into_iter().chain(figures).collect();
    eprintln!("{}", row.join("  "));
    row
}
