//! Which routes a tunnel needs on a system with one routing table and no marks.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use pqwg_core::Prefix;

use super::messages::{Route, Via};
use crate::config::Table;
use crate::host::error::Error;
use crate::host::settings::Settings;

/// The routes into the link. A default route becomes its two halves, which beat the host's own
/// default route and leave it in place.
pub(super) fn into_link(settings: &Settings) -> Result<BTreeSet<Prefix>, Error> {
    match &settings.table {
        Table::Off => return Ok(BTreeSet::new()),
        Table::Auto => {}
        Table::Name(name) if name == "main" => {}
        other => {
            let message = format!("Table = {other}: macOS has one routing table; use auto or off");
            return Err(Error::new(io::ErrorKind::Unsupported, message));
        }
    }
    let mut routes = settings.specific.clone();
    for &prefix in &settings.catch_all {
        let upper = match prefix.address() {
            IpAddr::V4(_) => IpAddr::from([0x80, 0, 0, 0]),
            IpAddr::V6(_) => IpAddr::from([0x8000, 0, 0, 0, 0, 0, 0, 0]),
        };
        match prefix.length() {
            0 => routes.extend(
                [prefix.address(), upper].into_iter().filter_map(|half| Prefix::new(half, 1)),
            ),
            _ => routes.extend([prefix]),
        }
    }
    Ok(routes)
}

/// The route that would take `address` if there were no tunnel. `outside` holds none of ours.
pub(super) fn best(outside: &[Route], address: IpAddr) -> Option<&Route> {
    let matching = outside.iter().filter(|route| route.prefix.contains(address));
    matching.min_by_key(|route| std::cmp::Reverse(route.prefix.length()))
}

/// A host route for each endpoint that `ours` would draw into the tunnel itself: the way that it
/// would go without the tunnel, or nowhere while there is none.
pub(super) fn pins(
    ours: &BTreeSet<Prefix>,
    outside: &[Route],
    endpoints: &[SocketAddr],
) -> BTreeMap<IpAddr, Via> {
    let pin = |address: IpAddr| {
        let is_ours = |&length: &u8| {
            Prefix::new(address, length).is_some_and(|prefix| ours.contains(&prefix))
        };
        // A route for the endpoint alone is the operator's wish, and leaves no room for another.
        let captured = (0..alone(address).length())
            .rev()
            .find(is_ours)
            .filter(|_| !ours.contains(&alone(address)))?;
        match best(outside, address) {
            Some(route) if route.prefix.length() > captured => None,
            route => Some((address, route.map_or(Via::Blackhole, |route| route.via))),
        }
    };
    endpoints.iter().filter_map(|endpoint| pin(endpoint.ip())).collect()
}

pub(super) fn alone(address: IpAddr) -> Prefix {
    Prefix::new(address, if address.is_ipv4() { 32 } else { 128 })
        .expect("that is the address's width")
}

/// The host's default route, that of IPv4 if it has both.
pub(super) fn default_route(outside: &[Route]) -> Option<&Route> {
    let defaults = outside.iter().filter(|route| route.prefix.length() == 0);
    defaults.min_by_key(|route| route.prefix.address().is_ipv6())
}

/// The MTU of the narrowest route to an endpoint, else of the default route.
pub(super) fn path_mtu(outside: &[Route], endpoints: &[SocketAddr]) -> Option<u32> {
    let mtu = |route: &Route| Some(route.mtu).filter(|&mtu| mtu > 0);
    let narrowest =
        endpoints.iter().filter_map(|endpoint| mtu(best(outside, endpoint.ip())?)).min();
    narrowest.or_else(|| mtu(default_route(outside)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::settings::tests::{prefixes, settings};

    fn home(gateway: [u8; 4]) -> [Route; 2] {
        let route =
            |prefix: &str, via, mtu| Route { prefix: prefix.parse().unwrap(), via, link: 4, mtu };
        [
            route("0.0.0.0/0", Via::Gateway(gateway.into()), 1492),
            route("192.0.2.0/24", Via::Link(4), 9000),
        ]
    }

    fn endpoints(list: &str) -> Vec<SocketAddr> {
        list.split(' ').map(|ip| SocketAddr::new(ip.parse().unwrap(), 51820)).collect()
    }

    #[test]
    fn a_default_route_becomes_two_halves() {
        let mut settings = settings("", "0.0.0.0/0 ::/0 10.0.0.0/8");
        assert_eq!(
            into_link(&settings).unwrap(),
            prefixes("0.0.0.0/1 128.0.0.0/1 ::/1 8000::/1 10.0.0.0/8")
        );
        settings.table = Table::Off;
        assert_eq!(into_link(&settings).unwrap(), prefixes(""));
        settings.table = Table::Id(7);
        assert_eq!(into_link(&settings).unwrap_err().kind(), io::ErrorKind::Unsupported);
    }

    #[test]
    fn host_routes_follow_the_gateway_and_spare_what_is_not_captured() {
        let ours = prefixes("128.0.0.0/1 ::/1");
        let endpoints = endpoints("198.51.100.1 192.0.2.9 10.0.0.1 2001:db8::1");
        for gateway in [[192, 0, 2, 1], [192, 0, 2, 254]] {
            let expected = [
                (endpoints[0].ip(), Via::Gateway(gateway.into())),
                (endpoints[3].ip(), Via::Blackhole),
            ];
            assert_eq!(pins(&ours, &home(gateway), &endpoints), expected.into());
        }
    }

    #[test]
    fn the_mtu_is_that_of_the_narrowest_route() {
        let outside = home([192, 0, 2, 1]);
        assert_eq!(path_mtu(&outside, &endpoints("192.0.2.9")), Some(9000));
        assert_eq!(path_mtu(&outside, &endpoints("192.0.2.9 198.51.100.1")), Some(1492));
        assert_eq!(path_mtu(&outside, &[]), Some(1492));
        assert_eq!(path_mtu(&[], &[]), None);
    }
}
