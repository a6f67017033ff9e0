//! `Gateway`: keeping forwarding on, for the tunnel's packets alone.

use std::collections::BTreeSet;

use super::chains::Transit;
use super::firewall::Firewall;
use super::other_firewalls;
use super::sysctl::{self, Purpose};
use crate::host::error::{Error, first_failure};
use crate::host::journal::Journal;

pub(super) struct Forwarding {
    link: String,
    /// With `true` for IPv6. Empty without a `Gateway`.
    families: Vec<bool>,
    /// The advice about other firewalls that the log has had since the last reload.
    given_advice: BTreeSet<String>,
}

impl Forwarding {
    pub fn new(link: &str) -> Self {
        Self { link: link.to_owned(), families: Vec::new(), given_advice: BTreeSet::new() }
    }

    pub fn set(
        &mut self,
        families: &BTreeSet<bool>,
        journal: &mut Journal,
        firewall: &mut Firewall,
    ) -> Result<(), Error> {
        self.families = families.iter().copied().collect();
        if !families.is_empty()
            && let Err(error) = sysctl::check_mounted()
        {
            tracing::warn!("Gateway: {error}; nothing is forwarded unless the host has that on");
        }
        for ipv6 in [false, true] {
            if families.contains(&ipv6) {
                self.turn_on(ipv6, journal, firewall)?;
            } else {
                sysctl::release(Purpose::Forwarding { ipv6 }, journal)?;
            }
        }
        self.stop_redirects(journal);
        firewall.set_transit(self.transit(journal))
    }

    /// Takes in new links, and turns forwarding back on if another program has turned it off.
    pub fn repair(&mut self, journal: &mut Journal, firewall: &mut Firewall) -> Result<(), Error> {
        let mut results = Vec::new();
        for &ipv6 in &self.families {
            let turned_on = self.turn_on(ipv6, journal, firewall);
            if let Ok(true) = turned_on {
                let version = if ipv6 { 6 } else { 4 };
                tracing::info!("Gateway: a link had IPv{version} forwarding off; turned it on");
            }
            results.push(turned_on.map(drop));
        }
        self.stop_redirects(journal);
        self.check_nftables();
        first_failure(results)
    }

    /// The filter comes first, so that no other packet is ever forwarded.
    fn turn_on(
        &self,
        ipv6: bool,
        journal: &mut Journal,
        firewall: &mut Firewall,
    ) -> Result<bool, Error> {
        let filter = |journal: &Journal| firewall.set_transit(self.transit(journal));
        sysctl::hold_after(Purpose::Forwarding { ipv6 }, &self.link, journal, filter)
    }

    /// Also where a hook or the host itself has turned forwarding on.
    pub fn stop_redirects(&self, journal: &mut Journal) {
        let changed = if sysctl::forwards(&self.link) {
            sysctl::hold(Purpose::NoRedirects, &self.link, journal)
        } else {
            sysctl::release(Purpose::NoRedirects, journal)
        };
        // A container may not change it, and redirects are only a nuisance.
        if let Err(error) = changed {
            tracing::debug!("{error}");
        }
    }

    fn transit(&self, journal: &Journal) -> Option<Transit> {
        let opened = sysctl::opened_links(journal);
        if opened.is_empty() {
            return None;
        }
        let gateways = sysctl::other_gateways(journal).chain([self.link.clone()]).collect();
        Some(Transit { gateways, opened })
    }

    /// Logs what to allow in each firewall that is in the way.
    pub fn check_all_firewalls(&mut self) {
        self.given_advice.clear();
        self.advise(other_firewalls::in_legacy_iptables(&self.link, &self.families));
        self.check_nftables();
    }

    fn check_nftables(&mut self) {
        if !self.families.is_empty() {
            // A kernel without nftables has no such firewall.
            let advice = other_firewalls::in_nftables(&self.link, &self.families);
            self.advise(advice.unwrap_or_default());
        }
    }

    fn advise(&mut self, advice: BTreeSet<String>) {
        advice.difference(&self.given_advice).for_each(|line| tracing::warn!("{line}"));
        self.given_advice.extend(advice);
    }
}
