//! What we tell `ifconfig`, `scutil` and `pfctl`, and what we read from them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use pqwg_core::Prefix;

use crate::config::Address;
use crate::host::NEIGHBOUR_DISCOVERY;
use crate::host::allowed::NAME_SERVER_PORTS;
use crate::host::settings::{Dns, Settings};

/// A `utun` link is point to point, so an IPv4 address names itself as the other end.
pub(super) fn add_address(link: &str, address: Address) -> String {
    match address.ip() {
        IpAddr::V4(ip) => format!("{link} inet {address} {ip} alias"),
        IpAddr::V6(ip) => format!("{link} inet6 {ip} prefixlen {} alias", address.length()),
    }
}

pub(super) fn remove_address(link: &str, address: Address) -> String {
    let family = if address.ip().is_ipv4() { "inet" } else { "inet6" };
    format!("{link} {family} {} -alias", address.ip())
}

/// The addresses that `ifconfig LINK` lists, but for the link-local one that the system made up.
pub(super) fn read_addresses(listing: &str) -> Vec<Address> {
    let address = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let after = |key| words.windows(2).find(|pair| pair[0] == key).map(|pair| pair[1]);
        let length = match *words.first()? {
            "inet" => u32::from_str_radix(after("netmask")?.strip_prefix("0x")?, 16)
                .ok()?
                .count_ones() as u8,
            "inet6" => after("prefixlen")?.parse().ok()?,
            _ => return None,
        };
        Address::new(words.get(1)?.parse().ok()?, length)
    };
    listing.lines().filter_map(address).collect()
}

pub(super) fn read_mtu(listing: &str) -> Option<u32> {
    listing.split_whitespace().skip_while(|&word| word != "mtu").nth(1)?.parse().ok()
}

pub(super) fn dns_key(link: &str) -> String {
    format!("State:/Network/Service/pqwgd-{link}/DNS")
}

/// A script that publishes a resolver for every name, for as long as its `scutil` runs.
pub(super) fn publish_dns(link: &str, dns: &Dns) -> String {
    let servers: String = dns.zoned_servers(link).map(|server| format!(" {server}")).collect();
    let search: String = dns.search.iter().map(|domain| format!(" {domain}")).collect();
    let mut script = format!("d.init\nd.add ServerAddresses *{servers}\n");
    script += &format!("d.add SupplementalMatchDomains * \"\"{search}\n");
    if !search.is_empty() {
        script += &format!("d.add SearchDomains *{search}\n");
    }
    script + &format!("add {} temporary\n", dns_key(link))
}

/// The stock `/etc/pf.conf` evaluates every anchor under `com.apple`, in the order of their names.
pub(super) fn anchor(name: &str) -> String {
    format!("com.apple/250.pqwgd.{name}")
}

/// The kill switch. pf knows no marks, so it knows our datagrams by their user and their ports.
/// `open` is what `KillSwitchAllow` comes to.
pub(super) fn kill_switch(
    link: &str,
    settings: &Settings,
    endpoints: &[SocketAddr],
    open: &[Prefix],
    user: u32,
) -> String {
    let mut allowed = vec![
        "on lo0 all flags any".to_owned(),
        format!("on {link} all flags any"),
        "inet proto udp from any port 68 to any port 67".to_owned(),
        "inet6 proto udp from any port 546 to any port 547".to_owned(),
    ];
    allowed
        .extend(NEIGHBOUR_DISCOVERY.map(|kind| format!("inet6 proto icmp6 all icmp6-type {kind}")));

    let endpoints: BTreeSet<(IpAddr, u16)> =
        endpoints.iter().map(|at| (at.ip(), at.port())).collect();
    let dialled = || endpoints.iter().map(|(ip, port)| format!("from any to {ip} port {port}"));
    let listening = |port: Option<u16>| {
        port.filter(|&port| port != 0).map(|port| format!("from any port {port} to any"))
    };
    let udp = dialled().chain(listening(settings.interface.listen_port));
    allowed.extend(udp.map(|ends| format!("proto udp {ends} user {user}")));
    let tcp = dialled().filter(|_| settings.has_tcp_endpoints);
    let tcp = tcp.chain(listening(settings.interface.listen_tcp));
    allowed.extend(tcp.map(|ends| format!("proto tcp {ends} user {user} flags any")));
    if settings.has_endpoint_names {
        allowed.push(format!("proto udp from any to any port 53 user {user}"));
        allowed.push(format!("proto tcp from any to any port 53 user {user} flags any"));
    }

    // No state, or a flow would still pass after its rule had gone.
    let pass = |rule: &String| format!("pass out quick {rule} no state\n");
    let mut rules: String = allowed.iter().map(pass).collect();
    if !open.is_empty() {
        for port in NAME_SERVER_PORTS {
            rules +=
                &format!("block drop out quick proto {{ tcp udp }} from any to any port {port}\n");
        }
        rules.extend(open.iter().map(|prefix| pass(&format!("from any to {prefix} flags any"))));
    }
    rules + "block drop out quick all\n"
}

/// The reference that `pfctl -E` reports.
pub(super) fn read_token(report: &str) -> Option<u64> {
    report.lines().find_map(|line| line.strip_prefix("Token :")?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::settings::tests::settings;

    #[test]
    fn addresses_go_to_ifconfig_and_come_back() {
        let [ipv4, ipv6] =
            ["10.0.0.2/24", "fd00::2/64"].map(|text| text.parse::<Address>().unwrap());
        assert_eq!(add_address("utun4", ipv4), "utun4 inet 10.0.0.2/24 10.0.0.2 alias");
        assert_eq!(add_address("utun4", ipv6), "utun4 inet6 fd00::2 prefixlen 64 alias");
        assert_eq!(remove_address("utun4", ipv6), "utun4 inet6 fd00::2 -alias");
        let listing = "utun4: flags=8051<UP,POINTOPOINT,RUNNING,MULTICAST> mtu 1420
            inet 10.0.0.2 --> 10.0.0.2 netmask 0xffffff00
            inet6 fe80::1%utun4 prefixlen 64 scopeid 0x12
            inet6 fd00::2 prefixlen 64";
        assert_eq!(read_addresses(listing), [ipv4, ipv6]);
        assert_eq!(read_mtu(listing), Some(1420));
    }

    #[test]
    fn dns_takes_every_name_and_is_temporary() {
        let dns = Dns { servers: vec![[10, 0, 0, 1].into()], search: vec!["corp.test".into()] };
        let script = publish_dns("utun4", &dns);
        assert!(script.contains("ServerAddresses * 10.0.0.1\n"));
        assert!(script.contains("SupplementalMatchDomains * \"\" corp.test\n"));
        assert!(script.ends_with("add State:/Network/Service/pqwgd-utun4/DNS temporary\n"));
    }

    #[test]
    fn the_kill_switch_opens_dns_only_for_a_named_endpoint() {
        let mut settings = settings("", "0.0.0.0/0");
        let endpoints = ["[2001:db8::1]:51820".parse().unwrap()];
        let rules = kill_switch("utun4", &settings, &endpoints, &[], 0);
        assert!(rules.contains("proto udp from any to 2001:db8::1 port 51820 user 0 no state\n"));
        assert!(rules.ends_with("block drop out quick all\n") && !rules.contains("port 53"));
        settings.has_endpoint_names = true;
        let rules = kill_switch("utun4", &settings, &endpoints, &[], 0);
        assert!(rules.contains("proto udp from any to any port 53 user 0 no state\n"));
        assert!(rules.contains("proto tcp from any to any port 53 user 0 flags any no state\n"));
    }

    #[test]
    fn the_kill_switch_opens_tcp_only_where_the_tunnel_uses_it() {
        let (mut settings, endpoints) =
            (settings("", "0.0.0.0/0"), ["192.0.2.1:443".parse().unwrap()]);
        assert!(!kill_switch("utun4", &settings, &endpoints, &[], 0).contains("proto tcp"));
        settings.has_tcp_endpoints = true;
        settings.interface.listen_tcp = Some(80);
        let rules = kill_switch("utun4", &settings, &endpoints, &[], 0);
        assert!(
            rules.contains("proto tcp from any to 192.0.2.1 port 443 user 0 flags any no state\n")
        );
        assert!(rules.contains("proto tcp from any port 80 to any user 0 flags any no state\n"));
    }

    #[test]
    fn what_is_allowed_comes_after_the_block_on_name_servers() {
        let open = ["192.168.1.0/24".parse().unwrap()];
        let rules = kill_switch("utun4", &settings("", "0.0.0.0/0"), &[], &open, 0);
        let end = "block drop out quick proto { tcp udp } from any to any port 53\n\
                   block drop out quick proto { tcp udp } from any to any port 853\n\
                   pass out quick from any to 192.168.1.0/24 flags any no state\n\
                   block drop out quick all\n";
        assert!(rules.ends_with(end), "{rules}");
    }

    #[test]
    fn the_token_is_found_among_pfctls_remarks() {
        let report = "No ALTQ support in kernel\npf enabled\nToken : 17283940561728394056\n";
        assert_eq!(read_token(report), Some(17283940561728394056));
    }
}
