//! Peers, one a line.

use std::fmt::{self, Display, Formatter};
use std::time::SystemTime;

use pqwg_core::{Path, Protocol};

use super::text::{BOLD, Painter, size};
use crate::PeerStatus;
use crate::cli::columns::{Columns, line};
use crate::config::Escaped;

const HEADINGS: [&str; 8] =
    ["PEER", "SUITE", "STATUS", "HEARD", "RECEIVED", "SENT", "ENDPOINT", "ALLOWED IPS"];
const STATUS_COLUMN: usize = 2;
const MAX_PREFIXES: usize = 2;
const NONE: &str = "-";

type Row = [String; HEADINGS.len()];

pub struct Table<'a> {
    peers: &'a [&'a PeerStatus],
    now: SystemTime,
    painter: Painter,
}

impl<'a> Table<'a> {
    pub fn new(peers: &'a [&'a PeerStatus], now: SystemTime, painter: Painter) -> Table<'a> {
        Table { peers, now, painter }
    }

    fn row(&self, peer: &PeerStatus) -> Row {
        let text = |text: &Option<String>| text.as_ref().map(|text| Escaped(text).to_string());
        let path = |at| Path::new(at).over(peer.transport.unwrap_or(Protocol::Udp)).to_string();
        let endpoint = peer.endpoint.map(path).or_else(|| text(&peer.endpoint_name));
        [
            text(&peer.name).unwrap_or_else(|| peer.fingerprint.to_string()),
            peer.suite.to_string(),
            peer.reason.map_or("connected", |reason| reason.name()).replace('_', " "),
            peer.last_heard.map_or(NONE.to_owned(), |time| age(self.now, time)),
            size(peer.rx_bytes),
            size(peer.tx_bytes),
            endpoint.unwrap_or(NONE.to_owned()),
            prefixes(peer),
        ]
    }
}

impl Display for Table<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // Rows are made twice, rather than kept for all of a large hub's peers.
        let rows = || self.peers.iter().map(|peer| self.row(peer));
        let headings = HEADINGS.map(str::to_owned);
        let columns = Columns::fitting(rows().chain([headings.clone()]));

        writeln!(f, "{}", self.painter.paint(BOLD, line(&columns.pad(headings))))?;
        for (peer, row) in self.peers.iter().zip(rows()) {
            let mut row = columns.pad(row);
            row[STATUS_COLUMN] = self.painter.state(peer.reason, &row[STATUS_COLUMN]);
            writeln!(f, "{}", line(&row))?;
        }
        Ok(())
    }
}

/// In its largest unit, such as `3h`.
fn age(now: SystemTime, then: SystemTime) -> String {
    match now.duration_since(then).unwrap_or_default().as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m", seconds / 60),
        seconds @ 3600..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

fn prefixes(peer: &PeerStatus) -> String {
    let shown: Vec<_> =
        peer.allowed_ips.iter().take(MAX_PREFIXES).map(|it| it.to_string()).collect();
    match peer.allowed_ips.len() - shown.len() {
        _ if shown.is_empty() => NONE.to_owned(),
        0 => shown.join(","),
        more => format!("{} and {more} more", shown.join(",")),
    }
}
