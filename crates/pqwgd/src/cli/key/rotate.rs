//! `key rotate`.

use std::collections::BTreeSet;

use pqwg_core::{PrivateKey, Suite};

use super::file_of;
use super::usage::Usage;
use crate::cli::target::Target;
use crate::cli::{Outcome, keys, output, reload};
use crate::config::editor::FileEditor;
use crate::config::{Escaped, Interface};

pub fn rotate(target: &Target, wanted: Option<Suite>) -> Outcome {
    let file = file_of(target)?;
    let in_file = |error: &dyn std::fmt::Display| format!("{}: {error}", Escaped(file.display()));
    let mut editor = FileEditor::open(&file)?;
    editor.config().warnings().iter().for_each(output::warn);
    let (interface, usage) =
        (editor.config().interface.clone(), Usage::before_edit(&file, editor.config())?);
    let in_use: BTreeSet<Suite> = usage.links.iter().map(|link| link.peer.suite()).collect();

    let mut suites: BTreeSet<Suite> = wanted.map_or(in_use.clone(), |suite| [suite].into());
    if suites.is_empty() {
        suites.extend(interface.private_keys.iter().map(PrivateKey::suite));
    }
    if suites.is_empty() {
        return Err(in_file(&"there is no key to rotate; name a suite with --suite").into());
    }
    let mut made = Vec::new();
    for &suite in &suites {
        keys::refuse_key_from_hook(editor.config(), suite).map_err(|it| in_file(&it))?;
        if usage.set_elsewhere.contains(&suite) {
            let advice = "give it as PrivateKey or PrivateKeyFile first";
            return Err(in_file(&format_args!(
                "it lacks the {suite} private key that runs; {advice}"
            ))
            .into());
        }
        if interface.old_private_keys.iter().filter(|it| it.suite() == suite).count() + 1
            >= PrivateKey::MAX_PER_SUITE
            && interface.private_key(suite).is_some()
        {
            let advice =
                "`pqwgd key retire` makes room, and `pqwgd key list` shows who holds it up";
            let limit = PrivateKey::MAX_PER_SUITE;
            return Err(
                in_file(&format_args!("there are {limit} {suite} keys already; {advice}")).into()
            );
        }
        keys::note_if_weakened(suite);
        let key = crate::generate_key(suite)?;
        made.push(keys::public_key(&key, "the new"));
        editor.rotate_private_key(&key)?;
    }
    let upgrade = wanted.filter(|&suite| is_upgrade(&interface, &in_use, suite));
    if upgrade.is_some() {
        editor.set_upgrade(upgrade);
    }
    editor.commit()?;

    for key in made {
        output::print(format_args!("Made the {} key {}.\n", key.suite(), key.fingerprint()))?;
    }
    if let Some(suite) = upgrade {
        output::note(format_args!(
            "Set `UpgradeTo = {suite}`, which peers in weaker suites follow."
        ));
    }
    let name =
        if target.is_file() { Escaped(file.display()).to_string() } else { target.name.clone() };
    let offered = suites.iter().filter(|it| interface.key_updates && !it.uses_mceliece());
    let can_follow = |from: Suite| {
        offered.clone().any(|&to| from == to || wanted.is_some() && from.can_move_to(to))
    };
    let count = usage.links.iter().filter(|link| can_follow(link.peer.suite())).count();
    if !interface.key_updates {
        let upgrade = wanted.map(|it| format!(" and `UpgradeTo = {it}`")).unwrap_or_default();
        output::note(format_args!(
            "KeyUpdates is off, so no peer is told, and each goes on with the key that it has. \
             Change them by hand, or set `KeyUpdates = on`{upgrade} and reload."
        ));
    } else if count == 0 && !usage.links.is_empty() {
        output::note(
            "No peer can be offered it: a link never gets weaker, and McEliece keys go by hand.",
        );
    } else {
        let peers = if count == 1 { "peer" } else { "peers" };
        output::note(format_args!(
            "Offering it to {count} {peers}; `pqwgd key list {name}` shows who has moved."
        ));
    }
    reload::if_running(&file)
}

/// Whether `UpgradeTo` should name `suite`. One that leads further stays.
fn is_upgrade(interface: &Interface, in_use: &BTreeSet<Suite>, suite: Suite) -> bool {
    interface.key_updates
        && !suite.uses_mceliece()
        && in_use.iter().any(|&from| from != suite && from.can_move_to(suite))
        && interface.upgrade_to.is_none_or(|set| !suite.can_move_to(set))
}
