//! `key retire`.

use std::collections::{BTreeSet, HashMap};

use pqwg_core::{Fingerprint, Suite};

use super::file_of;
use super::usage::{Link, Usage, names};
use crate::cli::target::Target;
use crate::cli::{Outcome, output, reload};
use crate::config::editor::FileEditor;

pub fn retire(target: &Target, force: bool) -> Outcome {
    let file = file_of(target)?;
    let mut editor = FileEditor::open(&file)?;
    let (interface, usage) =
        (editor.config().interface.clone(), Usage::of(&file, editor.config())?);
    let mut users: HashMap<Fingerprint, Vec<&Link>> = HashMap::new();
    for link in &usage.links {
        for key in BTreeSet::from_iter(usage.needed_by(link)) {
            users.entry(key).or_default().push(link);
        }
    }
    let in_use: BTreeSet<Suite> = usage.links.iter().map(|link| link.peer.suite()).collect();
    // The last key of a suite is old too, once its peers have gone on to a stronger one.
    let is_left_behind = |suite: Suite| {
        interface.upgrade_to != Some(suite)
            && !in_use.contains(&suite)
            && in_use.iter().any(|&stronger| suite.can_move_to(stronger))
    };

    let (mut removed, mut report) = (Vec::new(), Vec::new());
    for key in interface.all_private_keys() {
        let (suite, name) = (key.suite(), key.public_key().fingerprint());
        let is_old = !interface.private_keys.contains(key);
        match users.get(&name) {
            None if is_old || is_left_behind(suite) => {
                report.push(format!("Removed the {suite} key {name}."))
            }
            Some(links) if is_old && force => {
                let stranded = links.iter().filter(|link| {
                    usage.key_of(link) == Some(name) || link.peer.next_own_key == Some(name)
                });
                let stranded: Vec<String> = stranded.map(|link| link.name()).collect();
                let whom =
                    if stranded.is_empty() { "nobody".to_owned() } else { stranded.join(", ") };
                report.push(format!("Removed the {suite} key {name}, which cuts off {whom}."));
            }
            Some(links) if is_old => {
                report.push(format!("Kept the {suite} key {name}, for {}.", names(links)));
                continue;
            }
            _ => continue,
        }
        editor.remove_private_key(key);
        removed.push(name);
    }
    forget(&mut editor, &removed)?;
    editor.commit()?;

    if report.is_empty() {
        output::note("There is no old key.");
    }
    report.iter().try_for_each(|line| output::print(format_args!("{line}\n")))?;
    if removed.is_empty() { reload::if_running(&file) } else { reload::to_stop_answering(&file) }
}

/// Takes the `removed` keys out of the peers' sections.
fn forget(editor: &mut FileEditor, removed: &[Fingerprint]) -> Outcome {
    let is_removed = |key: &Fingerprint| removed.contains(key);
    for index in 0..editor.config().peers.len() {
        let mut peer = editor.config().peers[index].clone();
        let had_own = peer.own_key.take_if(|key| is_removed(key)).is_some();
        let had_next = peer.next_own_key.take_if(|key| is_removed(key)).is_some();
        peer.next_key.take_if(|_| had_next);
        if had_own || had_next {
            editor.update_peer(index, &peer)?;
        }
    }
    Ok(())
}
