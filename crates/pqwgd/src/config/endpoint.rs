//! Endpoints, as wg spells them, and with our lists and `tcp://`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use derive_more::From;
use pqwg_core::Protocol;

use super::error::{Error, quote};
use super::net::{is_host_name, is_name_char, parse_port};
use super::{limits, values};

const FORMS: &str = "write it like vpn.example.com:51820, 192.0.2.1:51820 or [2001:db8::1]:51820";

/// Where a peer listens.
///
/// ```
/// use pqwgd::config::Endpoint;
///
/// let endpoint: Endpoint = "vpn.example.com:51820, tcp://vpn.example.com:443".parse()?;
/// assert!(matches!(endpoint, Endpoint::List(items) if matches!(items[1], Endpoint::Tcp(_))));
/// # Ok::<(), pqwgd::config::Error>(())
/// ```
#[derive(Clone, Debug, From, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Endpoint {
    /// An address that needs no lookup.
    #[from]
    Address(SocketAddr),
    /// A host to look up: a DNS name, or an IPv6 address scoped by name such as `fe80::1%eth0`.
    Name {
        /// The host, without brackets.
        host: String,
        /// The port.
        port: u16,
    },
    /// An address or a name that is reached over TCP instead of UDP.
    Tcp(Box<Endpoint>),
    /// Up to eight of the other kinds, in order of preference.
    List(Vec<Endpoint>),
}

impl Endpoint {
    /// The port. That of a list is its first item's.
    pub fn port(&self) -> u16 {
        match self {
            Self::Address(address) => address.port(),
            Self::Name { port, .. } => *port,
            Self::Tcp(place) => place.port(),
            Self::List(items) => items.first().map_or(0, Self::port),
        }
    }

    /// In order, each as an address or a name.
    pub(crate) fn items(&self) -> impl Iterator<Item = (Protocol, &Endpoint)> {
        let items = if let Self::List(items) = self { items } else { std::slice::from_ref(self) };
        items.iter().map(|item| match item {
            Self::Tcp(place) => (Protocol::Tcp, &**place),
            place => (Protocol::Udp, place),
        })
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &Endpoint> {
        self.items().map(|(_, place)| place).filter(|place| matches!(place, Self::Name { .. }))
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.items()
            .filter_map(|item| if let Self::Address(at) = item.1 { Some(*at) } else { None })
    }

    /// The first item over `protocol`.
    pub(crate) fn first(&self, protocol: Protocol) -> Option<&Endpoint> {
        self.items().find(|item| item.0 == protocol).map(|(_, place)| place)
    }

    pub(crate) fn has_tcp(&self) -> bool {
        self.first(Protocol::Tcp).is_some()
    }

    /// Refuses a typed value that no file could hold.
    pub(super) fn check(&self) -> Result<(), Error> {
        if !(1..=limits::ENDPOINTS).contains(&self.items().count()) {
            let limit = limits::ENDPOINTS;
            return Err(Error::new(format!("it takes 1 to {limit} endpoints; {FORMS}")));
        }
        self.items().try_for_each(|(_, place)| match place {
            Self::Address(_) => Ok(()),
            Self::Name { host, port } => Self::from_parts(host, *port).map(drop),
            Self::Tcp(_) | Self::List(_) => Err(Error::new("an item is not an address or a name")),
        })
    }

    /// Reads a list. An item needs no port where `default_port` has one for its protocol, and a
    /// bare IPv6 address is then a host.
    pub(crate) fn parse(
        text: &str,
        default_port: impl Fn(Protocol) -> Option<u16>,
    ) -> Result<Self, Error> {
        let mut items = values::items(text, |item| {
            let (protocol, place) = split_scheme(item)?;
            let host = unbracketed(place);
            let place = match default_port(protocol) {
                Some(port) if is_ipv6(host) || !host.contains(':') => Self::from_parts(host, port),
                _ => Self::with_port(place),
            };
            Ok(if protocol == Protocol::Tcp { Self::Tcp(Box::new(place?)) } else { place? })
        })?;
        let endpoint = if items.len() == 1 { items.remove(0) } else { Self::List(items) };
        endpoint.check().map(|()| endpoint)
    }

    fn with_port(text: &str) -> Result<Self, Error> {
        // Like wg, take the last colon as the port's even where an IPv6 address has no brackets.
        let (host, port) = text
            .rsplit_once(':')
            .filter(|(host, port)| !port.is_empty() && !port.ends_with(']') && !host.ends_with(':'))
            .ok_or_else(|| Error::new(format!("{} has no port; {FORMS}", quote(text))))?;
        Self::from_parts(unbracketed(host), parse_port(port)?)
    }

    fn from_parts(host: &str, port: u16) -> Result<Self, Error> {
        if let Ok(ip) = host.parse::<IpAddr>() {
            Ok(Self::Address(SocketAddr::new(ip, port)))
        } else if let Ok(scoped_by_number) = format!("[{host}]:{port}").parse() {
            Ok(Self::Address(scoped_by_number))
        } else if is_ipv6(host) || is_host_name(host) {
            Ok(Self::Name { host: host.to_owned(), port })
        } else {
            let host = quote(host);
            Err(Error::new(format!("{host} is neither an IP address nor a host name; {FORMS}")))
        }
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text, |_| None)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Name { host, port } => write!(f, "{host}:{port}"),
            Self::Tcp(place) => write!(f, "tcp://{place}"),
            Self::List(items) => {
                f.write_str(&items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

fn split_scheme(item: &str) -> Result<(Protocol, &str), Error> {
    let Some((scheme, place)) = item.split_once("://") else { return Ok((Protocol::Udp, item)) };
    let known = Protocol::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(scheme));
    let unknown = || Error::new(format!("{} is no transport; use tcp://, or none", quote(scheme)));
    Ok((*known.ok_or_else(unknown)?, place.strip_suffix('/').unwrap_or(place)))
}

fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

fn is_ipv6(host: &str) -> bool {
    let (ip, scope) = host.split_once('%').unwrap_or((host, "none"));
    ip.parse::<Ipv6Addr>().is_ok() && !scope.is_empty() && scope.chars().all(is_name_char)
}
