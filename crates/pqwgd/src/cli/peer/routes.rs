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
        let mut parts = vec![route];
        let mut held: Vec<_> = endpoint.addresses().map(|at| at.ip()).collect();
        held.dedup();
        for address in held.into_iter().filter(|&it| route.length() > 0 && route.contains(it)) {
            output::note(format_args!("{route} holds the endpoint, so {address} is left out."));
            parts = parts.into_iter().flat_map(|part| prefixes::without(part, address)).collect();
        }
        parts.retain(|part| !routes.contains(part));
        routes.extend(parts);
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
            || endpoint.addresses().any(|at| *route == at.ip().into())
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
