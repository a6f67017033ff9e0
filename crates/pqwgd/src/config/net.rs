//! Addresses, ports and host names, as wg and wg-quick spell them.

use std::net::IpAddr;
use std::str::FromStr;

use derive_more::Display;
use pqwg_core::Prefix;

use super::error::{Error, quote};

/// An address of the interface with the length of its network, such as `10.0.0.1/24`.
///
/// Unlike a [`Prefix`], it keeps its host bits.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{ip}/{length}")]
pub struct Address {
    ip: IpAddr,
    length: u8,
}

impl Address {
    /// Returns `None` if `length` is more than the address has bits.
    pub fn new(ip: IpAddr, length: u8) -> Option<Self> {
        Prefix::new(ip, length).and(Some(Self { ip, length }))
    }

    /// The address itself.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// The length of the network's prefix, in bits.
    pub fn length(&self) -> u8 {
        self.length
    }

    /// The network that the address lies in.
    pub fn network(&self) -> Prefix {
        Prefix::new(self.ip, self.length).expect("the length was checked on construction")
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (ip, length) =
            text.split_once('/').map_or((text, None), |(ip, length)| (ip, Some(length)));
        let ip: IpAddr = ip.parse().map_err(|_| {
            Error::new(format!(
                "{} is not an IP address; write it like 10.0.0.1/24 or fd00::1/64",
                quote(text)
            ))
        })?;
        let width = Prefix::from(ip).length();
        let netmask = |mask: &str| ipnet::ipv4_mask_to_prefix(mask.parse().ok()?).ok();
        let length = match length {
            None => Some(width),
            Some(length) => decimal(length).or_else(|| netmask(length).filter(|_| ip.is_ipv4())),
        };
        length.and_then(|length| Self::new(ip, length)).ok_or_else(|| {
            Error::new(format!("{} has a bad prefix length; use 0 to {width}", quote(text)))
        })
    }
}

/// A port's number or, since wg takes them too, its name in `/etc/services`.
pub(super) fn parse_port(text: &str) -> Result<u16, Error> {
    decimal(text).or_else(|| udp_service(text)).ok_or_else(|| {
        Error::new(format!("{} is not a port; use a number from 0 to 65535", quote(text)))
    })
}

fn udp_service(name: &str) -> Option<u16> {
    let services = std::fs::read_to_string("/etc/services").ok()?;
    services.lines().find_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let (official, port) = (words.next()?, words.next()?.strip_suffix("/udp")?);
        (official == name || words.any(|alias| alias == name)).then(|| decimal(port))?
    })
}

/// A number of digits alone: `str::parse` would also take a sign.
pub(super) fn decimal<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|b| b.is_ascii_digit()).then(|| text.parse().ok())?
}

/// Digits and dots alone are a mistyped address, not a name.
pub(super) fn is_host_name(host: &str) -> bool {
    host.len() <= 254
        && host.chars().all(is_name_char)
        && !host.chars().all(|c| c.is_ascii_digit() || c == '.')
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '-' | '_' | '.')
}
