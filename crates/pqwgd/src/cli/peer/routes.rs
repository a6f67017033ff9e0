//! What a new peer sends to the hub.

use std::net::IpAddr;

use pqwg_core::Prefix;

use crate::cli::output;
use crate::config::{Address, Endpoint, Interface, prefixes};

/// The hub's networks and `more`. Only a default route is policy-routed, so any other must leave
/// out the endpoint, or the tunnel's datagrams would enter the tunnel.
pub fn for_client(hub: &Interface, more: &[Prefix], endpoint: &Endpoint) -> Vec<Prefix> {
    let mut routes = Vec::new();
    for route in hub.addresses.iter().map(Address::network).chain(more.iter().copied()) {
        match endpoint {
            Endpoint::Address(at) if route.length() > 0 && route.contains(at.ip()) => {
                output::note(format_args!(
                    "{route} holds the endpoint, so {} is left out.",
                    at.ip()
                ));
                routes.extend(prefixes::without(route, at.ip()));
            }
            _ if routes.contains(&route) => {}
            _ => routes.push(route),
        }
    }
    routes
}

pub fn warn_if_not_forwarded(
    hub: &Interface,
    client: &[IpAddr],
    routes: &[Prefix],
    endpoint: &Endpoint,
) {
    let has_hook = hub.pre_up.iter().chain(&hub.post_up).any(|hook| hook.contains("forward"));
    if hub.gateway.is_some() || has_hook {
        return;
    }
    let is_dropped = |route: &&Prefix| {
        let is_ipv6 = route.address().is_ipv6();
        // With no address of that family, the route is only there to stop leaks.
        client.iter().any(|own| own.is_ipv6() == is_ipv6) && !host_forwards(is_ipv6)
    };
    let is_hub = |route: &Prefix| {
        hub.addresses.iter().any(|own| *route == own.ip().into())
            || matches!(endpoint, Endpoint::Address(at) if *route == at.ip().into())
    };
    if let Some(route) = routes.iter().filter(|route| !is_hub(route)).find(is_dropped) {
        output::warn(format_args!(
            "the hub does not forward, so the peer cannot reach {route}; \
             add `Gateway = nat` or `Gateway = route` to its [Interface]"
        ));
    }
}

/// A system that does not say is taken to.
fn host_forwards(is_ipv6: bool) -> bool {
    let version = if is_ipv6 { 6 } else { 4 };
    let setting = std::fs::read(format!("/proc/sys/net/ipv{version}/conf/all/forwarding"));
    !setting.is_ok_and(|value| value.starts_with(b"0"))
}
