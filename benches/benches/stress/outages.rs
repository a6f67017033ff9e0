//! How long one download stalls when its way changes, beside wireguard-go; and what TCP costs.

use std::time::Duration;

use pqwg_benches::report::Report;
use pqwg_benches::stats::{Samples, figure};
use pqwg_core::Suite;
use pqwg_tests::rivals::daemons::Daemon;
use pqwg_tests::{Download, Host, Pair, Process, TwoHubs, machine, wait_until};

const LIMIT: Duration = Duration::from_secs(30);
const FLOATING: &str = "192.0.2.100";
const LIST: &str = "192.0.2.1:51820, 192.0.2.2:51820, tcp://192.0.2.2:443";
const UDP: [&str; 1] = ["meta l4proto udp"];
const EVENTS: [&str; 6] = [
    "Its hub dies, and a second has the same key",
    "UDP is blocked",
    "UDP comes back",
    "The path narrows to 1,300 bytes in silence",
    "A floating address moves to a second hub",
    "The hub on that address is killed, and starts again",
];

pub fn measure(our_version: String) {
    let (ours, theirs) = (Daemon::Pqwgd(Suite::default()), Daemon::WireguardGo);
    let (mut report, versions) = (Report::new("outages"), [our_version, theirs.provide()]);
    let stalls = |first: [_; 4], daemon| first.into_iter().chain(floating(daemon));
    let text = |stall: Option<Duration>| match stall {
        Some(stall) => format!("{:.2} s", stall.as_secs_f64()),
        None => format!("over {} s", LIMIT.as_secs()),
    };
    let columns = stalls(in_turn(ours), ours).zip(stalls(one_by_one(theirs), theirs));
    let row = |(event, (ours, theirs)): (&str, _)| vec![event.to_owned(), text(ours), text(theirs)];
    let rows: Vec<_> = EVENTS.into_iter().zip(columns).map(row).collect();
    report.table(&["A download stalls when", ours.name(), theirs.name()], rows);

    let rounds: Vec<_> =
        (0..3).map(|_| ["192.0.2.1:51820", "tcp://192.0.2.1:443"].map(rate)).collect();
    let [udp, tcp] = [0, 1].map(|at| rounds.iter().map(|it| it[at]).collect::<Samples>().median());
    let row =
        vec!["One TCP stream, Gbit/s".to_owned(), figure(udp), figure(tcp), figure(tcp / udp)];
    report.table(&[ours.name(), "Over UDP", "Over TCP", "Ratio"], vec![row]);
    report.text(machine::describe(&versions));
    report.publish();
}

fn rate(endpoint: &str) -> f64 {
    let pair = Pair::new(Suite::default().name());
    let _hub = pair.a.start_pqwgd("wg0", pair.a_conf().set_interface("ListenTCP", 443));
    let _client = pair.b.start_pqwgd("wg0", pair.b_conf().set("Endpoint", endpoint));
    pair.b.wait_for_ping("10.0.0.1");
    pair.b.iperf3(&pair.a, "10.0.0.1", "-t 4").bits_per_second / 1e9
}

struct Run {
    download: Download,
    hubs: Vec<Process>,
    _alice: Process,
    site: TwoHubs,
}

impl Run {
    fn start(daemon: Daemon, endpoint: &str) -> Run {
        eprintln!("{} with the endpoint {endpoint}", daemon.name());
        let site = TwoHubs::new(daemon.suite().name());
        if endpoint.starts_with(FLOATING) {
            take_floating_address(&site.hubs[0]);
        }
        let mut conf = site.hub_conf();
        if endpoint == LIST {
            conf = conf.set_interface("ListenTCP", 443);
        }
        let hubs = site.hubs.iter().map(|hub| daemon.start(hub, &conf)).collect();
        let _alice = daemon.start(&site.alice, site.alice_conf(endpoint));
        site.alice.run("ip route replace 192.168.1.0/24 dev wg0");
        let download = Download::start(&site.alice, &site.server, "192.168.1.10");
        // Past the time in which WireGuard sends no second InitHello.
        download.assert_survives(|| std::thread::sleep(Duration::from_secs(6)));
        Run { download, hubs, _alice, site }
    }

    fn stall(&self, event: impl FnOnce(&TwoHubs)) -> Option<Duration> {
        self.download.stall(LIMIT, || event(&self.site))
    }
}

/// One download meets all four.
fn in_turn(daemon: Daemon) -> [Option<Duration>; 4] {
    let run = Run::start(daemon, LIST);
    let unblock = |site: &TwoHubs| {
        site.drop_only(&[]);
        wait_until("it is back on UDP", || site.alice.run("pqwgd show wg0").contains("path: UDP"));
    };
    [
        run.stall(TwoHubs::cut_off_first_hub),
        run.stall(|site| site.drop_only(&UDP)),
        run.stall(unblock),
        run.stall(|site| site.narrow_to(1300)),
    ]
}

/// With one endpoint, a download that has hung meets nothing more. So it starts anew.
fn one_by_one(daemon: Daemon) -> [Option<Duration>; 4] {
    let start = || Run::start(daemon, "192.0.2.1:51820");
    let (death, blocked) = (start().stall(TwoHubs::cut_off_first_hub), start());
    let block = blocked.stall(|site| site.drop_only(&UDP));
    let unblock = blocked.stall(|site| site.drop_only(&[]));
    drop(blocked);
    [death, block, unblock, start().stall(|site| site.narrow_to(1300))]
}

/// As the source of its route too, so that every daemon answers from it.
fn take_floating_address(hub: &Host) {
    hub.run(&format!(
        "ip address add {FLOATING}/24 dev eth0; ip route replace default via 192.0.2.254 src {FLOATING}"
    ));
}

fn floating(daemon: Daemon) -> [Option<Duration>; 2] {
    let start = || Run::start(daemon, &format!("{FLOATING}:51820"));
    let moved = start().stall(|site| {
        site.cut_off_first_hub();
        take_floating_address(&site.hubs[1]);
        site.router.run(&format!("ip neighbour flush {FLOATING}"));
    });
    let Run { download, mut hubs, _alice, site } = start();
    let restarted = download.stall(LIMIT, || {
        hubs.remove(0).kill();
        hubs.push(daemon.start(&site.hubs[0], site.hub_conf()));
    });
    [moved, restarted]
}
