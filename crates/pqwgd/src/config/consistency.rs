//! Mistakes that show only in a parsed configuration as a whole, with the lines that they are on.

use std::collections::HashMap;

use pqwg_core::{Prefix, PrivateKey, Suite};

use super::parser::{Location, Parsed};
use super::{Error, keys, validate};

pub(super) fn check(parsed: &mut Parsed) -> Result<(), Error> {
    refuse_repeated_peers(parsed)?;
    refuse_confused_keys(parsed)?;
    require_private_keys(parsed)?;
    move_shared_prefixes(parsed);
    warn_of_doubtful_peers(parsed);
    let interface = &parsed.config.interface;
    let lacks_key = |suite| interface.all_private_keys().all(|key| key.suite() != suite);
    let idle_settings = [
        (!interface.kill_switch && !interface.kill_switch_allow.is_empty())
            .then_some("KillSwitchAllow has no effect without `KillSwitch = on`"),
        (interface.upgrade_to.is_some() && !interface.key_updates)
            .then_some("UpgradeTo has no effect without `KeyUpdates = on`"),
        (interface.upgrade_to.is_some_and(lacks_key))
            .then_some("UpgradeTo has no effect without a PrivateKey in its suite"),
    ];
    for message in idle_settings.into_iter().flatten() {
        parsed.warn(message, Location { file: 0, line: 0 });
    }
    Ok(())
}

/// How a message at `from` points to the peer at `index`.
fn peer_at(parsed: &Parsed, index: usize, from: Location) -> String {
    let Location { file, line } = parsed.peer_headers[index];
    match &parsed.files[file] {
        Some(path) if file != from.file => format!("at {}:{line}", path.display()),
        _ => format!("at line {line}"),
    }
}

fn refuse_repeated_peers(parsed: &Parsed) -> Result<(), Error> {
    let Some((first, second)) = validate::repeated_peer(&parsed.config.peers) else {
        return Ok(());
    };
    let at = parsed.peer_headers[second];
    let first = peer_at(parsed, first, at);
    let message =
        format!("this peer repeats the public key of the peer {first}; merge them or remove one");
    Err(parsed.locate(Error::new(message), at))
}

fn refuse_confused_keys(parsed: &Parsed) -> Result<(), Error> {
    for (index, peer) in parsed.config.peers.iter().enumerate() {
        if let Some(confused) = validate::private_key_used_as_public(&parsed.config.interface, peer)
            && let Some(&(at, _)) = parsed
                .old_private_keys
                .iter()
                .chain(&parsed.private_keys)
                .rfind(|(_, key)| key == confused)
        {
            let message = format!(
                "the private key is the same as the public key of the peer {}; \
                 PrivateKey takes this host's private key, and PublicKey the other host's public key",
                peer_at(parsed, index, at)
            );
            return Err(parsed.locate(Error::new(message), at));
        }
    }
    Ok(())
}

fn require_private_keys(parsed: &mut Parsed) -> Result<(), Error> {
    let interface = &parsed.config.interface;
    // wg-quick's manual shows `PostUp = wg set %i private-key …`, for keys kept in a password store.
    let has_hook = !interface.post_up.is_empty() || !interface.pre_up.is_empty();
    let mut suites: Vec<Suite> = interface.all_private_keys().map(PrivateKey::suite).collect();
    for index in 0..parsed.config.peers.len() {
        let (peer, at) = (&parsed.config.peers[index], parsed.peer_headers[index]);
        // Once it has moved on, we need no key in the suite that it came from.
        let (suite, which) = match &peer.next_key {
            Some(next) => (next.suite(), "next suite"),
            None => (peer.suite(), "suite"),
        };
        if suites.contains(&suite) {
            continue;
        }
        let cause =
            format!("this peer's {which} is {suite}, but [Interface] has no {suite} private key");
        if suite != Suite::WireGuard || !has_hook {
            let message = format!("{cause}; add a PrivateKey from `pqwgd genkey --suite {suite}`");
            return Err(parsed.locate(Error::new(message), at));
        }
        parsed.warn(format!("{cause}; it can connect once a hook sets one"), at);
        suites.push(suite);
    }
    Ok(())
}

/// As in wg, a prefix belongs to the last peer that lists it.
fn move_shared_prefixes(parsed: &mut Parsed) {
    if parsed.config.peers.len() < 2 {
        return;
    }
    let mut owners: HashMap<Prefix, usize> = HashMap::with_capacity(parsed.config.peers.len());
    for index in (0..parsed.config.peers.len()).rev() {
        let mut lost = None;
        parsed.config.peers[index].allowed_ips.retain(|&prefix| {
            let owner = *owners.entry(prefix).or_insert(index);
            if owner != index {
                lost.get_or_insert((prefix, owner));
            }
            owner == index
        });
        if let Some((prefix, owner)) = lost {
            let at = parsed.peer_headers[index];
            let owner = peer_at(parsed, owner, at);
            parsed.warn(
                format!("this peer loses {prefix} to the peer {owner}; give each its own"),
                at,
            );
        }
    }
}

fn warn_of_doubtful_peers(parsed: &mut Parsed) {
    let mut names = HashMap::new();
    let mut warnings = Vec::new();
    for (index, peer) in parsed.config.peers.iter().enumerate() {
        let at = parsed.peer_headers[index];
        if let Some(earlier) = peer.name.as_deref().and_then(|name| names.insert(name, index)) {
            let earlier = peer_at(parsed, earlier, at);
            warnings.push((format!("this peer has the same name as the one {earlier}"), at));
        }
        if peer.public_keys().any(keys::may_be_private) {
            let cause = "no public key ends as this one does, so it may be the peer's private key";
            warnings.push((format!("{cause}; `pqwgd pubkey` prints the public one"), at));
        }
        // Deriving a McEliece key takes too long for a warning.
        if peer.public_keys().any(|key| key.suite().uses_mceliece()) {
            continue;
        }
        let interface = &parsed.config.interface;
        if validate::is_ourselves(peer, interface) {
            warnings.push(("this peer has our own public key, and is ignored".to_owned(), at));
        }
        let mut halves = peer.public_keys().zip([peer.own_key, peer.next_own_key]);
        if halves.any(|(key, own)| own.is_some_and(|own| !interface.holds(key.suite(), own))) {
            let cause = "this peer's OwnKey or NextOwnKey is none of our keys";
            warnings.push((format!("{cause}; restore that key, or remove the line"), at));
        }
    }
    warnings.into_iter().for_each(|(message, at)| parsed.warn(message, at));
}
