//! The `pqwgd` command, for a program that wants to be it. It comes with the feature `cli`.

mod args;
mod check;
mod columns;
mod demo;
mod generate;
mod init;
mod join;
mod key;
mod keys;
mod logging;
mod output;
mod peer;
pub(crate) mod privsep;
mod proxy;
mod qr;
mod reload;
mod run;
mod run_file;
mod service;
mod show;
mod sources;
mod target;
mod unreachable;

use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command, KeyCommand, PeerCommand};

/// How a command ends. An error is printed after `pqwgd: `.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Runs the command line that the process was given.
///
/// Call it first in `main`, before any thread starts: it may fork, handle signals and exit.
pub fn main() -> ExitCode {
    if let Some(status) = privsep::run_lookup_if_asked() {
        return status;
    }
    let Err(error) = parse().and_then(dispatch) else {
        return ExitCode::SUCCESS;
    };
    if let Some(wrong_usage) = error.downcast_ref::<clap::Error>() {
        wrong_usage.exit();
    }
    if error.is::<output::ReaderLeft>() {
        return ExitCode::SUCCESS;
    }
    output::note(format_args!("pqwgd: {error}"));
    ExitCode::FAILURE
}

fn dispatch(cli: Cli) -> Outcome {
    let Some(command) = cli.command else {
        return run::run(&cli.run);
    };
    // These hold private keys too. The demo's are throw-away, and it must reach its own /proc.
    if !matches!(command, Command::Demo { .. }) {
        crate::sys::process::forbid_core_dumps()?;
    }
    match command {
        Command::Demo { suite } => demo::run(suite),
        Command::Init(args) => init::run(args),
        Command::Peer(PeerCommand::Add(args)) => peer::add(&args),
        Command::Peer(PeerCommand::List { config, json }) => peer::list(&config, json),
        Command::Peer(PeerCommand::Disable(args)) => peer::set_disabled(&args, true),
        Command::Peer(PeerCommand::Enable(args)) => peer::set_disabled(&args, false),
        Command::Peer(PeerCommand::Remove { peer, if_present }) => peer::remove(&peer, if_present),
        Command::Peer(PeerCommand::Invite { peer, valid_for }) => peer::invite(&peer, valid_for),
        Command::Join { file, yes } => join::run(&file, yes),
        Command::Key(KeyCommand::Rotate { target, suite }) => key::rotate(&target, suite),
        Command::Key(KeyCommand::List { target, public_key: Some(suite), .. }) => {
            key::print_public(&target, suite)
        }
        Command::Key(KeyCommand::List { target, json, .. }) => key::list(&target, json),
        Command::Key(KeyCommand::Retire { target, force }) => key::retire(&target, force),
        Command::Up { target, daemon } => service::up(&target, &daemon),
        Command::Down { target } => service::down(&target),
        Command::Restart { target } => service::restart(&target),
        Command::Proxy(args) => proxy::run(&args),
        Command::Show(args) => show::run(&args),
        Command::Reload { interface } => reload::run(&interface),
        Command::Check { config } => check::run(&config),
        Command::Genkey { suite } => keys::genkey(suite),
        Command::Pubkey { inline } => keys::pubkey(inline),
        Command::Genpsk => keys::genpsk(),
        Command::Completions { shell } => generate::completions(shell),
        Command::Manpages { folder } => generate::manpages(&folder),
    }
}

fn parse() -> Outcome<Cli> {
    // Whoever starts with one of these words hardly wants an interface of that name.
    let first = std::env::args_os().nth(1).unwrap_or_default();
    let word = first.to_str().unwrap_or_default();
    let meant = match word {
        "stop" => "`pqwgd down NAME`",
        "status" => "`pqwgd show`",
        "list" => "`pqwgd show` or `pqwgd peer list`",
        "version" => "`pqwgd --version`",
        _ => return Ok(Cli::parse()),
    };
    Err(wrong_usage(&format!(
        "did you mean {meant}? For an interface of this name, use `pqwgd -- {word}`"
    )))
}

/// A mistake on the command line that clap cannot see. The exit code is 2.
fn wrong_usage(message: &str) -> Box<dyn std::error::Error> {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}
