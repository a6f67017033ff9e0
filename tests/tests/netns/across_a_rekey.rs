//! The one test that waits out a real rekey. Its name has it start first, beside the others.

use std::thread;
use std::time::{Duration, SystemTime};

use pqwg_core::Suite;
use pqwg_tests::{Conf, Host, Packet, Pair, Pinger, Process};

/// The initiator rekeys 120 s after a handshake. Traffic starts before that, and ends after.
const QUIET: Duration = Duration::from_secs(113);
const TRAFFIC_SECONDS: u64 = 10;

const TRANSPORT: u8 = 4;

type Start = fn(&Host, Conf) -> Process;
const PQWGD: Start = |host, conf| host.start_pqwgd("wg0", conf);
const WIREGUARD_GO: Start = |host, conf| host.start_wireguard_go("wg0", conf);

#[test]
#[ignore = "needs root"]
fn no_packet_is_lost() {
    thread::scope(|scope| {
        for (name, suite, responder, initiator, endpoint, sizes) in [
            ("pqwg", Suite::Pqwg, PQWGD, PQWGD, "192.0.2.1", &[1168, 1176, 60][..]),
            ("l3", Suite::L3MlKem768, PQWGD, PQWGD, "[2001:db8::1]", &[2460, 2312, 60]),
            ("go responds", Suite::WireGuard, WIREGUARD_GO, PQWGD, "192.0.2.1", &[148, 92]),
            ("go initiates", Suite::WireGuard, PQWGD, WIREGUARD_GO, "192.0.2.1", &[148, 92]),
        ] {
            let case = move || {
                let pair = Pair::new(suite.name());
                let _a = responder(&pair.a, pair.a_conf());
                let dialling = pair.b_conf().set("Endpoint", format!("{endpoint}:51820"));
                let _b = initiator(&pair.b, dialling);
                cross_a_rekey(&pair, sizes);
            };
            thread::Builder::new().name(name.into()).spawn_scoped(scope, case).unwrap();
        }
    });
}

fn cross_a_rekey(pair: &Pair, message_sizes: &[usize]) {
    let capture = pair.a.capture("eth0");
    pair.b.wait_for_ping("10.0.0.1");
    // The rekey counts from the last handshake, which need not be the first.
    thread::sleep(QUIET / 2);
    let opening = capture.udp(51820);
    let connected = opening.iter().rfind(|packet| packet.payload[0] != TRANSPORT).unwrap().time;
    thread::sleep((connected + QUIET).duration_since(SystemTime::now()).unwrap_or_default());

    let pingers = [Pinger::start(&pair.b, "10.0.0.1"), Pinger::start(&pair.a, "fd00::2")];
    capture.packets();
    let paced = format!("-t {TRAFFIC_SECONDS} --pacing-timer 20000");
    let (tcp, udp) = thread::scope(|scope| {
        let tcp = scope.spawn(|| pair.b.iperf3(&pair.a, "10.0.0.1", &format!("{paced} -b 4M -R")));
        let udp = pair.b.iperf3(&pair.a, "fd00::1", &format!("{paced} -b 500K -u"));
        (tcp.join().unwrap(), udp)
    });
    let during = capture.udp(51820);
    pingers.into_iter().for_each(Pinger::assert_no_loss);

    assert!(tcp.bytes > 4_000_000 / 8 * TRAFFIC_SECONDS * 8 / 10, "{}", tcp.report["end"]);
    assert!(
        udp.bytes > 0 && udp.report["end"]["sum"]["lost_packets"] == 0,
        "{}",
        udp.report["end"]
    );
    assert_eq!(handshake_sizes(&during), message_sizes);
}

/// The size of each handshake message. Datagrams of one message have the same type, and adjoin.
fn handshake_sizes(packets: &[Packet]) -> Vec<usize> {
    let handshake: Vec<_> =
        packets.iter().filter(|packet| packet.payload[0] != TRANSPORT).collect();
    let messages = handshake.chunk_by(|one, next| one.payload[0] == next.payload[0]);
    messages.map(|message| message.iter().map(|packet| packet.payload.len()).sum()).collect()
}
