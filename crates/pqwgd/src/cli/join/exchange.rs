//! Talking to the hub, over an ordinary socket.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use pqwg_core::{Join, Output, PrivateKey, Refusal, Token, Welcome};

use crate::cli::Outcome;
use crate::config::Endpoint;
use crate::sys::clock;

const PATIENCE: Duration = Duration::from_secs(30);
/// How long each of a name's addresses has to answer.
const TURN: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(50);

pub fn run(
    token: &Token,
    endpoint: &Endpoint,
    key: PrivateKey,
) -> Outcome<Result<Welcome, Refusal>> {
    let ways = ways_to(endpoint)?;
    let (join, mut out) =
        (Join::new(token, key, **crate::random_bytes()?, clock::now()), Output::new());
    let (device, start) = (join.device(), clock::monotonic());
    let (mut turns, mut next_turn, mut buffer) = (0, start, [0; 2048]);
    let mut has_answered = false;
    while clock::monotonic() < start + PATIENCE {
        let now = clock::now();
        has_answered |= device.peers(now).iter().any(|hub| hub.connected);
        if !has_answered && now.monotonic >= next_turn {
            join.dial(ways[turns % ways.len()].0, now, &mut out);
            turns += 1;
            next_turn = if ways.len() > 1 { now.monotonic + TURN } else { Duration::MAX };
        }
        let socket = &ways[(turns - 1) % ways.len()].1;
        device.handle_timeout(now, &mut out);
        while device.run_handshake(now, &mut out) {}
        for transmit in out.transmits() {
            // A datagram that can't be sent is as good as lost.
            transmit.datagrams().for_each(|it| _ = socket.send_to(it, transmit.path.remote));
        }
        out.clear();
        if let Some(outcome) = join.outcome() {
            return Ok(outcome);
        }
        if let Ok((length, source)) = socket.recv_from(&mut buffer) {
            device.open(
                [(source.into(), &mut buffer[..length])],
                clock::now(),
                &mut out,
                |_, _| {},
            );
        }
    }
    let cause = if has_answered {
        "stopped answering"
    } else {
        "does not answer: it is down or out of reach, or else the token has been used, withdrawn or disabled"
    };
    Err(format!("the hub at {endpoint} {cause}; it is safe to run this again").into())
}

/// Each of the hub's addresses that this host has a socket for.
fn ways_to(endpoint: &Endpoint) -> Outcome<Vec<(SocketAddr, UdpSocket)>> {
    let addresses: Vec<SocketAddr> = match endpoint {
        Endpoint::Address(address) => vec![*address],
        Endpoint::Name { host, port } => {
            let found = (host.as_str(), *port).to_socket_addrs();
            found.map_err(|error| format!("cannot look up the hub {host}: {error}"))?.collect()
        }
    };
    let open = |address: SocketAddr| {
        let any = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
        socket.set_read_timeout(Some(TICK)).ok()?;
        Some((address, socket))
    };
    let ways: Vec<_> = addresses.into_iter().filter_map(open).collect();
    if ways.is_empty() {
        return Err(format!("cannot open a socket to reach {endpoint}").into());
    }
    Ok(ways)
}
