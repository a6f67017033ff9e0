//! The running daemon: signals, reloads, restarts, names, status and metrics.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::CommandExt;
use std::time::{SystemTime, UNIX_EPOCH};

use pqwg_tests::{Conf, Host, Keys, Pair, Pinger, wait_until};
use serde_json::Value;

const SUITE: &str = "l3-mlkem768";
const STATE: &str = "/var/lib/pqwgd/wg0.state";
const PRESHARED_KEY: &str = "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=";

fn status(host: &Host) -> Value {
    serde_json::from_str(&host.run("pqwgd show wg0 --json")).expect("show prints JSON")
}

fn wait_for_peer(host: &Host, field: &str, value: impl Into<Value>) {
    let value = value.into();
    wait_until(&format!("{field} is {value}"), || status(host)["peers"][0][field] == value);
}

/// `b`'s file, with another endpoint: the last line wins.
fn dialling(pair: &Pair, endpoint: &str) -> Conf {
    pair.b_conf().set("Endpoint", endpoint)
}

#[test]
#[ignore = "needs root"]
fn reloads_lose_no_packet_and_a_bad_file_changes_nothing() {
    let pair = Pair::new(SUITE);
    let (mut a, _b) = pair.start();
    let handshake = status(&pair.a)["peers"][0]["last_handshake"].clone();
    let routes = || pair.a.run("ip route show dev wg0");
    let pings = Pinger::every(0.01, &pair.b, "10.0.0.1");

    let guest = Keys::generate(SUITE);
    for _ in 0..3 {
        pair.a.write_conf("wg0", pair.a_conf().peer(&guest, "10.7.0.0/24"));
        a.signal(libc::SIGHUP);
        wait_until("the new route is there", || routes().contains("10.7.0.0/24"));
        pair.a.write_conf("wg0", pair.a_conf());
        pair.a.run("pqwgd reload wg0");
        assert!(!routes().contains("10.7.0.0/24"));
    }

    pair.a.write_conf("wg0", pair.a_conf().peer(&guest, "10.7.0.0/33"));
    let refused = pair.a.try_run("pqwgd reload wg0");
    assert!(refused.status.code() == Some(1) && refused.stderr.contains("wg0.conf:"), "{refused}");
    // This one reads well, and fails only on the host.
    let unservable = pair.a_conf().set_interface("Metrics", "198.51.100.1:9586");
    pair.a.write_conf("wg0", unservable.peer(&guest, "10.7.0.0/24"));
    assert!(!pair.a.try_run("pqwgd reload wg0").success());
    assert!(!routes().contains("10.7.0.0/24"));

    pings.wait_for_answers(150);
    pings.assert_no_loss();
    let after = status(&pair.a);
    assert_eq!(after["peers"].as_array().map(Vec::len), Some(1));
    assert_eq!(after["peers"][0]["last_handshake"], handshake);
}

#[test]
#[ignore = "needs root"]
fn a_killed_hub_calls_its_client_at_once() {
    let pair = Pair::new(SUITE);
    let (a, _b) = pair.start();
    wait_until("the state has the client", || {
        pair.a.exists(STATE) && pair.a.read(STATE).contains("192.0.2.2:51820")
    });
    assert!(!pair.a.read(STATE).contains(&pair.a_keys.private[SUITE.len() + 1..]));
    a.kill();

    // With its calls dropped, the client can come back only if the hub calls.
    pair.b.run(
        "nft 'add table inet t; add chain inet t out { type filter hook output priority 0; }; \
         add rule inet t out udp dport 51820 @th,64,8 5 drop'",
    );
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
    wait_for_peer(&pair.a, "connected", true);
    pair.b.wait_for_ping("10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn a_clock_set_back_reconnects_from_the_stored_timestamp() {
    let pair = Pair::new(SUITE);
    let tomorrow = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 86_400;
    pair.b.write(STATE, format!("pqwgd-state 1\nclock {tomorrow}.0 {tomorrow}.0\nend\n"));
    let (a, b) = pair.start();
    wait_until("the state is written", || pair.b.read(STATE).contains("peer "));
    b.kill();
    let b = pair.b.start_pqwgd("wg0", pair.b_conf());
    wait_for_peer(&pair.b, "connected", true);
    b.stop();

    // Without the file, the same clock is refused, and the hub says why.
    pair.b.write(STATE, "damaged");
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf().set("PersistentKeepalive", 25));
    a.wait_for_log("stale timestamp");
}

#[test]
#[ignore = "needs root"]
fn a_name_is_awaited_and_followed() {
    let pair = Pair::new(SUITE);
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf());
    pair.b.write("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    let conf = dialling(&pair, "hub.test:51820").set("PersistentKeepalive", 25);
    let _b = pair.b.start_pqwgd("wg0", conf);
    wait_for_peer(&pair.b, "reason", "name_not_resolved");

    pair.b.write("/etc/hosts", "192.0.2.9 hub.test\n");
    wait_for_peer(&pair.b, "reason", "no_reply");
    assert!(pair.b.run("pqwgd show wg0").contains("no reply"));
    pair.b.write("/etc/hosts", "192.0.2.1 hub.test\n");
    wait_for_peer(&pair.b, "connected", true);
}

#[test]
#[ignore = "needs root"]
fn show_names_a_wrong_preshared_key() {
    let pair = Pair::new(SUITE);
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf().set("PresharedKey", PRESHARED_KEY));
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf().set("PersistentKeepalive", 25));
    wait_for_peer(&pair.a, "reason", "wrong_preshared_key");
    let shown = pair.a.run("pqwgd show; pqwgd show --json");
    assert!(shown.contains("wrong preshared key") && !shown.contains(PRESHARED_KEY), "{shown}");
    assert_eq!(status(&pair.b)["peers"][0]["connected"], false);
}

#[test]
#[ignore = "needs root"]
fn a_key_file_is_read_on_demand() {
    let pair = Pair::new("pqwg");
    pair.a.write("b.key", &pair.b_keys.private);
    pair.a.run("pqwgd pubkey < b.key > b.pub");
    let conf = format!(
        "{}[Peer]\nPublicKeyFile = b.pub\nAllowedIPs = 10.0.0.2\n",
        Conf::new(&pair.a_keys).set("Address", "10.0.0.1/24").set("ListenPort", 51820),
    );
    let _a = pair.a.start_pqwgd("wg0", conf);
    pair.a.run("mv b.pub elsewhere");
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf().set("PersistentKeepalive", 25));
    wait_for_peer(&pair.a, "reason", "key_unavailable");
    pair.a.run("mv elsewhere b.pub");
    pair.b.wait_for_ping("10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn metrics_can_listen_on_the_tunnels_own_address() {
    let pair = Pair::new("wireguard");
    let _a = pair.a.start_pqwgd("wg0", pair.a_conf().set_interface("Metrics", "10.0.0.1:9586"));
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
    pair.b.wait_for_ping("10.0.0.1");
    assert!(pair.b.enter(|| std::net::TcpStream::connect("10.0.0.1:9586")).is_ok());
}

#[test]
#[ignore = "needs root"]
fn metrics_are_served_and_logs_can_be_json() {
    let pair = Pair::new(SUITE);
    let conf = pair.a_conf().set("Name", "b \"q\"").set_interface("Metrics", "127.0.0.1:9586");
    let path = pair.a.write_conf("wg0", conf);
    let a = pair.a.start_until_ready(pair.a.pqwgd().args(["--log-format", "json", "-c"]).arg(path));
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf());
    pair.b.wait_for_ping("10.0.0.1");

    let get = |path: &str| {
        let mut stream = pair.a.enter(|| TcpStream::connect("127.0.0.1:9586")).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        page
    };
    assert!(get("/health").starts_with("HTTP/1.1 200 "));
    assert!(get("/metrics").contains(r#"name="b \"q\"",suite="l3-mlkem768"} 1"#));
    assert!(get("/metrics").contains(r#"pqwg_queue_drops_total{queue="tun"} 0"#));

    a.wait_for_log("connected");
    let lines: Vec<Value> = a.stop().stderr.lines().map(|line| line.parse().unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "connected" && line["peer"] == "b \"q\""));
}

#[test]
#[ignore = "needs root"]
fn hooks_can_call_wg_and_changes_are_saved() {
    let (host, keys, guest) = (Host::new("a"), Keys::generate(SUITE), Keys::generate("wireguard"));
    host.write("classical.key", Keys::generate("wireguard").private);
    let conf = Conf::new(&keys)
        .set("Address", "10.0.0.1/24 # kept")
        .set("SaveConfig", true)
        .set("PostUp", "wg set %i private-key classical.key; ! pqwgd reload %i")
        .set("PreDown", "wg show %i peers > peers");
    let daemon = host.start_pqwgd("wg0", conf);
    host.run(&format!("pqwgd reload wg0; wg set wg0 peer {} allowed-ips 10.0.0.7", guest.public));
    assert_eq!(status(&host)["keys"].as_array().map(Vec::len), Some(2));
    daemon.stop();

    assert_eq!(host.read("peers").trim(), guest.public);
    let saved = host.read("wg0.conf");
    assert!([&keys.private, &guest.public, "# kept"].iter().all(|text| saved.contains(text)));
    assert!(!host.exists("/var/run/wireguard/wg0.sock"));
}

#[test]
#[ignore = "needs root"]
fn a_failed_start_leaves_nothing_and_spares_a_running_namesake() {
    let pair = Pair::new(SUITE);
    pair.a.write_conf("wg0", pair.a_conf().set_interface("PostUp", "false"));
    assert_eq!(pair.a.try_run("pqwgd --config wg0.conf").status.code(), Some(1));
    assert!(!pair.a.has_link("wg0") && !pair.a.exists("/var/run/wireguard/wg0.sock"));

    let _daemons = pair.start();
    let second = pair.a.try_run("pqwgd --config wg0.conf");
    assert!(second.status.code() == Some(1) && second.stderr.contains("already"), "{second}");
    wait_for_peer(&pair.a, "connected", true);
}

#[test]
#[ignore = "needs root"]
fn in_the_background_it_is_ready_on_return_and_ends_with_its_link_or_socket() {
    let host = Host::new("a");
    let start = "WG_TUN_NAME_FILE=wg0.name pqwgd wg0 2>&1 | cat; wg set wg0 fwmark 7";
    host.run(start);
    assert_eq!((host.read("wg0.name"), &status(&host)["mtu"]), ("wg0\n".into(), &1420.into()));
    assert_eq!(host.try_run("pqwgd wg0").status.code(), Some(1));

    host.run("ip link delete wg0");
    wait_until("it cleans up", || !host.exists("/var/run/wireguard/wg0.sock"));
    wait_until("the name file goes", || !host.exists("wg0.name"));
    host.run(&format!("{start}; rm /var/run/wireguard/wg0.sock"));
    wait_until("the link goes", || !host.has_link("wg0"));
}

#[test]
#[ignore = "needs root"]
fn inherited_descriptors_stand_in_for_the_link_and_the_socket() {
    let host = Host::new("a");
    let (_packets, link) = UnixDatagram::pair().unwrap();
    let (mut control, served) = UnixStream::pair().unwrap();
    let passed = [link.as_raw_fd(), served.as_raw_fd()];
    let mut command = host.pqwgd();
    command.args(["wg0", "--disable-drop-privileges", "-t", "1"]).env("WG_PROCESS_FOREGROUND", "1");
    command.env("WG_TUN_FD", passed[0].to_string()).env("WG_UAPI_FD", passed[1].to_string());
    // SAFETY: between fork and exec this only clears a flag of two open descriptors.
    unsafe {
        command.pre_exec(move || {
            passed.iter().for_each(|&fd| _ = libc::fcntl(fd, libc::F_SETFD, 0));
            Ok(())
        });
    }
    let mut daemon = host.start_until_ready(&mut command);
    drop(served);
    assert!(!host.has_link("wg0") && !host.exists("/var/run/wireguard/wg0.sock"));

    control.write_all(b"set=1\nlisten_port=7\n\nget=1\n\n").unwrap();
    control.shutdown(std::net::Shutdown::Write).unwrap();
    let replies = std::io::read_to_string(control).unwrap();
    assert_eq!(replies, "errno=0\n\nlisten_port=7\nerrno=0\n\n");
    assert!(daemon.wait().success(), "the end of the conversation ends the daemon");
}

#[test]
#[ignore = "needs root"]
fn the_demo_uses_namespaces_where_it_can_and_says_so() {
    let host = Host::new("a");
    let as_root = host.run("pqwgd demo");
    assert!(as_root.contains("over TUN") && as_root.contains("1232 + 1232 + 900"), "{as_root}");
    let confined = host.run("setpriv --bounding-set=-all pqwgd demo --suite wireguard");
    assert!(confined.contains("over loopback UDP") && confined.contains("InitHello 148,"));
}

#[test]
#[ignore = "needs root"]
fn a_reload_tells_its_warnings_and_changes() {
    let pair = Pair::new("wireguard");
    let (hub, [bob, carol]) = (&pair.a, ["wireguard"; 2].map(Keys::generate));
    let with = |keys, name, address| pair.a_conf().peer(keys, address).set("Name", name);
    let daemon = hub.start_pqwgd("wg0", with(&bob, "bob", "10.0.0.3"));
    assert_eq!(hub.run("pqwgd reload wg0 2>&1"), "Reloaded wg0.\n  no change\n");

    let conf = with(&carol, "carol", "10.0.0.2").set_interface("MTU", 1300);
    hub.write_conf("wg0", conf.set_interface("PostDown", "true"));
    let told = hub.try_run("pqwgd reload wg0");
    let changes = ["changed MTU", "added the peer carol", "removed the peer bob"];
    for words in changes.iter().chain(&["loses 10.0.0.2/32", "PostDown has changed"]) {
        assert!(told.stderr.contains(words), "{told}");
        daemon.wait_for_log(words);
    }
}
