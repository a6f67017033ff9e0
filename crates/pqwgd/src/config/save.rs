//! `SaveConfig`: brings the file in line with the running tunnel, and changes nothing else in it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::io;
use std::path::Path;

use pqwg_core::Prefix;

use super::document::{Block, Document};
use super::editor::{Editor, name_as_value};
use super::prefixes::Holes;
use super::render::{dns, list};
use super::syntax::Key;
use super::{Config, Endpoint, Error, Interface, Peer, values};

/// Writes what differs between `live` and the file. Comments, hooks, key files, `Include` and
/// `DisallowedIPs` stay, and each peer stays in the file that it came from.
pub(crate) fn save(path: &Path, live: &Config) -> io::Result<()> {
    rewrite(path, live).map_err(io::Error::other)
}

fn rewrite(path: &Path, live: &Config) -> Result<(), Error> {
    let mut editor = Editor::open(path)?;
    let saved = editor.config().clone();
    save_private_keys(&mut editor, &saved.interface, &live.interface);
    save_interface(&mut editor.documents[0], &saved.interface, &live.interface);

    let mut unsaved: HashMap<_, &Peer> =
        live.peers.iter().map(|peer| (peer.key.fingerprint(), peer)).collect();
    for (index, old) in saved.peers.iter().enumerate() {
        let Some(new) = unsaved.remove(&old.key.fingerprint()) else {
            editor.remove_peer(index);
            continue;
        };
        let is_included = editor.parsed.peer_places[index].file > 0;
        let (document, block) = editor.peer_block(index);
        save_peer(document, &block, old, new);
        // Included files are often another program's, so roaming alone does not rewrite them.
        if !is_included {
            save_endpoint(document, &block, old, new);
        }
    }
    for peer in live.peers.iter().filter(|peer| unsaved.contains_key(&peer.key.fingerprint())) {
        editor.add_peer(peer)?;
    }
    editor.stage()?.commit()
}

fn set(document: &mut Document, block: &Block, key: Key, value: Option<impl ToString>) {
    document.replace(
        block,
        &block.entries(&[key]),
        key,
        value.map(|value| value.to_string()).as_deref(),
    );
}

fn same_set<T: Eq + Hash>(a: &[T], b: &[T]) -> bool {
    a == b || HashSet::<&T>::from_iter(a) == HashSet::from_iter(b)
}

/// A changed key is written inline: a key file is never overwritten.
fn save_private_keys(editor: &mut Editor, old: &Interface, new: &Interface) {
    for gone in old.private_keys.iter().filter(|key| !new.private_keys.contains(key)) {
        let given =
            editor.parsed.private_keys.iter().filter(|(_, key)| key.suite() == gone.suite());
        let numbers: Vec<usize> = given.map(|(place, _)| place.line).collect();
        let block = editor.documents[0].interface();
        let mut lines = block.entries(&[Key::PrivateKey, Key::PrivateKeyFile]);
        lines.retain(|line| numbers.contains(&line.number));
        let successor = new.private_keys.iter().find(|key| key.suite() == gone.suite());
        editor.documents[0].replace(
            &block,
            &lines,
            Key::PrivateKey,
            successor.map(|key| key.expose_text()).as_deref(),
        );
    }
    for key in &new.private_keys {
        if old.private_keys.iter().all(|held| held.suite() != key.suite()) {
            editor.add_private_key(key);
        }
    }
}

fn save_interface(document: &mut Document, old: &Interface, new: &Interface) {
    let mut set = |key, value: Option<String>| {
        let block = document.interface();
        set(document, &block, key, value);
    };
    if old.listen_port != new.listen_port {
        set(Key::ListenPort, list(new.listen_port));
    }
    if old.fwmark != new.fwmark {
        set(Key::FwMark, new.fwmark.map(|mark| format!("{mark:#x}")));
    }
    if !same_set(&old.addresses, &new.addresses) {
        set(Key::Address, list(&new.addresses));
    }
    if dns(old) != dns(new) {
        set(Key::DNS, dns(new));
    }
    if old.mtu != new.mtu {
        set(Key::MTU, list(new.mtu));
    }
}

fn save_peer(document: &mut Document, block: &Block, old: &Peer, new: &Peer) {
    if let Some(name) = new.name.as_deref().filter(|_| old.name != new.name) {
        set(document, block, Key::Name, Some(name_as_value(name)));
    }
    if old.preshared_key != new.preshared_key {
        let lines = block.entries(&[Key::PresharedKey, Key::PresharedKeyFile]);
        let text = new.preshared_key.as_ref().map(|key| key.expose_text());
        document.replace(block, &lines, Key::PresharedKey, text.as_deref());
    }
    if old.persistent_keepalive != new.persistent_keepalive {
        set(
            document,
            block,
            Key::PersistentKeepalive,
            new.persistent_keepalive.map(|every| every.as_secs()),
        );
    }
    if !same_set(&old.allowed_ips, &new.allowed_ips) {
        set(document, block, Key::AllowedIPs, list(&new.allowed_ips));
        if would_cut(document, block, &new.allowed_ips) {
            set(document, block, Key::DisallowedIPs, None::<&str>);
        }
    }
}

fn would_cut(document: &Document, block: &Block, allowed: &[Prefix]) -> bool {
    let mut disallowed = Vec::new();
    for line in block.entries(&[Key::DisallowedIPs]) {
        values::add_prefixes(document.value(line), &mut disallowed)
            .expect("the parser has accepted this line");
    }
    let holes = Holes::new(disallowed);
    allowed.iter().any(|&prefix| !holes.cut_from(prefix).eq([prefix]))
}

/// A name outlives the address that it stands for today.
fn save_endpoint(document: &mut Document, block: &Block, old: &Peer, new: &Peer) {
    let is_resolved = matches!(
        (&old.endpoint, &new.endpoint),
        (Some(Endpoint::Name { .. }), Some(Endpoint::Address(_)))
    );
    if new.endpoint.is_some() && old.endpoint != new.endpoint && !is_resolved {
        set(document, block, Key::Endpoint, new.endpoint.as_ref());
    }
}

#[cfg(test)]
mod tests;
