//! What `KeyUpdates` does to one link, and to its files.

use pqwg_tests::{Conf, Keys, Pair, Pinger, Process, wait_until};

use super::{first_peer, not_moved, restart, wait_until_only};

fn updating(conf: Conf) -> Conf {
    conf.set_interface("KeyUpdates", "on")
}

/// `a` is the hub.
fn start(pair: &Pair, hub: Conf, client: Conf) -> [Process; 2] {
    let daemons = [pair.a.start_pqwgd("wg0", hub), pair.b.start_pqwgd("wg0", client)];
    pair.b.wait_for_ping("10.0.0.1");
    daemons
}

#[test]
#[ignore = "needs root"]
fn a_peer_leaves_mceliece_and_its_old_keys_are_refused_for_good() {
    let pair = Pair::new("pqwg");
    let [hub, client] = start(&pair, updating(pair.a_conf()), updating(pair.b_conf()));
    let (old_file, pinger) = (pair.b.read("wg0.conf"), Pinger::start(&pair.b, "10.0.0.1"));
    pair.a.run("pqwgd key rotate wg0 --suite l3-mlkem768");
    wait_until("both files have moved", || {
        [&pair.a, &pair.b].iter().all(|it| it.read("wg0.conf").len() < 9000)
    });
    pinger.assert_no_loss();
    assert_eq!(first_peer(&pair.a)["suite"], "l3-mlkem768");

    client.stop();
    hub.kill();
    let hub = restart(&pair.a);
    let _thief = pair.b.start_pqwgd("wg0", old_file);
    assert!(!pair.b.can_ping("10.0.0.1"));
    hub.wait_for_log("unknown peer");
}

#[test]
#[ignore = "needs root"]
fn an_offline_client_follows_and_files_keep_their_layout_through_save_config() {
    let pair = Pair::new("wireguard");
    pair.a.write("hub.key", &pair.a_keys.private);
    pair.a.write(
        "peers/b.conf",
        format!("[Peer] # mine\r\nPublicKey = {}\r\nAllowedIPs = 10.0.0.2\r\n", pair.b_keys.public),
    );
    let conf = "# Top\n[Interface]\nPrivateKeyFile = hub.key # kept\nAddress = 10.0.0.1/24\nListenPort = 51820\n\
                KeyUpdates = on\nSaveConfig = true\nInclude = peers/*.conf\n";
    let hub = pair.a.start_pqwgd("wg0", conf);
    pair.a.run("pqwgd key rotate wg0; pqwgd key rotate wg0 --suite l2-mlkem1024");
    assert_eq!(not_moved(&pair.a), ["?: offline"]);

    let client =
        pair.b.start_pqwgd("wg0", updating(pair.b_conf()).set_interface("SaveConfig", "true"));
    pair.b.wait_for_ping("10.0.0.1");
    [&pair.a, &pair.b].into_iter().for_each(|host| wait_until_only(host, &[]));
    wait_until("the client has moved", || first_peer(&pair.b)["suite"] == "l2-mlkem1024");
    pair.a.run("wg set wg0 peer $(wg show wg0 peers) persistent-keepalive 7");
    assert!(hub.stop().success() && client.stop().success());

    let (main, included) = (pair.a.read("wg0.conf"), pair.a.read("peers/b.conf"));
    assert!(
        main.starts_with("# Top\n")
            && main.contains("OldPrivateKeyFile = hub.key")
            && !main.contains("PrivateKey ="),
        "{main}"
    );
    assert!(included.starts_with("[Peer] # mine\r\nPublicKey = l2-mlkem1024:"), "{included}");
    assert!(included.contains("Keepalive = 7\r\n") && !included.contains("Next"), "{included}");
    pair.a.run("pqwgd key retire ./wg0.conf; test -f hub.key");
    assert_eq!(pair.a.run("stat --format %a wg0.keys/*.key"), "600\n");
    let _daemons = [restart(&pair.a), restart(&pair.b)];
    pair.b.wait_for_ping("10.0.0.1");
}

#[test]
#[ignore = "needs root"]
fn a_refusal_shows_on_both_sides_and_leaves_the_link_alone() {
    let pair = Pair::new("l1-mlkem768");
    let [_hub, client] = start(&pair, updating(pair.a_conf()), pair.b_conf());
    let pinger = Pinger::start(&pair.b, "10.0.0.1");
    let assert_refused = |why: &str| {
        [&pair.a, &pair.b]
            .into_iter()
            .for_each(|host| wait_until_only(host, &[&format!("?: {why}")]));
    };
    pair.a.run("pqwgd key rotate wg0");
    assert_refused("key_updates_off");

    // A folder is in the way of the temporary file.
    pair.b.run("sed -i '1a KeyUpdates = on' wg0.conf; cp wg0.conf whole");
    pair.b.run("mkdir .pqwgd-wg0.conf.tmp; pqwgd reload wg0");
    assert_refused("not_stored");
    client.wait_for_log("cannot store a change of keys");
    assert_eq!(pair.b.read("wg0.conf"), pair.b.read("whole"));

    pair.b.run("rmdir .pqwgd-wg0.conf.tmp; pqwgd key rotate wg0 --suite l3-mlkem1024");
    assert_refused("no_key");
    assert!(pair.b.run("pqwgd show").contains("the peer refuses: it has no key in that suite"));
    pinger.assert_no_loss();
}

#[test]
#[ignore = "needs root"]
fn a_hub_with_nothing_to_offer_sends_stock_peers_no_control_message() {
    let pair = Pair::new("wireguard");
    let stronger = Keys::generate("l3-mlkem768").private;
    let _hub =
        pair.a.start_pqwgd("wg0", updating(pair.a_conf()).set_interface("PrivateKey", stronger));
    let _client = pair.b.start_wireguard_go("wg0", pair.b_conf());
    let capture = pair.a.capture("eth0");
    assert_eq!(pair.b.ping("10.0.0.1", 20).received, 20);
    let is_from_hub = |it: &&pqwg_tests::Packet| {
        it.source.port() == 51820 && it.source.ip().to_string() == "192.0.2.1"
    };
    let sizes: Vec<_> =
        capture.udp(51820).iter().filter(is_from_hub).map(|it| it.payload.len()).collect();
    assert!(
        sizes.len() > 1 && sizes.iter().all(|size| *size == 92 || size % 128 == 0),
        "{sizes:?}"
    );
}

#[test]
#[ignore = "needs root"]
fn what_wg_has_set_is_not_lost_to_a_change_of_keys() {
    let pair = Pair::new("wireguard");
    let marked = pair.a_conf().set_interface("FwMark", 7);
    let [hub, client_daemon] = start(&pair, updating(marked), updating(pair.b_conf()));
    let (added, psk) = (Keys::generate("wireguard").public, pair.a.run("pqwgd genpsk"));
    let client = &pair.b_keys.public;
    for (named, change) in [
        (added.as_str(), format!("peer {added}")),
        (client, format!("peer {client} remove")),
        (client, format!("peer {client} allowed-ips 10.0.0.0/25")),
        (client, format!("peer {client} allowed-ips 10.0.0.2")),
        ("ListenPort", "listen-port 5555".into()),
        ("FwMark", "fwmark 8".into()),
        ("PrivateKey", "private-key <(wg genkey)".into()),
        ("PrivateKey", "private-key /dev/null".into()),
    ] {
        pair.a.run(&format!("wg set wg0 {change}"));
        let refusal = pair.a.run("! pqwgd key rotate wg0 2>&1 && ! pqwgd key retire wg0 2>&1");
        assert_eq!(refusal.matches(named).count(), 2, "{refusal}");
        pair.a.run("pqwgd reload wg0");
    }
    client_daemon.kill();
    let _client = restart(&pair.b);
    pair.b.wait_for_ping("10.0.0.1");

    for host in [&pair.a, &pair.b] {
        host.write("psk", &psk);
        host.run("wg set wg0 peer $(wg show wg0 peers) preshared-key psk");
    }
    pair.a.run("pqwgd key rotate wg0 --suite l3-mlkem768");
    wait_until_only(&pair.a, &["?: not_stored"]);
    assert!(!pair.a.read("wg0.conf").contains("Next") && hub.stop().success());
}

#[test]
#[ignore = "needs root"]
fn peers_that_run_as_the_file_says_do_not_stop_a_rotation() {
    let pair = Pair::new("wireguard");
    let other = || Keys::generate("wireguard");
    pair.a.write("a.key", &pair.a_keys.private);
    let conf = Conf::new(&Keys::generate("l1-mlkem768"))
        .set("OldPrivateKey", other().private)
        .set("PostUp", "wg set %i private-key a.key")
        .peer(&pair.a_keys, "10.0.0.1")
        .peer(&other(), "10.0.0.2, 10.1.0.0/16")
        .peer(&other(), "10.0.0.3, 10.1.0.0/16")
        .set("DisallowedIPs", "10.1.1.0/24")
        .peer(&other(), "10.0.0.4, 10.0.0.3")
        .set("Disabled", true)
        .peer(&other(), "10.0.0.5")
        .set("Expires", "2020-01-01");
    let _hub = pair.a.start_pqwgd("wg0", updating(conf));
    assert!(pair.a.try_run("pqwgd key rotate wg0 --suite l3-mlkem768").success());

    // The hook's key is in no file, so it could not stay as an old key.
    let refusal = pair.a.run("! pqwgd key rotate wg0 2>&1");
    assert!(refusal.contains("lacks the wireguard private key that runs"), "{refusal}");
}

#[test]
#[ignore = "needs root"]
fn a_key_that_was_edited_but_not_loaded_stops_a_change_of_keys() {
    let pair = Pair::new("l3-mlkem768");
    let _hub = pair.a.start_pqwgd("wg0", pair.a_conf());
    pair.a.write_conf(
        "wg0",
        pair.a_conf()
            .to_string()
            .replace(&pair.a_keys.private, &Keys::generate("l3-mlkem768").private),
    );
    let refusal = pair.a.run("! pqwgd key retire wg0 2>&1");
    assert!(refusal.contains("differs from what runs, for PrivateKey;"), "{refusal}");
    assert!(refusal.contains("or they are cut off"), "{refusal}");
}
