//! `join`: from a token to a client's configuration.
//!
//! The key is on disk, in a hidden file beside the configuration, before the hub hears of it. So a
//! run that is cut short can be repeated, and gets the same answer.

mod consent;
mod exchange;

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use pqwg_core::{PrivateKey, Refusal, Token};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{QueueSelector, tcflush};

use super::peer::client_file;
use super::{Outcome, init, output};
use crate::config::editor::{self, unwritable};
use crate::config::{self, Config, Endpoint, Escaped, Interface, Text, time};
use crate::sys::file::{self, Replacement, folder_of};

pub fn run(file: &Path, yes: bool) -> Outcome {
    init::check_file_name(file)?;
    let (token, shown) = (read_token()?, Escaped(file.display()));
    let heading = format!(
        "# Written by `pqwgd join`, for the invitation {}\n",
        token.guest_key().fingerprint()
    );
    let key_file = key_file_for(file, &token);
    if file.symlink_metadata().is_ok() {
        if !starts_with(file, &heading) {
            return Err(format!(
                "{shown}: it exists already, and is left as it is; choose another name"
            )
            .into());
        }
        let _ = fs::remove_file(key_file);
        output::note(format_args!("This token has been used already, to write {shown}."));
        return Ok(());
    }
    if token.expires() <= SystemTime::now() {
        let expired = time::to_text(token.expires());
        if key_file.exists() {
            // The clock may be wrong, and the hub may have enrolled this key already.
            let key_file = Escaped(key_file.display());
            output::note(format_args!("{key_file} keeps the key of an earlier attempt."));
        }
        return Err(format!(
            "the token expired at {expired}, by this host's clock; ask for a new one"
        )
        .into());
    }
    let endpoint: Endpoint = token
        .endpoints()
        .parse()
        .map_err(|_| "the token names no endpoint that this version can use")?;

    let key = stored_key(&key_file, &token)?;
    let mut welcome = match exchange::run(&token, &endpoint, key.clone())? {
        Ok(welcome) => welcome,
        Err(why @ (Refusal::InvitationUsed | Refusal::InvitationExpired)) => {
            let _ = fs::remove_file(key_file);
            return Err(format!("{why}; ask for a new token").into());
        }
        Err(why) => return Err(format!("the hub did not enrol this client: {why}").into()),
    };
    output::note(format_args!(
        "Joined the hub {} at {endpoint}, in {}.",
        welcome.hub.fingerprint(),
        token.suite()
    ));
    consent::settle(&mut welcome.settings, yes);

    let client = Interface { private_keys: vec![key], key_updates: true, ..Interface::default() };
    let sections = client_file(
        client,
        None,
        (welcome.hub, welcome.preshared_key, endpoint),
        &welcome.settings,
    );
    let text = Text::from_iter([&*heading, &sections]);
    Config::parse(text.as_bytes(), folder_of(file))
        .map_err(|it| format!("the hub's answer is unusable: {it}"))?;
    Replacement::prepare(file, text.as_bytes(), None)
        .and_then(Replacement::commit_as_new)
        .map_err(unwritable(file))?;
    let _ = fs::remove_file(key_file);
    let start = if file.extension().is_some_and(|it| it == "conf") || file.components().count() > 1
    {
        ""
    } else {
        "./"
    };
    output::note(format_args!("Wrote {shown}. To connect, as root:\n  pqwgd up {start}{shown}"));
    Ok(())
}

fn read_token() -> Outcome<Token> {
    // Past the standard buffer, which nobody wipes.
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    if !stdin.is_terminal() {
        return Ok(config::keys::read_token(stdin).map_err(|it| format!("standard input: {it}"))?);
    }
    output::note("Paste the token, then press Enter.");
    // A terminal gives one line to each read, and mail may have wrapped the token.
    let (mut text, mut length) = (zeroize::Zeroizing::new([0; 2048]), 0);
    let mut may_give_up = false;
    loop {
        let start = length;
        length += stdin.read(&mut text[start..])?;
        let outcome = config::keys::read_token(&text[..length]);
        if outcome.is_ok() {
            // What is left of a paste would go to the shell, and it may come in pieces.
            let discard = || tcflush(&stdin, QueueSelector::IFlush);
            while has_more(&stdin) && discard().is_ok() {}
            let _ = discard();
            return Ok(outcome?);
        }
        if length > start && has_more(&stdin) {
            continue;
        }
        if length == start || may_give_up && text[start..length].trim_ascii().is_empty() {
            return Ok(outcome?);
        }
        output::note("That is not a whole token yet. Paste the rest, or press Enter.");
        may_give_up = true;
    }
}

fn has_more(terminal: &File) -> bool {
    let patience = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
    poll(&mut [PollFd::new(terminal, PollFlags::IN)], Some(&patience)) == Ok(1)
}

fn starts_with(file: &Path, heading: &str) -> bool {
    let mut start = vec![0; heading.len()];
    file.is_file()
        && File::open(file).and_then(|mut it| it.read_exact(&mut start)).is_ok()
        && start == heading.as_bytes()
}

/// No key may serve two tokens.
fn key_file_for(file: &Path, token: &Token) -> PathBuf {
    let name = editor::key_file_name(token.guest_key().fingerprint(), ".joining");
    file.with_file_name(format!(".{name}"))
}

/// The key of an earlier run, or else a new one.
fn stored_key(path: &Path, token: &Token) -> Outcome<PrivateKey> {
    // In a shared folder, somebody else could have chosen the key.
    let is_ours = |it: fs::Metadata| {
        it.is_file()
            && std::os::unix::fs::MetadataExt::uid(&it) == rustix::process::geteuid().as_raw()
    };
    if path.symlink_metadata().is_ok_and(is_ours) {
        let key =
            config::keys::read_private_key(File::open(path)?).map_err(|it| it.in_file(path))?;
        if key.suite() == token.suite() {
            return Ok(key);
        }
    }
    let key = crate::generate_key(token.suite())?;
    let text = Text::from_iter([&*key.expose_text(), "\n"]);
    let store = || {
        file::create_private_folder(folder_of(path))?;
        file::replace(path, text.as_bytes())
    };
    store().map_err(unwritable(folder_of(path)))?;
    Ok(key)
}
