//! Today's daemon with the first release, which `.ci/install` builds, and with the files it stored.

use std::fs;

use pqwg_core::Suite;
use pqwg_tests::machine::workspace;
use pqwg_tests::{Conf, Host, Pair, Process, connect};

pub fn start_released(host: &Host, conf: Conf) -> Process {
    let path = host.write_conf("wg0", conf);
    host.start_until_ready(host.command("pqwgd-27e8689").arg("--config").arg(path))
}

fn sample(name: &str) -> String {
    fs::read_to_string(workspace().join("crates/pqwgd/tests/samples/27e8689").join(name)).unwrap()
}

#[test]
#[ignore = "needs root"]
fn every_suite_connects_with_either_daemon_as_the_initiator() {
    for suite in Suite::ALL {
        let pair = Pair::new(suite.name());
        let (a, b) = (&pair.a, &pair.b);
        // Only `b` knows an endpoint, so it initiates.
        let daemons = [start_released(a, pair.a_conf()), b.start_pqwgd("wg0", pair.b_conf())];
        b.wait_for_ping("10.0.0.1");
        // Each side's commands work on the other's daemon.
        a.run("pqwgd reload wg0; pqwgd show wg0");
        b.run("pqwgd-27e8689 reload wg0; pqwgd-27e8689 show wg0");
        daemons.into_iter().for_each(|daemon| assert!(daemon.stop().success()));

        // With no remembered endpoint, `a` cannot initiate this time either.
        a.run("rm /var/lib/pqwgd/wg0.state");
        let _daemons = [a.start_pqwgd("wg0", pair.a_conf()), start_released(b, pair.b_conf())];
        b.wait_for_ping("10.0.0.1");
    }
}

#[test]
#[ignore = "needs root"]
fn its_state_file_lets_a_hub_reach_its_client() {
    let [hub, laptop] = ["hub", "laptop"].map(Host::new);
    connect((&hub, "eth0", "192.0.2.1/24"), (&laptop, "eth0", "192.0.2.2/24"));
    // The laptop waits at the port that the state file names, and knows no way to the hub.
    let waiting = sample("laptop.conf")
        .replace("Endpoint =", "# Endpoint =")
        .replace("[Interface]", "[Interface]\nListenPort = 47482");
    let _laptop = laptop.start_pqwgd("wg0", waiting);
    hub.write("/var/lib/pqwgd/hub.state", sample("hub.state"));
    let _hub = hub.start_pqwgd("hub", sample("hub.conf"));
    hub.wait_for_ping("10.8.0.2");
}

#[test]
#[ignore = "needs root"]
fn what_it_leaves_when_killed_is_undone() {
    let pair = Pair::new("wireguard");
    let conf = Conf::new(&pair.b_keys)
        .set("Address", "10.0.0.2/24, fd00::2/64")
        .set("DNS", "10.0.0.1")
        .set("KillSwitch", "on")
        .peer(&pair.a_keys, "0.0.0.0/0, ::/0");
    let before = pair.b.snapshot();
    start_released(&pair.b, conf).kill();
    assert!(pair.b.run("ip rule").contains("fwmark"));
    assert!(pair.b.start_pqwgd("wg0", pair.b_conf()).stop().success());
    pair.b.assert_unchanged(&before);
}
