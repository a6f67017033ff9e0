//! Lists with hubs that ignore probes, as stock WireGuard and the first release do.

use super::endpoints::{C, hubs_not_yet_called};
use super::network::*;
use crate::{PeerConfig, Suite};

const MIXES: [&[usize]; 3] = [&[B, C], &[B], &[C]];

fn keepalive(hub: &mut PeerConfig) {
    hub.persistent_keepalive = Some(seconds(25.0));
}

fn cases() -> impl Iterator<Item = (Suite, &'static [usize])> {
    KINDS.into_iter().flat_map(|suite| MIXES.map(|stock| (suite, stock)))
}

#[test]
fn an_idle_link_keeps_a_healthy_hub_and_follows_its_death_and_return() {
    for (suite, stock) in cases() {
        let mut network = hubs_not_yet_called(suite, 2, stock, keepalive);
        let [first, second] = [B, C].map(|hub| network.hosts[hub].address);
        network.run(400.0);
        assert!(network.log.iter().all(|it| it.to != second), "{suite}, {stock:?}");
        network.cut_off(B);
        network.run(29.0);
        assert_eq!(network.endpoint(), second, "{suite}, {stock:?}");
        network.heal();
        network.run(65.0);
        assert_eq!(network.endpoint(), first, "{suite}, {stock:?}");
        network.run(400.0);
        assert_eq!(network.moves(), 2, "{suite}, {stock:?}");
    }
}

#[test]
fn traffic_that_draws_no_answer_fails_over_in_time_and_back() {
    for (suite, stock) in cases() {
        let mut network = hubs_not_yet_called(suite, 2, stock, |_| {});
        // Until it has sent a keepalive, a silent hub can't be told from a blocked one.
        network.upload_for(60.0);
        let settled = network.moves();
        assert_eq!(network.endpoint(), network.hosts[B].address, "{suite}, {stock:?}");
        network.upload_for(200.0);
        network.cut_off(B);
        assert!(network.time_to_reach(C) < 5.0, "{suite}, {stock:?}");
        network.heal();
        assert!(network.time_to_reach(B) < 31.0, "{suite}, {stock:?}");
        network.upload_for(300.0);
        assert_eq!(network.moves(), settled + 2, "{suite}, {stock:?}");
    }
}

#[test]
fn a_narrow_limit_does_not_outlast_a_move_to_such_a_hub() {
    let mut network = hubs_not_yet_called(Suite::WireGuard, 2, &[C], |_| {});
    network.lose(|it| it.bytes.len() > 1000);
    network.upload_for(5.0);
    assert_eq!(network.status(A, B).packet_limit, Some(960));
    network.cut_off(B);
    network.upload_for(15.0);
    assert_eq!(network.status(A, B).packet_limit, None);
    assert_eq!(network.hosts[A].device.narrow_paths(), 0);
}
