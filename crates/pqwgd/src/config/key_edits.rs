//! What a running tunnel writes into its own file as keys change.
//!
//! The edits come from the process that faces the network, so each is judged against the file. A
//! peer's words reach it only as a key that was parsed, and is printed anew.

use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use pqwg_core::{Fingerprint, PeerKey, PeerKeys, PrivateKey, Suite};
use serde::{Deserialize, Serialize};

use super::editor::FileEditor;
use super::{Config, Error, Interface, Peer, validate};

/// One rewrite of the file.
#[derive(Clone, Default)]
pub(crate) struct KeyEdits {
    /// Keys that peers have asked for.
    pub new_keys: Vec<PrivateKey>,
    pub peers: Vec<PeerEdit>,
}

#[derive(Clone)]
pub(crate) struct PeerEdit {
    pub peer: Fingerprint,
    pub change: PeerChange,
}

#[derive(Clone)]
pub(crate) enum PeerChange {
    /// With the next key that the tunnel has had for it so far.
    Keys(PeerKeys, Option<Fingerprint>),
    EndInvitation,
}

/// Why one edit was left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display, Serialize, Deserialize)]
pub(crate) enum Conflict {
    #[display("the key is ours, or another peer's")]
    KeyInUse,
    #[display("the file differs from what runs; reload it")]
    FileDiffers,
    #[display(
        "a hook or `wg set` configures it under its present key, which would not survive a \
         restart; put those settings into its section, where PresharedKeyFile can give a secret"
    )]
    NamedElsewhere,
}

/// For each new key, and then for each peer's edit.
pub(crate) type Outcomes = Vec<Result<(), Conflict>>;

impl PeerChange {
    pub fn apply_to(&self, peer: &mut Peer) {
        match self {
            PeerChange::Keys(keys, _) => {
                // The file's own, which knows where it loads from.
                let known =
                    |key: &_| peer.public_keys().find(|it| *it == key).unwrap_or(key).clone();
                let mut keys = keys.clone();
                keys.key = known(&keys.key);
                keys.next_key = keys.next_key.as_ref().map(known);
                peer.set_keys(keys);
            }
            PeerChange::EndInvitation => {
                if let Some(invitation) = &mut peer.invitation {
                    invitation.is_used = true;
                    invitation.settings = Default::default();
                }
            }
        }
    }
}

impl KeyEdits {
    /// Leaves those that were made.
    pub fn retain_made(&mut self, outcomes: &Outcomes) {
        let mut outcomes = outcomes.iter();
        self.new_keys.retain(|_| outcomes.next().is_some_and(Result::is_ok));
        self.peers.retain(|_| outcomes.next().is_some_and(Result::is_ok));
    }

    pub fn apply_to(&self, config: &mut Config) {
        config.interface.private_keys.extend(self.new_keys.iter().cloned());
        let places = places(config);
        for edit in &self.peers {
            if let Some(&index) = places.get(&edit.peer) {
                edit.change.apply_to(&mut config.peers[index]);
            }
        }
    }

    /// Makes those that the file allows. They are on disk when it returns.
    pub fn write(&self, path: &Path) -> Result<Outcomes, Error> {
        if !path.is_file() {
            return Err(Error::new("it is not a regular file").in_file(path));
        }
        let mut editor = FileEditor::open(path)?;
        let mut outcomes = Vec::new();
        let mut suites: Vec<Suite> =
            editor.config().interface.all_private_keys().map(PrivateKey::suite).collect();
        for key in &self.new_keys {
            let is_allowed =
                may_make_key(editor.config(), key.suite()) && !suites.contains(&key.suite());
            if is_allowed {
                editor.add_private_key(key)?;
                suites.push(key.suite());
            }
            outcomes.push(is_allowed.then_some(()).ok_or(Conflict::FileDiffers));
        }

        let (mut places, mut edited) = (places(editor.config()), HashMap::new());
        for edit in &self.peers {
            outcomes.push(places.get(&edit.peer).copied().ok_or(Conflict::FileDiffers).and_then(
                |index| {
                    let old = edited.get(&index).unwrap_or(&editor.config().peers[index]);
                    let new = judge(edit, old, editor.config())?;
                    let is_taken = |key| places.get(&key).is_some_and(|&holder| holder != index);
                    if validate::names_of(&new).any(is_taken) {
                        return Err(Conflict::KeyInUse);
                    }
                    places.extend(validate::names_of(&new).map(|key| (key, index)));
                    edited.insert(index, new);
                    Ok(())
                },
            ));
        }
        // A used token is kept only to say so, and its holder can tell that it has expired.
        let now = SystemTime::now();
        for (index, peer) in editor.config().peers.iter().enumerate() {
            if peer.invitation.as_ref().is_some_and(|it| it.is_used && it.token.expires() < now) {
                edited.entry(index).or_insert_with(|| peer.clone()).invitation = None;
            }
        }
        for (index, peer) in edited {
            editor.update_peer(index, &peer)?;
        }
        editor.commit().map(|()| outcomes)
    }
}

/// Each peer's index, by all its keys.
fn places(config: &Config) -> HashMap<Fingerprint, usize> {
    let peers = config.peers.iter().enumerate();
    peers.flat_map(|(index, peer)| validate::names_of(peer).map(move |key| (key, index))).collect()
}

fn may_make_key(file: &Config, suite: Suite) -> bool {
    let may_ask = |peer: &Peer| peer.endpoint.is_some() && peer.key.suite().can_move_to(suite);
    file.interface.key_updates && !suite.uses_mceliece() && file.peers.iter().any(may_ask)
}

/// What `edit` makes of the section `old`, if the file allows it.
fn judge(edit: &PeerEdit, old: &Peer, file: &Config) -> Result<Peer, Conflict> {
    let mut new = old.clone();
    edit.change.apply_to(&mut new);
    let PeerChange::Keys(_, former_next) = edit.change else {
        return old.open_invitation().is_none().then_some(new).ok_or(Conflict::FileDiffers);
    };
    // A key of ours may have been retired since the tunnel read the file.
    let is_held = |suite: Suite, own: Option<Fingerprint>| {
        !suite.uses_mceliece() && own.is_some_and(|own| file.interface.holds(suite, own))
    };
    let is_allowed = if let Some(invitation) = old.open_invitation() {
        new.key.suite() == invitation.token.suite()
            && is_held(new.key.suite(), new.own_key)
            && new.key.load().is_some()
    } else {
        let next = old.next_key.as_ref().map(|key| key.fingerprint());
        // The second is a promotion that only the state file has had.
        let is_in_step = (old.key.fingerprint(), next) == (edit.peer, former_next)
            || (next, former_next) == (Some(edit.peer), None);
        let is_new_pair = (&new.next_key, new.next_own_key) != (&old.next_key, old.next_own_key);
        let next_is_usable =
            new.next_key.as_ref().filter(|_| is_new_pair).is_none_or(|next| {
                is_held(next.suite(), new.next_own_key) && next.load().is_some()
            });
        file.interface.key_updates
            && is_in_step
            && old.public_keys().any(|it| *it == new.key)
            && next_is_usable
    };
    if !is_allowed || validate::next_key(&new).is_err() {
        return Err(Conflict::FileDiffers);
    }
    let is_added = |key: &&PeerKey| old.public_keys().all(|known| known != *key);
    if new
        .public_keys()
        .filter(is_added)
        .any(|key| file.interface.holds(key.suite(), key.fingerprint()))
        || validate::private_key_used_as_public(&file.interface, &new).is_some()
    {
        return Err(Conflict::KeyInUse);
    }
    if new.public_keys().any(|key| is_added(&key)) && is_named_by_hook(old, &file.interface) {
        return Err(Conflict::NamedElsewhere);
    }
    Ok(new)
}

fn is_named_by_hook(peer: &Peer, interface: &Interface) -> bool {
    let Interface { pre_up, post_up, pre_down, post_down, .. } = interface;
    let name = peer.key.fingerprint().to_string();
    [pre_up, post_up, pre_down, post_down].into_iter().flatten().any(|hook| hook.contains(&name))
}

#[cfg(test)]
mod tests;
