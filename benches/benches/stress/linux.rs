//! All traffic stays in namespaces that this program makes. The load is generated on the cores that
//! run the tunnel, and counts against it.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use pqwg_benches::report::Report;
use pqwg_core::{Change, Device, Now, Output, PeerConfig, PrivateKey, PublicKey, Suite};
use pqwg_tests::machine;
use pqwg_tests::rivals::daemons::Daemon;
use pqwg_tests::{Bridge, Conf, Host, Keys, Process};

pub const HUB: &str = "192.0.2.1:51820";
pub const FLOOD_RATE: u32 = 10_000;
/// No load outlasts this, whatever goes wrong.
const LONGEST_LOAD: Duration = Duration::from_secs(30);
const MIB: f64 = (1 << 20) as f64;

pub fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let mut report = Report::new("stress");
    let is_wanted = |name| wanted.is_empty() || wanted.iter().any(|word| word == name);
    let version = Daemon::Pqwgd(Suite::default()).provide();
    if is_wanted("outages") {
        crate::outages::measure(version.clone());
    }
    let mut rows = Rows::default();
    for (name, run) in [
        ("floods", floods as fn(&mut Rows)),
        ("handshakes", crate::handshakes::floods),
        ("overload", overload),
        ("offline", offline),
    ] {
        if is_wanted(name) {
            run(&mut rows);
        }
    }
    if !rows.rows.is_empty() {
        report.table(&["Load", "Measure", "Result"], rows.rows);
        report.text(machine::describe(&[version]));
        report.publish();
    }
}

/// A hub with a connected client, a newcomer that has yet to start, and a stranger.
pub struct Site {
    pub hub: Host,
    client: Host,
    newcomer: Host,
    pub stranger: Host,
    pub hub_keys: Keys,
    pub hub_conf: Conf,
    newcomer_conf: Conf,
    daemon: Process,
    _client_daemon: Process,
    _bridge: Bridge,
}

impl Site {
    pub fn new(suite: Suite) -> Site {
        let bridge = Bridge::new("switch");
        let [hub, client, newcomer, stranger] =
            [(1, "hub"), (2, "client"), (3, "newcomer"), (4, "stranger")].map(|(n, name)| {
                let host = Host::new(name);
                bridge.attach(&host, "eth0", &format!("192.0.2.{n}/24"));
                host
            });
        // The stranger forwards nothing, so this is where absent peers live.
        hub.run("ip route add 198.18.0.0/15 via 192.0.2.4");

        let [hub_keys, client_keys, newcomer_keys] = [(); 3].map(|()| Keys::generate(suite.name()));
        let hub_conf = Conf::new(&hub_keys)
            .set("Address", "10.0.0.1/8")
            .set("ListenPort", 51820)
            .peer(&client_keys, "10.0.0.2")
            .peer(&newcomer_keys, "10.0.0.3");
        let spoke = |keys, address| {
            let conf = Conf::new(keys).set("Address", address);
            conf.peer(&hub_keys, "10.0.0.1").set("Endpoint", HUB)
        };
        let daemon = hub.start_pqwgd("wg0", &hub_conf);
        let client_daemon = client.start_pqwgd("wg0", spoke(&client_keys, "10.0.0.2/24"));
        client.wait_for_ping("10.0.0.1");
        Site {
            newcomer_conf: spoke(&newcomer_keys, "10.0.0.3/24"),
            hub,
            client,
            newcomer,
            stranger,
            hub_keys,
            hub_conf,
            daemon,
            _client_daemon: client_daemon,
            _bridge: bridge,
        }
    }

    /// The client's TCP rate to the hub, in Gbit/s.
    fn throughput(&self, seconds: u32) -> f64 {
        let options = format!("-t {seconds}");
        self.client.iperf3(&self.hub, "10.0.0.1", &options).bits_per_second / 1e9
    }

    /// Starts the newcomer, and returns the seconds from its first packet to its first answer.
    fn admit_newcomer(&self) -> f64 {
        let daemon = self.newcomer.start_pqwgd("wg0", &self.newcomer_conf);
        let start = Instant::now();
        self.newcomer.wait_for_ping("10.0.0.1");
        let seconds = start.elapsed().as_secs_f64();
        daemon.stop();
        seconds
    }

    fn memory(&self) -> f64 {
        self.daemon.memory() as f64 / MIB
    }

    /// Reloads the hub with `count` more peers, which never answer.
    fn add_absent_peers(&self, count: u32, suite: Suite, keepalive: &str) {
        let mut conf = self.hub_conf.clone();
        for index in 0..count {
            conf = conf
                .peer(&Keys::generate(suite.name()), &absent_peer(index).to_string())
                .set("Endpoint", format!("{}:51820", Ipv4Addr::from_bits(0xc612_0001 + index)))
                .set("PersistentKeepalive", keepalive);
        }
        self.reload(conf);
    }

    pub fn reload(&self, conf: Conf) {
        self.hub.write_conf("wg0", conf);
        self.hub.run("pqwgd reload wg0");
    }

    /// Measures the hub while `send` is called `rate` times a second.
    pub fn flood(&self, rows: &mut Rows, name: &str, rate: u32, send: impl FnMut(usize) + Send) {
        let (calm_before, memory_before) = (self.throughput(3), self.memory());
        let ((loaded, seconds, memory), rate) = under_load(rate, send, || {
            // The hub's queue takes a moment to fill.
            thread::sleep(Duration::from_secs(1));
            let (first, halfway) = (self.throughput(3), self.memory());
            let seconds = self.admit_newcomer();
            let loaded = (first + self.throughput(3)) / 2.0;
            (loaded, seconds, [memory_before, halfway, self.memory()])
        });
        // And as long to empty as a message may wait.
        thread::sleep(Duration::from_secs(5));
        rows.load = format!("{name}, {rate:.0} a second");
        rows.share(loaded, (calm_before + self.throughput(3)) / 2.0);
        rows.newcomer(seconds);
        rows.memory(memory);
    }
}

pub fn absent_peer(index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0x0a01_0001 + index)
}

/// Calls `send` `rate` times a second while `measure` runs. Also returns the rate reached.
fn under_load<T>(
    rate: u32,
    mut send: impl FnMut(usize) + Send,
    measure: impl FnOnce() -> T,
) -> (T, f64) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let load = scope.spawn(|| {
            let (start, mut sent) = (Instant::now(), 0);
            while !done.load(Ordering::Relaxed) && start.elapsed() < LONGEST_LOAD {
                let due = (start.elapsed().as_secs_f64() * f64::from(rate)) as usize;
                (sent..due).for_each(&mut send);
                sent = due;
                thread::sleep(Duration::from_millis(2));
            }
            sent as f64 / start.elapsed().as_secs_f64()
        });
        let measured = measure();
        done.store(true, Ordering::Relaxed);
        (measured, load.join().expect("the load does not panic"))
    })
}

fn socket(host: &Host) -> UdpSocket {
    let socket = host.enter(|| UdpSocket::bind("0.0.0.0:0")).expect("the host has IPv4");
    socket.set_nonblocking(true).expect("the socket is open");
    socket
}

/// Datagrams of every message type's first byte and many lengths, with nonsense after it.
fn junk() -> Vec<Vec<u8>> {
    let datagram = |index: usize| {
        let mut bytes: Vec<u8> = (0..32 + index * 37 % 1200).map(|at| (at * index) as u8).collect();
        bytes[..4].copy_from_slice(&(index as u32 % 8).to_le_bytes());
        bytes
    };
    (0..1000).map(datagram).collect()
}

/// Real InitHellos from a stranger who knows the hub's public key.
fn init_hellos(hub: &Keys) -> Vec<Vec<u8>> {
    let hub: PublicKey = hub.public.parse().expect("the test bed made this key");
    let key = PrivateKey::from_bytes(hub.suite(), [7; 32]);
    let mut peer = PeerConfig::new(hub.clone());
    peer.endpoint = HUB.parse().ok();
    let (device, mut out) = (Device::new([7; 32]), Output::new());
    let now = Now::new(Duration::from_secs(1), SystemTime::now());
    for _ in 0..2000 {
        let afresh = Change::new().set_private_key(key.clone()).remove_peer(hub.fingerprint());
        device.apply(afresh, now, &mut out).expect("the key is valid");
        device.apply(Change::new().set_peer(peer.clone()), now, &mut out).expect("so is the peer");
        device.connect(hub.fingerprint(), now, &mut out);
        while device.run_handshake(now, &mut out) {}
    }
    let mut datagrams = Vec::new();
    for transmit in out.transmits() {
        datagrams.extend(transmit.datagrams().map(<[u8]>::to_vec));
    }
    assert!(datagrams.len() >= 2000, "each attempt sends an InitHello");
    datagrams
}

#[derive(Default)]
pub struct Rows {
    /// Named in its first row only.
    load: String,
    rows: Vec<Vec<String>>,
}

impl Rows {
    fn add(&mut self, measure: &str, result: String) {
        self.rows.push(vec![std::mem::take(&mut self.load), measure.into(), result]);
    }

    fn share(&mut self, loaded: f64, calm: f64) {
        let share = 100.0 * loaded / calm;
        self.add("Throughput kept", format!("{share:.0}% ({loaded:.2} of {calm:.2} Gbit/s)"));
    }

    fn newcomer(&mut self, seconds: f64) {
        self.add("A new peer connects", format!("in {seconds:.2} s"));
    }

    fn memory(&mut self, [before, halfway, after]: [f64; 3]) {
        self.add("Memory", format!("{before:.1}, {halfway:.1}, then {after:.1} MiB"));
    }
}

fn floods(rows: &mut Rows) {
    for (suite, has_junk) in [(Suite::default(), true), (Suite::Pqwg, false)] {
        let site = Site::new(suite);
        let mut floods = vec![(format!("{suite} InitHellos"), init_hellos(&site.hub_keys))];
        floods.splice(..0, has_junk.then(|| ("junk".to_owned(), junk())));
        for (name, datagrams) in floods {
            let socket = socket(&site.stranger);
            let send = |index: usize| _ = socket.send_to(&datagrams[index % datagrams.len()], HUB);
            site.flood(rows, &format!("Datagrams of {name}"), FLOOD_RATE, send);
        }
    }
}

fn overload(rows: &mut Rows) {
    let site = Site::new(Suite::default());
    site.add_absent_peers(100, Suite::default(), "off");
    site.hub.run("tc qdisc add dev eth0 root tbf rate 50mbit burst 64k latency 50ms");
    let (socket, before) = (socket(&site.hub), site.memory());
    let send = |index| {
        _ = socket.send_to(&[0; 1300], "10.0.0.2:9");
        _ = socket.send_to(&[0; 1300], (absent_peer(index as u32 % 100), 9));
    };
    let ((seconds, memory), rate) = under_load(10_000, send, || {
        thread::sleep(Duration::from_secs(4));
        let (halfway, seconds) = (site.memory(), site.admit_newcomer());
        thread::sleep(Duration::from_secs(4));
        (seconds, [before, halfway, site.memory()])
    });
    let megabits = rate * 1300.0 * 8.0 / 1e6;
    rows.load =
        format!("{megabits:.0} Mbit/s of UDP into a 50 Mbit/s link, and as much to 100 dead peers");
    rows.newcomer(seconds);
    rows.memory(memory);
}

fn offline(rows: &mut Rows) {
    let site = Site::new(Suite::default());
    let calm_before = site.throughput(5);
    site.add_absent_peers(10_000, Suite::default(), "25");
    // Each is called at once, and from then on in the background.
    let (at_first, later) = (site.throughput(15), site.throughput(8));
    site.add_absent_peers(0, Suite::default(), "off");
    let calm = (calm_before + site.throughput(5)) / 2.0;
    rows.load =
        format!("10,000 offline {} peers with keepalives, in their first 15 s", Suite::default());
    rows.share(at_first, calm);
    rows.load = "The same peers after that".into();
    rows.share(later, calm);
}
