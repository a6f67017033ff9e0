//! What a gateway does with its peers: changing many, adding safely, and asking about one.

use std::time::Duration;

use pqwgd::config::Peer;
use pqwgd::{Error, Fingerprint, PeerChanges, Prefix, Tunnel};

use crate::node::{Identity, Node, connected, plain_hub, until};

fn prefix(text: &str) -> Prefix {
    text.parse().unwrap()
}

fn with_prefixes(id: &Identity, prefixes: &[&str]) -> Peer {
    let mut peer = id.peer();
    peer.allowed_ips = prefixes.iter().map(|it| prefix(it)).collect();
    peer
}

async fn table(node: &Node) -> Vec<(Fingerprint, Vec<Prefix>)> {
    let peers = node.tunnel.status().await.unwrap().peers;
    peers.into_iter().map(|peer| (peer.fingerprint, peer.allowed_ips)).collect()
}

#[tokio::test]
async fn many_changes_apply_at_once_and_disturb_nobody() {
    let (hub, client) = connected(plain_hub).await;
    let [lost, heir] = [3, 3].map(Identity::new);
    hub.tunnel.add_peer(lost.peer()).await.unwrap();
    let crowd: Vec<_> = (10..110).map(Identity::new).collect();

    let changes = PeerChanges::new().add_peer(heir.peer()).remove_peer(lost.fingerprint());
    let changes = crowd.iter().map(Identity::peer).fold(changes, PeerChanges::add_peer);
    client.chats_with(&hub, hub.tunnel.change_peers(changes)).await.unwrap();

    let expected = [&client.id, &heir].into_iter().chain(&crowd);
    let expected: Vec<_> = expected.map(|id| (id.fingerprint(), id.peer().allowed_ips)).collect();
    assert_eq!(table(&hub).await, expected);
    heir.dial(&hub).await.reaches(&hub).await;
}

#[tokio::test]
async fn one_bad_change_refuses_them_all() {
    let (hub, client) = connected(plain_hub).await;
    let [new, other] = [3, 4].map(Identity::new);
    let mut hasty = other.peer();
    hasty.persistent_keepalive = Some(Duration::from_millis(1));
    let before = table(&hub).await;

    let good = || PeerChanges::new().remove_peer(client.id.fingerprint()).add_peer(new.peer());
    for (changes, cause) in [
        (good().remove_peer(other.fingerprint()), "is not a peer"),
        (good().set_peer(hasty), "keepalive"),
        (good().set_peer(hub.id.peer()), "our own"),
        (good().set_peer(client.id.peer()), "two changes name it"),
        (good().add_peer(with_prefixes(&other, &["10.0.0.3/32"])), "10.0.0.3/32 belongs to"),
        (good().set_peer(with_prefixes(&other, &["10.0.0.3/32"])), "10.0.0.3/32 belongs to"),
    ] {
        let error = hub.tunnel.change_peers(changes).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(table(&hub).await, before);
    }
    client.reaches(&hub).await;
}

#[tokio::test]
async fn an_add_takes_neither_a_key_nor_a_prefix_from_another_peer() {
    let (hub, client) = connected(plain_hub).await;
    let (new, owner) = (Identity::new(3), client.id.fingerprint());
    let greedy = with_prefixes(&new, &["10.0.0.3/32", "10.0.0.2/32"]);

    let outcome = hub.tunnel.add_peer(greedy.clone()).await;
    let taken = (prefix("10.0.0.2/32"), owner);
    assert!(matches!(outcome, Err(Error::PrefixTaken(it, by)) if (it, by) == taken));
    let outcome = hub.tunnel.add_peer(with_prefixes(&client.id, &[])).await;
    assert!(matches!(outcome, Err(Error::PeerExists(it)) if it == owner));
    client.reaches(&hub).await;

    hub.tunnel.add_peer(with_prefixes(&Identity::new(4), &["10.0.0.0/24"])).await.unwrap();
    hub.tunnel.set_peer(greedy).await.unwrap();
    assert_eq!(hub.view_of(&client.id).await.allowed_ips, []);
}

#[tokio::test]
async fn no_two_peers_share_a_key_or_a_next_key() {
    let (hub, client) = connected(plain_hub).await;
    let [next, new, other] = [3, 4, 5].map(Identity::new);
    let moving = |id: &Identity, next: &Identity| {
        let mut peer = id.peer();
        peer.next_key = Some(next.key.public_key().into());
        peer
    };
    hub.tunnel.set_peer(moving(&client.id, &next)).await.unwrap();

    let changes = PeerChanges::new;
    for changes in [
        changes().add_peer(next.peer()),
        changes().set_peer(moving(&new, &next)),
        changes().add_peer(moving(&new, &client.id)),
        changes().add_peer(moving(&new, &other)).add_peer(other.peer()),
    ] {
        let error = hub.tunnel.change_peers(changes).await.unwrap_err().to_string();
        assert!(error.contains("it shares a key with peer"), "{error}");
    }
    let handed_on = changes().add_peer(moving(&new, &next)).set_peer(client.id.peer());
    hub.tunnel.change_peers(handed_on).await.unwrap();
    hub.tunnel.remove_peer(new.fingerprint()).await.unwrap();
    hub.tunnel.add_peer(next.peer()).await.unwrap();
}

#[tokio::test]
async fn a_promoted_peer_keeps_its_old_key_from_others_until_it_is_removed() {
    let [hub, old, next] = [1, 2, 2].map(Identity::new);
    let mut moving = old.peer();
    moving.next_key = Some(next.key.public_key().into());
    let hub = hub.start(hub.builder([moving])).await;
    let client = next.dial(&hub).await;
    client.reaches(&hub).await;
    until("the promotion", async || hub.tunnel.peer(next.fingerprint()).await.is_ok()).await;

    let error = hub.tunnel.set_peer(old.peer()).await.unwrap_err().to_string();
    assert!(error.contains("it shares a key with peer"), "{error}");
    let back = PeerChanges::new().remove_peer(next.fingerprint()).add_peer(old.peer());
    hub.tunnel.change_peers(back).await.unwrap();
    old.dial(&hub).await.reaches(&hub).await;
}

#[tokio::test]
async fn the_running_configuration_starts_the_same_tunnel_again() {
    let (hub, client) = connected(plain_hub).await;
    let new = Identity::new(3);
    hub.tunnel.set_peer(with_prefixes(&new, &["10.0.0.3/32", "10.0.0.2/32"])).await.unwrap();
    let config = hub.tunnel.config().await.unwrap();
    assert_eq!(config.peers[0], with_prefixes(&client.id, &[]));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("hub.conf");
    config.save(&path).unwrap();
    let again = hub.id.start(Tunnel::from_file(path)).await;
    assert_eq!(table(&again).await, table(&hub).await);
    new.dial(&again).await.reaches(&again).await;
}

#[tokio::test]
async fn one_peer_is_found_by_its_key_or_by_an_address() {
    let (hub, client) = connected(plain_hub).await;
    let router = Identity::new(3);
    let unknown = hub.tunnel.peer(router.fingerprint()).await;
    assert!(matches!(unknown, Err(Error::UnknownPeer(_))));
    hub.tunnel.add_peer(with_prefixes(&router, &["10.0.0.0/24"])).await.unwrap();

    let peer = hub.tunnel.peer(client.id.fingerprint()).await.unwrap();
    assert_eq!((peer.connected, peer.endpoint), (true, Some(client.address())));
    assert!(!hub.tunnel.peer(router.fingerprint()).await.unwrap().connected);
    for (ip, id) in [("10.0.0.2", Some(&client.id)), ("10.0.0.9", Some(&router)), ("::9", None)] {
        let owner = hub.tunnel.peer_for(ip.parse().unwrap()).await.unwrap();
        assert_eq!(owner, id.map(Identity::fingerprint));
    }
}
