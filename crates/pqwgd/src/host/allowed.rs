//! `KillSwitchAllow`: which addresses stay reachable outside the tunnel.
//!
//! What belongs in the tunnel is never among them, or it would leave in the clear after a crash.

use std::collections::BTreeSet;

use pqwg_core::Prefix;

use super::settings::covers;
use crate::config::prefixes::{AddressSet, is_private};
use crate::config::{Address, Destination, Interface};

/// DNS, and DNS over TLS or QUIC. They stay closed in UDP and TCP, whatever is allowed.
pub(super) const NAME_SERVER_PORTS: [u16; 2] = [53, 853];

/// The default allows nothing, and stands for a tunnel without a kill switch too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Allowed {
    listed: Vec<Prefix>,
    pub lan: bool,
    /// The link's networks and the tunnel's name servers.
    own: Vec<Prefix>,
    /// The peers' prefixes, but for those that take over from the default route.
    specific: BTreeSet<Prefix>,
}

impl Allowed {
    pub fn new(interface: &Interface, specific: &BTreeSet<Prefix>) -> Self {
        let mut allowed = Self::default();
        if !interface.kill_switch || interface.kill_switch_allow.is_empty() {
            return allowed;
        }
        for destination in &interface.kill_switch_allow {
            match *destination {
                Destination::Lan => allowed.lan = true,
                Destination::Prefix(prefix) => allowed.listed.push(prefix),
            }
        }
        allowed.own.extend(interface.addresses.iter().map(Address::network));
        allowed.own.extend(interface.dns_servers.iter().copied().map(Prefix::from));
        allowed.specific.clone_from(specific);
        allowed
    }

    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && !self.lan
    }

    pub fn change_routes(&mut self, add: &[Prefix], remove: &[Prefix]) {
        if !self.is_empty() {
            self.specific.extend(add);
            for prefix in remove {
                self.specific.remove(prefix);
            }
        }
    }

    /// What is left of a full tunnel's routes once the listed prefixes go around it.
    pub fn cut_from(&self, catch_all: &BTreeSet<Prefix>) -> BTreeSet<Prefix> {
        let around = self.listed.iter().flat_map(|&prefix| without_parts(prefix, &self.own));
        let around = AddressSet::new(around);
        catch_all.iter().flat_map(|&prefix| around.cut_from(prefix)).collect()
    }

    /// The prefixes that the kill switch passes, given the networks `attached` to other links.
    pub fn prefixes(&self, attached: impl IntoIterator<Item = Prefix>) -> Vec<Prefix> {
        let inside = || self.own.iter().chain(&self.specific);
        let mut open: BTreeSet<Prefix> =
            self.listed.iter().flat_map(|&prefix| without_parts(prefix, inside())).collect();
        if self.lan {
            // A network chooses its own prefix, so it must not win by being the narrower one.
            let inside = AddressSet::new(inside().copied().filter(is_private));
            let private = attached.into_iter().filter(is_private);
            open.extend(private.flat_map(|network| inside.cut_from(network)));
        }
        open.into_iter().collect()
    }
}

/// `whole`, less those of `others` that lie within it.
fn without_parts<'a>(whole: Prefix, others: impl IntoIterator<Item = &'a Prefix>) -> Vec<Prefix> {
    let parts = others.into_iter().copied().filter(|&other| covers(whole, other));
    AddressSet::new(parts).cut_from(whole).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::host::settings::tests::prefixes;

    fn allowed(lines: &str, specific: &str) -> Allowed {
        let text = format!("[Interface]\nKillSwitch = on\nAddress = 10.8.0.2/24\n{lines}");
        Allowed::new(&Config::parse(text.as_bytes(), ".").unwrap().interface, &prefixes(specific))
    }

    #[test]
    fn lan_is_what_is_attached_private_and_not_the_tunnels() {
        for (specific, attached, open) in [
            ("", "192.168.1.0/24 fd01::/64 fe80::/64", "192.168.1.0/24 fd01::/64 fe80::/64"),
            ("", "192.0.2.0/24 2001:db8::/64 192.168.0.0/15 172.32.0.0/16 0.0.0.0/1", ""),
            ("", "10.8.0.0/23", "10.8.1.0/24"),
            ("172.16.0.0/12", "10.8.0.0/25 172.16.5.0/24", ""),
            ("0.0.0.0/1 128.0.0.0/1", "10.1.0.0/24", "10.1.0.0/24"),
        ] {
            let found = allowed("KillSwitchAllow = lan", specific).prefixes(prefixes(attached));
            assert_eq!(found, Vec::from_iter(prefixes(open)), "{attached}");
        }
    }

    #[test]
    fn a_listed_prefix_yields_only_to_what_is_narrower() {
        let mut allowed = allowed("KillSwitchAllow = 10.8.0.0/22, 172.16.0.5", "172.16.0.0/12");
        allowed.change_routes(&Vec::from_iter(prefixes("10.8.2.0/23")), &[]);
        let open = allowed.prefixes(prefixes("192.168.1.0/24"));
        assert_eq!(open, Vec::from_iter(prefixes("10.8.1.0/24 172.16.0.5")));
    }

    #[test]
    fn a_full_tunnel_keeps_its_name_server_and_needs_the_switch() {
        let lines = "DNS = 192.0.2.1\nKillSwitchAllow = 128.0.0.0/1";
        let all = prefixes("0.0.0.0/0 ::/0");
        assert_eq!(allowed(lines, "").cut_from(&all), prefixes("0.0.0.0/1 192.0.2.1 ::/0"));
        assert_eq!(allowed(&format!("{lines}\nKillSwitch = off"), "").cut_from(&all), all);
    }
}
