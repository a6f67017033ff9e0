//! `key`, `peer invite` and `join`, on the files of a hub that is not running.

use std::os::unix::fs::PermissionsExt;

use pqwgd::config::Config;

use crate::Folder;

fn hub() -> Folder {
    let folder = Folder::new();
    folder.succeed("init hub.conf --address 10.8.0.1/24 --endpoint vpn.example.com");
    folder.succeed("peer add -c hub.conf alice -o alice.conf");
    folder.succeed("peer add -c hub.conf phone --suite wireguard -o phone.conf");
    folder
}

impl Folder {
    fn config(&self) -> Config {
        let config = Config::load(self.path("hub.conf")).unwrap();
        assert_eq!(config.warnings(), []);
        config
    }
}

#[test]
fn new_hubs_and_their_post_quantum_clients_take_key_updates() {
    let folder = hub();
    let has_them = ["hub.conf", "alice.conf", "phone.conf"]
        .map(|it| folder.read(it).contains("KeyUpdates = on"));
    assert_eq!(has_them, [true, true, false]);
}

#[test]
fn a_rotation_keeps_old_keys_in_order_up_to_the_limit() {
    let folder = hub();
    let mut olds = Vec::new();
    for _ in 0..3 {
        olds.extend(folder.config().interface.private_keys);
        assert_eq!(folder.succeed("key rotate hub.conf").stdout.lines().count(), 2);
    }
    let interface = folder.config().interface;
    for key in &interface.private_keys {
        let of_suite = |keys: &[pqwgd::PrivateKey]| {
            keys.iter().filter(|it| it.suite() == key.suite()).cloned().collect::<Vec<_>>()
        };
        assert!(of_suite(&interface.old_private_keys) == of_suite(&olds) && !olds.contains(key));
    }
    assert_eq!(interface.upgrade_to, None);

    let before = folder.read("hub.conf");
    folder.fail("key rotate hub.conf", 1, "key retire");
    assert!(folder.succeed("key retire hub.conf").stdout.lines().all(|it| it.starts_with("Kept")));
    assert_eq!(folder.read("hub.conf"), before);
}

#[test]
fn an_upgrade_is_recorded_and_never_lowered() {
    let folder = hub();
    for suite in ["l3-mlkem1024", "l1-mlkem768", "wireguard"] {
        folder.succeed(&format!("key rotate hub.conf --suite {suite}"));
        assert_eq!(folder.config().interface.upgrade_to, Some(pqwgd::Suite::L3MlKem1024));
    }
    let listed = folder.succeed("key list hub.conf").stdout;
    assert!(
        listed.contains("old      1: phone") && listed.contains("once this interface runs"),
        "{listed}"
    );
    assert!(
        folder.succeed("peer add -c hub.conf carol").stdout.contains("PrivateKey = l3-mlkem1024:")
    );
}

#[test]
fn retiring_spares_what_a_peer_needs_unless_forced() {
    let folder = hub();
    folder.succeed("key rotate hub.conf");
    folder.succeed("peer add -c hub.conf alice --replace");
    let report = folder.succeed("key retire hub.conf").stdout;
    assert!(report.contains("Removed the l3") && report.contains(", for phone."), "{report}");
    assert_eq!(folder.config().interface.old_private_keys.len(), 1);
    assert!(folder.succeed("key retire hub.conf --force").stdout.contains("cuts off phone."));
    assert_eq!(folder.config().interface.old_private_keys, []);
}

#[test]
fn an_invitation_holds_its_address_and_does_not_change_the_usual_suite() {
    let folder = Folder::new();
    folder.succeed(
        "init hub.conf --address 10.8.0.1/24 --endpoint vpn.example.com --suite wireguard",
    );
    folder.succeed("peer invite -c hub.conf alice --suite wireguard");
    let added = folder.succeed("peer add -c hub.conf bob").stdout;
    assert!(
        added.contains("10.8.0.3/32") && added.contains("PrivateKey = l3-mlkem768:"),
        "{added}"
    );
    assert!(
        folder
            .succeed("peer list -c hub.conf")
            .stdout
            .contains("wireguard    10.8.0.2/32  invited")
    );
    folder.fail("peer invite -c hub.conf alice", 1, "already a peer");
    folder.fail("peer invite -c hub.conf carol --suite pqwg", 2, "too large");
    folder.fail("peer invite -c hub.conf carol --valid-for 0s", 2, "--valid-for");
}

#[test]
fn a_bad_token_or_file_is_refused_before_anything_is_made() {
    let folder = hub();
    let token = folder.succeed("peer invite -c hub.conf carol").stdout;
    let later = token.replacen("pqwg1", "pqwg2", 1);
    for (input, words) in [
        (&token[..100], "mistyped"),
        ("", "no token"),
        ("hello", "not a token"),
        (&later, "later version"),
    ] {
        let ran = folder.feed("join new.conf", input);
        assert!(ran.code == Some(1) && ran.stderr.contains(words), "{}", ran.stderr);
    }
    assert!(folder.feed("join alice.conf", &token).stderr.contains("exists already"));
    let mut names = std::fs::read_dir(folder.path(".")).unwrap().map(|it| it.unwrap().path());
    assert!(names.all(|name| name.extension().is_none_or(|it| it != "joining")));
}

#[test]
fn mistakes_in_the_settings_for_keys_are_named() {
    let (folder, key) = (hub(), |suite| pqwgd::generate_key(suite).unwrap());
    let (original, hub) = (folder.read("hub.conf"), folder.config());
    let public = |suite| key(suite).public_key().to_inline();
    let (classical, l1) = (pqwgd::Suite::WireGuard, pqwgd::Suite::L1MlKem768);
    let olds: String =
        (0..4).map(|_| format!("OldPrivateKey = {}\n", &*key(classical).expose_text())).collect();
    let of_alice = hub.peers[0].key.load().unwrap().to_inline();
    for (lines, words) in [
        (format!("NextPublicKey = {}", public(l1)), "no l1-mlkem768 private key"),
        (format!("NextPublicKey = {of_alice}"), "repeats the public key"),
        (format!("NextPublicKey = {}", hub.peers[1].key.fingerprint()), "same as PublicKey"),
        (format!("NextOwnKey = {}", public(classical)), "NextOwnKey needs it"),
        (
            format!("[Peer]\nPublicKey = {}\nNextPublicKey = {}", public(l1), public(classical)),
            "weaker",
        ),
        ("OwnKey = alice".to_owned(), "not a fingerprint"),
        ("Invitation = pqwg1-AAAA".to_owned(), "mistyped"),
        ("[Interface]\nUpgradeTo = pqwg".to_owned(), "too large"),
        (format!("[Interface]\n{olds}"), "more than 3 old wireguard keys"),
    ] {
        folder.write("hub.conf", &format!("{original}{lines}\n"));
        folder.fail("check -c hub.conf", 1, words);
    }
}

#[test]
fn no_secret_goes_into_a_file_that_anybody_can_read() {
    let folder = Folder::new();
    let interface = "[Interface]\nAddress = 10.8.0.1/24\nListenPort = 1\nPublicEndpoint = hub:1\n";
    folder.write("hub.conf", interface);
    std::fs::set_permissions(folder.path("hub.conf"), PermissionsExt::from_mode(0o644)).unwrap();
    folder.succeed("key rotate hub.conf --suite l3-mlkem768");
    assert!(folder.config().interface.private_keys.len() == 1);
    assert!(folder.read("hub.conf").contains("PrivateKeyFile = hub.keys/"));
    folder.fail("peer invite -c hub.conf alice", 1, "chmod 600");

    let (hub, bob) =
        (folder.read("hub.conf"), pqwgd::generate_key(pqwgd::Suite::L3MlKem768).unwrap());
    let section = format!(
        "[Peer]\nName = bob\nAllowedIPs = 10.8.0.2\nPublicKey = {}\n",
        bob.public_key().to_inline()
    );
    for (name, text, mode) in
        [("hub.conf", hub + "Include = bob.conf\n", 0o600), ("bob.conf", section, 0o644)]
    {
        folder.write(name, &text);
        std::fs::set_permissions(folder.path(name), PermissionsExt::from_mode(mode)).unwrap();
    }
    folder.fail("peer invite -c hub.conf bob --replace", 1, "bob.conf: anybody can read it");
}

#[test]
fn an_upgrade_to_a_weak_suite_does_not_weaken_new_peers() {
    let folder = hub();
    let ran = folder.succeed("key rotate hub.conf --suite l1-mlkem768");
    assert!(ran.stderr.contains("UpgradeTo = l1-mlkem768"), "{}", ran.stderr);
    let added = folder.succeed("peer add -c hub.conf carol").stdout;
    assert!(added.contains("PrivateKey = l3-mlkem768:"));
}

#[test]
fn the_last_key_of_a_suite_is_retired_only_if_its_peers_have_gone_on() {
    let folder = Folder::new();
    folder.succeed("init hub.conf --address 10.8.0.1/24 --endpoint hub --suite wireguard");
    folder.succeed("peer add -c hub.conf alice --suite wireguard");
    folder.succeed("key rotate hub.conf --suite l1-mlkem768");
    folder.succeed("peer add -c hub.conf alice --replace --suite l3-mlkem768");
    folder.succeed("key rotate hub.conf --suite l2-mlkem768");
    folder.succeed("key retire hub.conf");
    let interface = folder.config().interface;
    let suites: Vec<_> = interface.private_keys.iter().map(|key| key.suite().name()).collect();
    assert_eq!((suites, interface.upgrade_to), (vec!["l3-mlkem768", "l2-mlkem768"], None));
}

#[test]
fn our_own_entry_in_the_list_of_a_mesh_is_no_peer() {
    let (folder, key) = (Folder::new(), pqwgd::generate_key(pqwgd::Suite::WireGuard).unwrap());
    let (private, public) = (key.expose_text(), key.public_key().to_inline());
    folder.write(
        "hub.conf",
        &format!("[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {public}\n", &*private),
    );
    folder.succeed("key rotate hub.conf");
    assert!(!folder.succeed("key list hub.conf").stdout.contains("NOT MOVED"));
    assert!(folder.succeed("key retire hub.conf").stdout.starts_with("Removed"));
    assert_eq!(folder.config().peers, []);
}
