//! What the firewall should do, and the chains that do it.

use std::net::IpAddr;

use libc::{NF_INET_FORWARD, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING};
use pqwg_core::Prefix;

use super::nftables::Term::{Accept, DestinationIn, Drop, Is, IsNot, Jump};
use super::nftables::{Chain, Field, Term};
use crate::host::allowed::NAME_SERVER_PORTS;

const RAW_PRIORITY: i32 = -300;
const MANGLE_PRIORITY: i32 = -150;
/// Just after the usual priority of source NAT, so that the operator's own rules win.
const MASQUERADE_PRIORITY: i32 = 101;
/// The offsets of the ports in UDP and TCP.
const SOURCE: u32 = 0;
const DESTINATION: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Policy {
    pub kill_switch: Option<KillSwitch>,
    /// The mark of a full tunnel, and the tunnel's addresses in the families that it takes.
    pub full_tunnel: Option<(u32, Vec<IpAddr>)>,
    pub guard: Option<Guard>,
    pub masquerade: bool,
    pub transit: Option<Transit>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct KillSwitch {
    /// The mark of the tunnel's datagrams.
    pub mark: u32,
    pub allowed: Vec<Prefix>,
}

/// Drops what our policy rules would have sent into the tunnel, had nobody deleted them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Guard {
    pub protected: Vec<Prefix>,
    /// Where the host's own routes rightly win.
    pub exempt: Vec<Prefix>,
}

/// Keeps a host that forwards only for `Gateway` from becoming a router between its other networks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Transit {
    /// The tunnels with a `Gateway`.
    pub gateways: Vec<String>,
    /// The links that forward only for their sake, each with whether that is in IPv6.
    pub opened: Vec<(String, bool)>,
}

impl Policy {
    /// The chains that could not cut the host off if they outlived the process.
    pub fn harmless_chains(&self, link: &str) -> Vec<Chain> {
        let mut chains = Vec::from_iter(self.masquerade.then(|| masquerade(link)));
        if let Some((mark, addresses)) = &self.full_tunnel {
            chains.extend(full_tunnel(link, *mark, addresses));
        }
        chains
    }

    pub fn chains(&self, link: &str) -> Vec<Chain> {
        let mut chains = self.harmless_chains(link);
        chains.extend(self.kill_switch.iter().map(|wanted| kill_switch(link, wanted)));
        chains.extend(self.guard.iter().flat_map(|wanted| guard(link, wanted)));
        chains.extend(self.transit.iter().flat_map(transit));
        chains
    }
}

/// On the last hook, which sees forwarded packets too, and each packet's final route. It ends in a
/// rule because a chain's policy does not change in the same instant as its rules.
pub(super) fn kill_switch(link: &str, wanted: &KillSwitch) -> Chain {
    let mut rules = vec![
        vec![Is(Field::OutputName, name(link)), Accept],
        vec![Is(Field::OutputName, name("lo")), Accept],
        vec![Is(Field::InputName, name(link)), Accept],
    ];
    rules.extend(own_traffic(Is(Field::Mark, number(wanted.mark)), Accept));
    rules.extend(dhcp_and_discovery());
    if !wanted.allowed.is_empty() {
        for transport in [libc::IPPROTO_UDP, libc::IPPROTO_TCP] {
            let closed = |to| vec![protocol(transport), port(DESTINATION, to), Drop];
            rules.extend(NAME_SERVER_PORTS.map(closed));
        }
        rules.extend(wanted.allowed.iter().map(|&prefix| vec![DestinationIn(prefix), Accept]));
    }
    rules.push(vec![Drop]);
    Chain::on_hook("killswitch", NF_INET_POST_ROUTING, 0, rules)
}

/// Rules for what we send with our mark, or for its replies: the tunnel's datagrams and connections,
/// and lookups of endpoints.
fn own_traffic(marked: Term, action: Term) -> Vec<Vec<Term>> {
    let rule = |transport| vec![protocol(transport), marked.clone(), action.clone()];
    [libc::IPPROTO_UDP, libc::IPPROTO_TCP].map(rule).into()
}

/// DHCP and neighbour discovery, without which the host would fall off its network.
fn dhcp_and_discovery() -> Vec<Vec<Term>> {
    let dhcp = [(false, 68, 67), (true, 546, 547)].map(|(ipv6, from, to)| {
        let (from, to) = (port(SOURCE, from), port(DESTINATION, to));
        vec![family(ipv6), protocol(libc::IPPROTO_UDP), from, to, Accept]
    });
    let discovery = crate::host::NEIGHBOUR_DISCOVERY.map(|kind| {
        let kind = Is(Field::Transport(0), vec![kind]);
        vec![family(true), protocol(libc::IPPROTO_ICMPV6), kind, Accept]
    });
    dhcp.into_iter().chain(discovery).collect()
}

/// Nobody outside may send to the tunnel's own addresses. And replies to the tunnel's datagrams get
/// its mark, so that reverse path filtering finds their route.
fn full_tunnel(link: &str, mark: u32, addresses: &[IpAddr]) -> [Chain; 3] {
    let spoofed = |&address: &IpAddr| {
        let from_outside = IsNot(Field::SourceType, number(libc::RTN_LOCAL.into()));
        vec![IsNot(Field::InputName, name(link)), DestinationIn(address.into()), from_outside, Drop]
    };
    let antispoof = addresses.iter().map(spoofed).collect();
    let marked = |field| Is(field, number(mark));
    let restore_mark = own_traffic(marked(Field::ConnectionMark), Term::SetMark(mark));
    let save_mark = own_traffic(marked(Field::Mark), Term::SetConnectionMark(mark));
    [
        Chain::on_hook("antispoof", NF_INET_PRE_ROUTING, RAW_PRIORITY, antispoof),
        Chain::on_hook("restore-mark", NF_INET_PRE_ROUTING, MANGLE_PRIORITY, restore_mark),
        Chain::on_hook("save-mark", NF_INET_POST_ROUTING, MANGLE_PRIORITY, save_mark),
    ]
}

fn guard(link: &str, guard: &Guard) -> [Chain; 3] {
    let mut rules = vec![
        vec![IsNot(Field::Mark, number(0)), Accept],
        vec![Is(Field::OutputName, name(link)), Accept],
        vec![Is(Field::OutputName, name("lo")), Accept],
    ];
    rules.extend(guard.exempt.iter().map(|&prefix| vec![DestinationIn(prefix), Accept]));
    rules.extend(dhcp_and_discovery());
    rules.extend(guard.protected.iter().map(|&prefix| vec![DestinationIn(prefix), Drop]));

    let jump = vec![Jump("guard")];
    [
        Chain { name: "guard", hook: None, rules },
        Chain::on_hook("guard-output", NF_INET_LOCAL_OUT, 0, vec![jump.clone()]),
        Chain::on_hook("guard-forward", NF_INET_FORWARD, 0, vec![accept_bridged(), jump]),
    ]
}

fn masquerade(link: &str) -> Chain {
    let leaves = IsNot(Field::OutputName, name(link));
    let rule = vec![Is(Field::InputName, name(link)), leaves, Term::Masquerade];
    Chain::on_hook("gateway-nat", NF_INET_POST_ROUTING, MASQUERADE_PRIORITY, vec![rule])
}

/// Drops what comes from an opened link. IPv6 may have only one switch for all links, which a later
/// program finds on and relies on, so there a packet may still go to a link that we did not open.
pub(super) fn transit(wanted: &Transit) -> [Chain; 2] {
    let mut rules = Vec::new();
    for link in &wanted.gateways {
        let ends = [Field::InputName, Field::OutputName];
        rules.extend(ends.map(|end| vec![Is(end, name(link)), Accept]));
    }
    let mut leaving = Vec::new();
    for &(ref link, ipv6) in &wanted.opened {
        let [enters, leaves] = [Field::InputName, Field::OutputName].map(|end| Is(end, name(link)));
        // What is only bridged leaves by the bridge that it came from.
        rules.push([vec![family(ipv6), enters.clone(), leaves.clone()], accept_bridged()].concat());
        let action = if ipv6 { Jump("transit-out") } else { Drop };
        rules.push(vec![family(ipv6), enters, action]);
        leaving.extend(ipv6.then(|| vec![leaves, Drop]));
    }
    [
        Chain { name: "transit-out", hook: None, rules: leaving },
        Chain::on_hook("transit", NF_INET_FORWARD, 0, rules),
    ]
}

/// With br_netfilter, frames that are only bridged pass the forward hook, and obey no route.
fn accept_bridged() -> Vec<Term> {
    vec![Is(Field::OutputKind, name("bridge")), Accept]
}

fn family(ipv6: bool) -> Term {
    Is(Field::Family, vec![if ipv6 { libc::NFPROTO_IPV6 } else { libc::NFPROTO_IPV4 } as u8])
}

fn port(offset: u32, port: u16) -> Term {
    Is(Field::Transport(offset), port.to_be_bytes().into())
}

fn protocol(number: i32) -> Term {
    Is(Field::Protocol, vec![number as u8])
}

fn number(value: u32) -> Vec<u8> {
    value.to_ne_bytes().into()
}

fn name(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize(libc::IFNAMSIZ, 0);
    bytes
}
