//! A client behind a stateful firewall, and two hubs in front of one server.

use crate::{Bridge, Conf, Host, Keys, connect};

/// The hubs share their keys, and so their file.
///
/// | | Toward the internet | Behind it | In the tunnel |
/// |---|---|---|---|
/// | `router` | 192.0.2.254, 2001:db8::254 | 192.168.7.1, 2001:db8:7::1 | |
/// | `alice` | 192.168.7.2, 2001:db8:7::2 | | 10.8.0.2, fd08::2 |
/// | `hub1`, `hub2` | 192.0.2.1 and 2, 2001:db8::1 and 2 | 192.168.1.2 and 3, fd01::2 and 3 | 10.8.0.1, fd08::1 |
/// | `server` | 192.168.1.10, fd01::10 | | |
pub struct TwoHubs {
    /// The client.
    pub alice: Host,
    /// It lets in only what answers her.
    pub router: Host,
    /// Both forward.
    pub hubs: [Host; 2],
    /// It routes through the first hub.
    pub server: Host,
    /// Her keys.
    pub alice_keys: Keys,
    /// Those of both hubs.
    pub hub_keys: Keys,
    _bridges: [Bridge; 2],
}

impl TwoHubs {
    /// Makes the hosts, and keys in `suite`. Starts no daemon.
    pub fn new(suite: &str) -> TwoHubs {
        let [alice, router, server] = ["alice", "router", "server"].map(Host::new);
        let ([internet, office], hubs) =
            (["internet", "office"].map(Bridge::new), ["hub1", "hub2"].map(Host::new));
        connect(
            (&alice, "eth0", "192.168.7.2/24 2001:db8:7::2/64"),
            (&router, "lan0", "192.168.7.1/24 2001:db8:7::1/64"),
        );
        internet.attach(&router, "eth0", "192.0.2.254/24 2001:db8::254/64");
        office.attach(&server, "eth0", "192.168.1.10/24 fd01::10/64");
        // A veth would carry a whole batch as one packet, past any limit on length.
        let uplink = |ipv4, ipv6| {
            format!(
                "ethtool -K eth0 tx-udp-segmentation off tso off
                 ip route add default via {ipv4}; ip route add default via {ipv6}"
            )
        };
        alice.run(&uplink("192.168.7.1", "2001:db8:7::1"));
        for (hub, n) in hubs.iter().zip(1..) {
            internet.attach(hub, "eth0", &format!("192.0.2.{n}/24 2001:db8::{n}/64"));
            office.attach(hub, "lan0", &format!("192.168.1.{0}/24 fd01::{0}/64", n + 1));
            hub.run(&uplink("192.0.2.254", "2001:db8::254"));
            hub.forward();
        }
        router.forward();
        router.run(
            "nft 'table inet path {
                chain wire { type filter hook prerouting priority -450; }
                chain state { type filter hook forward priority 0; iifname eth0 ct state != established drop; }
            }'",
        );
        let [alice_keys, hub_keys] = [suite; 2].map(Keys::generate);
        let site = TwoHubs {
            alice,
            router,
            hubs,
            server,
            alice_keys,
            hub_keys,
            _bridges: [internet, office],
        };
        site.route_through(0);
        site
    }

    /// The file for both hubs.
    pub fn hub_conf(&self) -> Conf {
        let conf = Conf::new(&self.hub_keys).set("Address", "10.8.0.1/24, fd08::1/64");
        conf.set("ListenPort", 51820).peer(&self.alice_keys, "10.8.0.2/32, fd08::2/128")
    }

    /// The file for `alice`.
    pub fn alice_conf(&self, endpoint: &str) -> Conf {
        Conf::new(&self.alice_keys)
            .set("Address", "10.8.0.2/24, fd08::2/64")
            .peer(&self.hub_keys, "10.8.0.0/24, fd08::/64, 192.168.1.0/24, fd01::/64")
            .set("Endpoint", endpoint)
    }

    /// Has the server answer through this hub, as a routing protocol would.
    pub fn route_through(&self, hub: usize) {
        let last = hub + 2;
        self.server.run(&format!(
            "ip route replace default via 192.168.1.{last}; ip route replace default via fd01::{last}"
        ));
    }

    /// The first hub vanishes without a word, and the server turns to the second.
    pub fn cut_off_first_hub(&self) {
        self.hubs[0].run("ip link set eth0 down; ip link set lan0 down");
        self.route_through(1);
    }

    /// Has the router drop, in silence, what any of these nftables expressions match, and no more.
    pub fn drop_only(&self, matches: &[&str]) {
        let rules = matches.iter().map(|it| format!("add rule inet path wire {it} drop;"));
        self.router.run(&format!("nft 'flush chain inet path wire; {}'", String::from_iter(rules)));
    }

    /// Has it drop all fragments, and packets over `mtu` bytes.
    pub fn narrow_to(&self, mtu: usize) {
        let fragments = ["ip frag-off & 0x3fff != 0", "exthdr frag exists"];
        self.drop_only(&[&format!("meta length > {mtu}"), fragments[0], fragments[1]]);
    }
}
