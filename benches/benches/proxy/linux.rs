use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use base64ct::{Base64, Encoding};
use pqwg_benches::options::Options;
use pqwg_benches::report::Report;
use pqwg_benches::stats::{Samples, figure};
use pqwg_core::Suite;
use pqwg_tests::rivals::daemons::{Daemon, require};
use pqwg_tests::{Pair, Process, machine, raise_descriptor_limit, wait_for};
use socket2::SockRef;

use crate::relay::{Path, Relay};

const HUB: Daemon = Daemon::Pqwgd(Suite::WireGuard);
const LOCAL: &str = "127.0.0.1:5000";
const REMOTE: &str = "10.0.0.1:5000";
const IDLE_CONNECTIONS: usize = 1000;
/// TCP finds its rate in this time, which is not counted.
const WARM_UP: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(20);

const LONG: Path = Path { round_trip: Duration::from_millis(20), loss_percent: 0 };
const LOSSY: Path = Path { loss_percent: 1, ..LONG };

#[derive(Clone, Copy)]
enum Proxy {
    Pqwgd,
    Onetun,
    Netstack,
}

const PROXIES: [Proxy; 3] = [Proxy::Pqwgd, Proxy::Onetun, Proxy::Netstack];

#[derive(Clone, Copy)]
enum Measure {
    /// With the hub's congestion control.
    Download(Option<Path>, &'static str),
    Upload(Option<Path>),
    IdleMemory,
}

const ROWS: [(&str, &str, Measure); 8] = [
    ("download", "Download, Mbit/s", Measure::Download(None, "cubic")),
    ("upload", "Upload, Mbit/s", Measure::Upload(None)),
    ("long-download", "20 ms: download, Mbit/s", Measure::Download(Some(LONG), "cubic")),
    ("long-upload", "20 ms: upload, Mbit/s", Measure::Upload(Some(LONG))),
    ("lossy-download", "20 ms, 1% loss: download, Mbit/s", Measure::Download(Some(LOSSY), "cubic")),
    ("lossy-bbr", "… from a BBR sender", Measure::Download(Some(LOSSY), "bbr")),
    ("lossy-upload", "20 ms, 1% loss: upload, Mbit/s", Measure::Upload(Some(LOSSY))),
    ("idle", "Memory with 1,000 idle connections, MiB", Measure::IdleMemory),
];

pub fn main() {
    let options = Options::parse(
        &ROWS.map(|(name, ..)| name),
        &[("--rounds", 3, "runs of each proxy"), ("--seconds", 5, "of traffic in each run")],
    );
    let (rounds, seconds) = (options.number("--rounds"), options.number("--seconds"));
    raise_descriptor_limit();
    let versions = PROXIES.map(Proxy::provide);

    let mut rows = Vec::new();
    for (_, title, measure) in ROWS.into_iter().filter(|(name, ..)| options.wants(name)) {
        let run = |proxy| measure.run(proxy, Duration::from_secs(seconds.into()));
        let runs: Vec<_> = (0..rounds).map(|_| PROXIES.map(run)).collect();
        eprintln!("{title}: {runs:.1?}");
        let [ours, onetun, netstack] =
            [0, 1, 2].map(|proxy| runs.iter().map(|run| run[proxy]).collect::<Samples>().median());
        let better = match measure {
            Measure::IdleMemory => onetun.min(netstack),
            _ => onetun.max(netstack),
        };
        let figures = [ours, onetun, netstack, ours / better].map(figure);
        rows.push([title.to_owned()].into_iter().chain(figures).collect());
    }
    let mut report = Report::new("proxy");
    report.table(&["", "pqwgd proxy", "onetun", "netstack", "Ratio to the better"], rows);
    let method = format!("Rounds: {rounds}, each with {seconds} s of traffic.");
    report.text(format!("{method}\n{}", machine::describe(&versions)));
    report.publish();
}

impl Proxy {
    fn provide(self) -> String {
        match self {
            Proxy::Pqwgd => HUB.provide(),
            Proxy::Onetun => machine::first_words(require("onetun"), &["--version"], 2),
            Proxy::Netstack => {
                require("netstack-forwarder");
                let modules = include_str!("../../netstack-forwarder/go.mod");
                let (_, rest) = modules.split_once("com/wireguard ").expect("it is required");
                format!("wireguard-go {}", rest.lines().next().unwrap_or_default())
            }
        }
    }

    /// Each as it comes: no flag tunes any of them.
    fn start(self, pair: &Pair, endpoint: &str) -> Process {
        let (private, public) = (&pair.b_keys.private, &pair.a_keys.public);
        pair.b.spawn(&match self {
            Proxy::Pqwgd => {
                pair.b.write_conf("wg0", pair.b_conf().set("Endpoint", endpoint));
                format!("pqwgd proxy --config wg0.conf --forward {LOCAL}={REMOTE}")
            }
            Proxy::Onetun => {
                pair.b.write("key", private);
                format!(
                    "onetun {LOCAL}:{REMOTE} --private-key-file key --endpoint-public-key {public} \
                     --endpoint-addr {endpoint} --source-peer-ip 10.0.0.2 --log error"
                )
            }
            Proxy::Netstack => {
                let [private, public] = [private, public]
                    .map(|key| hex::encode(Base64::decode_vec(key).expect("a key is base64")));
                let peer =
                    format!("public_key={public}\nendpoint={endpoint}\nallowed_ip=10.0.0.1/32");
                pair.b.write("settings", format!("private_key={private}\n{peer}\n"));
                format!("netstack-forwarder 10.0.0.2 {LOCAL} {REMOTE} < settings")
            }
        })
    }
}

impl Measure {
    fn run(self, proxy: Proxy, time: Duration) -> f64 {
        match self {
            Measure::Download(path, congestion_control) => {
                let network = Network::start(proxy, path);
                let listener = SockRef::from(&network.listener);
                listener.set_tcp_congestion(congestion_control.as_bytes()).expect("Linux has it");
                let (client, server) = network.connect().expect("the proxy works");
                megabits(&server, &client, time)
            }
            Measure::Upload(path) => {
                let network = Network::start(proxy, path);
                let (client, server) = network.connect().expect("the proxy works");
                megabits(&client, &server, time)
            }
            Measure::IdleMemory => {
                let network = Network::start(proxy, None);
                let open = (0..IDLE_CONNECTIONS).map(|_| network.connect());
                let _open: Vec<_> = open.collect::<Result<_, _>>().expect("the proxy holds them");
                thread::sleep(WARM_UP);
                network.proxy.memory() as f64 / f64::from(1 << 20)
            }
        }
    }
}

/// A client with a proxy, and a hub with pqwgd on a TUN device and a server.
struct Network {
    listener: TcpListener,
    proxy: Process,
    _relay: Option<Relay>,
    _hub: Process,
    pair: Pair,
}

impl Network {
    fn start(proxy: Proxy, path: Option<Path>) -> Network {
        const DIRECT: &str = "192.0.2.1:51820";
        const RELAYED: &str = "192.0.2.1:51821";
        let pair = Pair::new(HUB.suite().name());
        let _hub = HUB.start(&pair.a, pair.a_conf());
        let hub = DIRECT.parse().expect("it is an address");
        let _relay = path.map(|path| Relay::start(&pair.a, RELAYED, hub, path));
        let proxy = proxy.start(&pair, if path.is_some() { RELAYED } else { DIRECT });
        let listener = pair.a.enter(|| TcpListener::bind(REMOTE)).expect("the port is free");
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE)).expect("it is open");
        Network { listener, proxy, _relay, _hub, pair }
    }

    /// Both ends of a connection that has carried a byte each way.
    fn connect(&self) -> io::Result<(TcpStream, TcpStream)> {
        let connect = || self.pair.b.enter(|| TcpStream::connect(LOCAL).ok());
        let mut client = wait_for("the proxy listens", connect);
        client.set_read_timeout(Some(PATIENCE))?;
        client.write_all(b"?")?;
        let (mut server, _) = self.listener.accept()?;
        server.read_exact(&mut [0])?;
        server.write_all(b"!")?;
        client.read_exact(&mut [0])?;
        Ok((client, server))
    }
}

/// The rate at which bytes arrive.
fn megabits(mut from: &TcpStream, mut to: &TcpStream, time: Duration) -> f64 {
    let start = Instant::now() + WARM_UP;
    let end = start + time;
    let timeout = Some(Duration::from_millis(50));
    to.set_read_timeout(timeout).and(from.set_write_timeout(timeout)).expect("they are open");
    let mut bytes = 0;
    thread::scope(|scope| {
        scope.spawn(move || {
            let data = vec![0; 128 << 10];
            while Instant::now() < end {
                let _ = from.write(&data);
            }
        });
        let mut buffer = vec![0; 128 << 10];
        while Instant::now() < end {
            let count = to.read(&mut buffer).unwrap_or(0);
            if (start..end).contains(&Instant::now()) {
                bytes += count;
            }
        }
    });
    8e-6 * bytes as f64 / time.as_secs_f64()
}
