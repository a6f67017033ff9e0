//! Restarts, with and without what the last run knew.

use std::fs;
use std::net::UdpSocket;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use pqwgd::Reason;

use crate::node::{Identity, Node, connected, plain_hub, until};

/// Stops `node`, and leaves in `directory` what a SIGKILL would have left.
async fn kill(node: Node, directory: &Path) {
    let path = directory.join("test.state");
    let written = fs::read(&path).unwrap();
    node.tunnel.shutdown().await.unwrap();
    fs::write(path, written).unwrap();
}

async fn until_stored(directory: &Path, text: &str) {
    let read = || fs::read_to_string(directory.join("test.state")).unwrap_or_default();
    until("the state is written", async || read().contains(text)).await;
}

#[tokio::test]
async fn a_killed_hub_calls_its_clients_unasked() {
    let directory = tempfile::tempdir().unwrap();
    let builder = |hub: &_, client: &_| plain_hub(hub, client).state_directory(directory.path());
    let (hub, client) = connected(builder).await;
    until_stored(directory.path(), &client.address().to_string()).await;
    let id = hub.id.clone();
    kill(hub, directory.path()).await;

    // It has a new port, so only its own call can bring the client back.
    let hub = id.start(builder(&id, &client.id)).await;
    let is_back = async || client.view_of(&id).await.endpoint == Some(hub.address());
    until("the client follows", is_back).await;
    client.reaches(&hub).await;
}

#[tokio::test]
async fn a_damaged_or_unwritable_state_file_is_harmless() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("test.state");
    fs::write(&path, b"pqwgd-state 1\nclock \xff\0").unwrap();
    let (_hub, client) = connected(|a, b| plain_hub(a, b).state_directory(directory.path())).await;
    until_stored(directory.path(), &client.address().to_string()).await;

    let (hub, _client) = connected(|a, b| plain_hub(a, b).state_directory(path.join("x"))).await;
    hub.tunnel.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_restart_with_the_clock_a_day_back_reconnects() {
    let directory = tempfile::tempdir().unwrap();
    let tomorrow = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 86_400;
    let state = format!("pqwgd-state 1\nclock {tomorrow}.0 {tomorrow}.0\nend\n");
    fs::write(directory.path().join("test.state"), state).unwrap();
    let (hub_id, id) = (Identity::new(1), Identity::new(2));
    let hub = hub_id.start(plain_hub(&hub_id, &id)).await;

    for _ in 0..3 {
        let client = id.start(id.builder([hub.dialled()]).state_directory(directory.path())).await;
        client.reaches(&hub).await;
        client.tunnel.shutdown().await.unwrap();
    }

    // The hub has indeed seen tomorrow: without the file, today is refused.
    let forgetful = id.dial(&hub).await;
    let mut events = hub.tunnel.events();
    forgetful.send_to(&hub_id).await;
    let is_stale = |event| {
        matches!(event, pqwgd::Event::HandshakeFailed { reason: Reason::StaleTimestamp, .. })
    };
    while !is_stale(crate::node::soon(events.next()).await.unwrap()) {}
}

#[tokio::test]
async fn the_configured_endpoint_beats_a_stale_sighting() {
    let (directory, silent) =
        (tempfile::tempdir().unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let (hub_id, id) = (Identity::new(1), Identity::new(2));
    let hub = hub_id.start(plain_hub(&hub_id, &id)).await;
    let stale = silent.local_addr().unwrap();

    for configured_then in [hub.address(), stale] {
        let sighting = format!("peer {} {stale} {configured_then}", hub_id.fingerprint());
        let state = format!("pqwgd-state 1\nclock 1.0 2.0\n{sighting}\nend\n");
        fs::write(directory.path().join("test.state"), state).unwrap();
        let client = id.start(id.builder([hub.dialled()]).state_directory(directory.path())).await;
        until("it connects", async || client.view_of(&hub_id).await.connected).await;
        client.tunnel.shutdown().await.unwrap();

        silent.set_nonblocking(true).unwrap();
        let calls = std::iter::from_fn(|| silent.recv(&mut [0; 1500]).ok()).count();
        assert_eq!(calls > 0, configured_then == hub.address(), "an edited line wins at once");
    }
}
