//! Writing a configuration back.

use std::time::{Duration, UNIX_EPOCH};

use pqwg_core::PeerKey;
use pqwgd::config::Table;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[track_caller]
fn assert_equal(a: &Config, b: &Config) {
    assert_eq!((&a.interface, &a.peers), (&b.interface, &b.peers));
}

#[test]
fn every_setting_reads_back_from_a_file_that_only_its_owner_can_read() {
    let own = private(Suite::default(), 4).public_key().fingerprint();
    let (old, next) = (private(Suite::default(), 7), private(Suite::default(), 8).public_key());
    let more = format!(
        "[Interface]\nOldPrivateKey = {}\nKeyUpdates = on\nUpgradeTo = {}\nListenTCP = 443\n\
         PostUp = wg set %i private-key <(echo <private>) # kept\n",
        &*old.expose_text(),
        Suite::default(),
    );
    let mut config = parse(&EVERYTHING.replace("[Interface]\n", &more));
    let peer = &mut config.peers[0];
    peer.expires = Some(UNIX_EPOCH + Duration::new(2_000_000_000, 123_456_789));
    peer.disabled = true;
    peer.next_key = Some(next.into());
    peer.own_key = Some(old.public_key().fingerprint());
    peer.next_own_key = Some(own);
    peer.endpoint = Some("vpn.example.com:1, tcp://[2001:db8::1]:443".parse().unwrap());

    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), "wg0.conf", "what was there");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    config.save(&path).unwrap();
    assert_equal(&Config::load(&path).unwrap(), &config);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    let error = config.save(folder.path().join("absent/wg0.conf")).unwrap_err();
    assert!(error.to_string().contains("absent/wg0.conf: it cannot be written"), "{error}");
}

#[test]
fn several_threads_may_save_to_one_path() {
    let (config, folder) = (parse(EVERYTHING), tempfile::tempdir().unwrap());
    let (path, text) = (folder.path().join("wg0.conf"), config.expose_text().unwrap());
    let save = || {
        for _ in 0..20 {
            config.save(&path).unwrap();
            assert!(fs::read_to_string(&path).unwrap() == *text);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(save)));
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn the_text_needs_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "key", fill("<pq-private>"));
    write(folder.path(), "key.pub", fill("<pq-public>"));
    write(folder.path(), "peer.conf", "[Peer]\nPublicKeyFile = key.pub\n");
    let text = b"[Interface]\nPrivateKeyFile = key\nInclude = peer.conf\n";
    let config = Config::parse(text, folder.path()).unwrap();
    let text = config.expose_text().unwrap();
    drop(folder);
    assert_eq!(config.peers.len(), 1);
    assert_equal(&parse(&text), &config);
}

#[test]
fn what_a_file_cannot_say_is_refused_by_name_and_nothing_is_written() {
    type Edit = fn(&mut Config);
    let cases: [(Edit, &str); 11] = [
        (|it| it.peers[0].name = Some("a\n[Interface]\nPostUp = id".into()), "Name: "),
        (|it| it.peers[0].name = Some("a\rPostUp = id".into()), "Name: a file cannot hold a line"),
        (|it| it.peers[0].name = Some("laptop #2".into()), "Name: it would read back"),
        (|it| it.interface.post_up.push(fill("echo <psk>\nInclude = x")), "PostUp: a file cannot"),
        (|it| it.interface.pre_up.push(fill(" echo <psk>")), "PreUp: it would read back"),
        (|it| it.interface.table = Table::Name("off".into()), "Table: "),
        (|it| it.interface.listen_port = Some(0), "ListenPort: "),
        (|it| it.interface.private_keys.truncate(1), "has no"),
        (|it| it.peers[1].allowed_ips = it.peers[0].allowed_ips.clone(), "AllowedIPs: "),
        (|it| it.peers[0].persistent_keepalive = Some(Duration::from_millis(1500)), "whole sec"),
        (
            |it| {
                let key = &mut it.peers[0].key;
                *key = PeerKey::on_demand(key.suite(), key.fingerprint(), || None);
            },
            "cannot be loaded",
        ),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), "wg0.conf", "what was there");
    for (edit, cause) in cases {
        let mut config = parse(EVERYTHING);
        edit(&mut config);
        let error = config.save(&path).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.line(), None);
        assert_no_secret(&error.to_string());
        assert_eq!(fs::read_to_string(&path).unwrap(), "what was there");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(51820),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_stays_that_text_or_is_refused(
        field in 0..5,
        pieces in prop::collection::vec(
            prop::sample::select(&["a", "é", " ", "#", "=", "\"", ",", "\n", "\r", "\t", "\u{2028}", "[Peer]", "MTU = 99"][..]),
            0..5,
        ),
    ) {
        let (mut config, text) = (parse(EVERYTHING), pieces.concat());
        match field {
            0 => config.peers[0].name = Some(text.clone()),
            1 => config.interface.post_down.push(text.clone()),
            2 => config.interface.user = Some(text.clone()),
            3 => config.interface.dns_search.push(text.clone()),
            _ => config.interface.table = Table::Name(text.clone()),
        }
        match config.expose_text() {
            Ok(written) => assert_equal(&parse(&written), &config),
            Err(error) => prop_assert!(text.is_empty() || text.contains(|c| c != 'a'), "{error}"),
        }
    }
}
