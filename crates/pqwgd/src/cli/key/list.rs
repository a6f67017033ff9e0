//! `key list`.

use std::time::SystemTime;

use pqwg_core::{KeyChange, Suite};
use serde::Serialize;

use super::file_of;
use super::usage::{Link, Usage, names};
use crate::cli::columns::table;
use crate::cli::target::Target;
use crate::cli::{Outcome, output};
use crate::config::{Config, Interface, backup};
use crate::status::{describe_key_change, key_change_names};

/// Fields and reasons may be added within a version; none is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    /// `None` if the tunnel could not be asked.
    running: Option<bool>,
    key_updates: bool,
    upgrade_to: Option<&'static str>,
    keys: Vec<Key<'a>>,
    not_moved: Vec<Straggler<'a>>,
}

#[derive(Serialize)]
struct Key<'a> {
    suite: &'static str,
    fingerprint: String,
    old: bool,
    peers: Vec<&'a Link>,
}

#[derive(Serialize)]
struct Straggler<'a> {
    #[serde(flatten)]
    link: &'a Link,
    suite: &'static str,
    reason: &'static str,
    refusal: Option<&'static str>,
    explanation: String,
}

impl Serialize for Link {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let fingerprint = Some(self.peer.key.fingerprint().to_string());
        to.collect_map([("name", &self.peer.name), ("fingerprint", &fingerprint)])
    }
}

pub fn list(target: &Target, json: bool) -> Outcome {
    let file = file_of(target)?;
    let config = backup::load(&file, Config::load)?;
    let (interface, usage) = (&config.interface, Usage::of(&file, &config)?);
    let keys = interface.all_private_keys().rev().map(|key| {
        let fingerprint = key.public_key().fingerprint();
        Key {
            suite: key.suite().name(),
            fingerprint: fingerprint.to_string(),
            old: !interface.private_keys.contains(key),
            peers: usage
                .links
                .iter()
                .filter(|link| usage.key_of(link) == Some(fingerprint))
                .collect(),
        }
    });
    let document = Document {
        version: VERSION,
        running: usage.is_running,
        key_updates: interface.key_updates,
        upgrade_to: interface.upgrade_to.map(Suite::name),
        keys: keys.collect(),
        not_moved: usage
            .links
            .iter()
            .filter_map(|link| straggler(link, &usage, interface))
            .collect(),
    };
    if json {
        return output::print(serde_json::to_string(&document)? + "\n");
    }
    if usage.is_running == Some(false) {
        output::note(format_args!("{} is not running.", target.name));
    }
    output::print(tables(&document))
}

/// Why a link is not on our newest key, if it is not.
fn straggler<'a>(link: &'a Link, usage: &Usage, interface: &Interface) -> Option<Straggler<'a>> {
    let (peer, suite) = (&link.peer, link.peer.key.suite());
    let can_upgrade = interface.upgrade_to.is_some_and(|to| to != suite && suite.can_move_to(to));
    let is_behind =
        can_upgrade || usage.key_of(link) != usage.newest(suite) || peer.next_key.is_some();
    if peer.open_invitation().is_some() || !is_behind && link.key_change.is_none() {
        return None;
    }
    let fixed = |reason, explanation: &str| ((reason, None), explanation.to_owned());
    let ((reason, refusal), explanation) = match link.key_change {
        _ if peer.disabled || peer.has_expired(SystemTime::now()) => {
            fixed("disabled", "it is disabled or has expired")
        }
        _ if peer.next_key.is_some() && peer.next_own_key.is_none() => {
            fixed("next_key_unused", "it has not connected with its NextPublicKey yet")
        }
        Some(change) => (key_change_names(change), describe_key_change(change)),
        None if !interface.key_updates => {
            fixed("by_hand", "KeyUpdates is off here, so give it our new key by hand")
        }
        None if suite.uses_mceliece() && !can_upgrade => fixed(
            "by_hand",
            "Classic McEliece keys are too large to offer, so give it ours by hand",
        ),
        None if usage.is_running == Some(true) => {
            (key_change_names(KeyChange::UnderWay), describe_key_change(KeyChange::UnderWay))
        }
        None => fixed("not_running", "it follows once this interface runs"),
    };
    Some(Straggler { link, suite: suite.name(), reason, refusal, explanation })
}

fn tables(document: &Document) -> String {
    let keys = document.keys.iter().map(|key| {
        let peers = match key.peers.len() {
            0 => "0".to_owned(),
            count => format!("{count}: {}", names(&key.peers)),
        };
        let state = if key.old { "old" } else { "current" };
        [key.suite.to_owned(), key.fingerprint.clone(), state.to_owned(), peers]
    });
    let mut text = table(["SUITE", "KEY", "STATE", "PEERS"], keys);
    if !document.not_moved.is_empty() {
        let row = |it: &Straggler| [it.link.name(), it.suite.to_owned(), it.explanation.clone()];
        text += "\n";
        text += &table(["NOT MOVED", "SUITE", "WHY"], document.not_moved.iter().map(row));
    }
    text
}
