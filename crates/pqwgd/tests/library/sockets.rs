//! Two tunnels with sockets, one calling the other.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use pqwgd::config::Peer;
use pqwgd::sockets::Sockets;
use pqwgd::{Error, Tunnel};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, split};

use crate::node::{Identity, PATIENCE};

const SERVER: [&str; 2] = ["10.0.0.1", "fd00::1"];

struct Both {
    client: Sockets,
    server: Sockets,
    tunnels: [Tunnel; 2],
}

async fn start(dns: &[&str]) -> Both {
    let ids = [Identity::new(1), Identity::new(2)];
    let start = async |own: usize, mut peer: Peer| {
        peer.allowed_ips.push("fd00::/64".parse().unwrap());
        let mut config = ids[own].config([peer]);
        let addresses = [format!("10.0.0.{}/24", own + 1), format!("fd00::{}/64", own + 1)];
        config.interface.addresses = addresses.iter().map(|it| it.parse().unwrap()).collect();
        config.interface.dns_servers = dns.iter().map(|it| it.parse().unwrap()).collect();
        config.interface.dns_search.push("corp.test".into());
        Tunnel::builder("test", config).start_with_sockets().await.unwrap()
    };
    let (hub, server) = start(0, ids[1].peer()).await;
    let mut peer = ids[0].peer();
    peer.endpoint = Some(format!("127.0.0.1:{}", hub.listen_port()).parse().unwrap());
    let (tunnel, client) = start(1, peer).await;
    Both { client, server, tunnels: [tunnel, hub] }
}

fn at(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

async fn in_time(test: impl Future<Output = ()>) {
    tokio::time::timeout(PATIENCE, test).await.unwrap();
}

/// Knows `wiki.corp.test`, whose IPv4 address nobody has, and `big.test`, only over TCP.
fn answer(query: &[u8], is_tcp: bool) -> Vec<u8> {
    let (name, is_ipv6) = (&query[12..query.len() - 4], query[query.len() - 3] == 28);
    let (flags, address): (u16, Option<IpAddr>) = match name {
        b"\x04wiki\x04corp\x04test\0" if is_ipv6 => (0, SERVER[1].parse().ok()),
        b"\x04wiki\x04corp\x04test\0" => (0, "10.0.0.9".parse().ok()),
        b"\x03big\x04test\0" if !is_tcp => (0x200, None),
        b"\x03big\x04test\0" => (0, SERVER[usize::from(is_ipv6)].parse().ok()),
        b"\x06broken\x04test\0" => (2, None),
        b"\x02db\x02eu\0" => (5, None),
        b"\x02db\x02eu\x04corp\x04test\0" => (0, SERVER[usize::from(is_ipv6)].parse().ok()),
        _ => (3, None),
    };
    let mut response = query.to_vec();
    response[2..4].copy_from_slice(&(0x8180 | flags).to_be_bytes());
    if let Some(address) = address {
        let data = match address {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        response[7] = 1;
        let (kind, rest) = (&query[query.len() - 4..], [0, 0, 0, 60, 0, data.len() as u8]);
        response.extend([&[0xc0, 12], kind, &rest, &data].concat());
    }
    response
}

fn serve_dns(server: &Sockets) {
    let (udp, tcp) = (server.bind_udp(53).unwrap(), server.listen(53).unwrap());
    tokio::spawn(async move {
        let mut query = [0; 512];
        while let Ok((length, source)) = udp.recv_from(&mut query).await {
            udp.send_to(&answer(&query[..length], false), source).await.unwrap();
        }
    });
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = tcp.accept().await {
            let mut query = vec![0; stream.read_u16().await.unwrap().into()];
            stream.read_exact(&mut query).await.unwrap();
            let response = answer(&query, true);
            stream.write_u16(response.len() as u16).await.unwrap();
            stream.write_all(&response).await.unwrap();
        }
    });
}

#[tokio::test]
async fn a_stream_is_echoed_whole_in_both_ip_versions() {
    let Both { client, server, tunnels: _tunnels } = start(&[]).await;
    let listener = server.listen(0).unwrap();
    let data: Vec<u8> = (0..3_000_000).map(|it| (it % 251) as u8).collect();
    for ip in SERVER {
        let echo = async {
            let (stream, caller) = listener.accept().await.unwrap();
            assert_eq!(
                (stream.local_addr(), stream.peer_addr()),
                (at(ip, listener.port()), caller)
            );
            let (mut reader, mut writer) = split(stream);
            copy(&mut reader, &mut writer).await.unwrap();
            writer.shutdown().await.unwrap();
        };
        let call = async {
            let (mut reader, mut writer) =
                split(client.connect(at(ip, listener.port())).await.unwrap());
            let send = async { writer.write_all(&data).await.and(writer.shutdown().await) };
            let mut echoed = Vec::new();
            tokio::try_join!(send, reader.read_to_end(&mut echoed)).unwrap();
            assert!(echoed == data);
        };
        in_time(async { _ = tokio::join!(echo, call) }).await;
    }
}

#[tokio::test]
async fn datagrams_cross_and_a_port_is_free_after_its_socket() {
    let Both { client, server, tunnels: _tunnels } = start(&[]).await;
    let (near, far) = (client.bind_udp(0).unwrap(), server.bind_udp(7).unwrap());
    assert_eq!(server.bind_udp(7).unwrap_err().kind(), ErrorKind::AddrInUse);
    let mut buffer = [0; 4000];
    in_time(async {
        for (ip, length) in [(SERVER[0], 0), (SERVER[0], 3000), (SERVER[1], 5), (SERVER[1], 5000)] {
            near.send_to(&vec![1; length], at(ip, 7)).await.unwrap();
            let (got, source) = far.recv_from(&mut buffer).await.unwrap();
            assert_eq!((got, source.port()), (length.min(buffer.len()), near.port()));
            far.send_to(b"ok", source).await.unwrap();
            assert_eq!(near.recv_from(&mut buffer).await.unwrap(), (2, at(ip, 7)));
        }
    })
    .await;
    drop(far);
    server.bind_udp(7).unwrap();
}

#[tokio::test]
async fn names_are_asked_of_the_tunnels_servers() {
    // The first has no route.
    let Both { client, server, tunnels: _tunnels } = start(&["10.9.9.9", SERVER[1]]).await;
    serve_dns(&server);
    let _listener = server.listen(80).unwrap();
    in_time(async {
        let found = client.lookup("big.test").await.unwrap();
        assert_eq!(found, SERVER.map(|ip| at(ip, 0).ip()));
        assert_eq!(client.lookup("db.eu").await.unwrap(), found, "a refusal ends no search");
        let stream = client.connect_to_host("wiki", 80).await.unwrap();
        assert_eq!(stream.peer_addr(), at(SERVER[1], 80));
        for (name, kind) in [
            ("localhost", ErrorKind::NotFound),
            ("broken.test", ErrorKind::Other),
            ("a..b", ErrorKind::InvalidInput),
            ("", ErrorKind::InvalidInput),
        ] {
            assert_eq!(client.lookup(name).await.unwrap_err().kind(), kind, "{name}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_failure_names_its_cause() {
    let Both { client, server, tunnels: _tunnels } = start(&[]).await;
    drop(server.listen(81).unwrap());
    in_time(async {
        for (host, kind, words) in [
            ("10.0.0.1", ErrorKind::ConnectionRefused, "refused"),
            ("[fd00::1]", ErrorKind::ConnectionRefused, "refused"),
            ("10.0.0.3", ErrorKind::NetworkUnreachable, "AllowedIPs"),
            ("127.0.0.1", ErrorKind::NetworkUnreachable, "in the tunnel"),
            ("localhost", ErrorKind::NotFound, "set DNS"),
        ] {
            let error = client.connect_to_host(host, 81).await.unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{host}: {error}");
        }
        // Data that nobody reads resets the connection.
        let listener = server.listen(80).unwrap();
        let mut stream = client.connect(at(SERVER[0], 80)).await.unwrap();
        drop(listener.accept().await.unwrap());
        while stream.write_all(b"unread").await.is_ok() {
            tokio::task::yield_now().await;
        }
        assert_eq!(stream.write(b"!").await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    })
    .await;
    let refused = Identity::new(3).builder([]).start_with_sockets().await.unwrap_err();
    assert!(matches!(&refused, Error::Config(it) if it.to_string().contains("set Address")));
}

#[tokio::test]
async fn a_stop_wakes_all_who_wait() {
    let Both { client, server, tunnels: [tunnel, _hub] } = start(&[]).await;
    let _listener = server.listen(80).unwrap();
    let mut stream = client.connect(at(SERVER[0], 80)).await.unwrap();
    let (listener, udp) = (client.listen(1).unwrap(), client.bind_udp(1).unwrap());
    in_time(async {
        let (read, accepted, received, stopped) = tokio::join!(
            stream.read_u8(),
            listener.accept(),
            udp.recv_from(&mut []),
            tunnel.shutdown()
        );
        stopped.unwrap();
        let later = client.connect(at(SERVER[0], 80)).await;
        for error in [read.err(), accepted.err(), received.err(), later.err()] {
            assert_eq!(error.unwrap().kind(), ErrorKind::NetworkDown);
        }
    })
    .await;
}
