//! Old and next keys in files that a tool writes.

use pqwg_tests::{Conf, Keys, Pair, Pinger, wait_until};

use super::{first_peer, not_moved, restart, wait_until_only};

#[test]
#[ignore = "needs root"]
fn a_promotion_outlasts_the_tool_writing_its_file_again_and_a_restart() {
    for (from, to) in
        [("wireguard", "wireguard"), ("wireguard", "l3-mlkem768"), ("wireguard", "pqwg-x25519")]
    {
        let pair = Pair::new(from);
        let (hub, client) = pair.start();
        let (hub_keys, keys, pinger) =
            (Keys::generate(to), Keys::generate(to), Pinger::start(&pair.b, "10.0.0.1"));
        let overlapping = |conf: Conf, new: &Keys, next: &str| {
            let conf = conf.to_string().replacen(
                "PrivateKey",
                &format!("PrivateKey = {}\nOldPrivateKey", new.private),
                1,
            );
            conf + next + "\n"
        };
        pair.a.write("next.pub", &keys.public);
        let hub_file = overlapping(
            pair.a_conf().set_interface("SaveConfig", "true"),
            &hub_keys,
            "NextPublicKeyFile = next.pub",
        );
        pair.a.write_conf("wg0", &hub_file);
        pair.a.run("pqwgd reload wg0");
        assert_eq!(not_moved(&pair.a), ["?: next_key_unused"]);
        pair.b.write_conf(
            "wg0",
            overlapping(pair.b_conf(), &keys, &format!("NextPublicKey = {}", hub_keys.public)),
        );
        pair.b.run("pqwgd reload wg0");

        wait_until("the hub has promoted it", || {
            first_peer(&pair.a)["fingerprint"] == *keys.fingerprint
        });
        pair.a.run("pqwgd reload wg0");
        wait_until_only(&pair.a, &[]);
        assert_eq!(first_peer(&pair.a)["suite"], to);
        assert!(pair.a.run("pqwgd peer list -c wg0.conf").contains("connected"));
        pinger.assert_no_loss();
        assert!(hub.stop().success() && client.stop().success());
        assert_eq!(pair.a.read("wg0.conf").matches("PublicKey").count(), 2);

        pair.a.write_conf("wg0", &hub_file);
        let hub = restart(&pair.a);
        let _thief = pair.b.start_pqwgd("wg0", pair.b_conf());
        assert!(!pair.b.can_ping("10.0.0.1"));
        hub.wait_for_log("unknown peer");

        // The way back is to take the next key out of the file.
        pair.a.write_conf("wg0", pair.a_conf());
        pair.a.run("pqwgd reload wg0");
        pair.b.wait_for_ping("10.0.0.1");
    }
}

#[test]
#[ignore = "needs root"]
fn wg_and_the_saved_file_know_a_promoted_peer_by_both_keys() {
    for is_edited_meanwhile in [false, true] {
        let pair = Pair::new("wireguard");
        let (old, next) = (&pair.b_keys.public, Keys::generate("wireguard"));
        let file =
            || pair.a_conf().set_interface("SaveConfig", "true").set("Expires", "2999-01-01");
        let hub = pair.a.start_pqwgd("wg0", file().set("NextPublicKey", &next.public));
        let client_file = pair.b_conf().set_interface("PrivateKey", &next.private);
        let _client = pair.b.start_wireguard_go("wg0", client_file);
        pair.b.wait_for_ping("10.0.0.1");
        wait_until("it is promoted", || pair.a.run("wg show wg0 peers").trim() == next.public);

        pair.a.write("old.conf", pair.a.run("wg showconf wg0").replace(&next.public, old));
        pair.a.run(&format!("wg set wg0 peer {old} persistent-keepalive 9"));
        // As for any peer, it leaves alone what its file does not mention.
        pair.a.run("wg syncconf wg0 old.conf");
        pair.a.run(&format!("wg set wg0 peer {old} remove"));
        hub.wait_for_log("is already refused");
        assert_eq!(
            pair.a.run("wg show wg0 persistent-keepalive").trim(),
            format!("{}\t9", next.public)
        );
        let back = format!("wg set wg0 peer {} remove peer {old}", next.public);
        assert!(!pair.a.try_run(&back).success());
        hub.wait_for_log("its next key has replaced this one");

        if is_edited_meanwhile {
            pair.a.write_conf("wg0", file().to_string().replace(old, &next.public));
        }
        assert!(hub.stop().success());
        let saved = pair.a.read("wg0.conf");
        assert_eq!(saved.contains(old), !is_edited_meanwhile);
        for kept in ["[Peer]", &next.public, "Expires", "AllowedIPs", "PersistentKeepalive = 9"] {
            assert_eq!(saved.matches(kept).count(), 1, "{kept} in {saved}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn making_the_next_key_the_key_keeps_the_peer_and_its_counters() {
    let pair = Pair::new("wireguard");
    let next = Keys::generate("wireguard");
    let _hub = pair.a.start_pqwgd("wg0", pair.a_conf().set("NextPublicKey", &next.public));
    let _client = pair.b.start_wireguard_go("wg0", pair.b_conf());
    pair.b.wait_for_ping("10.0.0.1");
    let before = first_peer(&pair.a);

    pair.a.write_conf("wg0", pair.a_conf().to_string().replace(&pair.b_keys.public, &next.public));
    assert!(pair.a.run("pqwgd reload wg0 2>&1").contains("changed the peer"));
    assert!(!pair.b.can_ping("10.0.0.1"));
    let after = first_peer(&pair.a);
    assert!(
        after["endpoint"] == before["endpoint"]
            && after["rx_bytes"].as_u64() >= before["rx_bytes"].as_u64()
    );
    pair.b.run(&format!("wg set wg0 private-key <(echo {})", next.private));
    pair.b.wait_for_ping("10.0.0.1");
}
