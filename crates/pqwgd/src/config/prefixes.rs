//! Arithmetic on prefixes: cutting `DisallowedIPs` out of `AllowedIPs`, and finding a free address.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use pqwg_core::Prefix;

fn net(prefix: Prefix) -> IpNet {
    IpNet::new_assert(prefix.address(), prefix.length())
}

/// A set of addresses, as prefixes that are sorted and disjoint.
pub(crate) struct AddressSet(Vec<IpNet>);

impl AddressSet {
    pub fn new(prefixes: impl IntoIterator<Item = Prefix>) -> Self {
        let mut members: Vec<IpNet> = prefixes.into_iter().map(net).collect();
        members.sort_unstable();
        members.dedup_by(|next, kept| kept.contains(&*next));
        Self(members)
    }

    /// What is left of `prefix` outside the set, in order and in the fewest prefixes.
    pub fn cut_from(&self, prefix: Prefix) -> impl Iterator<Item = Prefix> {
        let mut parts = vec![net(prefix)];
        std::iter::from_fn(move || {
            loop {
                let part = parts.pop()?;
                let before = self.0.partition_point(|member| member.broadcast() < part.network());
                match self.0.get(before) {
                    Some(member) if member.contains(&part) => {}
                    Some(member) if part.contains(member) => {
                        let half = |ip| IpNet::new_assert(ip, part.prefix_len() + 1).trunc();
                        parts.extend([half(part.broadcast()), half(part.network())]);
                    }
                    _ => return Prefix::new(part.network(), part.prefix_len()),
                }
            }
        })
    }
}

/// Whether all of it is private, unique-local or link-local.
pub(crate) fn is_private(prefix: &Prefix) -> bool {
    let shortest = match prefix.address() {
        IpAddr::V4(ip) => match ip.octets() {
            [10, ..] => 8,
            [172, 16..=31, ..] => 12,
            [192, 168, ..] | [169, 254, ..] => 16,
            _ => return false,
        },
        IpAddr::V6(ip) if ip.is_unique_local() => 7,
        IpAddr::V6(ip) if ip.is_unicast_link_local() => 10,
        IpAddr::V6(_) => return false,
    };
    prefix.length() >= shortest
}

/// The lowest address of `network` that a host may have, outside the prefixes that are `taken`.
#[cfg(feature = "cli")]
pub(crate) fn free_address(network: Prefix, mut taken: Vec<Prefix>) -> Option<IpAddr> {
    taken.extend(reserved_addresses(network).into_iter().map(Prefix::from));
    Some(AddressSet::new(taken).cut_from(network).next()?.address())
}

/// All but point-to-point networks reserve their first address, and in IPv4 their last.
#[cfg(feature = "cli")]
pub(crate) fn reserved_addresses(network: Prefix) -> Vec<IpAddr> {
    let (first, last) = (network.address(), net(network).broadcast());
    if network.length() + 1 >= net(network).max_prefix_len() {
        return Vec::new();
    }
    if first.is_ipv4() { vec![first, last] } else { vec![first] }
}

/// What is left of `network` without `address`.
#[cfg(feature = "cli")]
pub(crate) fn without(network: Prefix, address: IpAddr) -> Vec<Prefix> {
    AddressSet::new([address.into()]).cut_from(network).collect()
}

/// Keeps the first of equal items, and the order.
pub(super) fn drop_repeats<T: Copy + Eq + std::hash::Hash>(items: &mut Vec<T>) {
    if items.len() > 1 {
        let mut seen = HashSet::with_capacity(items.len());
        items.retain(|&item| seen.insert(item));
    }
    items.shrink_to_fit();
}
