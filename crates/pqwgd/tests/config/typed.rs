//! Typed values meet the checks that a file does.

use std::time::Duration;

use pqwg_core::{ConfigError, PublicKey};
use pqwgd::config::{Endpoint, Peer, Table};
use pqwgd::{Error, Tunnel};

use super::*;

fn hub() -> Config {
    parse("[Interface]\nPrivateKey = <private>\n[Peer]\nPublicKey = <public>")
}

fn host(host: &str) -> Option<Endpoint> {
    Some(Endpoint::Name { host: host.into(), port: 7 })
}

#[track_caller]
fn assert_refused(result: Result<(), Error>, words: &str) {
    let Err(Error::Config(error)) = &result else { panic!("{words}: {result:?}") };
    assert!(error.to_string().contains(words), "{error}");
    assert_no_secret(&error.to_string());
}

type Mistake<T> = (fn(&mut T), &'static str);

const PEER_MISTAKES: [Mistake<Peer>; 8] = [
    (|peer| peer.key = fill("<private>").parse::<PublicKey>().unwrap().into(), "our private key"),
    (|peer| peer.name = Some("a\nb".into()), "Name: it holds a line break"),
    (|peer| peer.name = Some("a\0b".into()), "NUL"),
    (|peer| peer.name = Some("x".repeat(256)), "limit of 255 bytes"),
    (|peer| peer.endpoint = Some(Endpoint::List(vec![])), "Endpoint: it takes 1 to 8"),
    (
        |peer| peer.endpoint = Some(Endpoint::Tcp(Box::new(Endpoint::List(vec![])))),
        "Endpoint: an item is not",
    ),
    (|peer| peer.endpoint = host("two words"), "Endpoint: `two words` is neither"),
    (|peer| peer.allowed_ips = vec!["::1".parse().unwrap(); (1 << 22) + 1], "limit of 4194304"),
];

const MISTAKES: [Mistake<Config>; 9] = [
    (|hub| hub.interface.mtu = Some(67), "MTU: `67` is not valid"),
    (|hub| hub.interface.private_keys.push(private(Suite::WireGuard, 9)), "two wireguard keys"),
    (|hub| hub.interface.dns_search.push("a\nnameserver ::1".into()), "DNS: "),
    (|hub| hub.interface.table = Table::Name("a b".into()), "Table: "),
    (|hub| hub.interface.post_up.push("true\0".into()), "PostUp: "),
    (|hub| hub.interface.public_endpoint = host(""), "PublicEndpoint: "),
    (|hub| hub.interface.user = Some("a:b".into()), "User: "),
    (|hub| hub.peers.push(hub.peers[0].clone()), "listed twice"),
    (|hub| hub.peers = vec![hub.peers[0].clone(); (1 << 20) + 1], "limit of 1048576"),
];

#[tokio::test]
async fn what_a_file_may_not_say_is_refused_at_every_entrance() {
    let start = |config| Tunnel::builder("typed", config).start_in_process();
    let (tunnel, _packets) = start(hub()).await.unwrap();
    let refuse = async |config: Config, words| {
        assert_refused(start(config.clone()).await.map(drop), words);
        assert_refused(tunnel.reconfigure(config).await, words);
    };
    for (mistake, words) in MISTAKES {
        let mut config = hub();
        mistake(&mut config);
        refuse(config, words).await;
    }
    for (mistake, words) in PEER_MISTAKES {
        let mut config = hub();
        mistake(&mut config.peers[0]);
        assert_refused(tunnel.set_peer(config.peers[0].clone()).await, words);
        refuse(config, words).await;
    }

    let ourselves = Peer::new(private(Suite::WireGuard, 1).public_key());
    assert_refused(tunnel.set_peer(ourselves.clone()).await, "its public key is our own");
    let mut typed = Config::default();
    typed.interface = hub().interface;
    typed.peers.push(ourselves);
    refuse(typed, "its public key is our own").await;

    let mut peer = hub().peers.remove(0);
    peer.persistent_keepalive = Some(Duration::from_secs(65536));
    let result = tunnel.set_peer(peer).await;
    assert!(matches!(result, Err(Error::Rejected(ConfigError::KeepaliveOutOfRange(_)))));
}

#[tokio::test]
async fn a_doubtful_file_still_starts() {
    let ourselves = private(Suite::WireGuard, 1).public_key().to_inline();
    let config = parse(&format!(
        "[Interface]\nPrivateKey=<psk>\nPrivateKey=<private>\nMTU=68\nDNS=~., ~lan\nUser=65534
         [Peer]\nPublicKey=<public2>\nPublicKey=<public>\nName=a\rb\x1b\nAllowedIPs=::1
         [Peer]\nPublicKey=<public2>\nAllowedIPs=::1\n[Peer]\nPublicKey={ourselves}",
    ));
    assert!(warnings(&config).concat().contains("has our own public key, and is ignored"));
    let _running = Tunnel::builder("typed", config).start_in_process().await.unwrap();
}

#[tokio::test]
async fn values_that_were_changed_after_loading_are_saved() {
    let folder = tempfile::tempdir().unwrap();
    let text = fill("[Interface]\nPrivateKey = <private>\nSaveConfig = true\n");
    let file = write(folder.path(), "typed.conf", text);
    let (tunnel, _packets) = Tunnel::from_file(&file).start_in_process().await.unwrap();
    let mut config = Config::load(&file).unwrap();
    config.peers = hub().peers;
    tunnel.reconfigure(config).await.unwrap();
    tunnel.shutdown().await.unwrap();
    assert_eq!(Config::load(&file).unwrap().peers, hub().peers);
}
