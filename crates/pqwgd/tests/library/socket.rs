//! The control socket, spoken to as `wg` speaks.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use pqwgd::{Ending, Error, Fingerprint, Suite};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::node::{Identity, Node, connected, soon, until};

const OK: &str = "errno=0\n\n";
const REFUSED: &str = "errno=-22\n\n";

/// A hub with a control socket, and its connected post-quantum client `alice`.
struct Bench {
    hub: Node,
    client: Node,
    socket: PathBuf,
    _directory: TempDir,
}

impl Bench {
    async fn new() -> Bench {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("hub.sock");
        let (hub, client) = connected(|hub, client| {
            let mut peer = client.peer();
            peer.name = Some("alice".into());
            hub.builder([peer]).control_socket(&socket)
        })
        .await;
        Bench { hub, client, socket, _directory: directory }
    }

    async fn ask(&self, request: &str) -> String {
        let (mut stream, mut reply) =
            (UnixStream::connect(&self.socket).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.shutdown().await.unwrap();
        soon(stream.read_to_string(&mut reply)).await.unwrap();
        reply
    }

    async fn set(&self, lines: &str) -> String {
        self.ask(&format!("set=1\n{lines}\n")).await
    }

    /// What `wg setconf` sends for a file that has only these peers.
    async fn setconf(&self, peers: &str) -> String {
        let zero = "0".repeat(64);
        let head = format!("private_key={zero}\nlisten_port=0\nfwmark=0\nreplace_peers=true\n");
        self.set(&(head + peers)).await
    }

    fn alice(&self) -> String {
        peer(self.client.id.fingerprint()) + "replace_allowed_ips=true\nallowed_ip=10.0.0.2/32\n"
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn peer(fingerprint: Fingerprint) -> String {
    format!("public_key={}\n", hex(fingerprint.as_bytes()))
}

fn numbered(number: u32) -> Fingerprint {
    let mut bytes = [9; 32];
    bytes[..4].copy_from_slice(&number.to_be_bytes());
    Fingerprint::from_bytes(bytes)
}

#[tokio::test]
async fn the_protocols_quirks_are_kept() {
    let bench = Bench::new().await;
    assert_eq!(fs::metadata(&bench.socket).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(bench.ask("").await, "");
    assert_eq!(bench.ask("get=1\nx=1\n\n").await, "errno=22\n\n");
    assert_eq!(bench.set("listen_port=70000\n").await, REFUSED);
    assert_eq!(bench.ask("set=1\n\nset=1\n\n").await, OK.repeat(2));

    let dump = bench.ask("get=1\n\n").await;
    assert!(dump.contains(&peer(bench.client.id.fingerprint())) && dump.ends_with(OK));
    assert!(!dump.contains("private_key"), "a post-quantum seed is not for wg");
    assert!(bench.ask("reload=1\n\n").await.starts_with("error=the tunnel was not started from"));
}

#[tokio::test]
async fn a_request_with_one_bad_line_changes_nothing() {
    let bench = Bench::new().await;
    for bad in ["allowed_ip=x", "endpoint=[fe80::1%nonexistent]:1"] {
        assert_eq!(bench.setconf(&format!("{}{bad}\n", peer(numbered(1)))).await, REFUSED);
    }
    assert_eq!(bench.hub.tunnel.status().await.unwrap().peers.len(), 1);
    bench.hub.reaches(&bench.client).await;
}

#[tokio::test]
async fn no_peer_is_given_the_next_key_of_another() {
    let bench = Bench::new().await;
    let (mut moving, next) = (Identity::new(3).peer(), Identity::new(4));
    moving.next_key = Some(next.key.public_key().into());
    let (old, new) = (peer(moving.key.fingerprint()), peer(next.fingerprint()));
    bench.hub.tunnel.set_peer(moving).await.unwrap();

    assert_eq!(bench.set(&new).await, REFUSED);
    assert_eq!(bench.setconf(&format!("{old}{new}")).await, REFUSED);
    assert_eq!(bench.set(&format!("{old}remove=true\n{new}")).await, OK);
    assert_eq!(bench.set(&format!("{new}allowed_ip=10.0.0.4/32\n")).await, OK);
    assert_eq!(bench.set(&old).await, REFUSED, "it would come back with its next key");
    assert_eq!(bench.setconf(&old).await, OK);
}

#[tokio::test]
async fn setconf_with_25000_peers_spares_a_live_one() {
    let bench = Bench::new().await;
    let before = bench.hub.view_of(&bench.client.id).await;
    let other =
        |n: u32| format!("{}allowed_ip=10.1.{}.{}/32\n", peer(numbered(n)), n >> 8, n & 255);
    let peers = (1..25_000).map(other).collect::<String>() + &bench.alice();

    assert_eq!(bench.client.chats_with(&bench.hub, bench.setconf(&peers)).await, OK);
    assert_eq!(bench.ask("get=1\n\n").await.matches("public_key=").count(), 25_000);
    let after = bench.hub.view_of(&bench.client.id).await;
    assert_eq!((after.name, after.suite), (before.name, before.suite));
    assert_eq!(after.last_handshake, before.last_handshake);
}

#[tokio::test]
async fn what_get_prints_can_be_set_again_without_loss() {
    let bench = Bench::new().await;
    let mut named = Identity::new(3).peer();
    named.endpoint = Some("localhost:9".parse().unwrap());
    named.preshared_key = Some(pqwgd::generate_preshared_key().unwrap());
    bench.hub.tunnel.set_peer(named).await.unwrap();
    let status = async || {
        let mut status = bench.hub.tunnel.status().await.unwrap();
        status.peers.iter_mut().for_each(|peer| (peer.rx_bytes, peer.tx_bytes) = (0, 0));
        status
    };
    until("the name resolves", async || status().await.peers[1].endpoint.is_some()).await;

    let (before, dump) = (status().await, bench.ask("get=1\n\n").await);
    let kept = ["public_key", "preshared_key", "endpoint", "persistent", "allowed_ip"];
    let lines = dump.split_inclusive('\n').filter(|line| kept.iter().any(|k| line.starts_with(k)));
    assert_eq!(bench.setconf(&lines.collect::<String>()).await, OK);
    assert_eq!(status().await, before);
}

#[tokio::test]
async fn a_post_quantum_peer_never_comes_back_classical() {
    let bench = Bench::new().await;
    let fingerprint = bench.client.id.fingerprint();
    let removal = peer(fingerprint) + "remove=true\n";
    assert_eq!(bench.set(&(removal.clone() + &bench.alice())).await, OK);
    assert_eq!(bench.hub.view_of(&bench.client.id).await.suite, Suite::default());

    assert_eq!(bench.setconf("").await, OK);
    assert!(bench.hub.tunnel.status().await.unwrap().peers.is_empty());
    assert_eq!(bench.set(&bench.alice()).await, OK);
    let back = bench.hub.view_of(&bench.client.id).await;
    assert_eq!((back.suite, back.name.as_deref()), (Suite::default(), Some("alice")));
    bench.client.id.dial(&bench.hub).await.reaches(&bench.hub).await;

    bench.hub.tunnel.remove_peer(fingerprint).await.unwrap();
    assert_eq!(bench.set(&bench.alice()).await, REFUSED);
    assert_eq!(bench.set(&peer(bench.hub.id.fingerprint())).await, OK);
    assert!(bench.hub.tunnel.status().await.unwrap().peers.is_empty());
}

#[tokio::test]
async fn secrets_that_a_hook_would_set_outlive_a_reload() {
    let bench = Bench::new().await;
    let key = hex(Identity::in_suite(1, Suite::WireGuard).key.expose_bytes());
    let secrets = format!("private_key={key}\n{}preshared_key={}\n", bench.alice(), "7".repeat(64));
    assert_eq!(bench.set(&secrets).await, OK);
    for _ in 0..2 {
        bench.hub.tunnel.reconfigure(bench.hub.id.config([bench.client.id.peer()])).await.unwrap();
    }
    let dump = bench.ask("get=1\n\n").await;
    assert!(dump.contains(&key) && dump.contains(&"7".repeat(64)));

    assert_eq!(bench.setconf(&bench.alice()).await, OK);
    let status = bench.hub.tunnel.status().await.unwrap();
    assert_eq!((status.keys.len(), status.keys[0].suite), (1, Suite::default()));
    assert!(!status.peers[0].has_preshared_key);
}

#[tokio::test]
async fn a_prefix_goes_to_the_last_peer_that_asks() {
    let bench = Bench::new().await;
    let [a, b, absent] = [1, 2, 3].map(|number| peer(numbered(number)));
    let owned = "allowed_ip=10.1.0.0/24\nallowed_ip=10.2.0.0/24\nallowed_ip=10.3.0.0/24\n";
    assert_eq!(bench.set(&format!("{a}{owned}")).await, OK);
    let moves = format!("{b}allowed_ip=10.1.0.9/24\n{a}allowed_ip=-10.2.0.0/24\n");
    assert_eq!(bench.set(&format!("{moves}{absent}update_only=true\n")).await, OK);

    let peers = bench.hub.tunnel.status().await.unwrap().peers;
    let prefixes: Vec<_> = peers[1..].iter().map(|peer| peer.allowed_ips.clone()).collect();
    assert_eq!(prefixes, ["10.3.0.0/24", "10.1.0.0/24"].map(|prefix| [prefix.parse().unwrap()]));
}

#[tokio::test]
async fn port_zero_alone_picks_a_new_port() {
    let bench = Bench::new().await;
    let old = bench.hub.tunnel.listen_port();
    assert_eq!(bench.set("listen_port=0\n").await, OK);
    assert_ne!(bench.hub.tunnel.listen_port(), old);
    bench.hub.reaches(&bench.client).await;
    bench.client.reaches(&bench.hub).await;
}

#[tokio::test]
async fn the_socket_has_one_owner_and_its_removal_ends_the_tunnel() {
    let bench = Bench::new().await;
    let rival = || bench.hub.id.builder([]).control_socket(&bench.socket).start_in_process();
    assert!(matches!(rival().await, Err(Error::AlreadyRunning(_))));
    fs::remove_file(&bench.socket).unwrap();
    assert_eq!(soon(bench.hub.tunnel.stopped()).await, Ending::SocketRemoved);
    until("it has closed", async || bench.hub.tunnel.status().await.is_err()).await;

    drop(std::os::unix::net::UnixListener::bind(&bench.socket).unwrap());
    let (successor, _packets) = rival().await.expect("a dead process's socket is replaced");
    successor.shutdown().await.unwrap();
    assert!(!bench.socket.exists());
}
