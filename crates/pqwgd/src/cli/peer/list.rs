//! `peer list`: the file's peers, with what the running hub or its state file knows of them.

use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;

use crate::Reason;
use crate::cli::sources::Sources;
use crate::cli::{Outcome, columns, output};
use crate::config::{Config, Escaped, Peer, backup, time};
use crate::sys::clock::unix_seconds;

/// Fields and states may be added within a version; none is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Document {
    version: u32,
    /// `None` if the hub could not be asked.
    running: Option<bool>,
    peers: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: Option<String>,
    suite: &'static str,
    fingerprint: String,
    allowed_ips: Vec<String>,
    state: &'static str,
    #[serde(serialize_with = "seconds")]
    expires: Option<SystemTime>,
    #[serde(serialize_with = "seconds")]
    last_seen: Option<SystemTime>,
}

pub fn list(file: &Path, json: bool) -> Outcome {
    let mut config = backup::load(file, Config::load)?;
    let Sources { name, is_running, status, state: stored } = Sources::of(file)?;
    stored.iter().for_each(|state| state.promotions.apply_to_all(&mut config.peers));
    let stored = stored.map(|state| state.last_seen).unwrap_or_default();
    let running = status.iter().flat_map(|status| &status.peers);
    let running: HashMap<_, _> = running.map(|peer| (peer.fingerprint, peer)).collect();

    let now = SystemTime::now();
    let row = |peer: &Peer| {
        let fingerprint = peer.key.fingerprint();
        let live = running.get(&fingerprint);
        Row {
            name: peer.name.clone(),
            suite: peer.suite().name(),
            fingerprint: fingerprint.to_string(),
            allowed_ips: peer.allowed_ips.iter().map(ToString::to_string).collect(),
            // The hub's word comes first, since an edit that was not reloaded has cut nobody off.
            state: match live.map(|live| live.reason) {
                _ if is_running.is_none() => "unknown",
                Some(None) => "connected",
                Some(Some(Reason::Disabled)) => "disabled",
                Some(Some(Reason::Expired)) => "expired",
                Some(Some(reason @ (Reason::Invited | Reason::InvitationExpired))) => reason.name(),
                Some(Some(_)) => "offline",
                None if peer.disabled => "disabled",
                None if peer.has_expired(now) => "expired",
                None => Reason::while_invited(peer, now).map_or("offline", Reason::name),
            },
            expires: peer.expires,
            last_seen: live
                .and_then(|it| it.last_heard.or(it.last_handshake))
                .or(stored.get(&fingerprint).copied()),
        }
    };
    let peers = config.peers.iter().map(row).collect();
    let document = Document { version: VERSION, running: is_running, peers };
    let is_in_step = |peer: &&Peer| {
        let live = running.get(&peer.key.fingerprint());
        live.is_some_and(|live| peer.disabled == (live.reason == Some(Reason::Disabled)))
    };
    if config.peers.iter().filter(is_in_step).count() < running.len() {
        let name = Escaped(&name);
        output::warn(format_args!("the running {name} differs from the file; see `pqwgd show`"));
    }
    if json {
        return output::print(serde_json::to_string(&document)? + "\n");
    }
    if is_running == Some(false) {
        output::note(format_args!("{} is not running.", Escaped(name)));
    }
    output::print(table(&document.peers))
}

fn table(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        [
            Escaped(row.name.as_ref().unwrap_or(&row.fingerprint)).to_string(),
            row.suite.to_owned(),
            row.allowed_ips.join(","),
            row.state.to_owned(),
            row.last_seen.map_or("never".to_owned(), time::to_text),
            row.expires.map_or("-".to_owned(), time::to_text),
        ]
    };
    columns::table(
        ["NAME", "SUITE", "ADDRESSES", "STATE", "LAST SEEN", "EXPIRES"],
        rows.iter().map(cells),
    )
}

/// Since 1970.
fn seconds<S: serde::Serializer>(time: &Option<SystemTime>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| unix_seconds(time).unwrap_or(0)).serialize(to)
}
