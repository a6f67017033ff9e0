//! The checks and limits that files, typed values and `wg` share.
//!
//! The table of settings names each setting's check. The parser makes it as it reads, so that its
//! errors have a line, and whatever it returns passes [`config`].

use std::collections::HashMap;

use pqwg_core::{Fingerprint, PeerKey, PrivateKey, Suite};
use subtle::ConstantTimeEq;

use super::error::{Error, expected, quote};
use super::net::{is_host_name, is_name_char};
use super::settings::{Model, Setting};
use super::{Config, Destination, Endpoint, Interface, Peer, Table, limits};

/// Checks a whole configuration.
pub(crate) fn config(config: &Config) -> Result<(), Error> {
    section(&config.interface)?;
    totals(config.peers.len(), config.peers.iter().map(|peer| peer.allowed_ips.len()).sum())?;
    // The hosts of a mesh may share one list of peers. As in WireGuard, each ignores itself.
    let check = if config.is_parsed { peer_or_ourselves } else { peer };
    config.peers.iter().try_for_each(|each| check(each, &config.interface))?;
    if let Some((_, second)) = repeated_peer(&config.peers) {
        let error = Error::new("it is listed twice; merge them or remove one");
        return Err(about_peer(error, config.peers[second].key.fingerprint()));
    }
    Ok(())
}

/// Checks each setting of an interface or a peer by itself.
pub(crate) fn section<M: Model>(model: &M) -> Result<(), Error> {
    Setting::of(M::SECTION).try_for_each(|it| model.check(it).map_err(|error| error.about(it)))
}

/// Checks one peer of `interface`, whose public key in that suite it derives if nothing has yet.
/// The core checks the range of its keepalive.
pub(crate) fn peer(peer: &Peer, interface: &Interface) -> Result<(), Error> {
    peer_or_ourselves(peer, interface)?;
    if is_ourselves(peer, interface) {
        return Err(about_peer(Error::new("its public key is our own"), peer.key.fingerprint()));
    }
    Ok(())
}

pub(crate) fn is_ourselves(peer: &Peer, interface: &Interface) -> bool {
    peer.public_keys().any(|key| interface.holds(key.suite(), key.fingerprint()))
}

fn peer_or_ourselves(peer: &Peer, interface: &Interface) -> Result<(), Error> {
    // First, because other errors name the peer by its key.
    if private_key_used_as_public(interface, peer).is_some() {
        return Err(Error::new("a peer's public key is the same as our private key"));
    }
    section(peer).map_err(|error| about_peer(error, peer.key.fingerprint()))
}

pub(crate) fn about_peer(error: Error, peer: Fingerprint) -> Error {
    error.about(short_name(peer))
}

/// Names the peer by as much of its fingerprint as tells it from others.
pub(crate) fn short_name(peer: Fingerprint) -> String {
    format!("peer {}…", &peer.to_string()[..8])
}

/// Checks the number of peers, and of the allowed prefixes that they have together.
pub(crate) fn totals(peers: usize, prefixes: usize) -> Result<(), Error> {
    for (count, limit, what) in
        [(peers, limits::PEERS, "peers"), (prefixes, limits::PREFIXES, "allowed prefixes")]
    {
        if count > limit {
            return Err(Error::new(format!("there are more {what} than the limit of {limit}")));
        }
    }
    Ok(())
}

/// In the suites whose public key is 32 bytes, it is spelled just like a private one.
pub(super) fn private_key_used_as_public<'a>(
    interface: &'a Interface,
    peer: &Peer,
) -> Option<&'a PrivateKey> {
    let short = peer.public_keys().filter(|key| key.suite().public_key_len() == 32);
    short.filter_map(PeerKey::load).find_map(|public| {
        interface.all_private_keys().find(|key| key.expose_bytes().ct_eq(public.as_bytes()).into())
    })
}

/// Each key with which somebody may call as `peer`.
pub(crate) fn names_of(peer: &Peer) -> impl Iterator<Item = Fingerprint> {
    let guest = peer.invitation.as_ref().map(|it| it.token.guest_key().fingerprint());
    peer.public_keys().map(PeerKey::fingerprint).chain(guest)
}

/// The indexes of the first two peers that have one key.
pub(crate) fn repeated_peer(peers: &[Peer]) -> Option<(usize, usize)> {
    let mut seen = HashMap::with_capacity(peers.len());
    let mut keys = peers
        .iter()
        .enumerate()
        .flat_map(|(index, peer)| names_of(peer).map(move |it| (it, index)));
    keys.find_map(|(key, index)| {
        Some((seen.insert(key, index).filter(|&first| first != index)?, index))
    })
}

pub(super) fn next_key(peer: &Peer) -> Result<(), Error> {
    let (from, is_agreed) = (peer.key.suite(), peer.next_own_key.is_some());
    Err(Error::new(match &peer.next_key {
        None if is_agreed => {
            "it is missing, and NextOwnKey needs it; add it, or remove both".to_owned()
        }
        Some(_) if peer.open_invitation().is_some() => "an invited peer has no key yet".to_owned(),
        Some(next) if *next == peer.key && !is_agreed => {
            "it is the same as PublicKey; remove it".to_owned()
        }
        Some(next) if !from.can_move_to(next.suite()) => format!(
            "a link cannot move from {from} to {}, which is weaker in some way; \
             to change the suite anyway, replace PublicKey",
            next.suite()
        ),
        _ => return Ok(()),
    }))
}

/// One place in each suite is kept for the present key, which `wg` may set at any time.
pub(super) fn old_keys(keys: &[PrivateKey]) -> Result<(), Error> {
    let limit = PrivateKey::MAX_PER_SUITE - 1;
    let count = |suite| keys.iter().filter(|key| key.suite() == suite).count();
    match Suite::ALL.iter().find(|&&suite| count(suite) > limit) {
        Some(suite) => Err(Error::new(format!(
            "there are more than {limit} old {suite} keys; remove one with `pqwgd key retire`"
        ))),
        None => Ok(()),
    }
}

pub(super) fn upgrade(suite: Option<Suite>) -> Result<(), Error> {
    if suite.is_some_and(Suite::uses_mceliece) {
        return Err(Error::new(
            "Classic McEliece keys are too large to hand over; use NextPublicKey",
        ));
    }
    Ok(())
}

pub(super) fn one_key_per_suite(keys: &[PrivateKey]) -> Result<(), Error> {
    for (index, key) in keys.iter().enumerate() {
        if keys[..index].iter().any(|earlier| earlier.suite() == key.suite()) {
            return Err(Error::new(format!("there are two {} keys; remove one", key.suite())));
        }
    }
    Ok(())
}

/// A domain goes into files and scripts, where it must stay one word.
pub(super) fn search_domain(domain: &str) -> Result<(), Error> {
    if domain == "~." || is_host_name(domain.strip_prefix('~').unwrap_or(domain)) {
        return Ok(());
    }
    Err(Error::new(format!(
        "{} is neither an IP address nor a domain; \
         give a server's address without a port, or a search domain",
        quote(domain)
    )))
}

pub(super) const MTU_RANGE: &str = "a number from 68 to 65535, usually 1280 to 1420";

pub(super) fn mtu(mtu: Option<u16>) -> Result<(), Error> {
    if let Some(mtu @ ..68) = mtu { Err(expected(&mtu.to_string(), MTU_RANGE)) } else { Ok(()) }
}

pub(super) fn table(table: &Table) -> Result<(), Error> {
    match table {
        Table::Name(name) if !is_host_name(name) => {
            Err(expected(name, "auto, off, or a routing table's number or name"))
        }
        _ => Ok(()),
    }
}

pub(super) fn destinations(list: &[Destination]) -> Result<(), Error> {
    if list.len() > limits::DESTINATIONS {
        let limit = limits::DESTINATIONS;
        return Err(Error::new(format!("there are more items than the limit of {limit}")));
    }
    Ok(())
}

/// A typed hook may have several lines, though it can then not be written to a file.
pub(super) fn hook(command: &str) -> Result<(), Error> {
    if command.len() > limits::LINE {
        Err(Error::new(format!("it is longer than the limit of {} MiB", limits::LINE >> 20)))
    } else if command.contains('\0') {
        Err(Error::new("it holds a NUL character"))
    } else {
        Ok(())
    }
}

pub(super) fn endpoint(endpoint: &Option<Endpoint>) -> Result<(), Error> {
    endpoint.iter().try_for_each(Endpoint::check)
}

/// Directory services put `@`, `\` and `$` in names.
pub(super) fn user(user: &str) -> Result<(), Error> {
    let allowed = |c| is_name_char(c) || matches!(c, '@' | '\\' | '$');
    if (1..=limits::NAME).contains(&user.len()) && user.chars().all(allowed) {
        return Ok(());
    }
    Err(expected(user, "a user's name or number"))
}

pub(super) fn peer_name(name: &str) -> Result<(), Error> {
    if name.len() > limits::NAME {
        Err(Error::new(format!("it is longer than the limit of {} bytes", limits::NAME)))
    } else if name.contains(['\n', '\0']) {
        Err(Error::new("it holds a line break or a NUL character"))
    } else {
        Ok(())
    }
}
