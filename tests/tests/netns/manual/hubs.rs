//! The recipes for more than one hub.

use pqwg_tests::{Download, TwoHubs, wait_for, wait_until};

use super::page::Page;
use super::{RECIPES, section};

fn follow(site: &TwoHubs, recipe: &str) -> Page {
    let hosts = [&site.hubs[0], &site.hubs[1], &site.alice, &site.router, &site.server];
    site.server.run("ip route delete default");
    let mut page = Page::new(section(RECIPES, recipe), &hosts);
    page.follow_through("ping");
    page
}

#[test]
#[ignore = "needs root and keepalived"]
fn a_download_follows_a_floating_address() {
    let site = TwoHubs::new("wireguard");
    let page = follow(&site, "Two hubs behind a floating address");
    let holds = |hub: usize| site.hubs[hub].run("ip address show eth0").contains("192.0.2.100");
    let download = Download::start(&site.alice, &site.server, "192.168.1.10");
    let first =
        wait_for("one hub has the address", || (0..2).find(|&hub| holds(hub) && !holds(1 - hub)));

    // Its tunnel stops, and comes back as the spare.
    download.assert_survives(|| _ = site.hubs[first].run("pqwgd down wg0"));
    assert!(holds(1 - first));
    site.hubs[first].run("pqwgd up wg0 --log up.log");
    // Then the other vanishes.
    download.assert_survives(|| {
        _ = site.hubs[1 - first].run("ip link set eth0 down; ip link set lan0 down")
    });
    assert!(holds(first));
    page.finish();
}

#[test]
#[ignore = "needs root"]
fn a_client_moves_between_hubs_behind_ecmp() {
    let site = TwoHubs::new("wireguard");
    let page = follow(&site, "Many hubs behind ECMP");
    let serves = |hub: usize| site.hubs[hub].run("pqwgd show wg0").contains("status: connected");
    let first = usize::from(serves(1));
    assert!(serves(first) && !serves(1 - first));

    site.hubs[first].run("pqwgd restart wg0");
    wait_until("the hub has called its client", || serves(first));
    site.router.run(&format!("ip route replace 203.0.113.1 via 192.0.2.{}", 2 - first));
    wait_until("the other hub serves it", || {
        site.alice.can_ping("192.168.1.10") && serves(1 - first)
    });
    page.finish();
}
