//! What a packet channel promises beyond carrying packets.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::Duration;

use pqwgd::PeerKey;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::node::{Identity, Node, connected, free_tcp_port, packet, plain_hub, soon, until};

#[tokio::test]
async fn a_packet_names_its_sender_even_once_another_has_the_address() {
    let (hub, client) = connected(plain_hub).await;
    let heir = Identity::new(2).dial(&hub).await;
    let received = async |id| hub.view_of(id).await.rx_bytes;
    let before = received(&client.id).await;
    client.send_to(&hub.id).await;
    until("it has come", async || received(&client.id).await > before).await;
    // The answer shows that the hub's packet thread has finished with it.
    hub.reaches(&client).await;
    hub.tunnel.set_peer(heir.id.peer()).await.unwrap();
    heir.send_to(&hub.id).await;

    for sender in [&client.id, &heir.id] {
        let mut buffer = [0; 100];
        let (length, peer) = soon(hub.packets.recv_from(&mut buffer)).await.unwrap();
        assert_eq!(buffer[..length], packet(sender, &hub.id));
        assert_eq!(peer, sender.fingerprint());
    }
}

/// Sends a burst and shuts down at once.
async fn say_goodbye(client: Node, hub: &Node) {
    const COUNT: u8 = 100;
    let numbered = |number| {
        let mut packet = packet(&client.id, &hub.id);
        packet[23] = number;
        packet
    };
    for number in 0..COUNT {
        client.packets.send(&numbered(number)).await.unwrap();
    }
    soon(client.tunnel.shutdown()).await.unwrap();
    assert_eq!(client.packets.try_send(&numbered(0)).unwrap_err().kind(), ErrorKind::BrokenPipe);
    for number in 0..COUNT {
        let mut buffer = [0; 100];
        let length = soon(hub.packets.recv(&mut buffer)).await.unwrap();
        assert_eq!(buffer[..length], numbered(number));
    }
}

#[tokio::test]
async fn a_shutdown_sends_what_was_accepted() {
    let (hub, client) = connected(plain_hub).await;
    say_goodbye(client, &hub).await;
}

#[tokio::test]
async fn a_shutdown_waits_for_the_handshake_that_its_packets_need() {
    for is_tcp in [false, true] {
        let (hub_id, id, port) = (Identity::new(1), Identity::new(2), free_tcp_port());
        let mut config = hub_id.config([id.peer()]);
        config.interface.listen_tcp = is_tcp.then_some(port);
        let hub = hub_id.start(pqwgd::Tunnel::builder("test", config)).await;

        let (mut peer, key) = (hub.dialled(), hub_id.key.public_key());
        if is_tcp {
            peer.endpoint = Some(format!("tcp://127.0.0.1:{port}").parse().unwrap());
        }
        // So that the handshake can't be over before the shutdown begins.
        peer.key = PeerKey::on_demand(key.suite(), key.fingerprint(), move || {
            std::thread::sleep(Duration::from_millis(50));
            Some(key.clone())
        });
        say_goodbye(id.start(id.builder([peer])).await, &hub).await;
    }
}

#[tokio::test]
async fn the_channel_may_go_as_soon_as_the_tunnel_is_said_to_stop() {
    let (hub, client) = connected(plain_hub).await;
    let Node { tunnel, packets, id, .. } = client;
    for _ in 0..100 {
        packets.try_send(&packet(&id, &hub.id)).unwrap();
    }
    let owner = async {
        tunnel.stopped().await;
        drop(packets);
    };
    soon(async { tokio::join!(tunnel.clone().shutdown(), owner) }).await.0.unwrap();
    assert!(matches!(tunnel.stopped().await, pqwgd::Ending::ShutDown));
    for _ in 0..100 {
        soon(hub.packets.recv(&mut [0; 100])).await.unwrap();
    }
}

#[tokio::test]
async fn a_shutdown_over_slow_tcp_loses_nothing_to_a_peer_that_keeps_sending() {
    let (hub_id, id, port) = (Identity::new(1), Identity::new(2), free_tcp_port());
    let mut config = hub_id.config([id.peer()]);
    config.interface.listen_tcp = Some(port);
    let hub = hub_id.start(pqwgd::Tunnel::builder("test", config)).await;
    let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut peer = hub.dialled();
    peer.endpoint = Some(format!("tcp://{}", relay.local_addr().unwrap()).parse().unwrap());
    // As a network would, it loses what it still holds when the client resets.
    tokio::spawn(async move {
        let (mut near, _) = relay.accept().await?;
        let mut far = TcpStream::connect(("127.0.0.1", port)).await?;
        let ((mut from_near, mut to_near), (mut from_far, mut to_far)) =
            (near.split(), far.split());
        let slowly = async {
            let mut buffer = [0; 1000];
            while let length @ 1.. = from_near.read(&mut buffer).await? {
                to_far.write_all(&buffer[..length]).await?;
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            to_far.shutdown().await
        };
        tokio::try_join!(slowly, tokio::io::copy(&mut from_far, &mut to_near))
    });
    let client = id.start(id.builder([peer])).await;
    client.reaches(&hub).await;

    let mut long = packet(&id, &hub_id);
    long.resize(1200, 0);
    long[2..4].copy_from_slice(&1200u16.to_be_bytes());
    for _ in 0..60 {
        client.packets.send(&long).await.unwrap();
    }
    let chatter = async {
        loop {
            hub.send_to(&id).await;
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let goodbye = async {
        client.tunnel.clone().shutdown().await.unwrap();
        for _ in 0..60 {
            assert_eq!(hub.packets.recv(&mut [0; 1200]).await.unwrap(), 1200);
        }
    };
    tokio::select! { () = soon(goodbye) => {}, () = chatter => {} }
}

#[tokio::test]
async fn a_shutdown_refuses_more_packets_and_gives_up_on_a_silent_peer() {
    let (id, other) = (Identity::new(1), Identity::new(2));
    let (silent, mut peer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), other.peer());
    peer.endpoint = Some(silent.local_addr().unwrap().into());
    let node = id.start(id.builder([peer])).await;
    node.send_to(&other).await;

    let is_refused = async || node.packets.try_send(&packet(&id, &other)).is_err();
    let watch = async {
        until("packets are refused", is_refused).await;
        node.tunnel.status().await.expect("it still waits for the handshake");
    };
    soon(async { tokio::join!(node.tunnel.clone().shutdown(), watch) }).await.0.unwrap();
}
