//! `key retire`.

use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use pqwg_core::{Fingerprint, Suite, Token};

use super::file_of;
use super::usage::{Link, Usage, names};
use crate::cli::target::Target;
use crate::cli::{Outcome, output, reload};
use crate::config::Config;
use crate::config::editor::FileEditor;

pub fn retire(target: &Target, force: bool) -> Outcome {
    let file = file_of(target)?;
    let mut editor = FileEditor::open(&file)?;
    let (interface, usage) =
        (editor.config().interface.clone(), Usage::before_edit(&file, editor.config())?);
    let mut users: HashMap<Fingerprint, Vec<&Link>> = HashMap::new();
    for link in &usage.links {
        for key in BTreeSet::from_iter(usage.needed_by(link)) {
            users.entry(key).or_default().push(link);
        }
    }
    let in_use: BTreeSet<Suite> = usage.links.iter().map(|link| link.peer.suite()).collect();
    let (mut removed, mut report) = (Vec::new(), Vec::new());
    for key in interface.all_private_keys() {
        let (suite, name) = (key.suite(), key.public_key().fingerprint());
        let is_old = !interface.private_keys.contains(key);
        match users.get(&name) {
            None if is_old || is_left_behind(suite, editor.config(), &in_use) => {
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
        if !is_old && interface.upgrade_to == Some(suite) {
            editor.set_upgrade(None);
        }
    }
    forget(&mut editor, &removed)?;
    editor.commit()?;

    if report.is_empty() {
        output::note("There is no old key.");
    }
    report.iter().try_for_each(|line| output::print(format_args!("{line}\n")))?;
    if removed.is_empty() { reload::if_running(&file) } else { reload::to_stop_answering(&file) }
}

/// Whether the peers have gone on from `suite` to a stronger one, so that its last key is old too.
fn is_left_behind(suite: Suite, config: &Config, in_use: &BTreeSet<Suite>) -> bool {
    let interface = &config.interface;
    let place = |suite| interface.private_keys.iter().position(|key| key.suite() == suite);
    // A key that came after the stronger one may be waiting for its first peer.
    let has_followed = |&to: &Suite| {
        suite.can_move_to(to) && (interface.upgrade_to == Some(to) || place(suite) < place(to))
    };
    let is_awaited =
        interface.upgrade_to == Some(suite) && in_use.iter().any(|from| from.can_move_to(suite));
    // It tells the holder of a used token so.
    let mut tokens = config.peers.iter().filter_map(|peer| peer.invitation.as_ref());
    let answers_tokens =
        suite == Token::CARRIER && tokens.any(|it| it.token.expires() > SystemTime::now());
    in_use.iter().any(has_followed) && !(in_use.contains(&suite) || is_awaited || answers_tokens)
}

/// Takes the `removed` keys out of the peers' sections.
fn forget(editor: &mut FileEditor, removed: &[Fingerprint]) -> Outcome {
    let is_removed = |key: &Fingerprint| removed.contains(key);
    for index in 0..editor.config().peers.len() {
        let mut peer = editor.config().peers[index].clone();
        // Our own entry in a mesh's list, which would now be taken for a peer.
        if peer.public_keys().all(|key| is_removed(&key.fingerprint())) {
            editor.remove_peer(index);
            output::note("Removed the [Peer] that had this host's own old key.");
            continue;
        }
        let had_own = peer.own_key.take_if(|key| is_removed(key)).is_some();
        let had_next = peer.next_own_key.take_if(|key| is_removed(key)).is_some();
        peer.next_key.take_if(|_| had_next);
        if had_own || had_next {
            editor.update_peer(index, &peer)?;
        }
    }
    Ok(())
}
