//! Every refusal names the line and the cause, suggests the fix, and shows no secret.

use super::*;

#[track_caller]
fn refused(text: &str, line: usize, words: &str) {
    let error = Config::parse(fill(text).as_bytes(), ".").expect_err(text);
    assert!(
        error.line() == Some(line) && error.to_string().contains(words),
        "{text:?} gave: {error}"
    );
    assert_no_secret(&error.to_string());
}

#[test]
fn bad_interface_lines() {
    for (line, words) in [
        ("ListenPort = 70000", "`70000` is not a port; use a number from 0 to 65535"),
        ("ListenPort = -1", "not a port"),
        ("FwMark = 0x100000000", "32-bit"),
        ("Address = 10.0.0.1/33", "use 0 to 32"),
        ("Address = 10.0.0.256/24", "not an IP address"),
        ("DNS = 1.1.1", "neither an IP address nor a domain"),
        ("DNS = 1.1.1.1:53", "without a port"),
        ("Address = \"10.0.0.1/24\"", "remove the quotes"),
        ("MTU = 12", "68 to 65535"),
        ("Table = 4294967296", "auto, off"),
        ("KillSwitch = maybe", "on or off"),
        ("KillSwitchAllow = printer.local", "lan, an address, or a prefix"),
        ("KillSwitchAllow = lan, 10.0.0.0/33", "use 0 to 32"),
        (&format!("KillSwitchAllow = {}", "lan,".repeat(257)), "limit of 256"),
        ("Gateway = 192.168.1.1", "route, nat or off"),
        ("Metrics = 9586", "such as 127.0.0.1:9586"),
        ("PublicEndpoint = hub:70000", "not a port"),
        ("User = two words", "a user's name or number"),
        ("Adress = 10.0.0.1", "did you mean Address?"),
        ("Port = 7", "did you mean ListenPort?"),
        ("Jmin = 7", "AmneziaWG"),
        ("ListenTCP = https", "a port from 1 to 65535"),
        ("Endpoint = hub:7", "belongs under [Peer]"),
        ("; a comment", "start a comment with #"),
        ("[Peers]", "write [Interface] or [Peer]"),
        ("PrivateKey: <private>", "`=` is missing"),
        ("PrivateKey", "`=` is missing"),
        ("<private>", "not a setting"),
        ("PrivateKey =", "pqwgd genkey"),
        ("PrivateKey = \"<private>\"", "remove the quotes"),
        ("PrivateKey = <your key here>", "placeholder"),
        ("PrivateKey = /etc/wireguard/private.key", "add `File`"),
        ("PrivateKey = l4:<private>", "unknown suite"),
        ("PrivateKey = <pq-public>", "this is a public key"),
        ("PrivateKeyFile = <pq-private>", "a key, not a path"),
        ("PrivateKeyFile = missing.key", "missing.key: no such file"),
        ("Include = missing.conf", "missing.conf: no such file"),
    ] {
        refused(&format!("# A hub.\n[Interface]\n{line}\n"), 3, words);
    }
}

#[test]
fn bad_peer_lines() {
    for (line, words) in [
        ("PublicKey = <pq-private>", "this is a private key"),
        ("PublicKey = <pq-public>", "add a [Peer] line"),
        ("PublicKey = AAAA", "has 3 bytes"),
        ("PresharedKey = <pq-private>", "pqwgd genpsk"),
        ("Endpoint = vpn.example.com", "has no port"),
        ("Endpoint = a:1, tcp://b", "has no port"),
        ("Endpoint = wss://a:1", "is no transport"),
        ("Endpoint = tcp://tcp://a:1", "neither an IP address nor a host name"),
        ("Endpoint = a:1 b:1 c:1 d:1 e:1 f:1 g:1 h:1 i:1", "1 to 8 endpoints"),
        ("Endpoint = ,", "1 to 8 endpoints"),
        ("Endpoint = vpn.example.com:70000", "not a port"),
        ("AllowedIPs = 10.0.0.0/8; 10.1.0.0/16", "bad prefix length"),
        ("PersistentKeepalive = 65536", "0 to 65535"),
        ("Address = 10.0.0.1", "belongs under [Interface]"),
    ] {
        refused(
            &format!("[Interface]\nPrivateKey = <private>\n[Peer]\nPublicKey = <public>\n{line}"),
            5,
            words,
        );
    }
}

#[test]
fn mistakes_between_lines() {
    let start = "[Interface]\nPrivateKey = <private>\n[Peer]\n";
    refused("ListenPort = 7", 1, "belongs under [Interface]");
    refused(
        &format!("{start}AllowedIPs = ::/0\n[Peer]\nPublicKey = <public>"),
        3,
        "this peer has no key",
    );
    refused(
        &format!("{start}PublicKey = <public>\n[Peer]\nPublicKey = <public>"),
        5,
        "the peer at line 3",
    );
    refused(&format!("{start}PublicKey = <pq-public>"), 3, "pqwgd genkey --suite l3-mlkem768");
    refused(
        &format!("{start}PublicKey = <private>"),
        2,
        "same as the public key of the peer at line 3",
    );
    refused("[Interface]\n[Peer]\nPublicKey = <public>", 2, "no wireguard private key");
}

#[test]
fn a_secret_in_the_wrong_place_is_not_shown() {
    let keys = EVERYTHING.lines().filter_map(|line| Some(line.split_once(" = ")?.0));
    let more = ["PrivateKeyFile", "PublicKeyFile", "PresharedKeyFile", "Include", "DisallowedIPs"];
    for key in keys.chain(more).filter(|&key| key != "Name") {
        for section in ["[Interface]", "[Interface]\nPrivateKey = <private>\n[Peer]"] {
            for secret in ["<private>", "<pq-private>", "\"<private>\"", "<private>, <psk>"] {
                match Config::parse(fill(&format!("{section}\n{key} = {secret}")).as_bytes(), ".") {
                    Ok(config) => assert_no_secret(&format!("{config} {:?}", config.warnings())),
                    Err(error) => assert_no_secret(&format!("{error} {error:?}")),
                }
            }
        }
    }
}

#[test]
fn limits_are_stated() {
    refused(&format!("[Interface]\n#{}", "x".repeat(16 << 20)), 2, "limit of 16 MiB");
    refused(&format!("[Peer]\nName = {}", "x".repeat(256)), 2, "limit of 255 bytes");
    refused("[Interface]\n\0", 2, "binary data");

    let folder = tempfile::tempdir().unwrap();
    let sparse = write(folder.path(), "wg0.conf", "");
    let message = |path: &Path| Config::load(path).unwrap_err().to_string();
    assert!(
        message(&sparse)
            .ends_with("wg0.conf: there is no [Interface] section; `pqwgd init` writes one")
    );
    fs::File::options().write(true).open(&sparse).unwrap().set_len((512 << 20) + 1).unwrap();
    assert!(message(&sparse).ends_with("wg0.conf: it is larger than the limit of 512 MiB"));
    assert_eq!(message(Path::new("/dev/zero")), "/dev/zero: it holds binary data, not text");
    assert!(message(folder.path()).ends_with("it is a folder, not a file"));
}

#[test]
fn a_private_key_in_place_of_a_public_one_draws_a_warning_where_that_shows() {
    let ours = private(Suite::L1MlKem768, 1);
    let theirs = PrivateKey::from_bytes(Suite::L1MlKem768, [0x99; 32]);
    let file = |key: &str| {
        format!("[Interface]\nPrivateKey = {}\n[Peer]\nPublicKey = {key}", &*ours.expose_text())
    };
    assert_eq!(warnings(&parse(&file(&theirs.public_key().to_inline()))), [""; 0]);
    assert!(warnings(&parse(&file(&theirs.expose_text())))[0].contains("peer's private key"));
    refused(&file(&ours.expose_text()), 2, "the same as the public key");
}
