//! Hosts and ports, as the command line, files and the proxy's clients spell them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

use tokio::net::lookup_host;

use crate::config::Escaped;

/// A name or an IP address, and a port. Which side of the tunnel it is on depends on its use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// Without brackets.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// A place on this machine: also a port alone, on loopback, or `:PORT`, on every address.
    pub fn local(text: &str) -> Result<HostPort, String> {
        let at = |ip: Ipv4Addr, text| Ok(SocketAddr::from((ip, port(text)?)).into());
        match text.strip_prefix(':') {
            Some(rest) if !rest.contains(':') => at(Ipv4Addr::UNSPECIFIED, rest),
            _ if text.bytes().all(|byte| byte.is_ascii_digit()) => at(Ipv4Addr::LOCALHOST, text),
            _ => HostPort::with_any_port(text),
        }
    }

    fn with_any_port(text: &str) -> Result<HostPort, String> {
        const FORMS: &str = "write it like wiki.internal:80, 10.0.0.1:80 or [fd00::1]:80";
        let (host, number) = text
            .rsplit_once(':')
            .filter(|_| !text.ends_with(']'))
            .ok_or_else(|| format!("the port is missing; {FORMS}"))?;
        // ssh's `%h:%p` has no brackets.
        let host = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let is_name = (1..=254).contains(&host.len()) && host.bytes().all(is_name_byte);
        if !is_name && host.parse::<Ipv6Addr>().is_err() {
            return Err(format!("the host is neither a name nor an IP address; {FORMS}"));
        }
        Ok(HostPort { host: host.to_owned(), port: port(number)? })
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// For the host's own sockets, which look a name up with the host's resolver.
    pub fn on_host(&self) -> (&str, u16) {
        (&self.host, self.port)
    }

    /// Where only one address can be used. `localhost` should mean 127.0.0.1, so IPv4 comes first.
    pub async fn resolve_on_host(&self) -> io::Result<SocketAddr> {
        let found = lookup_host(self.on_host()).await?;
        Ok(found.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?)
    }

    /// Refuses port 0, which only a listener can ask for, and a mistyped address.
    pub fn into_target(self) -> Result<HostPort, String> {
        let is_numeric = self.host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if is_numeric && self.ip().is_none() {
            return Err("an IPv4 address is four numbers up to 255, like 10.0.0.1".to_owned());
        }
        if self.port == 0 { Err("nothing listens on port 0".to_owned()) } else { Ok(self) }
    }
}

pub fn port(text: &str) -> Result<u16, String> {
    let number = text.parse().ok().filter(|_| !text.starts_with('+'));
    number.ok_or_else(|| "a port is a number up to 65535".to_owned())
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<HostPort, String> {
        HostPort::with_any_port(text)?.into_target()
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> HostPort {
        HostPort { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A SOCKS5 client may put any bytes in a name.
        let (host, port) = (Escaped(&self.host), self.port);
        if self.host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

#[test]
fn every_form_is_read_and_the_rest_refused() {
    for (text, meant) in [
        ("1080", "127.0.0.1:1080"),
        (":1080", "0.0.0.0:1080"),
        ("localhost:0", "localhost:0"),
        ("[::1]:22", "[::1]:22"),
        ("::1:22", "[::1]:22"),
    ] {
        assert_eq!(HostPort::local(text).unwrap().to_string(), meant);
    }
    for text in
        ["", "80", ":80", "host", "host:", "host:0", "host:65536", "[::1]", "a b:1", "u@h:1"]
    {
        assert!(text.parse::<HostPort>().is_err(), "{text}");
    }
}
