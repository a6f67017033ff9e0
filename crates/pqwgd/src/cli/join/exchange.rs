//! Talking to the hub, over ordinary sockets.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use pqwg_core::{Join, Output, Path, PrivateKey, Protocol, Refusal, Token, Welcome};

use crate::cli::Outcome;
use crate::config::Endpoint;
use crate::datapath::framing;
use crate::sys::clock;

const PATIENCE: Duration = Duration::from_secs(30);
/// How long each of the hub's addresses has to answer.
const TURN: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(50);

/// A way to one of the hub's addresses.
enum Socket {
    Udp(UdpSocket),
    /// With the start of a frame.
    Tcp(TcpStream, Vec<u8>),
}

pub fn run(
    token: &Token,
    endpoint: &Endpoint,
    key: PrivateKey,
) -> Outcome<Result<Welcome, Refusal>> {
    let paths = paths_to(endpoint)?;
    let (join, mut out) =
        (Join::new(token, key, **crate::random_bytes()?, clock::now()), Output::new());
    let (device, start) = (join.device(), clock::monotonic());
    let end = start + PATIENCE.max(TURN * paths.len() as u32);
    let (mut turns, mut next_turn) = (paths.iter().cycle(), start);
    let (mut in_use, mut has_answered) = (None, false);
    while clock::monotonic() < end {
        has_answered |= device.peers(clock::now()).iter().any(|hub| hub.connected);
        let is_over = !has_answered && paths.len() > 1 && clock::monotonic() >= next_turn;
        if let Some(&path) = (in_use.is_none() || is_over).then(|| turns.next()).flatten() {
            in_use = Socket::open(path).ok().map(|socket| (socket, path));
            // The socket stands for the protocol, so the device needs only the address.
            join.dial(path.remote, clock::now(), &mut out);
            next_turn = clock::monotonic() + TURN;
        }
        let now = clock::now();
        device.handle_timeout(now, &mut out);
        while device.run_handshake(now, &mut out) {}
        let exchanged = in_use.as_mut().map(|(socket, path)| socket.exchange(*path, &out));
        out.clear();
        if let Some(outcome) = join.outcome() {
            return Ok(outcome);
        }
        let Some(Ok(mut received)) = exchanged else {
            in_use = None;
            std::thread::sleep(TURN / 10);
            continue;
        };
        let received = received.iter_mut().map(|(source, datagram)| (*source, &mut datagram[..]));
        device.open(received, clock::now(), &mut out, |_, _| {});
    }
    let cause = if has_answered {
        "stopped answering"
    } else {
        "does not answer: it is down or out of reach, or else the token has been used, withdrawn or disabled"
    };
    Err(format!("the hub at {endpoint} {cause}; it is safe to run this again").into())
}

/// It fails only if no name resolves.
fn paths_to(endpoint: &Endpoint) -> Outcome<Vec<Path>> {
    let (mut paths, mut failure) = (Vec::new(), format!("{endpoint} has no address"));
    for (protocol, place) in endpoint.items() {
        let mut addresses: Vec<_> = place.addresses().collect();
        if let Endpoint::Name { host, port } = place {
            match (host.as_str(), *port).to_socket_addrs() {
                Ok(found) => addresses.extend(found),
                Err(error) => failure = format!("cannot look up the hub {host}: {error}"),
            }
        }
        paths.extend(addresses.into_iter().map(|address| Path::new(address).over(protocol)));
    }
    if paths.is_empty() { Err(failure.into()) } else { Ok(paths) }
}

impl Socket {
    fn open(path: Path) -> io::Result<Socket> {
        if path.protocol == Protocol::Tcp {
            let stream = TcpStream::connect_timeout(&path.remote, TURN)?;
            stream.set_read_timeout(Some(TICK))?;
            stream.set_write_timeout(Some(TURN))?;
            return Ok(Socket::Tcp(stream, Vec::new()));
        }
        let any: IpAddr = if path.remote.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.set_read_timeout(Some(TICK))?;
        Ok(Socket::Udp(socket))
    }

    /// Sends what `out` holds, and returns what comes in a moment. An error is the socket's end.
    fn exchange(&mut self, path: Path, out: &Output) -> io::Result<Vec<(Path, Vec<u8>)>> {
        let outgoing = out.transmits().flat_map(|transmit| transmit.datagrams());
        let mut buffer = [0; 2048];
        let (stream, pending) = match self {
            Socket::Udp(socket) => {
                // A datagram that can't be sent is as good as lost.
                outgoing.for_each(|datagram| _ = socket.send_to(datagram, path.remote));
                let received = socket.recv_from(&mut buffer).ok();
                return Ok(Vec::from_iter(
                    received.map(|(n, from)| (from.into(), buffer[..n].into())),
                ));
            }
            Socket::Tcp(stream, pending) => (stream, pending),
        };
        let frames = outgoing.filter_map(|it| Some([&framing::prefix(it)?, it].concat()));
        stream.write_all(&frames.collect::<Vec<_>>().concat())?;
        match stream.read(&mut buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(length) => pending.extend(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        let whole = framing::whole(pending).ok_or(io::ErrorKind::InvalidData)?;
        let mut frames: Vec<u8> = pending.drain(..whole.length).collect();
        let mut rest = &mut frames[..];
        let datagrams = std::iter::from_fn(|| framing::split_off(&mut rest));
        Ok(datagrams.map(|datagram| (path.remote.into(), datagram.to_vec())).collect())
    }
}
