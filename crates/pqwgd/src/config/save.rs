//! `SaveConfig`: writes the running tunnel's changes to the file, and changes nothing else in it.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::path::Path;

use pqwg_core::{Fingerprint, Prefix, Suite};

use super::document::{Block, Document};
use super::editor::FileEditor;
use super::prefixes::AddressSet;
use super::settings::{Model, Section, Setting};
use super::text::Text;
use super::validate::is_ourselves;
use super::values::PrefixList;
use super::{Config, Endpoint, Error, Interface, Peer};

/// Writes what `live` has changed since `baseline`, except where the file has changed too.
/// Comments, hooks, key files, `Include` and `DisallowedIPs` stay, and each peer stays in the file
/// that it came from.
///
/// `baseline` is what the file held when it was last loaded. Without one, it is taken as unchanged.
/// The `promoted` peers in it run under their next keys.
pub(crate) fn save(
    path: &Path,
    live: &Config,
    baseline: Option<&Config>,
    promoted: &HashSet<Fingerprint>,
) -> Result<(), Error> {
    let mut editor = FileEditor::open(path)?;
    let saved = &editor.config().clone();
    let base = baseline.unwrap_or(saved);
    let mut base_peers = by_key(base);
    let mut by_next_key = promoted_by_next_key(base, promoted);
    // The owner may have made the next key the key since.
    for key in saved.peers.iter().map(|peer| peer.key.fingerprint()) {
        if let Some(old) = by_next_key.remove(&key) {
            base_peers.remove(&old.key.fingerprint());
            base_peers.insert(key, old);
        }
    }
    let live = &under_their_old_keys(live, &by_next_key);
    let is_new = |peer: &Peer| !base_peers.contains_key(&peer.key.fingerprint());

    for &suite in Suite::ALL.iter() {
        let [base, in_file, running] =
            [base, saved, live].map(|it| it.interface.private_key(suite));
        // A key that one side has removed stays if a new peer needs it.
        let mut peers = saved.peers.iter().chain(&live.peers);
        let is_needed = peers.any(|peer| peer.key.suite() == suite && is_new(peer));
        let key = if in_file == base { running } else { in_file };
        let key = if is_needed { key.or(in_file).or(running) } else { key };
        if key != in_file {
            editor.set_private_key(suite, key);
        }
    }
    save_interface(&mut editor, &base.interface, &saved.interface, &live.interface);

    let mut unsaved = by_key(live);
    for (index, peer) in saved.peers.iter().enumerate() {
        let key = peer.key.fingerprint();
        match (base_peers.get(&key), unsaved.remove(&key).cloned()) {
            (Some(base), Some(live)) => save_peer(&mut editor, index, base, peer, live),
            (None, Some(live)) => {
                save_peer(&mut editor, index, &Peer::new(peer.key.clone()), peer, live);
            }
            // A list of peers that a mesh shares names us too, and that entry never runs.
            (Some(_), None) if !is_ourselves(peer, &live.interface) => editor.remove_peer(index),
            (_, None) => {}
        }
    }
    for peer in &live.peers {
        if unsaved.contains_key(&peer.key.fingerprint()) && is_new(peer) {
            editor.add_peer(peer)?;
        }
    }
    editor.commit()
}

fn promoted_by_next_key<'a>(
    base: &'a Config,
    promoted: &HashSet<Fingerprint>,
) -> HashMap<Fingerprint, &'a Peer> {
    let peers = base.peers.iter().filter(|peer| promoted.contains(&peer.key.fingerprint()));
    peers.filter_map(|peer| Some((peer.next_key.as_ref()?.fingerprint(), peer))).collect()
}

/// A peer that was promoted while `KeyUpdates` was off is still in the file under its old key.
fn under_their_old_keys(live: &Config, by_next_key: &HashMap<Fingerprint, &Peer>) -> Config {
    let mut live = live.clone();
    for peer in &mut live.peers {
        if let Some(old) = by_next_key.get(&peer.key.fingerprint()) {
            peer.key = old.key.clone();
        }
    }
    live
}

fn by_key(config: &Config) -> HashMap<Fingerprint, &Peer> {
    config.peers.iter().map(|peer| (peer.key.fingerprint(), peer)).collect()
}

/// The values to write, if only the tunnel has changed the setting.
fn change<M: Model>(setting: Setting, base: &M, saved: &M, live: &M) -> Option<Vec<Text>> {
    let [base, saved, live] = [base, saved, live].map(|model| model.written(setting));
    (saved == base && live != base).then_some(live)
}

/// Another order is no change.
fn keep_order<T: Clone + Eq + Hash>(saved: &[T], live: &mut Vec<T>) {
    if saved != live && HashSet::<&T>::from_iter(saved) == HashSet::from_iter(&*live) {
        *live = saved.to_vec();
    }
}

fn save_interface(editor: &mut FileEditor, base: &Interface, saved: &Interface, live: &Interface) {
    use Setting::*;
    let mut live = live.clone();
    keep_order(&saved.addresses, &mut live.addresses);
    for setting in [ListenPort, FwMark, Address, DNS, MTU] {
        if let Some(values) = change(setting, base, saved, &live) {
            let (document, block) = editor.interface_block();
            document.set(&block, setting, values);
        }
    }
}

fn save_peer(editor: &mut FileEditor, index: usize, base: &Peer, saved: &Peer, mut live: Peer) {
    keep_order(&saved.allowed_ips, &mut live.allowed_ips);
    // wg knows nothing of these.
    live.name = live.name.or_else(|| saved.name.clone());
    live.set_keys(saved.keys());
    live.invitation = saved.invitation.clone();
    // A name or a list outlives the address that it stands for today. Included files are often
    // another program's, so roaming alone does not rewrite them.
    let is_resolved = matches!(
        (&saved.endpoint, &live.endpoint),
        (
            Some(Endpoint::Name { .. } | Endpoint::Tcp(_) | Endpoint::List(_)),
            Some(Endpoint::Address(_))
        )
    );
    if live.endpoint.is_none() || is_resolved || editor.is_included(index) {
        live.endpoint = saved.endpoint.clone();
    }
    if live == *saved {
        return;
    }
    let (document, block) = editor.peer_block(index);
    for setting in Setting::of(Section::Peer).filter(|&setting| setting != Setting::PublicKey) {
        let Some(values) = change(setting, base, saved, &live) else { continue };
        document.set(&block, setting, values);
        if setting == Setting::AllowedIPs && would_cut(document, &block, &live.allowed_ips) {
            document.set(&block, Setting::DisallowedIPs, Vec::new());
        }
    }
}

fn would_cut(document: &Document, block: &Block, allowed: &[Prefix]) -> bool {
    let mut disallowed = PrefixList::default();
    for line in block.entries(Setting::DisallowedIPs) {
        disallowed.add(document.value(line)).expect("the parser has accepted this line");
    }
    let disallowed = AddressSet::new(disallowed.finish());
    allowed.iter().any(|&prefix| !disallowed.cut_from(prefix).eq([prefix]))
}

#[cfg(test)]
mod tests;
