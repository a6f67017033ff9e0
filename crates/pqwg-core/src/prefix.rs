//! IP prefixes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fmt, str::FromStr};

/// An IPv4 or IPv6 network, such as `10.0.0.0/24`. Its host bits are zero.
///
/// ```
/// use pqwg_core::Prefix;
///
/// let network: Prefix = "10.0.0.7/24".parse()?;
/// assert_eq!(network.to_string(), "10.0.0.0/24");
/// assert_eq!("fd00::1".parse::<Prefix>()?.length(), 128);
/// # Ok::<(), pqwg_core::PrefixError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix {
    address: IpAddr,
    length: u8,
}

impl Prefix {
    /// The first `length` bits of `address`, or `None` if it has fewer.
    pub fn new(address: IpAddr, length: u8) -> Option<Prefix> {
        let host_bits = u32::from(bits_in(address).checked_sub(length)?);
        let address = match address {
            IpAddr::V4(v4) => (v4 & Ipv4Addr::from(u32::MAX.unbounded_shl(host_bits))).into(),
            IpAddr::V6(v6) => (v6 & Ipv6Addr::from(u128::MAX.unbounded_shl(host_bits))).into(),
        };
        Some(Prefix { address, length })
    }

    /// The network's first address.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// How many leading bits the network's addresses share.
    pub fn length(&self) -> u8 {
        self.length
    }

    /// Whether `address` lies in this network.
    pub fn contains(&self, address: IpAddr) -> bool {
        Prefix::new(address, self.length) == Some(*self)
    }
}

fn bits_in(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// The prefix that holds only this address.
impl From<IpAddr> for Prefix {
    fn from(address: IpAddr) -> Prefix {
        Prefix { address, length: bits_in(address) }
    }
}

impl FromStr for Prefix {
    type Err = PrefixError;

    /// Reads `address/length`, masking host bits. A bare address is a host.
    fn from_str(text: &str) -> Result<Prefix, PrefixError> {
        let parse = |address: &str| address.parse::<IpAddr>().map_err(|_| PrefixError::Address);
        let Some((address, length)) = text.split_once('/') else {
            return parse(text).map(Prefix::from);
        };
        let address = parse(address)?;
        let length = length.parse().ok().filter(|_| !length.starts_with('+'));
        length.and_then(|length| Prefix::new(address, length)).ok_or(PrefixError::Length)
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.length)
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Why a text is not a [`Prefix`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PrefixError {
    /// The part before the slash is not an IP address.
    Address,
    /// The part after the slash is not a length that the address can have.
    Length,
}

impl fmt::Display for PrefixError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            PrefixError::Address => "not an IPv4 or IPv6 address",
            PrefixError::Length => {
                "the prefix length must be 0 to 32 for IPv4, or 0 to 128 for IPv6"
            }
        })
    }
}

impl std::error::Error for PrefixError {}
