//! SOCKS5 (RFC 1928): CONNECT and UDP ASSOCIATE, with passwords (RFC 1929).

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::OnceLock;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy, sink};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::address::HostPort;
use super::credentials::Credentials;
use super::dialer::Dialer;
use super::listeners::GREETING_TIMEOUT;
use super::names::{Datagram, Names, Resolver, warn_of_drop};
use super::relay::relay;
use super::udp;
use crate::sockets;

const VERSION: u8 = 5;
const PASSWORD_VERSION: u8 = 1;

const NO_AUTHENTICATION: u8 = 0;
const PASSWORD: u8 = 2;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;

const CONNECT: u8 = 1;
const UDP_ASSOCIATE: u8 = 3;

const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;
const NETWORK_UNREACHABLE: u8 = 3;
const HOST_UNREACHABLE: u8 = 4;
const CONNECTION_REFUSED: u8 = 5;
const COMMAND_NOT_SUPPORTED: u8 = 7;
const ADDRESS_NOT_SUPPORTED: u8 = 8;

const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

pub async fn serve(
    mut client: TcpStream,
    dialer: Dialer,
    credentials: Option<Credentials>,
) -> io::Result<()> {
    let greeting = async {
        authenticate(&mut client, credentials.as_ref()).await?;
        let mut request = [0; 3];
        client.read_exact(&mut request).await?;
        io::Result::Ok((request[1], read_address(&mut client).await))
    };
    let (command, target) = timeout(GREETING_TIMEOUT, greeting).await??;
    let target = or_refuse(&mut client, target).await?;
    match command {
        CONNECT => {
            let server = or_refuse(&mut client, dialer.connect(&target).await).await?;
            reply(&mut client, SUCCEEDED, server.local_addr()).await?;
            relay(&client, &server).await;
            Ok(())
        }
        UDP_ASSOCIATE => associate(client, dialer, target).await,
        _ => {
            reply(&mut client, COMMAND_NOT_SUPPORTED, NOWHERE).await?;
            Err(io::Error::other("only CONNECT and UDP ASSOCIATE are served"))
        }
    }
}

async fn authenticate(client: &mut TcpStream, credentials: Option<&Credentials>) -> io::Result<()> {
    if client.read_u8().await? != VERSION {
        return Err(io::Error::other("this port speaks SOCKS5, and the client does not"));
    }
    let offered = read_counted(client).await?;
    // Some clients offer only a password. Where none is needed, any will do.
    let has_no_password = credentials.is_none() && offered.contains(&NO_AUTHENTICATION);
    let method = if has_no_password { NO_AUTHENTICATION } else { PASSWORD };
    if !offered.contains(&method) {
        client.write_all(&[VERSION, NO_ACCEPTABLE_METHOD]).await?;
        return Err(io::Error::other("it gave no password"));
    }
    client.write_all(&[VERSION, method]).await?;
    if method == NO_AUTHENTICATION {
        return Ok(());
    }
    let version = client.read_u8().await?;
    let (user, password) = (read_counted(client).await?, read_counted(client).await?);
    let is_admitted =
        version == PASSWORD_VERSION && credentials.is_none_or(|it| it.admit(&user, &password));
    client.write_all(&[PASSWORD_VERSION, if is_admitted { SUCCEEDED } else { FAILED }]).await?;
    if is_admitted { Ok(()) } else { Err(io::Error::other("wrong user name or password")) }
}

async fn read_counted(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(vec![0; from.read_u8().await?.into()]);
    from.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn read_address(from: &mut (impl AsyncRead + Unpin)) -> io::Result<HostPort> {
    let host = match from.read_u8().await? {
        IPV4 => IpAddr::from(from.read_u32().await?.to_be_bytes()).to_string(),
        IPV6 => IpAddr::from(from.read_u128().await?.to_be_bytes()).to_string(),
        NAME => String::from_utf8_lossy(&read_counted(from).await?).into_owned(),
        _ => return Err(io::Error::new(ErrorKind::Unsupported, "unknown type of address")),
    };
    Ok(HostPort { host, port: from.read_u16().await? })
}

fn with_address(head: [u8; 3], address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address.ip().to_canonical() {
        IpAddr::V4(ip) => [&head[..], &[IPV4], &ip.octets(), &port].concat(),
        IpAddr::V6(ip) => [&head[..], &[IPV6], &ip.octets(), &port].concat(),
    }
}

async fn reply(client: &mut TcpStream, code: u8, bound: SocketAddr) -> io::Result<()> {
    client.write_all(&with_address([VERSION, code, 0], bound)).await
}

/// Tells the client of an error, and passes it on.
async fn or_refuse<T>(client: &mut TcpStream, result: io::Result<T>) -> io::Result<T> {
    if let Err(error) = &result {
        let code = match error.kind() {
            ErrorKind::NetworkUnreachable => NETWORK_UNREACHABLE,
            ErrorKind::HostUnreachable | ErrorKind::NotFound | ErrorKind::TimedOut => {
                HOST_UNREACHABLE
            }
            ErrorKind::ConnectionRefused => CONNECTION_REFUSED,
            ErrorKind::Unsupported => ADDRESS_NOT_SUPPORTED,
            _ => FAILED,
        };
        let _ = reply(client, code, NOWHERE).await;
    }
    result
}

/// Relays datagrams for as long as the client keeps its connection. It may have `stated` where it
/// will send from.
async fn associate(mut client: TcpStream, dialer: Dialer, stated: HostPort) -> io::Result<()> {
    let near = UdpSocket::bind((client.local_addr()?.ip().to_canonical(), 0)).await;
    let near = or_refuse(&mut client, near).await?;
    let far = or_refuse(&mut client, dialer.sockets.bind_udp(0)).await?;
    reply(&mut client, SUCCEEDED, near.local_addr()?).await?;
    let ip = client.peer_addr()?.ip().to_canonical();
    // Some clients give their target instead, or an address from before a NAT.
    let is_own = stated.ip().is_some_and(|stated| stated == ip || stated.is_unspecified());
    let stated = SocketAddr::new(ip, if is_own { stated.port } else { 0 });
    let association = Association { near, far, stated, sender: OnceLock::new() };
    let mut nowhere = sink();
    tokio::select! {
        _ = copy(&mut client, &mut nowhere) => Ok(()),
        failure = association.send(dialer) => failure,
        failure = association.answer() => failure,
    }
}

struct Association {
    near: UdpSocket,
    far: sockets::UdpSocket,
    /// Datagrams carry no password, so only those from the client's own address count,
    stated: SocketAddr,
    /// and of those only the first one's port.
    sender: OnceLock<SocketAddr>,
}

impl Association {
    async fn send(&self, dialer: Dialer) -> io::Result<()> {
        // Another address would break a flow, which may last as long as the association.
        let mut names = Names::new(Resolver::Tunnel(dialer), Duration::MAX);
        loop {
            tokio::select! {
                received = udp::receive(&self.near) => {
                    let (datagram, sender) = received?;
                    let sent = self.take(&datagram, sender, &mut names).await;
                    sent.unwrap_or_else(|error| warn_of_drop(sender, &error));
                }
                (address, held) = names.next_found() => {
                    for Datagram { data, sender } in held {
                        if let Err(error) = self.far.send_to(&data, address).await {
                            warn_of_drop(sender, &error);
                        }
                    }
                }
            }
        }
    }

    /// Ignores a stranger's datagram, and one that is not SOCKS5.
    async fn take(&self, datagram: &[u8], sender: SocketAddr, names: &mut Names) -> io::Result<()> {
        if sender.ip() != self.stated.ip()
            || ![0, sender.port()].contains(&self.stated.port())
            || *self.sender.get_or_init(|| sender) != sender
        {
            return Ok(());
        }
        // The third byte numbers fragments, which a server need not take.
        let Some(mut data) = datagram.strip_prefix(&[0, 0, 0]) else { return Ok(()) };
        let Ok(target) = read_address(&mut data).await else { return Ok(()) };
        match names.address(&target) {
            Some(address) => self.far.send_to(data, address).await.map(drop),
            None => names.hold(&target, data, sender),
        }
    }

    async fn answer(&self) -> io::Result<()> {
        loop {
            let (data, source) = self.far.receive().await?;
            if let Some(sender) = self.sender.get() {
                let datagram = [with_address([0; 3], source), data].concat();
                let _ = self.near.send_to(&datagram, sender).await;
            }
        }
    }
}
