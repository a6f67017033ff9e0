//! The command line. Its doc comments become `--help`, the man pages and the completions.

use std::num::NonZeroUsize;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::config::{self, Address, Endpoint, Gateway};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, ValueHint};
use pqwg_core::{Prefix, Suite};
use tracing::level_filters::LevelFilter;

use super::logging;
use super::proxy::ProxyArgs;
use super::target::Target;

/// A post-quantum WireGuard daemon
///
/// With --config, it runs the tunnel that a wg-quick file describes, in the foreground. SIGHUP
/// reloads the file. SIGTERM and SIGINT undo every change to the host. `pqwgd up` does the same in
/// the background.
///
/// With an interface's name, it starts unconfigured, as wireguard-go and boringtun-cli do, for wg
/// and wg-quick to drive.
#[derive(Debug, Parser)]
#[command(
    name = "pqwgd",
    version,
    arg_required_else_help = true,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    override_usage = "pqwgd [OPTIONS] --config FILE\n       pqwgd [OPTIONS] IFACE\n       pqwgd COMMAND",
    after_help = "Results go to standard output and logs to standard error.\n\
                  Exit codes: 0 success, 1 failure, 2 wrong usage."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("tunnel").args(["config", "interface"]).required(true))]
pub struct RunArgs {
    /// Start this interface unconfigured, for wg and wg-quick to drive
    #[arg(value_name = "IFACE", value_parser = interface_name)]
    pub interface: Option<String>,

    /// Run the tunnel in this file; wg0.conf gives the interface wg0
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,

    /// Stay in the foreground, as --config always does [env: WG_PROCESS_FOREGROUND=1]
    #[arg(short, long)]
    foreground: bool,

    #[command(flatten)]
    pub daemon: DaemonArgs,

    /// Use this open TUN device instead of creating one
    #[arg(long, value_name = "FD", env = "WG_TUN_FD", allow_negative_numbers = true)]
    tun_fd: Option<RawFd>,

    /// Serve the control protocol on this open socket
    #[arg(long, value_name = "FD", env = "WG_UAPI_FD", allow_negative_numbers = true)]
    uapi_fd: Option<RawFd>,

    /// Use one TUN queue and one packet thread, whatever --threads says
    #[arg(long)]
    disable_multi_queue: bool,

    /// Accepted for boringtun-cli's sake; it has no effect
    #[arg(long, hide_short_help = true)]
    disable_drop_privileges: bool,

    /// Accepted for boringtun-cli's sake; it has no effect
    #[arg(long, hide_short_help = true)]
    disable_connected_udp: bool,
}

#[derive(Debug, Args)]
pub struct DaemonArgs {
    /// Threads that move packets [default: by the number of cores]
    #[arg(short, long, value_name = "N", env = "WG_THREADS")]
    pub threads: Option<NonZeroUsize>,

    /// silent, error, warn, info, debug or trace [env: LOG_LEVEL, WG_LOG_LEVEL] [default: info]
    #[arg(short = 'v', long, alias = "verbosity", value_name = "LEVEL", value_parser = logging::parse_level)]
    log_level: Option<LevelFilter>,

    /// How log lines are written
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t, env = "PQWGD_LOG_FORMAT")]
    pub log_format: logging::Format,

    /// Append the log to this file
    #[arg(short, long, value_name = "FILE", env = "WG_LOG_FILE", value_hint = ValueHint::FilePath)]
    pub log: Option<PathBuf>,
}

impl DaemonArgs {
    pub fn log_level(&self) -> LevelFilter {
        self.log_level_or(LevelFilter::INFO)
    }

    /// Other programs read `LOG_LEVEL` too, so a value that means nothing to us is no error.
    pub fn log_level_or(&self, default: LevelFilter) -> LevelFilter {
        let from = |variable| logging::parse_level(&std::env::var(variable).ok()?).ok();
        self.log_level
            .or_else(|| from("WG_LOG_LEVEL"))
            .or_else(|| from("LOG_LEVEL"))
            .unwrap_or(default)
    }
}

impl RunArgs {
    pub fn foreground(&self) -> bool {
        let asked = std::env::var_os("WG_PROCESS_FOREGROUND").is_some_and(|value| value == "1");
        self.foreground || asked || self.config.is_some()
    }

    pub fn threads(&self) -> Option<NonZeroUsize> {
        if self.disable_multi_queue { Some(NonZeroUsize::MIN) } else { self.daemon.threads }
    }

    /// boringtun-cli spells "none" as -1.
    pub fn tun_fd(&self) -> Option<RawFd> {
        self.tun_fd.filter(|&fd| fd >= 0)
    }

    pub fn uapi_fd(&self) -> Option<RawFd> {
        self.uapi_fd.filter(|&fd| fd >= 0)
    }
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Connect two peers on this machine and print what happened; needs no root and no files
    Demo {
        /// The suite of the tunnel that moves data
        #[arg(long, value_parser = suite())]
        suite: Option<Suite>,
    },
    /// Write a new hub's configuration
    Init(InitArgs),
    /// Invite, add, list, disable or remove a hub's peers
    #[command(subcommand)]
    Peer(PeerCommand),
    /// Read an invitation's token on standard input, and write this client's configuration
    ///
    /// It makes the client's key here, and enrols it with the hub, which must be running. It needs
    /// no root. If it is cut short, run it again with the same file and token.
    Join {
        /// The file to create, such as /etc/wireguard/wg0.conf
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
        /// Take a default route, name servers and a kill switch from the hub without asking
        #[arg(short, long)]
        yes: bool,
    },
    /// Rotate, list or retire an interface's own keys
    #[command(subcommand)]
    Key(KeyCommand),
    /// Start a tunnel in the background, and wait until it is ready
    ///
    /// It logs to syslog, unless --log is given.
    Up {
        /// The interface, for /etc/wireguard/NAME.conf, or a configuration file
        #[arg(value_name = "NAME|FILE", value_parser = Target::parse, value_hint = ValueHint::FilePath)]
        target: Target,
        #[command(flatten)]
        daemon: DaemonArgs,
    },
    /// Stop a tunnel, however it was started, or undo what a killed one left
    Down {
        /// The interface, or its configuration file
        #[arg(value_name = "NAME", value_parser = Target::parse)]
        target: Target,
    },
    /// Replace a running daemon with the installed binary, while its kill switch holds
    Restart {
        /// The interface, or its configuration file
        #[arg(value_name = "NAME", value_parser = Target::parse)]
        target: Target,
    },
    /// Run a tunnel with no root and no interface, as a SOCKS5 or HTTP proxy or as port forwards
    ///
    /// It runs in the foreground, and also reads wireproxy's files. Names are looked up through the
    /// file's DNS, inside the tunnel. --socks5, --http, --forward and --expose may be repeated.
    Proxy(ProxyArgs),
    /// Show live status, and why a peer is not connected
    Show(ShowArgs),
    /// Have a running tunnel read its file again, and report the outcome
    Reload {
        /// The interface
        #[arg(value_name = "IFACE", value_parser = interface_name)]
        interface: String,
    },
    /// Validate a configuration and print it in normal form, with secrets hidden
    Check {
        /// The configuration file
        #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        config: PathBuf,
    },
    /// Print a new private key
    Genkey {
        /// The key's suite
        #[arg(long, value_parser = suite(), default_value_t)]
        suite: Suite,
    },
    /// Read a private key on standard input, and print its public key file
    Pubkey {
        /// Print the one-line form, for `PublicKey =`
        #[arg(long)]
        inline: bool,
    },
    /// Print a new preshared key
    Genpsk,
    /// Print a shell's completion script
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
    /// Write the commands' man pages into a folder
    #[command(hide = true)]
    Manpages { folder: PathBuf },
}

#[derive(Debug, Args)]
pub struct ShowArgs {
    /// The interface [default: all that pqwgd runs]
    #[arg(value_name = "IFACE", value_parser = interface_name)]
    pub interface: Option<String>,

    /// Show only the peer with this name or fingerprint
    pub peer: Option<String>,

    /// Print JSON: one object a line, for each interface
    #[arg(long)]
    pub json: bool,

    /// Print one line for each peer [default: on a terminal, with more than 20 peers]
    #[arg(long, conflicts_with_all = ["json", "peer"])]
    pub table: bool,
}

#[derive(Debug, Args)]
pub struct InitArgs {
    /// The file to create, such as /etc/wireguard/wg0.conf
    #[arg(value_hint = ValueHint::FilePath)]
    pub file: PathBuf,

    /// The hub's address and its clients' network, such as 10.8.0.1/24; repeat it for IPv6
    #[arg(long, value_name = "CIDR", required = true, value_delimiter = ',')]
    pub address: Vec<Address>,

    /// Where clients reach the hub; the default port is 51820
    #[arg(long, value_name = "HOST[:PORT]", value_parser = public_endpoint)]
    pub endpoint: Endpoint,

    /// Forward the clients' traffic; nat also gives it the hub's address on other networks
    #[arg(long, value_name = "MODE", value_parser = gateway())]
    pub gateway: Option<Gateway>,

    /// The suite of the hub's first key
    #[arg(long, value_parser = suite(), default_value_t)]
    pub suite: Suite,
}

#[derive(Debug, Subcommand)]
pub enum KeyCommand {
    /// Make a new key, keep answering on the old one, and offer the new one to the peers
    ///
    /// Peers follow by themselves where both ends have KeyUpdates = on.
    Rotate {
        /// The interface, or its configuration file
        #[arg(value_name = "IFACE", value_parser = Target::parse)]
        target: Target,
        /// The new key's suite, to which peers in weaker ones move too [default: each suite in use]
        #[arg(long, value_parser = suite())]
        suite: Option<Suite>,
    },
    /// List our keys, which peers use each, and why any has not moved
    List {
        /// The interface, or its configuration file
        #[arg(value_name = "IFACE", value_parser = Target::parse)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print only our newest public key in this suite, for a peer that is changed by hand
        #[arg(long, value_name = "SUITE", value_parser = suite(), conflicts_with = "json")]
        public_key: Option<Suite>,
    },
    /// Remove the old keys that no peer needs
    Retire {
        /// The interface, or its configuration file
        #[arg(value_name = "IFACE", value_parser = Target::parse)]
        target: Target,
        /// Remove every OldPrivateKey, and cut off the peers that still use one
        #[arg(long)]
        force: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum PeerCommand {
    /// Add a peer to a hub, and print a token with which `pqwgd join` enrols it
    ///
    /// The token works once. The client's private key never leaves the client.
    #[command(
        mut_arg("public_key_file", |arg| arg.hide(true)),
        mut_arg("qr", |arg| arg.help("Also draw the token as a code, on standard error")),
        mut_arg("output", |arg| arg.help("Write the token to this new file, instead of printing it")),
        mut_arg("replace", |arg| arg.help("Cut off the peer of this name, and invite it anew with its address and settings")),
    )]
    Invite {
        #[command(flatten)]
        peer: PeerAddArgs,
        /// How long the token works
        #[arg(long, value_name = "SPAN", default_value = "24h", value_parser = humantime::parse_duration)]
        valid_for: Duration,
    },
    /// Add a peer to a hub, and print the peer's whole configuration
    ///
    /// The peer gets a free address and a preshared key. The hub gets a key in the peer's suite if
    /// it has none, and is reloaded if it is running.
    Add(PeerAddArgs),
    /// List a hub's peers, whether or not it is running
    List {
        /// The hub's configuration file
        #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
        config: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Refuse a peer from now on, but keep its section and its address
    Disable(PeerArgs),
    /// Accept a disabled peer again
    Enable(PeerArgs),
    /// Remove a peer from a hub, and reload the hub if it is running
    Remove {
        #[command(flatten)]
        peer: PeerArgs,
        /// Succeed if there is no such peer
        #[arg(long)]
        if_present: bool,
    },
}

#[derive(Debug, Args)]
pub struct PeerArgs {
    /// The hub's configuration file
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: PathBuf,
    /// The peer's name or fingerprint
    pub name: String,
}

#[derive(Debug, Args)]
pub struct PeerAddArgs {
    /// The hub's configuration file
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: PathBuf,

    /// The new peer's name, for status, logs and metrics
    #[arg(value_parser = config::name::of_new_peer)]
    pub name: String,

    /// The peer's suite [default: the hub's UpgradeTo, that of its first post-quantum key, or l3-mlkem768]
    #[arg(long, value_parser = suite())]
    pub suite: Option<Suite>,

    /// Enrol this public key, so that the private one never leaves the client
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub public_key_file: Option<PathBuf>,

    /// Also draw a code for the stock phone apps, on standard error; needs --suite wireguard
    #[arg(long, conflicts_with = "public_key_file")]
    pub qr: bool,

    /// More networks that the peer sends to the hub; 0.0.0.0/0,::/0 makes a full tunnel
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub route: Vec<Prefix>,

    /// DNS servers for the peer to use while it is connected
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
    pub dns: Vec<std::net::IpAddr>,

    /// The peer's address, in one of the hub's networks [default: the lowest unused one]
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', conflicts_with = "replace")]
    pub address: Vec<Address>,

    /// Refuse the peer from this date in UTC or RFC 3339 time, after a span such as 7d, or never
    #[arg(long, value_name = "WHEN", value_parser = expiry)]
    pub expires: Option<Expiry>,

    /// Turn on the peer's kill switch
    #[arg(long, conflicts_with = "qr")]
    pub kill_switch: bool,

    /// Write the peer's configuration to this new file, instead of printing it
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub output: Option<PathBuf>,

    /// Succeed and change nothing if a peer has this name
    #[arg(long, conflicts_with = "replace")]
    pub if_absent: bool,

    /// Give the peer of this name new keys, and keep its address and settings
    #[arg(long)]
    pub replace: bool,
}

/// `None` for never.
#[derive(Clone, Copy, Debug)]
pub struct Expiry(pub Option<SystemTime>);

fn expiry(text: &str) -> Result<Expiry, String> {
    let time = match humantime::parse_duration(text) {
        Ok(span) => Some(SystemTime::now().checked_add(span).ok_or("that span is too long")?),
        // A script's empty variable must not mean never.
        Err(_) if text.is_empty() => return Err("it is empty".to_owned()),
        Err(_) => config::time::parse(text).map_err(|it| format!("{it}, or a span such as 7d"))?,
    };
    Ok(Expiry(time))
}

fn suite() -> impl TypedValueParser<Value = Suite> {
    PossibleValuesParser::new(Suite::ALL.iter().map(|suite| suite.name()))
        .try_map(|name| name.parse::<Suite>())
}

fn gateway() -> impl TypedValueParser<Value = Gateway> {
    PossibleValuesParser::new(["route", "nat"])
        .map(|mode| if mode == "nat" { Gateway::Nat } else { Gateway::Route })
}

fn public_endpoint(text: &str) -> Result<Endpoint, config::Error> {
    Endpoint::parse(text, |_| Some(config::DEFAULT_PORT))
}

/// The rule also keeps a name from leading out of the sockets' folder.
pub fn interface_name(name: &str) -> Result<String, String> {
    if name.ends_with(".conf") || name.contains('/') {
        let advice = "give an interface's name such as wg0, or run the file with --config";
        return Err(format!("this is a file; {advice}"));
    }
    config::name::check(name).map_err(|error| error.to_string())?;
    Ok(name.to_owned())
}
