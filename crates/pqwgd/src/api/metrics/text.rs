//! Prometheus's text format.

use std::fmt::{Display, Write};
use std::time::SystemTime;

use pqwg_core::{DropCause, Outcome, Suite};

use crate::PeerStatus;
use crate::runtime::Overview;
use crate::status::Cause;
use crate::sys::clock::unix_seconds;

struct Exposition(String);

pub(super) fn render(tunnel: &Overview) -> String {
    let mut page = Exposition(String::new());
    let (counters, peers) = (&tunnel.counters, &tunnel.status.peers);

    let version = format!(r#"{{version="{}"}}"#, env!("CARGO_PKG_VERSION"));
    page.family("build_info", "The running version.", [(version, 1)]);
    let under_load = tunnel.status.under_load;
    page.family("under_load", "1 while handshakes need a cookie.", [("", u8::from(under_load))]);

    let by_suite = Suite::ALL.iter().map(|&suite| {
        let count = peers.iter().filter(|peer| peer.suite == suite).count();
        (format!(r#"{{suite="{suite}"}}"#), count as u64)
    });
    page.family("peers", "Configured peers.", by_suite);

    let pairs = Suite::ALL.iter().flat_map(|suite| Outcome::ALL.iter().map(move |o| (*suite, *o)));
    let handshakes = pairs.map(|(suite, outcome)| {
        let labels = format!(r#"{{suite="{suite}",outcome="{}"}}"#, outcome.name());
        (labels, counters.handshakes(suite, outcome))
    });
    page.family("handshakes_total", "Handshakes, by suite and outcome.", handshakes);

    let drops = DropCause::ALL
        .iter()
        .map(|&cause| (format!(r#"{{cause="{}"}}"#, cause.name()), counters.drops(cause)));
    page.family("drops_total", "Packets and datagrams dropped, by cause.", drops);

    let latest = Cause::all().filter_map(|cause| {
        let latest = tunnel.status.recent_drops.iter().find(|it| it.cause == cause)?;
        Some((format!(r#"{{cause="{}"}}"#, cause.name()), unix_time(Some(latest.time))))
    });
    page.family("recent_drop_seconds", "Unix time of the latest drop that status lists.", latest);

    let queues = [
        ("tun", tunnel.link_drops),
        ("socket_receive", tunnel.socket_drops.receive),
        ("socket_send", tunnel.socket_drops.send),
    ];
    let queues = queues.map(|(queue, count)| (format!(r#"{{queue="{queue}"}}"#), count));
    page.family("queue_drops_total", "Packets and datagrams that did not fit a queue.", queues);

    page.peer_families(peers);
    page.0
}

impl Exposition {
    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP pqwg_{name} {help}\n# TYPE pqwg_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "pqwg_{name}{labels} {value}");
        }
    }

    fn peer_families(&mut self, peers: &[PeerStatus]) {
        let labels: Vec<String> = peers.iter().map(peer_labels).collect();
        let mut family = |name, help, value: fn(&PeerStatus) -> u64| {
            self.family(name, help, labels.iter().zip(peers.iter().map(value)));
        };
        family("peer_connected", "1 while a session can carry data.", |peer| peer.connected.into());
        family("peer_received_bytes_total", "UDP payload received.", |peer| peer.rx_bytes);
        family("peer_sent_bytes_total", "UDP payload sent.", |peer| peer.tx_bytes);
        family("peer_last_handshake_seconds", "Unix time of the last handshake, or 0.", |peer| {
            unix_time(peer.last_handshake)
        });
        family("peer_last_heard_seconds", "Unix time at which it was last heard, or 0.", |peer| {
            unix_time(peer.last_heard)
        });

        let labelled = || labels.iter().zip(peers);
        let transports = labelled().filter_map(|(labels, peer)| {
            let (open, name) = (labels.strip_suffix('}')?, peer.transport?.name());
            Some((format!(r#"{open},transport="{name}"}}"#), 1))
        });
        self.family("peer_transport_info", "What carries its datagrams.", transports);
        let mtus = labelled().filter_map(|(labels, peer)| Some((labels, peer.path_mtu?)));
        self.family("peer_path_mtu_bytes", "The path's MTU, up to what the tunnel needs.", mtus);
        let times = labelled().filter_map(|(it, peer)| Some((it, peer.round_trip?.as_secs_f64())));
        self.family("peer_round_trip_seconds", "The smoothed round trip of probes.", times);
    }
}

fn unix_time(time: Option<SystemTime>) -> u64 {
    time.and_then(unix_seconds).unwrap_or(0)
}

fn peer_labels(peer: &PeerStatus) -> String {
    let name = label_value(peer.name.as_deref().unwrap_or_default());
    format!(r#"{{peer="{}",name="{name}",suite="{}"}}"#, peer.fingerprint, peer.suite)
}

/// The format has three escapes. Other control characters could steer a terminal behind `curl`.
fn label_value(text: &str) -> String {
    let mut value = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\\' | '"' | '\n' => value.extend(character.escape_default()),
            _ if character.is_control() => value.push(char::REPLACEMENT_CHARACTER),
            _ => value.push(character),
        }
    }
    value
}

#[test]
fn a_name_cannot_leave_its_label() {
    assert_eq!(label_value("é\\\"} 1\nx\x1b"), "é\\\\\\\"} 1\\nx\u{fffd}");
}
