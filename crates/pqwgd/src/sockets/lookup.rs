//! Names, asked of the configuration's `DNS` servers through the tunnel, and of nobody else.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::stack::random;
use super::{Sockets, UdpSocket};
use crate::host::dns_query::Query;

const DNS_PORT: u16 = 53;
const MAX_NAME: usize = 253;
const MAX_ADDRESSES: usize = 32;
/// How long each server has in each round. They outlast a lost handshake, which takes 5 seconds.
const PATIENCE: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(3),
    Duration::from_secs(4),
];
/// How long one IP version's addresses wait for the other's, which some servers never send.
const SECOND_ANSWER: Duration = Duration::from_millis(500);
/// Response codes.
const NO_ERROR: u8 = 0;
const SERVER_FAILURE: u8 = 2;
const NO_SUCH_NAME: u8 = 3;
const REFUSED: u8 = 5;

/// At least one address, IPv4 first.
pub(super) async fn addresses(sockets: &Sockets, host: &str) -> io::Result<Vec<IpAddr>> {
    let unbracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if let Ok(address) = unbracketed.unwrap_or(host).parse() {
        return Ok(vec![address]);
    }
    if !host.bytes().all(|byte| byte.is_ascii_graphic()) || !fits(host) {
        return Err(io::Error::new(ErrorKind::InvalidInput, "this is not a host's name"));
    }
    let mut refusal = None;
    for name in candidates(host, &sockets.0.interface.dns_search) {
        match both_versions(sockets, &name).await {
            Ok(found) if found.is_empty() => {}
            // A server may answer only for its own domains.
            Err(error) if error.kind() == ErrorKind::Other => refusal = refusal.or(Some(error)),
            outcome => return outcome,
        }
    }
    let unknown = "the tunnel's DNS has no address for this name";
    Err(refusal.unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, unknown)))
}

fn fits(name: &str) -> bool {
    name.trim_end_matches('.').len() <= MAX_NAME && Query::new(0, name, false).is_some()
}

/// As a resolver does by default: the search domains come first only for a name with no dot.
fn candidates(host: &str, search: &[String]) -> Vec<String> {
    let searched = search.iter().map(|domain| format!("{host}.{domain}"));
    let mut names: Vec<_> = searched.filter(|name| fits(name)).collect();
    names.insert(if host.contains('.') { 0 } else { names.len() }, host.to_owned());
    names
}

async fn both_versions(sockets: &Sockets, name: &str) -> io::Result<Vec<IpAddr>> {
    let (mut v4, mut v6) = (pin!(ask(sockets, name, false)), pin!(ask(sockets, name, true)));
    let (first, other) = tokio::select! {
        first = &mut v4 => (first, v6),
        first = &mut v6 => (first, v4),
    };
    let mut found = match first {
        Ok(mut found) if !found.is_empty() => {
            if let Ok(Ok(more)) = timeout(SECOND_ANSWER, other).await {
                found.extend(more);
            }
            found
        }
        first => match other.await {
            Ok(found) if !found.is_empty() => found,
            second => first.and(second)?,
        },
    };
    found.sort_by_key(IpAddr::is_ipv6);
    Ok(found)
}

/// One IP version's addresses, or none if the tunnel has no address of its own in that version.
async fn ask(sockets: &Sockets, name: &str, ipv6: bool) -> io::Result<Vec<IpAddr>> {
    let interface = &sockets.0.interface;
    if !interface.addresses.iter().any(|own| own.ip().is_ipv6() == ipv6) {
        return Ok(Vec::new());
    }
    let query = Query::new(random() as u16, name, ipv6).ok_or(ErrorKind::InvalidInput)?;
    // One socket for all rounds, so that a late answer still counts.
    let socket = sockets.bind_udp(0)?;
    let mut servers = interface.dns_servers.clone();
    let mut failure = io::Error::new(
        ErrorKind::NotFound,
        "names are looked up only in the tunnel, and it has no name server; set DNS",
    );
    for patience in PATIENCE {
        for ip in servers.clone() {
            let server = SocketAddr::new(ip, DNS_PORT);
            let about = |kind, why: &dyn Display| {
                io::Error::new(kind, format!("the name server {ip}: {why}"))
            };
            match timeout(patience, exchange(sockets, &socket, &query, server)).await {
                Ok(Ok(mut found)) => {
                    found.retain(|address| address.is_ipv6() == ipv6);
                    found.truncate(MAX_ADDRESSES / 2);
                    return Ok(found);
                }
                Ok(Err(error)) => {
                    failure = about(error.kind(), &error);
                    servers.retain(|&other| other != ip);
                }
                Err(_) => failure = about(ErrorKind::TimedOut, &"it does not answer"),
            }
        }
    }
    Err(failure)
}

async fn exchange(
    sockets: &Sockets,
    socket: &UdpSocket,
    query: &Query,
    server: SocketAddr,
) -> io::Result<Vec<IpAddr>> {
    socket.send_to(&query.0, server).await?;
    let (mut response, mut answer) = loop {
        let (response, source) = socket.receive().await?;
        if let Some(answer) = query.answer(&response).filter(|_| source == server) {
            break (response, answer);
        }
    };
    if answer.is_truncated && answer.addresses.is_empty() {
        response = over_tcp(sockets, query, server).await?;
        answer = query.answer(&response).ok_or(ErrorKind::InvalidData)?;
    }
    match response[3] & 0xf {
        NO_ERROR | NO_SUCH_NAME => Ok(answer.addresses),
        SERVER_FAILURE => Err(io::Error::other("it could not look this name up")),
        REFUSED => Err(io::Error::other("it refuses to look this name up")),
        code => Err(io::Error::other(format!("it failed with response code {code}"))),
    }
}

async fn over_tcp(sockets: &Sockets, query: &Query, server: SocketAddr) -> io::Result<Vec<u8>> {
    let mut stream = sockets.connect(server).await?;
    stream.write_all(&[&(query.0.len() as u16).to_be_bytes(), &query.0[..]].concat()).await?;
    let mut response = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut response).await?;
    Ok(response)
}

#[test]
fn search_domains_come_first_only_for_a_bare_name() {
    let search = ["corp.test".to_owned()];
    assert_eq!(candidates("wiki", &search), ["wiki.corp.test", "wiki"]);
    assert_eq!(candidates("wiki.eu", &search), ["wiki.eu", "wiki.eu.corp.test"]);
    assert_eq!(candidates("wiki.", &search), ["wiki."]);
}
