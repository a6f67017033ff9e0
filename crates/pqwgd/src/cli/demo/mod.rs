//! `demo`: a real tunnel between two peers on this machine, then a handshake in each suite.

mod handshakes;
mod loopback;
#[cfg(target_os = "linux")]
mod namespaces;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use crate::config::{Config, Peer};
use crate::{PrivateKey, Suite};

use super::output::print;
use super::{Outcome, keys};
use handshakes::Handshake;

/// How long data moves.
const TRANSFER: Duration = Duration::from_secs(2);
/// How long any one step may take before the demo gives up.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The addresses of the hub and the client inside the tunnel.
const INNER: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 0, 1), Ipv4Addr::new(10, 0, 0, 2)];

/// What crossed the tunnel.
struct Transfer {
    /// From the first packet, which starts the handshake, to the answer.
    first_round_trip: Duration,
    what: &'static str,
    bytes: u64,
    time: Duration,
}

pub fn run(chosen: Option<Suite>) -> Outcome {
    let suite = chosen.unwrap_or_default();
    keys::note_if_weakened(suite);
    let permission = gain_permission();
    let pair = key_pair(suite)?;

    print(format_args!("Connecting two peers in the suite {suite}.\n\n"))?;
    let (setting, transfer) = match permission.and_then(|()| in_namespaces(&pair)) {
        Ok(transfer) => {
            ("two pqwgd daemons over TUN, in private network namespaces".to_owned(), transfer)
        }
        Err(why) => (
            format!("two endpoints in this process, over loopback UDP\n{:14}(no TUN: {why})", ""),
            loopback::run(&pair)?,
        ),
    };
    let handshake = handshakes::measure(&pair)?;
    report(&setting, &handshake, &transfer)?;
    if chosen.is_none() {
        tabulate(&handshake)?;
    }
    if cfg!(debug_assertions) {
        print("\nThis is a debug build. A release build is many times faster.\n")?;
    }
    Ok(())
}

#[cfg(target_os = "linux")]
use namespaces::{gain_permission, run as in_namespaces};

#[cfg(not(target_os = "linux"))]
fn gain_permission() -> std::io::Result<()> {
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn in_namespaces(_: &[PrivateKey; 2]) -> std::io::Result<Transfer> {
    Err(std::io::Error::other("only Linux has network namespaces"))
}

/// Both public keys are derived side by side, since a McEliece one is slow.
fn key_pair(suite: Suite) -> Outcome<[PrivateKey; 2]> {
    let pair = [crate::generate_key(suite)?, crate::generate_key(suite)?];
    std::thread::scope(|scope| {
        scope.spawn(|| pair[0].public_key());
        pair[1].public_key();
    });
    Ok(pair)
}

/// The configuration of the hub, which is side 0, or of the client. `endpoint` is the other's.
fn config(keys: &[PrivateKey; 2], side: usize, endpoint: Option<SocketAddr>) -> Config {
    let mut peer = Peer::new(keys[1 - side].public_key());
    peer.allowed_ips.push(IpAddr::from(INNER[1 - side]).into());
    peer.endpoint = endpoint.map(Into::into);
    let mut config = Config::default();
    config.interface.private_keys.push(keys[side].clone());
    config.peers.push(peer);
    config
}

fn report(setting: &str, handshake: &Handshake, transfer: &Transfer) -> Outcome {
    let Transfer { first_round_trip, what, bytes, time } = transfer;
    let [hello, reply, confirmation] = handshake.sizes();
    let confirmation = if handshake.suite.is_post_quantum() {
        format!(", InitConf {confirmation}")
    } else {
        String::new()
    };
    print(format_args!(
        "  Setting     {setting}\n  \
           Handshake   InitHello {hello}, RespHello {reply}{confirmation} bytes; {:.2} ms of work\n  \
           First reply {:.2} ms after the first packet, handshake included\n  \
           Cipher      ChaCha20-Poly1305 with {}, this build's fastest on this processor\n  \
           Throughput  {:.2} Gbit/s ({what}, {} MB in {:.1} s)\n",
        milliseconds(handshake.time),
        milliseconds(*first_round_trip),
        pqwg_aead::backend_name(),
        *bytes as f64 * 8e-9 / time.as_secs_f64(),
        bytes / 1_000_000,
        time.as_secs_f64(),
    ))
}

fn tabulate(known: &Handshake) -> Outcome {
    let row = |[suite, hello, reply, confirmation, key, time]: [&str; 6]| {
        print(format_args!(
            "  {suite:<14}{hello:<19}{reply:<19}{confirmation:>8}{key:>12}{time:>10}\n"
        ))
    };
    print("\nEach suite's handshake: sizes in bytes, and both sides' work at its fastest.\n\n")?;
    row(["Suite", "InitHello", "RespHello", "InitConf", "Public key", "Work"])?;
    for &suite in Suite::ALL {
        let handshake =
            if suite == known.suite { known } else { &handshakes::measure(&key_pair(suite)?)? };
        let [hello, reply, confirmation] = handshake.sizes();
        let key = suite.public_key_len().to_string();
        let time = format!("{:.2} ms", milliseconds(handshake.time));
        row([suite.name(), &hello, &reply, &confirmation, &key, &time])?;
    }
    Ok(())
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
