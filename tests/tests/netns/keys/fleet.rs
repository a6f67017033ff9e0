//! A hub with wireguard-go, first-release and new clients is upgraded, and then rotated.

use std::thread;
use std::time::Duration;

use pqwg_tests::protocol::dice::Dice;
use pqwg_tests::{Bridge, Conf, Host, Keys, Pinger, Process};

use super::{key_list, restart, wait_until_only};
use crate::released::start_released;

const STOCK: [&str; 2] = ["go: unanswered", "first: unanswered"];

struct Fleet {
    /// The hub, the new clients, and then the two others.
    hosts: Vec<Host>,
    daemons: Vec<Process>,
    _bridge: Bridge,
}

const NEW: usize = 4;

impl Fleet {
    fn start() -> Fleet {
        let (bridge, hosts) =
            (Bridge::new("net"), ["hub", "ann", "ben", "cat", "go", "first"].map(Host::new));
        let keys = hosts.each_ref().map(|_| Keys::generate("wireguard"));
        let conf = |index: usize| {
            Conf::new(&keys[index]).set("Address", format!("10.0.0.{}/24", index + 1))
        };
        let (mut hub, mut daemons) =
            (conf(0).set("ListenPort", 51820).set("KeyUpdates", "on"), Vec::new());
        for (index, host) in hosts.iter().enumerate() {
            bridge.attach(host, "eth0", &format!("192.0.2.{}/24", index + 1));
            if index > 0 {
                hub = hub
                    .peer(&keys[index], &format!("10.0.0.{}", index + 1))
                    .set("Name", host.name());
            }
        }
        daemons.push(hosts[0].start_pqwgd("wg0", hub));
        for (index, host) in hosts.iter().enumerate().skip(1) {
            let conf = conf(index).peer(&keys[0], "10.0.0.0/24").set("Endpoint", "192.0.2.1:51820");
            let conf = conf.set("PersistentKeepalive", 25);
            daemons.push(match host.name() {
                "go" => host.start_wireguard_go("wg0", conf),
                "first" => start_released(host, conf),
                _ => host.start_pqwgd("wg0", conf.set_interface("KeyUpdates", "on")),
            });
            host.wait_for_ping("10.0.0.1");
        }
        Fleet { hosts: hosts.into(), daemons, _bridge: bridge }
    }

    fn wait_until_moved(&self) {
        wait_until_only(&self.hosts[0], &STOCK);
        self.hosts[1..NEW].iter().for_each(|client| wait_until_only(client, &[]));
    }

    /// Retires all that can be, and then every link must work from the files alone.
    fn assert_nobody_is_stranded(&mut self) {
        for index in 0..NEW {
            self.hosts[index].run("pqwgd key retire wg0");
            self.kill_and_restart(index);
        }
        self.hosts[1..].iter().for_each(|client| client.wait_for_ping("10.0.0.1"));
        let keys = |host| -> Vec<_> {
            let describe = |key: &serde_json::Value| {
                format!(
                    "{} {}",
                    key["suite"].as_str().unwrap(),
                    key["peers"].as_array().unwrap().len()
                )
            };
            let mut keys: Vec<_> =
                key_list(host)["keys"].as_array().unwrap().iter().map(describe).collect();
            keys.sort();
            keys
        };
        assert_eq!(keys(&self.hosts[0]), ["l3-mlkem768 3", "wireguard 2"]);
        self.hosts[1..NEW].iter().for_each(|client| assert_eq!(keys(client), ["l3-mlkem768 1"]));
    }

    fn kill_and_restart(&mut self, index: usize) {
        self.daemons.remove(index).kill();
        self.daemons.insert(index, restart(&self.hosts[index]));
    }
}

#[test]
#[ignore = "needs root"]
fn on_a_clean_link_no_ping_is_lost() {
    let mut fleet = Fleet::start();
    let (hub, clients) = fleet.hosts.split_first().unwrap();
    let pingers: Vec<_> = clients.iter().map(|client| Pinger::start(client, "10.0.0.1")).collect();
    for (host, command) in
        [(hub, "--suite l3-mlkem768"), (hub, "--suite l3-mlkem768"), (&clients[0], "")]
    {
        host.run(&format!("pqwgd key rotate wg0 {command}"));
        fleet.wait_until_moved();
    }
    hub.run("pqwgd key retire wg0");
    pingers.into_iter().for_each(Pinger::assert_no_loss);
    for daemon in &fleet.daemons[..NEW] {
        assert!(
            !daemon.log().contains("WARN") && !daemon.log().contains("ERROR"),
            "{}",
            daemon.log()
        );
    }
    fleet.assert_nobody_is_stranded();
}

#[test]
#[ignore = "needs root"]
fn through_loss_and_kills_nobody_is_stranded() {
    let seed = std::time::UNIX_EPOCH.elapsed().unwrap().subsec_nanos();
    println!("seed {seed}");
    let (mut fleet, mut dice) = (Fleet::start(), Dice(seed.into()));
    fleet.hosts[0].run(
        "nft 'add table inet loss
              add chain inet loss in { type filter hook input priority 0; }
              add chain inet loss out { type filter hook postrouting priority 0; }
              add rule inet loss in udp dport 51820 numgen random mod 10 0 drop
              add rule inet loss out udp sport 51820 numgen random mod 10 0 drop'",
    );
    // Without traffic, a client would notice a dead session only at its next rekey.
    let _traffic: Vec<_> =
        fleet.hosts[1..].iter().map(|it| it.spawn("ping -nq -i 0.5 -c 600 10.0.0.1")).collect();
    for rotating in [&[0][..], &[0, 1]] {
        rotating
            .iter()
            .for_each(|&it| _ = fleet.hosts[it].run("pqwgd key rotate wg0 --suite l3-mlkem768"));
        for _ in 0..8 {
            thread::sleep(Duration::from_millis(dice.below(400) as u64));
            fleet.kill_and_restart(dice.below(NEW));
        }
        fleet.wait_until_moved();
    }
    fleet.assert_nobody_is_stranded();
}
