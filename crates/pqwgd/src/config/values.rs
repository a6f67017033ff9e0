//! The values of settings other than keys.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use pqwg_core::{Prefix, Suite};

use super::error::{Error, expected, without_keys};
use super::net::{decimal, parse_port};
use super::text::{Text, is_blank};
use super::{Address, Destination, Gateway, Interface, Table, validate};

/// Commas or white space separate the items. Like wg, take `10.0.0.0 / 8` as one.
pub(super) fn items<T>(
    list: &str,
    parse: impl Fn(&str) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let mut items = Vec::new();
    for piece in list.split(',') {
        let words = piece.split(is_blank).filter(|word| !word.is_empty());
        match words.map(&parse).collect::<Result<Vec<T>, Error>>() {
            Ok(separate) => items.extend(separate),
            Err(error) => items.push(parse(&Text::without_blanks(piece)).map_err(|_| error)?),
        }
    }
    Ok(items)
}

/// Newer versions of wg take `+PREFIX`, which adds, and `-PREFIX`, which takes back an earlier one.
#[derive(Default)]
pub(super) struct PrefixList {
    added: Vec<Prefix>,
    /// How many had been added when each prefix was last taken back.
    taken_back: HashMap<Prefix, usize>,
}

impl PrefixList {
    pub fn add(&mut self, list: &str) -> Result<(), Error> {
        let parse = |item: &str| {
            let address = item.strip_prefix(['+', '-']).unwrap_or(item).parse::<Address>()?;
            Ok((item.starts_with('-'), address.network()))
        };
        for (is_removal, prefix) in items(list, parse)? {
            if is_removal {
                self.taken_back.insert(prefix, self.added.len());
            } else {
                self.added.push(prefix);
            }
        }
        Ok(())
    }

    /// One pass after the last line keeps a long list linear.
    pub fn finish(mut self) -> Vec<Prefix> {
        let mut indexes = 0..;
        self.added.retain(|prefix| indexes.next() >= self.taken_back.get(prefix).copied());
        self.added
    }
}

pub(super) fn add_dns(list: &str, interface: &mut Interface) -> Result<(), Error> {
    for item in list.split(|c| c == ',' || is_blank(c)).filter(|item| !item.is_empty()) {
        // A link-local server is on the tunnel's link, whatever its zone calls that.
        let unzoned =
            item.split_once('%').filter(|_| item.contains(':')).map_or(item, |parts| parts.0);
        if let Ok(server) = unzoned.parse::<IpAddr>() {
            interface.dns_servers.push(server);
        } else {
            validate::search_domain(item)?;
            interface.dns_search.push(item.to_owned());
        }
    }
    Ok(())
}

fn is_off(value: &str) -> bool {
    value.eq_ignore_ascii_case("off")
}

/// Decimal, or hexadecimal after `0x`.
fn number(value: &str) -> Option<u32> {
    match value.strip_prefix("0x").or_else(|| value.strip_prefix("0X")) {
        Some(hex) if !hex.starts_with('+') => u32::from_str_radix(hex, 16).ok(),
        _ => decimal(value),
    }
}

pub(super) fn listen_port(value: &str) -> Result<Option<u16>, Error> {
    Ok(Some(parse_port(value)?).filter(|&port| port != 0))
}

pub(super) fn listen_tcp(value: &str) -> Result<Option<u16>, Error> {
    let port = decimal(value).filter(|&port| port != 0);
    if port.is_none() && !is_off(value) {
        return Err(expected(value, "off, or a port from 1 to 65535, such as 443"));
    }
    Ok(port)
}

pub(super) fn fwmark(value: &str) -> Result<Option<u32>, Error> {
    let mark = if is_off(value) { Some(0) } else { number(value) };
    let mark =
        mark.ok_or_else(|| expected(value, "off, or a 32-bit number such as 51820 or 0xca6c"))?;
    Ok((mark != 0).then_some(mark))
}

pub(super) fn keepalive(value: &str) -> Result<Option<Duration>, Error> {
    let seconds = if is_off(value) { Some(0) } else { decimal::<u16>(value) };
    let seconds = seconds.ok_or_else(|| expected(value, "off, or seconds from 0 to 65535"))?;
    Ok((seconds != 0).then(|| Duration::from_secs(seconds.into())))
}

pub(super) fn mtu(value: &str) -> Result<Option<u16>, Error> {
    if value.is_empty() {
        return Ok(None);
    }
    decimal(value).map(Some).ok_or_else(|| expected(value, validate::MTU_RANGE))
}

pub(super) fn table(value: &str) -> Result<Table, Error> {
    Ok(match number(value) {
        Some(id) => Table::Id(id),
        None if is_off(value) => Table::Off,
        None if value.is_empty() || value.eq_ignore_ascii_case("auto") => Table::Auto,
        None => Table::Name(value.to_owned()),
    })
}

pub(super) fn switch(value: &str) -> Result<bool, Error> {
    match value.to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" => Ok(true),
        "off" | "false" | "no" => Ok(false),
        _ => Err(expected(value, "on or off (true or false)")),
    }
}

pub(super) fn destination(item: &str) -> Result<Destination, Error> {
    match item.parse::<Address>() {
        Ok(address) => Ok(Destination::Prefix(address.network())),
        Err(_) if item.eq_ignore_ascii_case("lan") => Ok(Destination::Lan),
        Err(error) if item.contains('/') => Err(error),
        Err(_) => Err(expected(item, "lan, an address, or a prefix such as 192.168.1.0/24")),
    }
}

pub(super) fn gateway(value: &str) -> Result<Option<Gateway>, Error> {
    match value.to_ascii_lowercase().as_str() {
        "route" => Ok(Some(Gateway::Route)),
        "nat" => Ok(Some(Gateway::Nat)),
        "off" => Ok(None),
        _ => Err(expected(value, "route, nat or off")),
    }
}

pub(super) fn suite(value: &str) -> Result<Option<Suite>, Error> {
    if is_off(value) {
        return Ok(None);
    }
    value.parse().map(Some).map_err(|_| expected(value, "off, or a suite such as l3-mlkem768"))
}

pub(super) fn metrics(value: &str) -> Result<Option<SocketAddr>, Error> {
    let on_loopback =
        || Some((Ipv4Addr::LOCALHOST, decimal(value.strip_prefix("localhost:")?)?).into());
    match value.parse().ok().or_else(on_loopback) {
        None if !is_off(value) => {
            Err(expected(value, "off, or an address and port such as 127.0.0.1:9586"))
        }
        address => Ok(address),
    }
}

pub(super) fn text(value: &str) -> Result<Option<String>, Error> {
    Ok((!value.is_empty()).then(|| value.to_owned()))
}

/// A path keeps its spaces, and may stand in quotes.
pub(super) fn path(value: &str) -> Result<&str, Error> {
    let path = value.strip_prefix('"').and_then(|path| path.strip_suffix('"')).unwrap_or(value);
    if path.is_empty() {
        Err(Error::new("the path is missing"))
    } else if without_keys(path) != path {
        Err(Error::new("this is a key, not a path; remove `File` from the setting's name"))
    } else {
        Ok(path)
    }
}
