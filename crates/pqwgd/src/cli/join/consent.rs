//! Telling the user what the hub gave, and asking before it gets a say in all of this host's traffic.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};

use pqwg_core::{ClientSettings, Prefix};
use rustix::termios::{QueueSelector, tcflush};

use crate::cli::output;
use crate::config::prefixes::is_private;

/// Leaves in `settings` what the user agrees to.
pub fn settle(settings: &mut ClientSettings, yes: bool) {
    let (addresses, routes) = (list(&settings.addresses), list(&settings.routes));
    output::note(format_args!("  address: {addresses}\n  routes: {routes}"));
    settings.mtu.iter().for_each(|mtu| output::note(format_args!("  mtu: {mtu}")));

    let wide = wide_routes(settings);
    let wishes = [
        (!wide.is_empty())
            .then(|| ("send Internet traffic to the hub", format!("AllowedIPs = {}", list(&wide)))),
        (!settings.name_servers.is_empty()).then(|| {
            ("use the hub's name servers", format!("DNS = {}", list(&settings.name_servers)))
        }),
        settings
            .kill_switch
            .then(|| ("block all traffic outside the tunnel", "KillSwitch = on".to_owned())),
    ];
    let wishes: Vec<_> = wishes.into_iter().flatten().collect();
    if wishes.is_empty() {
        return;
    }
    output::note("The hub asks this host to:");
    wishes.iter().for_each(|(wish, line)| output::note(format_args!("  {wish} ({line})")));
    if yes || agrees() {
        return;
    }
    output::note(
        "That is left out, since nobody agreed. To have it after all, add those lines to the file.",
    );
    settings.routes.retain(|route| !wide.contains(route));
    settings.name_servers.clear();
    settings.kill_switch = false;
}

fn list(items: &[impl Display]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// The public routes of each family in which they add up to a good part of the Internet. A default
/// route can come in pieces.
fn wide_routes(settings: &ClientSettings) -> Vec<Prefix> {
    let share = |route: &Prefix| 0.5f64.powi(route.length().into());
    let mut wide = Vec::new();
    for (is_ipv4, limit) in [(true, 1.0 / 256.0), (false, 1.0 / 65_536.0)] {
        let is_own_network = |route: &Prefix| {
            share(route) < limit / 256.0
                && settings.addresses.iter().any(|&own| route.contains(own))
        };
        let of_family = settings.routes.iter().filter(|it| it.address().is_ipv4() == is_ipv4);
        let public = of_family.filter(|route| !is_private(route));
        if public.clone().map(share).sum::<f64>() >= limit {
            wide.extend(public.filter(|route| !is_own_network(route)));
        }
    }
    wide
}

/// Standard input had the token, so the question goes to the terminal itself.
fn agrees() -> bool {
    let Some(terminal) = io::stderr().is_terminal().then(|| File::open("/dev/tty").ok()).flatten()
    else {
        return false;
    };
    // The rest of a paste may have come late, and is no answer.
    let _ = tcflush(&terminal, QueueSelector::IFlush);
    let _ = write!(io::stderr(), "Do you agree? [y/N] ");
    let answer = BufReader::new(terminal).lines().next().and_then(Result::ok).unwrap_or_default();
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

#[test]
fn a_default_route_is_seen_however_it_is_cut() {
    let wide = |routes: &[&str]| {
        let mut settings = ClientSettings::default();
        settings.addresses.push("198.18.0.2".parse().unwrap());
        settings.routes = routes.iter().map(|route| route.parse().unwrap()).collect();
        list(&wide_routes(&settings))
    };
    assert_eq!(wide(&["10.0.0.0/8", "fd00::/8", "192.0.2.0/24", "2001:db8::/32"]), "");
    assert_eq!(wide(&["198.18.0.0/24", "10.0.0.0/8", "0.0.0.0/0", "::/0"]), "0.0.0.0/0, ::/0");
    assert_eq!(wide(&["0.0.0.0/1", "128.0.0.0/1", "2000::/3"]), "0.0.0.0/1, 128.0.0.0/1, 2000::/3");
    assert_eq!(wide(&["1.0.0.0/9", "8.0.0.0/9"]), "1.0.0.0/9, 8.0.0.0/9");
}
