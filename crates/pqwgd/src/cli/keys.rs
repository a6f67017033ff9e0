//! `genkey`, `pubkey` and `genpsk`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use crate::config::{self, Config, Text};
use pqwg_core::{PrivateKey, PublicKey, Suite};

use super::{Outcome, output};

pub fn genkey(suite: Suite) -> Outcome {
    note_if_weakened(suite);
    output::print_secret(&Text::from_iter([&*crate::generate_key(suite)?.expose_text(), "\n"]))
}

pub fn genpsk() -> Outcome {
    output::print_secret(&Text::from_iter([&*crate::generate_preshared_key()?.expose_text(), "\n"]))
}

pub fn pubkey(inline: bool) -> Outcome {
    if io::stdin().is_terminal() {
        output::note("Paste a private key, then press Enter and Ctrl-D.");
    }
    // Past the standard buffer, which nobody wipes.
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let private = config::keys::read_private_key(stdin)
        .map_err(|error| format!("standard input: {error}"))?;
    let public =
        if io::stderr().is_terminal() { public_key(&private, "the") } else { private.public_key() };
    output::print(if inline { public.to_inline() + "\n" } else { public.to_file() })
}

/// Derives a public key, and shows that it is working where that is slow.
pub fn public_key(private: &PrivateKey, whose: &str) -> PublicKey {
    if !private.suite().uses_mceliece() {
        return private.public_key();
    }
    let what = format!("Generating {whose} Classic McEliece key");
    output::with_progress(&what, || private.public_key())
}

/// A key that a hook sets is in no file, so we can neither name nor keep it.
pub fn refuse_key_from_hook(config: &Config, suite: Suite) -> Outcome {
    let is_in_file = config.interface.all_private_keys().any(|key| key.suite() == suite);
    if !is_in_file && config.peers.iter().any(|it| it.suite() == suite && it.next_key.is_none()) {
        let advice = "give it as PrivateKeyFile instead";
        return Err(format!("the {suite} private key is set by a hook; {advice}").into());
    }
    Ok(())
}

pub fn note_if_weakened(suite: Suite) {
    if suite.uses_mceliece() {
        output::note(format_args!(
            "pqwgd: note: {suite} uses Classic McEliece, which lost much of its security margin in 2026; \
             no practical attack is known, but prefer {} for new keys",
            Suite::default()
        ));
    }
}
