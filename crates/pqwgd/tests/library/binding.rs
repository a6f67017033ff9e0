//! The caller's say in the tunnel's sockets: their addresses, and a look at each.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pqwgd::{Builder, Error, Tunnel};
use socket2::{SockRef, Socket, Type};

use crate::node::{Identity, Node, free_tcp_port, soon, until};

/// Copies of the sockets that a hook has seen, each with whether it was bound or connected by then.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<(Socket, bool)>>>);

impl Seen {
    fn watch(&self, builder: Builder) -> Builder {
        let seen = self.clone();
        builder.socket_hook(move |fd| {
            let socket = SockRef::from(&fd).try_clone()?;
            let is_used = socket.local_addr()?.as_socket().is_some_and(|it| it.port() != 0);
            seen.0.lock().unwrap().push((socket, is_used));
            Ok(())
        })
    }

    /// Whether one that was then unused has this local port now.
    fn has_fresh(&self, kind: Type, port: u16) -> bool {
        self.0.lock().unwrap().iter().any(|(socket, was_used)| {
            let local = socket.local_addr().unwrap().as_socket().unwrap();
            !was_used && socket.r#type().unwrap() == kind && local.port() == port
        })
    }

    fn has_connection_from(&self, remote: SocketAddr) -> bool {
        let remote_of = |socket: &Socket| socket.peer_addr().ok()?.as_socket();
        self.0.lock().unwrap().iter().any(|(socket, _)| remote_of(socket) == Some(remote))
    }
}

fn tcp_hub(hub: &Identity, client: &Identity, port: u16) -> Builder {
    let mut config = hub.config([client.peer()]);
    config.interface.listen_tcp = Some(port);
    Tunnel::builder("test", config)
}

fn dialling(id: &Identity, hub: &Node, endpoint: &str) -> Builder {
    let mut peer = hub.id.peer();
    peer.endpoint = Some(endpoint.parse().unwrap());
    id.builder([peer])
}

/// Only Linux has more than one loopback address without being told.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn udp_and_tcp_use_only_the_chosen_address() {
    let [hub_ip, client_ip, other] = [2, 3, 4].map(|last| IpAddr::from([127, 0, 0, last]));
    let (hub_id, id, tcp_port) = (Identity::new(1), Identity::new(2), free_tcp_port());
    let hub = hub_id.start(tcp_hub(&hub_id, &id, tcp_port).bind_address(hub_ip)).await;
    let udp_port = hub.tunnel.listen_port();
    UdpSocket::bind((other, udp_port)).expect("the port is free on other addresses");
    std::net::TcpListener::bind((other, tcp_port)).expect("and so is the TCP port");

    for endpoint in [format!("{hub_ip}:{udp_port}"), format!("tcp://{hub_ip}:{tcp_port}")] {
        let client = id.start(dialling(&id, &hub, &endpoint).bind_address(client_ip)).await;
        client.reaches(&hub).await;
        hub.reaches(&client).await;
        assert_eq!(hub.view_of(&id).await.endpoint.unwrap().ip(), client_ip);
    }
}

#[tokio::test]
async fn a_family_with_no_chosen_address_is_not_used() {
    if UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_err() {
        return eprintln!("skipped: this host has no IPv6");
    }
    let (hub_id, id) = (Identity::new(1), Identity::new(2));
    let (ipv4, ipv6) = (IpAddr::from(Ipv4Addr::LOCALHOST), IpAddr::from(Ipv6Addr::LOCALHOST));
    let hub = hub_id.start(hub_id.builder([id.peer()]).bind_address(ipv4).bind_address(ipv6)).await;
    for ip in [ipv4, ipv6] {
        let (endpoint, seen) = (SocketAddr::new(ip, hub.tunnel.listen_port()), Seen::default());
        let builder = dialling(&id, &hub, &endpoint.to_string()).bind_address(ip);
        let client = id.start(seen.watch(builder)).await;
        client.reaches(&hub).await;
        hub.reaches(&client).await;
        let is_ours = |socket: &Socket| socket.local_addr().unwrap().is_ipv6() == ip.is_ipv6();
        assert!(seen.0.lock().unwrap().iter().all(|(socket, _)| is_ours(socket)));
    }
}

#[tokio::test]
async fn an_address_that_is_not_ours_fails_the_start() {
    for address in ["192.0.2.77", "2001:db8::77", "224.0.0.1", "255.255.255.255"] {
        let builder = Identity::new(1).builder([]).bind_address(address.parse().unwrap());
        let error = builder.start_in_process().await.unwrap_err();
        assert!(
            matches!(error, Error::Network(_)) && error.to_string().contains(address),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_hook_sees_listeners_and_both_ends_of_a_connection() {
    let (hub_id, id, port) = (Identity::new(1), Identity::new(2), free_tcp_port());
    let (at_hub, at_client) = (Seen::default(), Seen::default());
    let hub = hub_id.start(at_hub.watch(tcp_hub(&hub_id, &id, port))).await;
    assert!(at_hub.has_fresh(Type::DGRAM, hub.tunnel.listen_port()));
    assert!(at_hub.has_fresh(Type::STREAM, port));

    let builder = dialling(&id, &hub, &format!("tcp://127.0.0.1:{port}"));
    let client = id.start(at_client.watch(builder)).await;
    client.reaches(&hub).await;
    let source = hub.view_of(&id).await.endpoint.unwrap();
    assert!(at_client.has_fresh(Type::STREAM, source.port()));
    assert!(at_hub.has_connection_from(source));
}

#[tokio::test]
async fn a_replaced_source_port_is_shown_and_keeps_its_address() {
    let (id, other, seen) = (Identity::new(1), Identity::new(2), Seen::default());
    let (silent, mut peer) =
        (tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap(), other.peer());
    peer.endpoint = Some(silent.local_addr().unwrap().into());
    let ours = IpAddr::from([127, 0, 0, if cfg!(target_os = "linux") { 3 } else { 1 }]);
    let node = id.start(seen.watch(id.builder([peer])).bind_address(ours)).await;
    node.send_to(&other).await;

    let mut ports = Vec::new();
    let calls = async {
        while ports.first() == ports.last() {
            let (_, source) = silent.recv_from(&mut [0; 2000]).await.unwrap();
            assert!(seen.has_fresh(Type::DGRAM, source.port()));
            assert_eq!(source.ip(), ours);
            ports.push(source.port());
        }
    };
    soon(calls).await;
}

#[tokio::test]
async fn a_socket_that_the_hook_refuses_is_not_used() {
    let (id, port, refuses) = (Identity::new(1), free_tcp_port(), Arc::new(AtomicBool::new(true)));
    let guarded = || {
        let refuses = refuses.clone();
        tcp_hub(&id, &Identity::new(2), port).socket_hook(move |_| {
            let refusal = io::Error::new(ErrorKind::PermissionDenied, "the VPN was revoked");
            if refuses.load(Ordering::SeqCst) { Err(refusal) } else { Ok(()) }
        })
    };
    let error = guarded().start_in_process().await.unwrap_err();
    assert!(error.to_string().ends_with("hook failed: the VPN was revoked"), "{error}");

    refuses.store(false, Ordering::SeqCst);
    let node = id.start(guarded()).await;
    let before = node.tunnel.listen_port();
    refuses.store(true, Ordering::SeqCst);
    let mut moved = id.config([]);
    moved.interface.listen_port = Some(port);
    assert!(matches!(node.tunnel.reconfigure(moved).await, Err(Error::Network(_))));
    let status = node.tunnel.status().await.unwrap();
    assert_eq!((status.listen_port, status.peers.len()), (before, 1));

    // One that is admitted would be kept for ten seconds.
    let caller = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    caller.set_nonblocking(true).unwrap();
    let start = std::time::Instant::now();
    until("it is closed", async || caller.peek(&mut [0]).is_ok()).await;
    assert!(start.elapsed().as_secs() < 9);
}
