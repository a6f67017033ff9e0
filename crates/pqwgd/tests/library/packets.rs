//! What a packet channel promises beyond carrying packets.

use crate::node::{Identity, connected, packet, plain_hub, soon, until};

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
