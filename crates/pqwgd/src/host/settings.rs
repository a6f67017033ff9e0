//! The part of a configuration that concerns the host.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use pqwg_core::Prefix;

use super::allowed::Allowed;
use crate::config::{Endpoint, Interface, Peer};

/// IPv6 does not run over a link with a smaller MTU.
pub(super) const IPV6_MIN_MTU: u16 = 1280;

/// IPv6, UDP and the transport header and tag.
const OVERHEAD: u32 = 80;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Dns {
    pub servers: Vec<IpAddr>,
    pub search: Vec<String>,
}

impl Dns {
    /// As in wg-quick, search domains alone change nothing.
    pub fn is_set(&self) -> bool {
        !self.servers.is_empty()
    }

    /// The servers as text, for a reader that does not know that they are on `link`.
    pub fn zoned_servers(&self, link: &str) -> impl Iterator<Item = String> {
        self.servers.iter().map(move |server| match server {
            IpAddr::V6(v6) if v6.is_unicast_link_local() => format!("{v6}%{link}"),
            _ => server.to_string(),
        })
    }
}

/// All that the host needs to know of a configuration. It holds no keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Settings {
    /// Without its private keys.
    pub(super) interface: Interface,
    pub(super) dns: Dns,
    pub(super) has_endpoint_names: bool,
    pub(super) has_tcp_endpoints: bool,
    /// Allowed IPs that take over from the default route, which the tunnel itself still needs.
    pub(super) catch_all: BTreeSet<Prefix>,
    /// The other allowed IPs.
    pub(super) specific: BTreeSet<Prefix>,
    /// What the kill switch lets past. It is already cut out of `catch_all`.
    pub(super) allowed: Allowed,
}

impl Settings {
    pub fn new<'a>(interface: &Interface, peers: impl Iterator<Item = &'a Peer>) -> Self {
        let peers: Vec<&Peer> = peers.collect();
        let catch_all: BTreeSet<Prefix> = peers.iter().copied().flat_map(catch_all).collect();
        let allowed_ips = peers.iter().flat_map(|peer| &peer.allowed_ips);
        let specific = allowed_ips.filter(|prefix| !catch_all.contains(prefix)).copied().collect();
        let allowed = Allowed::new(interface, &specific);
        let endpoints = || peers.iter().flat_map(|peer| &peer.endpoint);
        Self {
            interface: interface.without_keys(),
            dns: Dns {
                servers: interface.dns_servers.clone(),
                search: interface.dns_search.clone(),
            },
            has_endpoint_names: endpoints().flat_map(Endpoint::names).next().is_some(),
            has_tcp_endpoints: endpoints().any(Endpoint::has_tcp),
            catch_all: allowed.cut_from(&catch_all),
            specific,
            allowed,
        }
    }

    /// Whether adding or removing `peer` changes more than plain routes, and so needs
    /// `Host::update` instead of `Host::change_routes`. To replace a peer, ask about both.
    pub fn needs_full_update(peer: &Peer) -> bool {
        // Without marks, an endpoint decides the sockets' uplink, and has a rule in the kill switch.
        let follows_endpoints = cfg!(not(target_os = "linux"));
        !catch_all(peer).is_empty() || (follows_endpoints && peer.endpoint.is_some())
    }

    #[cfg(any(target_os = "macos", test))]
    pub(super) fn change_routes(&mut self, add: &[Prefix], remove: &[Prefix]) {
        self.allowed.change_routes(add, remove);
        self.specific.extend(add);
        for prefix in remove {
            self.specific.remove(prefix);
        }
    }

    /// The link's MTU, given that of the narrowest route to an endpoint.
    pub(super) fn link_mtu(&self, path_mtu: Option<u32>) -> u16 {
        let Some(path_mtu) = path_mtu.filter(|_| self.interface.mtu.is_none()) else {
            return self.interface.mtu.unwrap_or(super::DEFAULT_MTU);
        };
        // Fragments outside are better than no IPv6 inside.
        let carries_ipv6 = self.interface.addresses.iter().any(|address| address.ip().is_ipv6());
        let floor = if carries_ipv6 { IPV6_MIN_MTU } else { 68 };
        let fits = path_mtu.min(u16::MAX.into()).saturating_sub(OVERHEAD) as u16;
        fits.max(floor)
    }
}

pub(super) fn covers(outer: Prefix, inner: Prefix) -> bool {
    outer.length() <= inner.length() && outer.contains(inner.address())
}

/// The peer's `/0` prefixes, or what DisallowedIPs left of them: most of a family's addresses but
/// not all, with the endpoint perhaps among them.
fn catch_all(peer: &Peer) -> Vec<Prefix> {
    let mut found = Vec::new();
    for ipv6 in [false, true] {
        let family = peer.allowed_ips.iter().filter(|prefix| prefix.address().is_ipv6() == ipv6);
        let mut outermost: Vec<Prefix> = family.copied().collect();
        outermost.sort_unstable_by_key(|prefix| (prefix.address(), prefix.length()));
        outermost.dedup_by(|next, kept| covers(*kept, *next));

        // In units of 2^-127 of the family, so that the whole fits.
        let size =
            |prefix: &Prefix| (1u128 << 127).checked_shr(prefix.length().into()).unwrap_or(0);
        let share: u128 = outermost.iter().map(size).sum();
        let is_held = |at: SocketAddr| outermost.iter().any(|prefix| prefix.contains(at.ip()));
        let may_hold = |it: &Endpoint| it.names().next().is_some() || it.addresses().any(is_held);
        let may_hold_endpoint = peer.endpoint.as_ref().is_none_or(may_hold);
        let is_default = outermost.first().is_some_and(|prefix| prefix.length() == 0);
        if is_default || (share > 1 << 126 && share < 1 << 127 && may_hold_endpoint) {
            found.extend(outermost);
        }
    }
    found
}

#[cfg(test)]
pub(super) mod tests {
    use pqwg_core::{PrivateKey, Suite};

    use super::*;

    pub fn prefixes(list: &str) -> BTreeSet<Prefix> {
        list.split_whitespace().map(|prefix| prefix.parse().unwrap()).collect()
    }

    /// The settings of an interface with one peer, at 198.51.100.1.
    pub fn settings(addresses: &str, allowed_ips: &str) -> Settings {
        let mut peer = Peer::new(PrivateKey::from_bytes(Suite::WireGuard, [1; 32]).public_key());
        peer.allowed_ips = prefixes(allowed_ips).into_iter().collect();
        peer.endpoint = Some("198.51.100.1:51820".parse().unwrap());
        let addresses = addresses.split_whitespace().map(|a| a.parse().unwrap()).collect();
        Settings::new(&Interface { addresses, ..Interface::default() }, [&peer].into_iter())
    }

    #[test]
    fn a_default_route_and_its_remains_are_catch_all() {
        for (allowed, catch_all) in [
            ("0.0.0.0/0 10.0.0.0/8 fd00::/8", "0.0.0.0/0"),
            ("::/0", "::/0"),
            ("64.0.0.0/2 128.0.0.0/1 130.0.0.0/8", "64.0.0.0/2 128.0.0.0/1"),
            // These two are plain routes to wg-quick, and work there.
            ("0.0.0.0/1 128.0.0.0/1", ""),
            ("0.0.0.0/1 128.0.0.0/2", ""),
        ] {
            let settings = settings("", allowed);
            assert_eq!(settings.catch_all, prefixes(catch_all), "{allowed}");
            assert_eq!(settings.specific, &prefixes(allowed) - &settings.catch_all);
        }
    }

    #[test]
    fn only_a_peer_with_plain_routes_can_do_without_a_full_update() {
        let mut peer = Peer::new(PrivateKey::from_bytes(Suite::WireGuard, [1; 32]).public_key());
        peer.allowed_ips.extend(prefixes("10.0.0.0/8 fd00::/8"));
        assert!(!Settings::needs_full_update(&peer));
        peer.endpoint = Some("198.51.100.1:51820".parse().unwrap());
        assert_eq!(Settings::needs_full_update(&peer), cfg!(target_os = "macos"));
        peer.allowed_ips.extend(prefixes("::/0"));
        assert!(Settings::needs_full_update(&peer));
    }

    #[test]
    fn the_mtu_follows_the_path_but_keeps_ipv6() {
        let (mut ipv4, ipv6) = (settings("10.0.0.1/24", ""), settings("fd00::1/64", ""));
        assert_eq!(ipv4.link_mtu(None), 1420);
        assert_eq!(ipv4.link_mtu(Some(1280)), 1200);
        assert_eq!(ipv6.link_mtu(Some(1280)), 1280);
        assert_eq!(ipv6.link_mtu(Some(65536)), 65455);
        ipv4.interface.mtu = Some(9000);
        assert_eq!(ipv4.link_mtu(Some(1500)), 9000);
    }
}
