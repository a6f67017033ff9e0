//! `peer invite`, `add`, `list`, `disable`, `enable` and `remove`.
//!
//! An edit that changes nothing reloads too, since its last run may not have got so far.

mod add;
mod addresses;
mod enrolment;
mod invite;
mod list;
mod routes;

use std::path::Path;
use std::time::SystemTime;

pub use add::add;
pub use enrolment::client_file;
pub use invite::invite;
pub use list::list;

use super::args::PeerArgs;
use super::{Outcome, output, reload};
use crate::config::editor::FileEditor;
use crate::config::{Config, Escaped, Peer};

pub fn remove(PeerArgs { config: file, name }: &PeerArgs, if_present: bool) -> Outcome {
    let mut editor = FileEditor::open(file)?;
    match find(editor.config(), file, name)? {
        Some(index) => {
            addresses::free(&mut editor, index);
            editor.remove_peer(index);
            editor.commit()?;
            output::note(format_args!("Removed {}.", Escaped(name)));
        }
        None if if_present => {
            drop(editor);
            output::note(format_args!("{} is removed already.", Escaped(name)));
        }
        None => return Err(unknown(file, name).into()),
    }
    // Scripts for wg-quick's hubs count on a plain `remove` to succeed there.
    if if_present { reload::to_cut_off(file) } else { reload::if_running(file) }
}

pub fn set_disabled(PeerArgs { config: file, name }: &PeerArgs, disabled: bool) -> Outcome {
    let mut editor = FileEditor::open(file)?;
    let index = find(editor.config(), file, name)?.ok_or_else(|| unknown(file, name))?;
    let old = editor.config().peers[index].clone();
    let new = Peer { disabled, ..old.clone() };
    editor.update_peer(index, &new)?;
    editor.commit()?;
    let name = Escaped(name);
    output::note(match (old.disabled, disabled) {
        (false, true) => format!("Disabled {name}."),
        (true, false) => format!("Enabled {name}."),
        (true, true) => format!("{name} is disabled already."),
        (false, false) => format!("{name} is enabled already."),
    });
    if !disabled {
        warn_if_refused(&new, name.0);
    }
    if disabled { reload::to_cut_off(file) } else { reload::if_running(file) }
}

fn warn_if_refused(peer: &Peer, name: &str) {
    let name = Escaped(name);
    if peer.disabled {
        output::warn(format_args!("{name} stays refused until `pqwgd peer enable`"));
    }
    if peer.has_expired(SystemTime::now()) {
        output::warn(format_args!("{name} has expired, and stays refused; change its Expires"));
    }
}

/// The index of the peer that has this name or fingerprint.
fn find(hub: &Config, file: &Path, name: &str) -> Outcome<Option<usize>> {
    let is_meant = |peer: &Peer| {
        peer.name.as_deref() == Some(name)
            || peer.public_keys().any(|key| Ok(key.fingerprint()) == name.parse())
    };
    let meant: Vec<usize> = (0..hub.peers.len()).filter(|&it| is_meant(&hub.peers[it])).collect();
    if meant.len() > 1 {
        let (file, count, name) = (Escaped(file.display()), meant.len(), Escaped(name));
        return Err(format!("{file}: {count} peers are named {name}; give a fingerprint").into());
    }
    Ok(meant.first().copied())
}

fn unknown(file: &Path, name: &str) -> String {
    let (file, name) = (Escaped(file.display()), Escaped(name));
    format!("{file}: no peer is named {name}; `pqwgd peer list` lists the peers")
}
