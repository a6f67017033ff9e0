//! What an operator would look at: `wg show`, `pqwgd show` and the metrics.

use std::io::{Read, Write};
use std::net::TcpStream;

use pqwg_tests::{Conf, Host, Keys, Process};
use serde_json::Value;

/// The value for `Metrics` that [`metrics`] reads.
pub const METRICS: &str = "127.0.0.1:9586";

/// Starts pqwgd unconfigured, and sets it up with `wg` and `ip`.
pub fn start_with_wg(host: &Host, interface: &str, conf: Conf) -> Process {
    let daemon = host.start_until_ready(host.pqwgd().args(["-f", interface]));
    host.configure_with_wg(interface, conf);
    daemon
}

/// What `wg show wg0 FIELD` says of one peer, or `None` if it is not listed.
pub fn wg_peer(host: &Host, field: &str, peer: &Keys) -> Option<String> {
    let table = host.run(&format!("wg show wg0 {field}"));
    table.lines().find_map(|line| Some(line.strip_prefix(&peer.fingerprint)?.trim().to_owned()))
}

/// One peer's part of `pqwgd show wg0 --json`, or null.
pub fn peer_status(host: &Host, peer: &Keys) -> Value {
    let status: Value = host.run("pqwgd show wg0 --json").parse().expect("show prints JSON");
    let mut peers = status["peers"].as_array().into_iter().flatten();
    peers.find(|listed| listed["fingerprint"] == *peer.fingerprint).cloned().unwrap_or_default()
}

/// The page that `host` serves at [`METRICS`].
pub fn metrics(host: &Host) -> String {
    let mut stream = host.enter(|| TcpStream::connect(METRICS)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    page
}

/// How many drops the metrics put down to `cause`.
pub fn drops(host: &Host, cause: &str) -> u64 {
    let page = metrics(host);
    let name = format!("pqwg_drops_total{{cause=\"{cause}\"}} ");
    let count = page.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok());
    count.unwrap_or_else(|| panic!("no {name}in:\n{page}"))
}
