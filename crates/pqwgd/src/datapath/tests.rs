//! Two whole datapaths, over loopback.

use std::cell::Cell;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use pqwg_core::{Change, PeerConfig, PeerKey, PrivateKey, Suite};

use super::offload::tests::Flow;
use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// How many warnings `work` logs on this thread.
pub(super) fn count_warnings(work: impl FnOnce()) -> usize {
    use tracing::span::{Attributes, Id, Record};

    struct Counter(Arc<AtomicUsize>);
    impl tracing::Subscriber for Counter {
        fn enabled(&self, metadata: &tracing::Metadata) -> bool {
            *metadata.level() == tracing::Level::WARN
        }
        fn event(&self, _: &tracing::Event) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
        fn new_span(&self, _: &Attributes) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    // With a single subscriber, tracing lets whichever thread first reaches a log line decide for
    // all whether it is enabled.
    let _second = tracing::Dispatch::new(Counter(Arc::default()));
    let count = Arc::new(AtomicUsize::new(0));
    tracing::subscriber::with_default(Counter(count.clone()), work);
    count.load(Ordering::Relaxed)
}

fn key(host: u8) -> PrivateKey {
    PrivateKey::from_bytes(Suite::WireGuard, [host; 32])
}

/// Makes `shared` host 1 or 2, with the other, known by `peer`, listening on `port`.
fn configure(shared: &Shared, host: u8, peer: PeerKey, port: u16) {
    let mut peer = PeerConfig::new(peer);
    peer.endpoint = Some((Ipv4Addr::LOCALHOST, port).into());
    peer.allowed_ips = vec![format!("10.0.0.{}", 3 - host).parse().unwrap()];
    let change = Change::new().set_private_key(key(host)).set_peer(peer);
    let mut out = Output::new();
    shared.device.apply(change, clock::now(), &mut out).unwrap();
    shared.dispatch(&*shared.transport.read(), &mut out);
}

struct Host {
    datapath: Datapath,
    channel: PacketChannel,
    port: u16,
}

/// Waking unparks the calling thread.
fn options() -> Options {
    let owner = std::thread::current();
    Options {
        threads: None,
        cores: NonZeroUsize::new(2).unwrap(),
        confinement: Confinement::default(),
        wake: Arc::new(move || owner.unpark()),
    }
}

fn try_start(host: u8, options: &Options) -> io::Result<Host> {
    let (link, channel) = ChannelLink::pair()?;
    let sockets = UdpSockets::bind(0, 0)?;
    let port = sockets.port();
    let device = Arc::new(Device::new([host; 32]));
    let datapath = Datapath::start(device, Box::new(link), sockets, options.clone())?;
    Ok(Host { datapath, channel, port })
}

fn start_pair(options: &Options, key_of_2: PeerKey) -> (Host, Host) {
    let (one, two) = (try_start(1, options).unwrap(), try_start(2, options).unwrap());
    configure(&one.datapath.shared, 1, key_of_2, two.port);
    configure(&two.datapath.shared, 2, key(1).public_key().into(), one.port);
    (one, two)
}

async fn receive(host: &Host) -> Vec<u8> {
    let mut buffer = vec![0; 2000];
    let length = tokio::time::timeout(PATIENCE, host.channel.recv(&mut buffer)).await;
    buffer.truncate(length.unwrap().unwrap());
    buffer
}

async fn assert_passes(one: &Host, two: &Host) {
    let packet = Flow::new(false, false).packet(b"hello");
    one.channel.send(&packet).await.unwrap();
    assert_eq!(receive(two).await, packet);
}

fn last_notice(datapath: &Datapath) -> Notice {
    let give_up = clock::monotonic() + PATIENCE;
    loop {
        match datapath.next_notice() {
            Some(notice @ (Notice::LinkGone | Notice::Failed(_))) => return notice,
            Some(_) => {}
            None => std::thread::park_timeout(PATIENCE),
        }
        assert!(clock::monotonic() < give_up, "nothing woke the owner");
    }
}

#[tokio::test]
async fn several_threads_keep_a_flow_in_order() {
    let options = Options { threads: NonZeroUsize::new(4), ..options() };
    let (one, two) = start_pair(&options, key(2).public_key().into());
    assert_passes(&one, &two).await;
    // A burst is several batches, yet fits the smallest socket buffer.
    let packets = Flow::new(false, true).pieces(&[1; 200 * 8], 8);
    for _ in 0..40 {
        for packet in &packets {
            one.channel.send(packet).await.unwrap();
            one.datapath.shared.backlog.wake();
        }
        for packet in &packets {
            two.datapath.shared.backlog.wake();
            assert_eq!(&receive(&two).await, packet);
        }
    }
}

#[tokio::test]
async fn the_port_changes_live() {
    let (one, two) = start_pair(&options(), key(2).public_key().into());
    assert_passes(&one, &two).await;
    one.datapath.edit_transports(|all| all.replace_udp(UdpSockets::bind(0, 0).unwrap()));
    assert_passes(&one, &two).await;
    UdpSocket::bind((Ipv4Addr::UNSPECIFIED, one.port)).expect("the old port is free");
}

#[tokio::test]
async fn a_key_loader_can_leave_a_confined_thread() {
    thread_local!(static IS_CONFINED: Cell<bool> = const { Cell::new(false) });
    let options = Options {
        confinement: Confinement::new(Arc::new(|| {
            IS_CONFINED.set(true);
            Ok(())
        }))
        .unwrap(),
        ..options()
    };
    let public = key(2).public_key();
    let on_demand = PeerKey::on_demand(Suite::WireGuard, public.fingerprint(), move || {
        assert!(IS_CONFINED.get());
        let public = public.clone();
        crate::sys::thread::unconfined(move || (!IS_CONFINED.get()).then_some(public))?
    });
    let (one, two) = start_pair(&options, on_demand);
    assert_passes(&one, &two).await;
}

#[test]
fn a_failing_hook_fails_the_start() {
    let options = Options {
        confinement: Confinement::new(Arc::new(|| Err(io::Error::other("no sandbox")))).unwrap(),
        ..options()
    };
    assert_eq!(try_start(1, &options).err().unwrap().to_string(), "no sandbox");
}

#[tokio::test]
async fn a_panic_in_a_thread_is_reported() {
    let fingerprint = key(2).public_key().fingerprint();
    let broken = PeerKey::on_demand(Suite::WireGuard, fingerprint, || panic!("on purpose"));
    let (one, _two) = start_pair(&options(), broken);
    one.channel.send(&Flow::new(false, false).packet(b"hello")).await.unwrap();
    let notice = last_notice(&one.datapath);
    assert!(matches!(&notice, Notice::Failed(why) if why.contains("panicked")), "{notice:?}");
}

#[test]
fn a_dropped_channel_is_a_deleted_link() {
    let host = try_start(1, &options()).unwrap();
    drop(host.channel);
    assert!(matches!(last_notice(&host.datapath), Notice::LinkGone));
}

/// Both hosts run on this thread, over socket pairs that play TUN devices with offloads.
#[test]
#[cfg(target_os = "linux")]
fn large_packets_cross_whole_without_an_allocation() {
    use std::os::unix::net::UnixDatagram;

    use crate::sys::allocations;
    use crate::sys::tun::Framing;

    let format =
        crate::sys::tun::Format { framing: Framing::Virtio, merges_tcp: true, merges_udp: true };
    let mut ports = Vec::new();
    let mut hosts = [1, 2].map(|host| {
        let (ours, kernel) = UnixDatagram::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        kernel.set_nonblocking(true).unwrap();
        let link = Box::new(Tun::from_parts(ours.into(), format));
        let sockets = UdpSockets::bind(0, 0).unwrap();
        ports.push(sockets.port());
        let device = Arc::new(Device::new([host; 32]));
        let shared = Shared::new(device, link, sockets, Notices::new(options().wake)).unwrap();
        (shared, kernel, worker::Worker::new())
    });
    for (host, other) in [(1, 2), (2, 1)] {
        let port = ports[usize::from(other) - 1];
        configure(&hosts[usize::from(host) - 1].0, host, key(other).public_key().into(), port);
    }

    let (mut out, mut arrived) = (Output::new(), vec![0; 65_536]);
    let mut cross = |frame: &[u8]| {
        hosts[0].1.send(frame).unwrap();
        let give_up = clock::monotonic() + PATIENCE;
        while clock::monotonic() < give_up {
            for (shared, _, worker) in &mut hosts {
                worker.round(shared, Some(&Default::default())).unwrap();
                shared.device.run_handshake(clock::now(), &mut out);
                shared.dispatch(&*shared.transport.read(), &mut out);
            }
            if let Ok(length) = hosts[1].1.recv(&mut arrived) {
                return assert_eq!(&arrived[..length], frame);
            }
        }
        panic!("nothing arrived");
    };
    let frames = [(true, 1368), (false, 1000)].map(|(is_tcp, size)| {
        let (virtio, packet) = Flow::new(false, is_tcp).large(&[7; 30_000], size);
        [&virtio.to_bytes()[..], &packet].concat()
    });
    cross(&[&[0; 10][..], &Flow::new(false, true).packet(b"connect")].concat());
    frames.iter().for_each(|frame| cross(frame));

    let before = allocations::count();
    frames.iter().cycle().take(100).for_each(|frame| cross(frame));
    assert_eq!(allocations::count() - before, 0);
}
