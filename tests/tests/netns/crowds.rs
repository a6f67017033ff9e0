//! Hubs with many peers. The `scale` benchmark times them, at larger sizes.

use std::collections::HashSet;
use std::fs;

use pqwg_core::Fingerprint;
use pqwg_tests::{Conf, Crowd, PATIENCE, Pair, Pinger, pqwgd_path, wait_until};

use crate::inspect::start_with_wg;

fn hub_conf(pair: &Pair) -> Conf {
    Conf::new(&pair.a_keys).set("Address", "10.0.0.1/8").set("ListenPort", 51820)
}

#[test]
#[ignore = "needs root"]
fn setconf_with_25_000_peers_lists_all_and_spares_a_live_one() {
    let pair = Pair::new("wireguard");
    let _a = start_with_wg(&pair.a, "wg0", pair.a_conf());
    let _b = pair.b.start_pqwgd("wg0", pair.b_conf());

    let (mut conf, mut expected) = (pair.a.read("wg0.wg"), HashSet::from([pair.b_keys.public]));
    for number in 1..25_000u16 {
        let ([high, low], mut key) = (number.to_be_bytes(), [7; 32]);
        key[..2].copy_from_slice(&[high, low]);
        let key = Fingerprint::from_bytes(key).to_string();
        conf += &format!("[Peer]\nPublicKey = {key}\nAllowedIPs = 10.1.{high}.{low}\n");
        expected.insert(key);
    }
    pair.a.write("many", conf);

    let pinger = Pinger::start(&pair.b, "10.0.0.1");
    for command in ["setconf", "syncconf"] {
        let listed = pair.a.run(&format!("wg {command} wg0 many; wg show wg0 peers"));
        assert_eq!(listed.lines().count(), 25_000);
        assert!(listed.lines().all(|peer| expected.contains(peer)));
    }
    assert_eq!(pair.a.run("wg setconf wg0 wg0.wg; wg show wg0 peers").lines().count(), 1);
    pinger.assert_no_loss();
}

#[test]
#[ignore = "needs root"]
fn clients_behind_one_address_connect_and_are_called_back() {
    const CLIENTS: usize = 200;
    let pair = Pair::new("l3-mlkem768");
    let mut crowd = Crowd::new(&pair.b, CLIENTS, &pair.a_keys, "192.0.2.1:51820");
    let conf = crowd.enrol(&pair.a, hub_conf(&pair));
    let hub = pair.a.start_pqwgd("wg0", &conf);
    assert_eq!(crowd.ping(PATIENCE), CLIENTS);
    let remembered = || pair.a.read("/var/lib/pqwgd/wg0.state").matches("192.0.2.2:").count();
    wait_until("the hub has noted them all", || remembered() == CLIENTS);
    hub.kill();

    // With their InitHellos dropped, the clients can come back only if the hub calls.
    pair.a.run(
        "nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }; \
         add rule inet t in udp dport 51820 @th,64,8 5 drop'",
    );
    let _hub = pair.a.start_pqwgd("wg0", &conf);
    assert_eq!(crowd.ping(PATIENCE), CLIENTS);
}

#[test]
#[ignore = "needs root"]
fn mceliece_peers_cost_no_descriptor_and_no_locked_memory() {
    // Each key takes long to make. Few will do, since what they cost is counted exactly.
    const CLIENTS: usize = 8;
    let pair = Pair::new("pqwg");
    let mut crowd = Crowd::new(&pair.b, CLIENTS, &pair.a_keys, "192.0.2.1:51820");
    pair.a.write_conf("wg0", crowd.enrol(&pair.a, hub_conf(&pair)));
    // Root could lock memory beyond any limit.
    let start = "ulimit -l 64 -n 256; exec setpriv --bounding-set=-ipc_lock \"$0\" -c wg0.conf";
    let hub =
        pair.a.start_until_ready(pair.a.command("bash").args(["-ec", start]).arg(pqwgd_path()));

    let descriptors = || {
        let count = |id| fs::read_dir(format!("/proc/{id}/fd")).unwrap().count();
        count(hub.id()) + count(hub.network_id())
    };
    let before = descriptors();
    assert_eq!(crowd.ping(PATIENCE), CLIENTS);
    wait_until("it holds no more descriptors than before", || descriptors() <= before);
    assert!(!pair.a.run(&format!("ls -l /proc/{}/fd", hub.id())).contains(".pub"));
    assert!(hub.proc_file("status").contains("VmLck:\t       0 kB"));
}
