//! `init`, `peer add` and `peer remove`.

use pqwg_core::{PrivateKey, Suite};
use pqwgd::config::Config;

use super::*;

/// No real interface has this name, so an edit finds nothing to reload.
pub const HUB: &str = "pqwg-test.conf";

pub fn hub_with(addresses: &str) -> Folder {
    let folder = Folder::new();
    folder.succeed(&format!("init {HUB} --address {addresses} --endpoint hub.example:7"));
    folder
}

pub fn add(rest: &str) -> String {
    format!("peer add --config {HUB} {rest}")
}

pub fn remove(rest: &str) -> String {
    format!("peer remove --config {HUB} {rest}")
}

pub fn hub(folder: &Folder) -> Config {
    Config::load_verified(folder.path(HUB)).unwrap()
}

/// Read in an empty folder, to show that it needs no other file.
pub fn client(text: &str) -> Config {
    let config = Config::parse(text.as_bytes(), Folder::new().path("")).unwrap();
    assert_eq!(config.warnings(), []);
    config
}

pub fn address(client: &Config) -> String {
    client
        .interface
        .addresses
        .iter()
        .map(|address| address.ip().to_string())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn init_writes_a_private_file_and_never_overwrites_one() {
    let folder = hub_with("10.8.0.0/24");
    let expected = "[Interface]\nPrivateKey = l3-mlkem768:(hidden)\nKeyUpdates = on\nListenPort = 7\n\
                    Address = 10.8.0.1/24\nPublicEndpoint = hub.example:7\n";
    assert_eq!((hub(&folder).to_string().as_str(), folder.mode(HUB)), (expected, 0o600));
    let before = folder.read(HUB);
    folder.fail(&format!("init {HUB} --address 10.9.0.1/24 --endpoint x"), 1, "exists already");
    assert_eq!(folder.read(HUB), before);
    folder.fail("init a.conf --address 10.9.0.1 --endpoint x", 2, "such as 10.9.0.1/24");
    folder.fail("init much-too-long-a-name.conf --address 10.9.0.1/24 --endpoint x", 2, "1 to 15");
}

#[test]
fn a_client_and_its_hub_agree_in_every_kind_of_suite() {
    let folder = hub_with("10.8.0.1/24,fd08::1/64");
    let original = folder.read(HUB);
    for (index, suite) in [Suite::L3MlKem768, Suite::WireGuard, Suite::Pqwg].into_iter().enumerate()
    {
        let ran = folder.succeed(&add(&format!("{suite}-client --suite {suite}")));
        assert_eq!(ran.stderr.contains("Generating"), suite.uses_mceliece());
        let (client, hub) = (client(&ran.stdout), hub(&folder));
        let (theirs, ours) = (&client.peers[0], &hub.peers[index]);
        assert_eq!(theirs.key.load(), Some(hub.interface.private_keys[index].public_key()));
        assert_eq!(ours.key.load(), Some(client.interface.private_keys[0].public_key()));
        assert!(ours.preshared_key.is_some() && ours.preshared_key == theirs.preshared_key);
        assert_eq!(address(&client), format!("10.8.0.{0} fd08::{0}", index + 2));
        assert_eq!(
            ours.allowed_ips,
            client.interface.addresses.iter().map(|a| a.network()).collect::<Vec<_>>()
        );
        let tail = "AllowedIPs = 10.8.0.0/24, fd08::/64\nEndpoint = hub.example:7\nPersistentKeepalive = 25\n";
        assert!(client.to_string().ends_with(tail), "{client}");
        assert!(!folder.read(HUB).contains(&*client.interface.private_keys[0].expose_text()));
    }
    assert!(original.lines().all(|line| folder.read(HUB).contains(line)));
    assert!(folder.read(HUB).len() < 4000, "a McEliece key belongs in a file of its own");
    folder.succeed(&remove("pqwg-client"));
    assert_eq!(fs::read_dir(folder.path("pqwg-test.keys")).unwrap().count(), 0);
}

#[test]
fn adding_and_removing_restores_the_file_and_keeps_its_mode_and_link() {
    let folder = hub_with("10.8.0.1/24");
    let original = (folder.read(HUB) + "\n# Keep this.\n").replace('\n', "\r\n");
    folder.write("real.conf", &original);
    folder.set_mode("real.conf", 0o400);
    fs::remove_file(folder.path(HUB)).unwrap();
    std::os::unix::fs::symlink("real.conf", folder.path(HUB)).unwrap();

    folder.succeed(&add("Zoë=[Peer]"));
    assert_eq!(hub(&folder).peers[0].name.as_deref(), Some("Zoë=[Peer]"));
    assert!(!folder.read("real.conf").replace("\r\n", "").contains('\n'));
    folder.succeed(&remove("Zoë=[Peer]"));
    let freed = "# Addresses of removed peers, which `peer add` gives out last: 10.8.0.2\r\n";
    assert_eq!(folder.read("real.conf").replacen(freed, "", 1), original);
    assert_eq!(folder.mode("real.conf"), 0o400);
    assert!(folder.path(HUB).is_symlink());
}

#[test]
fn a_refused_edit_changes_nothing() {
    let folder = hub_with("10.8.0.1/30");
    let before = folder.read(HUB);
    let undelivered = folder.with_failing_output(&add("alice --suite wireguard"));
    assert!(String::from_utf8_lossy(&undelivered.stderr).contains("the peer was not added"));
    assert_eq!(folder.read(HUB), before);

    folder.succeed(&add("alice"));
    let before = folder.read(HUB);
    folder.fail(&add("alice"), 1, "already a peer named alice");
    folder.fail(&add("bob"), 1, "10.8.0.0/30 has no free address");
    folder.fail(&add("bob\nPostUp=true"), 2, "control character");
    folder.fail(&add("bob#2"), 2, "`#`");
    folder.fail(&add("bob --qr"), 2, "--suite wireguard");
    folder.fail(&remove("bob"), 1, "no peer is named bob");
    assert_eq!(folder.read(HUB), before);
    assert_eq!(names_in(&folder), [HUB]);
}

fn names_in(folder: &Folder) -> Vec<String> {
    let entries = fs::read_dir(folder.path("")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn the_next_edit_removes_what_a_killed_one_left() {
    let folder = hub_with("10.8.0.1/24");
    let before = folder.read(HUB);
    // A McEliece key does not fit in the pipe, so the command waits with its new file written.
    let mut command = folder.command(&add("alice --suite pqwg"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    let leftovers = || names_in(&folder).iter().filter(|name| name.starts_with('.')).count();
    assert_eq!((folder.read(HUB), leftovers()), (before, 1));

    folder.write(".pqwgd-0123456789abcdef.tmp", "as version 0.1.0 named them");
    folder.fail(&remove("alice"), 1, "no peer is named alice");
    assert_eq!(leftovers(), 0);
}

#[test]
fn a_link_in_place_of_the_key_folder_is_not_followed() {
    let (folder, elsewhere) = (hub_with("10.8.0.1/24"), Folder::new());
    folder.succeed(&add("alice --suite pqwg"));
    let keys = folder.path("pqwg-test.keys");
    fs::rename(&keys, elsewhere.path("")).unwrap();
    std::os::unix::fs::symlink(elsewhere.path(""), &keys).unwrap();
    let before = names_in(&elsewhere);

    folder.fail(&add("bob --suite pqwg"), 1, "pqwg-test.keys: it is a symbolic link");
    folder.succeed(&remove("alice"));
    assert_eq!((names_in(&elsewhere), before.len()), (before, 1));
}

#[test]
fn check_does_not_print_a_key_file_that_may_be_private() {
    let folder = Folder::new();
    let keys = [(); 2].map(|()| folder.succeed("genkey --suite wireguard").stdout);
    folder.write(HUB, &format!("[Interface]\nPrivateKey = {}Include = *.peer", keys[0]));
    folder.write("other.key", &keys[1]);
    folder.write("a.peer", "[Peer]\nPublicKeyFile = other.key");
    let printed = folder.succeed(&format!("check --config {HUB}"));
    assert!(printed.stdout.ends_with("[Peer]\nPublicKeyFile = other.key\n"), "{}", printed.stdout);
    assert_eq!(printed.stderr, "");
}

#[test]
fn addresses_avoid_included_peers_and_are_used_again() {
    let folder = hub_with("10.8.0.2/24");
    let key = PrivateKey::from_bytes(Suite::default(), [1; 32]).public_key();
    folder.write(
        "site.peer",
        &format!("[Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0, 10.8.0.0/29\n", key.to_inline()),
    );
    folder.write(HUB, &(folder.read(HUB) + "Include = *.peer"));
    assert_eq!(address(&client(&folder.succeed(&add("alice")).stdout)), "10.8.0.8");
    folder.succeed(&remove(&key.fingerprint().to_string()));
    assert_eq!(folder.read("site.peer"), "");
    assert_eq!(address(&client(&folder.succeed(&add("bob")).stdout)), "10.8.0.1");
    assert_eq!(address(&client(&folder.succeed(&add("carol")).stdout)), "10.8.0.3");
}

#[test]
fn a_client_may_keep_its_private_key() {
    let folder = hub_with("10.8.0.1/24");
    folder.write("alice.key", &folder.succeed("genkey --suite l2-mlkem1024").stdout);
    folder.write("alice.pub", &folder.feed("pubkey", &folder.read("alice.key")).stdout);
    folder.fail(&add("alice --public-key-file alice.key"), 1, "this is a private key");
    folder.fail(
        &add("alice --public-key-file alice.pub --suite pqwg"),
        1,
        "this is a l2-mlkem1024 key",
    );

    let printed = folder
        .succeed(&add("alice --public-key-file alice.pub --route 0.0.0.0/0 --dns 10.8.0.1"))
        .stdout;
    let client = Config::parse(printed.as_bytes(), folder.path("")).unwrap();
    assert_eq!(
        hub(&folder).peers[0].key.load(),
        Some(client.interface.private_keys[0].public_key())
    );
    assert!(
        printed.contains("DNS = 10.8.0.1\n")
            && printed.contains("AllowedIPs = 10.8.0.0/24, 0.0.0.0/0\n")
    );
    folder.fail(&add("bob --public-key-file alice.pub"), 1, "already enrolled, for alice");
}

#[test]
fn edits_at_the_same_time_all_arrive() {
    let folder = &hub_with("10.8.0.1/24");
    let clients: Vec<Config> = std::thread::scope(|scope| {
        let adding = |n| {
            scope
                .spawn(move || folder.succeed(&add(&format!("peer{n} --suite l1-mlkem768"))).stdout)
        };
        let running: Vec<_> = (0..12).map(adding).collect();
        running.into_iter().map(|thread| client(&thread.join().unwrap())).collect()
    });
    let hub = hub(folder);
    assert_eq!(
        (hub.peers.len(), hub.interface.private_keys.len(), hub.warnings()),
        (12, 2, &[][..])
    );
    let hub_key = hub.interface.private_keys[1].public_key();
    assert!(
        clients.iter().all(|client| client.peers[0].key.fingerprint() == hub_key.fingerprint())
    );
}

#[test]
fn a_phone_gets_only_stock_settings_and_the_code_for_them() {
    let ran = hub_with("10.8.0.1/24").succeed(&add("phone --suite wireguard --qr"));
    let keys: Vec<&str> =
        ran.stdout.lines().filter_map(|line| Some(line.split_once(" = ")?.0)).collect();
    let stock = [
        "PrivateKey",
        "Address",
        "Endpoint",
        "AllowedIPs",
        "PersistentKeepalive",
        "PresharedKey",
        "PublicKey",
    ];
    assert_eq!(keys, stock);

    let code =
        qrcode::QrCode::with_error_correction_level(&ran.stdout, qrcode::EcLevel::L).unwrap();
    let drawing: Vec<Vec<char>> = ran.stderr.lines().map(|line| line.chars().collect()).collect();
    for (y, x) in (0..code.width()).flat_map(|y| (0..code.width()).map(move |x| (y, x))) {
        let is_light = ["█▀", "█▄"][y % 2].contains(drawing[2 + y / 2][4 + x]);
        assert_eq!(is_light, code[(x, y)] == qrcode::Color::Light);
    }
}
