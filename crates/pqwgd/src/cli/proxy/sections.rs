//! What the sections of a wireproxy file mean.

use std::collections::HashMap;
use std::time::Duration;

use super::address::{self, HostPort};
use super::credentials::Credentials;
use super::dialer::Preference;
use super::service::{Protocol, Service};
use crate::config::wireproxy::{Entry, Section};
use crate::config::{Error, Warning};

/// What a file asks for, and all that is wrong with it, so that one run names everything.
#[derive(Default)]
pub struct Meaning {
    pub services: Vec<Service>,
    pub preference: Preference,
    pub warnings: Vec<Warning>,
    pub errors: Vec<Error>,
}

impl Meaning {
    pub fn of(sections: Vec<Section>) -> Meaning {
        let mut meaning = Meaning::default();
        for mut section in sections {
            meaning.warn_of_repeats(&section);
            meaning.set_aside_unsupported(&mut section);
            match meaning.read(&mut section) {
                Ok(()) => meaning
                    .errors
                    .extend(section.entries.iter().map(|entry| unknown_key(entry, section.name))),
                Err(error) => meaning.errors.push(error),
            }
        }
        meaning
    }

    fn warn_of_repeats(&mut self, section: &Section) {
        let mut counts = HashMap::<_, usize>::new();
        for Entry { key, place, .. } in &section.entries {
            if *counts.entry(key.to_lowercase()).and_modify(|it| *it += 1).or_insert(1) == 2 {
                let repeat =
                    format_args!("{key} is repeated, and only the first in a section counts");
                self.warnings.push(place.warning(repeat));
            }
        }
    }

    fn set_aside_unsupported(&mut self, section: &mut Section) {
        const NO_TLS: &str = "the HTTP proxy does not speak TLS to its clients";
        for (key, why) in [
            ("TunnelDomains", "nothing goes around the tunnel"),
            ("CertFile", NO_TLS),
            ("KeyFile", NO_TLS),
        ] {
            if let Some(entry) = take(section, key) {
                let refusal = format_args!("{key} is not supported: {why}; remove it");
                self.errors.push(entry.place.error(refusal));
            }
        }
        for (key, why) in [
            ("LogDomains", "`--log-level debug` logs each connection"),
            ("CacheTTL", "names are looked up for each connection"),
        ] {
            if let Some(entry) = take(section, key) {
                self.warnings.push(entry.place.warning(format_args!("{key} is ignored: {why}")));
            }
        }
    }

    /// Takes the entries that it knows out of `section`.
    fn read(&mut self, section: &mut Section) -> Result<(), Error> {
        let bind_address = |section: &mut _| required(section, "BindAddress", HostPort::local);
        let target = |section: &mut _| required(section, "Target", str::parse::<HostPort>);
        let service = match section.name {
            "Socks5" => {
                let local = bind_address(section)?;
                Service::Socks5 { local, credentials: self.credentials(section)? }
            }
            "http" => {
                let local = bind_address(section)?;
                Service::Http { local, credentials: self.credentials(section)? }
            }
            "TCPClientTunnel" => {
                let (local, remote) = (bind_address(section)?, target(section)?);
                Service::Forward { local, remote, protocol: Protocol::Tcp }
            }
            "UDPProxyTunnel" => {
                let (local, remote) = (bind_address(section)?, target(section)?);
                let idle = optional(section, "InactivityTimeout", idle)?.unwrap_or(Duration::MAX);
                Service::Forward { local, remote, protocol: Protocol::Udp { idle } }
            }
            "TCPServerTunnel" => {
                let port = required(section, "ListenPort", address::port)?;
                Service::Expose { port, local: target(section)?, protocol: Protocol::Tcp }
            }
            "STDIOTunnel" => Service::Stdio { remote: target(section)? },
            "Resolve" => {
                let strategy = optional(section, "ResolveStrategy", preference)?;
                self.preference = strategy.unwrap_or_default();
                return Ok(());
            }
            name => {
                let refusal = format_args!("[{name}] is not supported; use [Socks5] or [http]");
                return Err(section.place.error(refusal));
            }
        };
        self.services.push(service);
        Ok(())
    }

    fn credentials(&mut self, section: &mut Section) -> Result<Option<Credentials>, Error> {
        let (user, password) = (take(section, "Username"), take(section, "Password"));
        if let Some(password) = password.as_ref().filter(|entry| entry.is_cut_short) {
            let hint = "a `#` or `;` ends the password; to keep it, put the password in quotes of a kind that it does not hold";
            self.warnings.push(password.place.warning(hint));
        }
        let has_either = user.is_some() || password.is_some();
        let [user, password] = [&user, &password]
            .map(|entry| entry.as_ref().map_or(&[][..], |it| it.value.as_bytes()));
        if !user.is_empty() && password.is_empty() {
            let risk = "Username has no Password, so the name alone lets a client in";
            self.warnings.push(section.place.warning(risk));
        }
        match (user, password) {
            ([], []) => {
                let risk = "Username and Password are empty, so every client is let in";
                self.warnings.extend(has_either.then(|| section.place.warning(risk)));
                Ok(None)
            }
            ([], _) => Err(section.place.error("Password needs a Username")),
            _ => Credentials::new(user, password).map(Some).ok_or_else(|| {
                section.place.error("Username and Password have at most 255 bytes each")
            }),
        }
    }
}

fn unknown_key(Entry { key, value, place, .. }: &Entry, section: &str) -> Error {
    // What ends in `=` may be a password in base64.
    let key = if value.trim_matches('=').is_empty() { "such key" } else { &format!("key {key}") };
    place.error(format_args!("[{section}] has no {key}; it takes {}", keys_of(section)))
}

fn keys_of(section: &str) -> &'static str {
    match section {
        "Socks5" | "http" => "BindAddress, Username and Password",
        "TCPClientTunnel" => "BindAddress and Target",
        "UDPProxyTunnel" => "BindAddress, Target and InactivityTimeout",
        "TCPServerTunnel" => "ListenPort and Target",
        "Resolve" => "ResolveStrategy",
        _ => "Target",
    }
}

/// As in wireproxy, the first of several lines counts.
fn take(section: &mut Section, key: &str) -> Option<Entry> {
    let found = section.entries.extract_if(.., |entry| entry.key.eq_ignore_ascii_case(key));
    found.collect::<Vec<_>>().into_iter().next()
}

type Parse<T> = fn(&str) -> Result<T, String>;

fn optional<T>(section: &mut Section, key: &str, parse: Parse<T>) -> Result<Option<T>, Error> {
    let Some(entry) = take(section, key) else { return Ok(None) };
    parse(&entry.value).map(Some).map_err(|why| entry.place.error(format_args!("{key}: {why}")))
}

fn required<T>(section: &mut Section, key: &str, parse: Parse<T>) -> Result<T, Error> {
    let value = optional(section, key, parse)?;
    value.ok_or_else(|| section.place.error(format_args!("[{}] needs {key}", section.name)))
}

fn idle(text: &str) -> Result<Duration, String> {
    match text.parse() {
        Ok(0) => Ok(Duration::MAX),
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => Err("use a number of seconds, or 0 for none".to_owned()),
    }
}

fn preference(text: &str) -> Result<Preference, String> {
    match text.to_ascii_lowercase().as_str() {
        "ipv4" => Ok(Preference::Ipv4),
        // A tunnel with no IPv6 address asks for none.
        "ipv6" | "auto" | "" => Ok(Preference::Ipv6),
        _ => Err("use ipv4, ipv6 or auto".to_owned()),
    }
}
