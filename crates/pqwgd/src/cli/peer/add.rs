//! `peer add`.

use std::path::Path;

use pqwg_core::{Protocol, PublicKey, Suite};

use super::enrolment::{Enrolment, client_file, reload_hub};
use crate::cli::args::PeerAddArgs;
use crate::cli::{Outcome, keys, output, wrong_usage};
use crate::config::{self, Config, Escaped, Interface, Text, name};

pub fn add(args: &PeerAddArgs) -> Outcome {
    if args.qr && args.suite != Some(Suite::WireGuard) {
        return Err(wrong_usage(
            "the stock phone apps speak only classical WireGuard; use --qr with --suite wireguard",
        ));
    }
    let Some(mut enrolment) = Enrolment::begin(args)? else { return Ok(()) };
    let mut client = Interface::default();
    let key = match &args.public_key_file {
        Some(file) => given_key(file, args.suite)?,
        None => {
            client.private_keys.push(crate::generate_key(enrolment.suite())?);
            keys::public_key(&client.private_keys[0], "the peer's")
        }
    };
    let suite = key.suite();
    keys::note_if_weakened(suite);
    refuse_known_key(enrolment.editor.config(), &key).map_err(|it| enrolment.in_file(it))?;

    let (hub_key, mut peer) = (enrolment.hub_key(suite)?, enrolment.section(key.into())?);
    let hub = &enrolment.editor.config().interface;
    let has_old_keys = hub.old_private_keys.iter().any(|old| old.suite() == suite);
    peer.own_key = has_old_keys.then(|| hub_key.fingerprint());
    client.key_updates = hub.key_updates && suite.is_post_quantum();

    let key_file = args.public_key_file.is_some().then(|| name::as_file_name(&args.name) + ".key");
    let mut text = Text::default();
    if key_file.is_some() && !suite.is_post_quantum() {
        text.push("# For another WireGuard than pqwgd, replace PrivateKeyFile with PrivateKey.\n");
    }
    // Stock WireGuard reads one endpoint, and only for UDP.
    let plain = enrolment.endpoint.first(Protocol::Udp).filter(|_| !suite.is_post_quantum());
    if plain.is_none() && !suite.is_post_quantum() {
        output::warn(
            "PublicEndpoint has only tcp://, which pqwgd reads and stock WireGuard does not",
        );
    }
    let link = (hub_key, peer.preshared_key.clone(), plain.unwrap_or(&enrolment.endpoint).clone());
    text.push(&client_file(client, key_file.as_deref(), link, &enrolment.settings));
    enrolment.commit(&peer, &text, if args.replace { "Replaced the keys of" } else { "Added" })?;
    if let Some(key_file) = key_file {
        output::note(format_args!(
            "The client keeps its private key in {key_file}, beside that configuration."
        ));
    }
    reload_hub(args)
}

fn given_key(file: &Path, wanted: Option<Suite>) -> Outcome<PublicKey> {
    let key = config::keys::read_public_key(file).map_err(|error| error.in_file(file))?;
    let (file, suite) = (Escaped(file.display()), key.suite());
    if let Some(wanted) = wanted.filter(|&wanted| wanted != suite) {
        return Err(format!("{file}: this is a {suite} key, but --suite says {wanted}").into());
    }
    if config::keys::may_be_private(&key.clone().into()) {
        output::warn(format_args!(
            "{file} may hold a private key; `pqwgd pubkey` prints the public one"
        ));
    }
    Ok(key)
}

fn refuse_known_key(hub: &Config, key: &PublicKey) -> Outcome {
    let has_it =
        |peer: &&config::Peer| peer.public_keys().any(|it| it.fingerprint() == key.fingerprint());
    if let Some(other) = hub.peers.iter().find(has_it) {
        let name = Escaped(other.name.as_deref().unwrap_or("a peer without a name"));
        return Err(format!("that public key is already enrolled, for {name}").into());
    }
    if hub.interface.holds(key.suite(), key.fingerprint()) {
        return Err("that public key is the hub's own; give the client's".into());
    }
    Ok(())
}
