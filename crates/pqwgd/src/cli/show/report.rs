//! One tunnel's status for people, laid out like `wg show`.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};
use std::time::SystemTime;

use super::table::Table;
use super::text::{BOLD, GREEN, Painter, RED, YELLOW, ago, size, span};
use crate::config::{Escaped, time};
use crate::status::{RecentDrop, describe_key_change};
use crate::{PeerStatus, Protocol, Status};

pub struct Report<'a> {
    pub status: &'a Status,
    pub layout: Layout,
    pub now: SystemTime,
    pub painter: Painter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// A section for the interface, and one for each peer.
    Sections,
    /// A section for the interface, and a line for each peer.
    Table,
    PeersOnly,
}

/// Labels and their values. One without a value is left out.
type Fields = Vec<(&'static str, Option<String>)>;

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut gap = "";
        if self.layout != Layout::PeersOnly {
            self.section(f, GREEN, "interface", Escaped(&self.status.name), self.interface())?;
            gap = "\n";
        }
        let mut peers: Vec<&PeerStatus> = self.status.peers.iter().collect();
        peers.sort_by_key(|peer| (Reverse(peer.last_handshake), &peer.name));
        if self.layout == Layout::Table {
            return write!(f, "{gap}{}", Table::new(&peers, self.now, self.painter));
        }
        for peer in peers {
            f.write_str(gap)?;
            self.section(f, YELLOW, "peer", peer.fingerprint, self.peer(peer))?;
            gap = "\n";
        }
        Ok(())
    }
}

impl Report<'_> {
    fn section(
        &self,
        f: &mut Formatter<'_>,
        style: &str,
        kind: &str,
        name: impl Display,
        fields: Fields,
    ) -> fmt::Result {
        let kind = self.painter.paint(&format!("{BOLD};{style}"), kind);
        writeln!(f, "{kind}: {}", self.painter.paint(style, name))?;
        for (label, value) in fields {
            let Some(value) = value else { continue };
            writeln!(f, "  {}: {value}", self.painter.paint(BOLD, label))?;
        }
        Ok(())
    }

    fn interface(&self) -> Fields {
        let status = self.status;
        let keys = status.keys.iter().map(|key| {
            let label = if key.suite.is_post_quantum() { "fingerprint" } else { "public key" };
            (label, Some(format!("{} ({})", key.fingerprint, key.suite)))
        });
        let old_keys = status
            .old_keys
            .iter()
            .map(|it| ("old key", Some(format!("{} ({})", it.fingerprint, it.suite))));
        let isolation = status.isolation.as_ref().map(|isolation| {
            let text = Escaped(isolation).to_string();
            if isolation.is_complete() { text } else { self.painter.paint(YELLOW, text) }
        });
        let load = status
            .under_load
            .then(|| self.painter.paint(RED, "high; new handshakes need a cookie"));
        let connected = status.peers.iter().filter(|peer| peer.connected).count();
        let classical = match status.classical_peers() {
            0 => "0 classical".to_owned(),
            count => self.painter.paint(YELLOW, format_args!("{count} still classical")),
        };
        let kill_switch = (status.kill_switch == Some(true))
            .then(|| format!("on; `pqwgd down {}` lifts it", Escaped(&status.name)));
        let others = [
            ("listening port", Some(status.listen_port.to_string())),
            ("fwmark", status.fwmark.map(|mark| format!("{mark:#x}"))),
            ("mtu", Some(status.mtu.to_string())),
            ("isolation", isolation),
            ("kill switch", kill_switch),
            ("load", load),
            ("peers", Some(format!("{}, {connected} connected, {classical}", status.peers.len()))),
        ];
        let drops = status.recent_drops.iter().filter_map(|recent| {
            let whose = match recent.peer.map(|key| (key, status.peer(key))) {
                None => String::new(),
                Some((_, Some(_))) if self.layout == Layout::Sections => return None,
                Some((_, Some(PeerStatus { name: Some(name), .. }))) => {
                    format!(" (peer {})", Escaped(name))
                }
                Some((key, _)) => format!(" (key {key})"),
            };
            Some(self.recent_drop(recent, &whose))
        });
        keys.chain(old_keys).chain(others).chain(drops).collect()
    }

    fn peer(&self, peer: &PeerStatus) -> Fields {
        let remark = if peer.suite.is_post_quantum() { "" } else { " (classical)" };
        let state = match peer.reason {
            None => "connected".to_owned(),
            Some(why) => format!("not connected: {}", why.explain(peer.suite)),
        };
        let call = |(source, time)| format!("from {source}, {}", ago(self.now, time));
        let endpoint = match (peer.endpoint, peer.endpoint_name.as_deref().map(Escaped)) {
            (Some(address), Some(name)) => Some(format!("{address} ({name})")),
            (address, name) => address.map(|it| it.to_string()).or(name.map(|it| it.to_string())),
        };
        let prefixes: Vec<String> = peer.allowed_ips.iter().map(ToString::to_string).collect();
        let prefixes = if prefixes.is_empty() { "(none)".into() } else { prefixes.join(", ") };
        let transfer = || format!("{} received, {} sent", size(peer.rx_bytes), size(peer.tx_bytes));
        let keepalive = peer.persistent_keepalive.map(|every| format!("every {}", span(every)));
        let mut old_keys = self.status.old_keys.iter().filter(|old| old.suite == peer.suite);
        // A peer that is not known to have moved may be on the oldest.
        let old_key = old_keys.find(|old| peer.own_key.is_none_or(|own| own == old.fingerprint));
        let mut fields = vec![
            ("name", peer.name.as_ref().map(|name| Escaped(name).to_string())),
            ("suite", Some(format!("{}{remark}", peer.suite))),
            ("status", Some(self.painter.state(peer.reason, state))),
            ("latest call", peer.unconfirmed_call.map(call)),
            ("uses our old key", old_key.map(|old| old.fingerprint.to_string())),
            ("next key", peer.next_key.map(|key| key.to_string())),
            ("key change", peer.key_change.map(describe_key_change)),
            ("preshared key", peer.has_preshared_key.then(|| "(hidden)".to_owned())),
            ("endpoint", endpoint),
            ("path", path(peer)),
            ("allowed ips", Some(prefixes)),
            ("latest handshake", peer.last_handshake.map(|time| ago(self.now, time))),
            ("last heard", peer.last_heard.map(|time| ago(self.now, time))),
            ("transfer", (peer.rx_bytes > 0 || peer.tx_bytes > 0).then(transfer)),
            ("persistent keepalive", keepalive),
            ("expires", peer.expires.map(time::to_text)),
        ];
        let drops = self.status.recent_drops.iter().filter(|it| it.peer == Some(peer.fingerprint));
        fields.extend(drops.map(|recent| self.recent_drop(recent, "")));
        fields
    }

    fn recent_drop(&self, recent: &RecentDrop, whose: &str) -> (&'static str, Option<String>) {
        let (when, why) = (ago(self.now, recent.time), self.painter.paint(YELLOW, recent.why()));
        (recent.verb(), Some(format!("{}{whose}, {when}: {why}", recent.dropped)))
    }
}

/// Nothing, for UDP to a peer that answers no probes.
fn path(peer: &PeerStatus) -> Option<String> {
    let transport =
        peer.transport.filter(|&it| it != Protocol::Udp || peer.round_trip.is_some())?;
    let mtu = peer.path_mtu.map(|mtu| match peer.packet_limit {
        Some(limit) => format!(", MTU {mtu}, which fits packets of {limit} bytes"),
        None => format!(", MTU {mtu} or more"),
    });
    let round_trip =
        peer.round_trip.map(|it| format!(", round trip {:.1} ms", it.as_secs_f64() * 1e3));
    Some([Some(transport.name().to_uppercase()), mtu, round_trip].into_iter().flatten().collect())
}
