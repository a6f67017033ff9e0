//! Arithmetic on prefixes: cutting `DisallowedIPs` out of `AllowedIPs`, and finding a free address.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use pqwg_core::Prefix;

use super::net::width;

/// The addresses from `first` to `last` of one family, as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    ipv6: bool,
    first: u128,
    last: u128,
}

impl Span {
    fn of(prefix: Prefix) -> Self {
        let first = match prefix.address() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let host_bits = width(prefix.address()) - prefix.length();
        Self { ipv6: prefix.address().is_ipv6(), first, last: first | ones(host_bits.into()) }
    }

    fn address(&self, number: u128) -> IpAddr {
        match self.ipv6 {
            true => Ipv6Addr::from_bits(number).into(),
            false => Ipv4Addr::from_bits(number as u32).into(),
        }
    }

    /// The fewest prefixes that make up the span.
    fn prefixes(self) -> impl Iterator<Item = Prefix> {
        let mut next = Some(self.first);
        std::iter::from_fn(move || {
            let first = next?;
            let fitting = (self.last - first).checked_add(1).map_or(128, u128::ilog2);
            let host_bits = fitting.min(first.trailing_zeros());
            next = (first | ones(host_bits)).checked_add(1).filter(|&next| next <= self.last);
            let address = self.address(first);
            Prefix::new(address, width(address) - host_bits as u8)
        })
    }
}

fn ones(bits: u32) -> u128 {
    u128::MAX.checked_shr(128 - bits).unwrap_or(0)
}

/// A set of addresses, as spans that are sorted and disjoint.
pub(super) struct Holes(Vec<Span>);

impl Holes {
    pub fn new(prefixes: impl IntoIterator<Item = Prefix>) -> Self {
        let mut spans: Vec<Span> = prefixes.into_iter().map(Span::of).collect();
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let touches = next.ipv6 == kept.ipv6 && next.first <= kept.last.saturating_add(1);
            if touches {
                kept.last = kept.last.max(next.last);
            }
            touches
        });
        Self(spans)
    }

    /// What is left of `span` outside the holes.
    fn gaps(&self, span: Span) -> impl Iterator<Item = Span> {
        let skipped =
            self.0.partition_point(|hole| (hole.ipv6, hole.last) < (span.ipv6, span.first));
        let mut holes = self.0[skipped..]
            .iter()
            .take_while(move |hole| hole.ipv6 == span.ipv6 && hole.first <= span.last);
        let mut next = Some(span.first);
        std::iter::from_fn(move || {
            loop {
                let first = next.take().filter(|&first| first <= span.last)?;
                let Some(hole) = holes.next() else {
                    return Some(Span { first, ..span });
                };
                next = hole.last.checked_add(1);
                if first < hole.first {
                    return Some(Span { first, last: hole.first - 1, ..span });
                }
            }
        })
    }

    /// What is left of `prefix` outside the holes.
    pub fn cut_from(&self, prefix: Prefix) -> impl Iterator<Item = Prefix> {
        self.gaps(Span::of(prefix)).flat_map(Span::prefixes)
    }

    /// The lowest address of `network` outside the holes that a host may have.
    #[cfg(feature = "cli")]
    pub fn first_free(&self, network: Prefix) -> Option<IpAddr> {
        let mut hosts = Span::of(network);
        // All but point-to-point networks reserve their first address, and in IPv4 their last.
        if hosts.last - hosts.first > 1 {
            hosts.first += 1;
            hosts.last -= u128::from(!hosts.ipv6);
        }
        self.gaps(hosts).next().map(|gap| gap.address(gap.first))
    }
}

/// Keeps the first of equal items, and the order.
pub(super) fn drop_repeats<T: Copy + Eq + std::hash::Hash>(items: &mut Vec<T>) {
    if items.len() > 1 {
        let mut seen = HashSet::with_capacity(items.len());
        items.retain(|&item| seen.insert(item));
    }
    items.shrink_to_fit();
}
