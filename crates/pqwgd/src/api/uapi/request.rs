//! Parses requests. It does no I/O, holds one line at a time, and bounds what a request may list.

use std::net::{SocketAddr, SocketAddrV6};
use std::str::FromStr;
use std::time::Duration;

use pqwg_core::{Fingerprint, PresharedKey, PrivateKey, Suite};
use zeroize::Zeroizing;

use crate::control::wg::{PeerSet, PrefixEdit, Set};

/// About three times the longest line that `wg` sends.
const MAX_LINE: usize = 256;
/// Peers and prefixes together, in one request.
const MAX_ITEMS: usize = 4_000_000;

/// One whole request.
#[derive(Debug)]
pub enum Request {
    /// `get=1`: WireGuard's configuration dump.
    Get,
    /// `set=1`: a change of configuration.
    Set(Set),
    /// `status=1`: our status, as JSON.
    Status,
    /// `reload=1`: read the configuration file again.
    Reload,
    /// `reload=2`: the same, and list the warnings and changes.
    ReloadAndReport,
}

/// A request that was refused. It never quotes the input, which may hold a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invalid {
    /// The line at fault, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub cause: &'static str,
    /// Whether it began with `set=1`, whose failures have an `errno` of the other sign.
    pub is_set: bool,
}

/// Turns a stream of bytes, cut anywhere, into requests.
pub struct Parser {
    line: Zeroizing<Vec<u8>>,
    lines: usize,
    items: usize,
    /// A bad request is still read to its end: `wg` writes all of it before it listens.
    so_far: Option<Result<Request, Invalid>>,
}

type Parsed<T> = Result<T, &'static str>;

impl Default for Parser {
    fn default() -> Parser {
        // The buffer never grows, so no copy of a key is left behind.
        let line = Zeroizing::new(Vec::with_capacity(MAX_LINE + 1));
        Parser { line, lines: 0, items: 0, so_far: None }
    }
}

impl Parser {
    /// Consumes `input` up to the end of the next request, or all of it if none ends there.
    pub fn feed(&mut self, input: &mut &[u8]) -> Option<Result<Request, Invalid>> {
        while let Some((&byte, rest)) = input.split_first() {
            *input = rest;
            if byte != b'\n' {
                if self.line.len() <= MAX_LINE {
                    self.line.push(byte);
                }
            } else if !self.line.is_empty() {
                self.end_line();
            } else if let Some(request) = self.take() {
                return Some(request);
            }
        }
        None
    }

    /// Ends the stream. Scripts often leave out a query's blank line, but a `set=1` without
    /// one may have been cut short, and half of a configuration must not be applied.
    pub fn finish(mut self) -> Option<Result<Request, Invalid>> {
        if !self.line.is_empty() {
            self.end_line();
        }
        let line = self.lines;
        self.take().map(|request| match request {
            Ok(Request::Set(_)) => Err(Invalid { line, cause: "no blank line", is_set: true }),
            other => other,
        })
    }

    fn take(&mut self) -> Option<Result<Request, Invalid>> {
        (self.lines, self.items) = (0, 0);
        self.so_far.take()
    }

    fn end_line(&mut self) {
        self.lines += 1;
        let is_set = matches!(self.so_far, Some(Ok(Request::Set(_))));
        if let Err(cause) = self.parse_line() {
            self.so_far = Some(Err(Invalid { line: self.lines, cause, is_set }));
        }
        self.line.clear();
    }

    fn parse_line(&mut self) -> Parsed<()> {
        let set = match &mut self.so_far {
            None => {
                self.so_far = Some(Ok(operation(&self.line)?));
                return Ok(());
            }
            Some(Err(_)) => return Ok(()),
            Some(Ok(Request::Set(set))) => set,
            Some(Ok(_)) => return Err("this operation takes no keys"),
        };
        if self.line.len() > MAX_LINE {
            return Err("the line is too long");
        }
        let text = str::from_utf8(&self.line).map_err(|_| "the line is not UTF-8")?;
        let (key, value) = text.split_once('=').ok_or("the line has no `=`")?;
        self.items += usize::from(matches!(key, "public_key" | "allowed_ip"));
        if self.items > MAX_ITEMS {
            return Err("too many peers and prefixes");
        }
        set.read(key, value)
    }
}

fn operation(line: &[u8]) -> Parsed<Request> {
    match line {
        b"get=1" => Ok(Request::Get),
        b"set=1" => Ok(Request::Set(Set::default())),
        b"status=1" => Ok(Request::Status),
        b"reload=1" => Ok(Request::Reload),
        b"reload=2" => Ok(Request::ReloadAndReport),
        _ => Err("unknown operation"),
    }
}

impl Set {
    fn read(&mut self, key: &str, value: &str) -> Parsed<()> {
        if key == "public_key" {
            self.peers.push((
                hex_key(value, |&bytes| Fingerprint::from_bytes(bytes))?,
                PeerSet::default(),
            ));
            return Ok(());
        }
        if let Some((_, peer)) = self.peers.last_mut() {
            return peer.read(key, value);
        }
        match key {
            "private_key" => {
                let classical = |bytes: &_| PrivateKey::from_ref(Suite::WireGuard, bytes);
                self.private_key = Some(secret(value, classical)?);
            }
            "listen_port" => self.listen_port = Some(number(value)?),
            "fwmark" => self.fwmark = Some(Some(number(value)?).filter(|&mark| mark != 0)),
            "replace_peers" => self.replace_peers = flag(value)?,
            _ => return Err("unknown key for an interface"),
        }
        Ok(())
    }
}

impl PeerSet {
    fn read(&mut self, key: &str, value: &str) -> Parsed<()> {
        match key {
            "remove" => self.remove = flag(value)?,
            "update_only" => self.update_only = flag(value)?,
            "preshared_key" => self.preshared_key = Some(secret(value, PresharedKey::from_ref)?),
            "endpoint" => {
                let (address, scope) = endpoint(value).ok_or("bad endpoint")?;
                self.endpoint = Some(address);
                self.scope = scope;
            }
            "persistent_keepalive_interval" => {
                let seconds: u16 = number(value)?;
                let interval = (seconds != 0).then(|| Duration::from_secs(seconds.into()));
                self.persistent_keepalive = Some(interval);
            }
            "replace_allowed_ips" => {
                self.replace_allowed_ips = flag(value)?;
                self.allowed_ips.clear();
            }
            "allowed_ip" => {
                let edit = match value.strip_prefix('-') {
                    Some(prefix) => prefix.parse().map(PrefixEdit::Remove),
                    None => value.parse().map(PrefixEdit::Add),
                };
                self.allowed_ips.push(edit.map_err(|_| "bad prefix")?);
            }
            "protocol_version" if value == "1" => {}
            "protocol_version" => return Err("unknown protocol version"),
            _ => return Err("unknown key for a peer"),
        }
        Ok(())
    }
}

fn flag(value: &str) -> Parsed<bool> {
    (value == "true").then_some(true).ok_or("the only value allowed is `true`")
}

fn number<T: FromStr>(value: &str) -> Parsed<T> {
    value.parse().map_err(|_| "not a number in range")
}

/// An address, and its IPv6 scope if that is an interface's name.
fn endpoint(value: &str) -> Option<(SocketAddr, Option<Box<str>>)> {
    if let Ok(address) = value.parse() {
        return Some((address, None));
    }
    let (host, port) = value.strip_prefix('[')?.rsplit_once("]:")?;
    let (ip, interface) = host.split_once('%')?;
    let address = SocketAddrV6::new(ip.parse().ok()?, port.parse().ok()?, 0, 0);
    Some((address.into(), Some(interface.into())))
}

/// A key of all zeros means "none".
fn secret<T>(value: &str, make: impl FnOnce(&[u8; 32]) -> T) -> Parsed<Option<T>> {
    hex_key(value, |bytes| {
        (bytes.iter().fold(0, |bits, byte| bits | byte) != 0).then(|| make(bytes))
    })
}

fn hex_key<T>(value: &str, make: impl FnOnce(&[u8; 32]) -> T) -> Parsed<T> {
    let mut bytes = Zeroizing::new([0; 32]);
    match base16ct::mixed::decode(value, &mut *bytes) {
        Ok(decoded) if decoded.len() == 32 => Ok(make(&bytes)),
        _ => Err("a key is 64 hexadecimal digits"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse_set(lines: &str) -> Result<Set, Invalid> {
        let text = format!("set=1\n{lines}\n\n");
        match Parser::default().feed(&mut text.as_bytes()).expect("the request is whole")? {
            Request::Set(set) => Ok(set),
            other => panic!("{other:?}"),
        }
    }

    fn peer_line(lines: &str) -> Result<PeerSet, Invalid> {
        Ok(parse_set(&format!("public_key={}\n{lines}", "ab".repeat(32)))?.peers.remove(0).1)
    }

    #[test]
    fn zeros_clear() {
        let zero = "00".repeat(32);
        let set = parse_set(&format!("private_key={zero}\nlisten_port=0\nfwmark=0")).unwrap();
        assert!(set.is_whole_file() && matches!(set.private_key, Some(None)));
        assert_eq!(set.fwmark, Some(None));
        let peer = peer_line(&format!("preshared_key={zero}\npersistent_keepalive_interval=0"));
        let peer = peer.unwrap();
        assert!(matches!(
            (peer.preshared_key, peer.persistent_keepalive),
            (Some(None), Some(None))
        ));
    }

    #[test]
    fn scopes_come_by_name_or_number() {
        let named = peer_line("endpoint=[fe80::1%eth0]:5").unwrap();
        assert_eq!(
            (named.endpoint, named.scope),
            ("[fe80::1]:5".parse().ok(), Some("eth0".into()))
        );
        let numbered = peer_line("endpoint=[fe80::1%3]:5").unwrap();
        assert_eq!((numbered.endpoint, numbered.scope), ("[fe80::1%3]:5".parse().ok(), None));
    }

    #[test]
    fn bad_lines_are_refused_by_number() {
        let long = format!("fwmark={}1", "0".repeat(MAX_LINE));
        for line in ["listen_port=70000", "private_key=abcd", "remove=true", "fwmark", &long] {
            let invalid = parse_set(line).unwrap_err();
            assert_eq!((invalid.line, invalid.is_set), (2, true), "{line}");
        }
        for line in ["listen_port=1", "remove=no", "allowed_ip=10.0.0.0/33", "protocol_version=2"] {
            assert_eq!(peer_line(line).unwrap_err().line, 3, "{line}");
        }
    }

    #[test]
    fn a_bad_request_does_not_spoil_the_next() {
        let (mut parser, mut input) = (Parser::default(), &b"get=1\nx=y\nz\n\nget=1\n\n"[..]);
        assert!(matches!(parser.feed(&mut input), Some(Err(Invalid { is_set: false, .. }))));
        assert!(matches!(parser.feed(&mut input), Some(Ok(Request::Get))));
        assert!(parser.finish().is_none());
    }

    #[test]
    fn a_set_that_is_cut_short_is_refused() {
        let mut parser = Parser::default();
        assert!(parser.feed(&mut &b"set=1\nreplace_peers=true\n"[..]).is_none());
        assert!(matches!(parser.finish(), Some(Err(Invalid { is_set: true, .. }))));
    }

    #[test]
    fn a_request_cannot_list_without_end() {
        let mut parser = Parser::default();
        parser.feed(&mut &b"set=1\n"[..]);
        parser.items = MAX_ITEMS;
        let text = format!("public_key={}\n\n", "ab".repeat(32));
        let invalid = parser.feed(&mut text.as_bytes()).unwrap().unwrap_err();
        assert_eq!(invalid.cause, "too many peers and prefixes");
    }

    fn outcomes(input: &[u8], chunk: usize) -> Vec<String> {
        let (mut parser, mut found) = (Parser::default(), Vec::new());
        for mut piece in input.chunks(chunk) {
            while let Some(request) = parser.feed(&mut piece) {
                found.push(format!("{request:?}"));
            }
            assert!(piece.is_empty() && parser.line.capacity() == MAX_LINE + 1);
        }
        found.extend(parser.finish().map(|request| format!("{request:?}")));
        found
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn how_the_input_is_cut_makes_no_difference(
            lines in prop::collection::vec(prop_oneof![
                "(|set=1|get=1|remove=true|replace_peers=true)".prop_map(String::into_bytes),
                "(public|private|preshared)_key=[0-9a-f]{63,65}".prop_map(String::into_bytes),
                "(fwmark|listen_port)=[0-9]{1,11}".prop_map(String::into_bytes),
                "allowed_ip=-?10\\.0\\.0\\.[0-9]{1,3}/[0-9]{1,2}".prop_map(String::into_bytes),
                "endpoint=\\[fe80::1%?[a-z0-9]{0,3}\\]:[0-9]{1,5}".prop_map(String::into_bytes),
                prop::collection::vec(any::<u8>(), 0..600),
            ], 0..12),
            chunk in 1..80usize,
        ) {
            let input = [b"set=1\n".to_vec(), lines.join(&b'\n')].concat();
            prop_assert_eq!(outcomes(&input, chunk), outcomes(&input, input.len()));
        }
    }
}
