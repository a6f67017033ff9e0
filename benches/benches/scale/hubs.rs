//! The measurements. Each makes its own hosts, whose files go when they do.

use std::fs;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use pqwg_core::{Fingerprint, PublicKey, Suite};
use pqwg_tests::rivals::daemons::{Daemon, Tunnel, peak_mebibytes};
use pqwg_tests::rivals::wire::Family;
use pqwg_tests::{Conf, Crowd, Host, Keys, PATIENCE, Pair, Process, pqwgd_path, wait_until};

pub const HUB: &str = "192.0.2.1:51820";

/// Time for a daemon to finish what follows a start or a handshake, such as writing its state.
const SETTLE: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(3);

/// What a hub's peers cost before any of them calls.
pub struct Idle {
    pub load_seconds: f64,
    pub load_cpu_seconds: f64,
    pub megabytes: f64,
    pub peak_megabytes: f64,
    pub cpu_percent: f64,
}

/// How a hub served a [`Crowd`].
pub struct Served {
    pub clients: usize,
    pub seconds: f64,
    pub peak_megabytes: f64,
}

pub fn hub_conf(keys: &Keys) -> Conf {
    Conf::new(keys).set("Address", "10.0.0.1/8").set("ListenPort", 51820)
}

pub fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 1, 0, 0).to_bits() + number)
}

/// A public key that nobody holds. X25519 and McEliece keys may be any bytes, and a key of either
/// kind comes first in every suite.
pub fn variant(model: &PublicKey, number: u32) -> PublicKey {
    let mut bytes = model.as_bytes().to_vec();
    bytes[..4].copy_from_slice(&number.to_le_bytes());
    PublicKey::from_bytes(model.suite(), &bytes).expect("its first bytes are free to vary")
}

pub fn model_key(suite: Suite) -> PublicKey {
    Keys::generate(suite.name()).public.parse().expect("`Keys` holds a public key")
}

fn peak_megabytes(daemon: &Process) -> f64 {
    peak_mebibytes(daemon) * f64::from(1 << 20) / 1e6
}

/// Peers with inline keys and one address each.
pub fn idle(daemon: Daemon, peers: u32) -> Idle {
    let conf = hub_conf(&Keys::generate(daemon.suite().name())).to_string();
    start_and_watch(daemon, &Host::new("hub"), &(conf + &peer_sections(daemon.suite(), peers))).1
}

pub fn peer_sections(suite: Suite, peers: u32) -> String {
    let model = model_key(suite);
    let section = |number| {
        let (key, address) = (variant(&model, number).to_inline(), address(number));
        format!("[Peer]\nPublicKey = {key}\nAllowedIPs = {address}\n")
    };
    (0..peers).map(section).collect()
}

fn start_and_watch(daemon: Daemon, host: &Host, conf: &str) -> (Process, Idle) {
    let path = host.write_conf("wg0", conf);
    let start = Instant::now();
    let hub = match daemon {
        Daemon::Pqwgd(_) => host.start_until_ready(host.pqwgd().arg("--config").arg(path)),
        _ => daemon.start(host, conf),
    };
    let (load_seconds, load_cpu) = (start.elapsed().as_secs_f64(), hub.cpu_time());
    sleep(SETTLE);
    let before = hub.cpu_time();
    sleep(IDLE);
    let figures = Idle {
        load_seconds,
        load_cpu_seconds: load_cpu.as_secs_f64(),
        cpu_percent: 100.0 * (hub.cpu_time() - before).div_duration_f64(IDLE),
        megabytes: hub.memory() as f64 / 1e6,
        peak_megabytes: peak_megabytes(&hub),
    };
    (hub, figures)
}

/// McEliece peers with a key file each, and the peak memory once the hub has called `called` of
/// them. The others' files end after the header, which spares 7 GB of disk.
pub fn mceliece(peers: u32, called: u32) -> (Idle, f64) {
    let (pair, model) = (Pair::new("pqwg"), model_key(Suite::Pqwg));
    let mut conf = hub_conf(&pair.a_keys);
    for number in 0..peers {
        let mut name = [0; 32];
        name[..4].copy_from_slice(&number.to_le_bytes());
        let contents = match number < called {
            true => variant(&model, number).to_file(),
            false => format!("pqwg-public-key v1 pqwg {}\n", Fingerprint::from_bytes(name)),
        };
        let file = format!("{number}.pub");
        fs::write(pair.a.dir().join(&file), contents).expect("the disk has room");
        conf = conf.peer_from_file(&file, &address(number).to_string());
        conf = conf.set("Endpoint", format!("192.0.2.2:{}", 10_000 + number));
    }
    let (hub, idle) = start_and_watch(Daemon::Pqwgd(Suite::Pqwg), &pair.a, &conf.to_string());

    // Each peer has a port of its own, so the capture shows whose key has been read.
    let (capture, mut ports) = (pair.a.capture("eth0"), std::collections::HashSet::new());
    let socket = pair.a.enter(|| std::net::UdpSocket::bind("10.0.0.1:0")).expect("wg0 is up");
    for number in 0..called {
        socket.send_to(&[], (address(number), 9)).expect("wg0 has a route");
        sleep(Duration::from_millis(1));
    }
    wait_until("the hub has called them all", || {
        ports.extend(capture.udp(51820).iter().map(|packet| packet.destination.port()));
        ports.len() == called as usize
    });
    (idle, peak_megabytes(&hub))
}

/// Real McEliece clients, all at once, at a hub with few descriptors and little lockable memory.
pub fn mceliece_crowd(clients: usize) -> Served {
    let pair = Pair::new("pqwg");
    let mut crowd = Crowd::new(&pair.b, clients, &pair.a_keys, HUB);
    pair.a.write_conf("wg0", crowd.enrol(&pair.a, hub_conf(&pair.a_keys)));
    let script = "ulimit -l 64 -n 256; exec setpriv --bounding-set=-ipc_lock \"$0\" -c wg0.conf";
    let hub =
        pair.a.start_until_ready(pair.a.command("bash").args(["-ec", script]).arg(pqwgd_path()));
    serve(&mut crowd, &hub, Instant::now())
}

/// From the start of a killed hub's successor until every client's ping is answered.
pub fn restart_with_crowd(clients: usize) -> Served {
    let pair = Pair::new(Suite::default().name());
    let mut crowd = Crowd::new(&pair.b, clients, &pair.a_keys, HUB);
    let conf = crowd.enrol(&pair.a, hub_conf(&pair.a_keys));
    let hub = pair.a.start_pqwgd("wg0", &conf);
    assert_eq!(crowd.ping(PATIENCE), clients, "not all clients connected the first time");
    sleep(SETTLE);
    hub.kill();
    let start = Instant::now();
    serve(&mut crowd, &pair.a.start_pqwgd("wg0", &conf), start)
}

fn serve(crowd: &mut Crowd, hub: &Process, start: Instant) -> Served {
    let clients = crowd.ping(PATIENCE);
    Served { clients, seconds: start.elapsed().as_secs_f64(), peak_megabytes: peak_megabytes(hub) }
}

/// Seconds from the start of a killed hub's successor until its one client's ping is answered.
pub fn restart(daemon: Daemon) -> f64 {
    let Tunnel { daemons: [hub, _client], pair } = daemon.connect(Family::V4);
    sleep(SETTLE);
    hub.kill();
    // With a deadline, ping goes on sending until it has one answer.
    let ping = pair.b.spawn("ping -n -i 0.02 -c 1 -w 60 10.0.0.1");
    let start = Instant::now();
    let _hub = daemon.start(&pair.a, pair.a_conf());
    if ping.finish().success() { start.elapsed().as_secs_f64() } else { f64::INFINITY }
}
