//! The syntax of wireproxy's files: a tunnel's file, or `WGConfig = PATH`, and sections for what it
//! serves.
//!
//! A file that has any of wireproxy's additions is read by its rules: `;` starts a comment too,
//! values may be quoted or be `$VARIABLE`, and a peer without `AllowedIPs` has every address.

use std::env;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use pqwg_core::Prefix;

use super::error::quote;
use super::parser::{Parser, Purpose, others_can_read};
use super::syntax::Lines;
use super::text::{Text, is_blank, read_file};
use super::{Config, Error, Warning, limits};
use crate::sys::file::folder_of;

const MAX_SECTIONS: usize = 1024;
const MAX_ENTRIES: usize = 256;
const SECTIONS: [&str; 8] = [
    "Socks5",
    "http",
    "TCPClientTunnel",
    "TCPServerTunnel",
    "UDPProxyTunnel",
    "STDIOTunnel",
    "SNI",
    "Resolve",
];
const TUNNEL_SECTIONS: [&str; 2] = ["Interface", "Peer"];
/// wireproxy's own keys outside its own sections.
const WG_CONFIG: &str = "WGConfig";
const HEALTH_CHECKS: [&str; 2] = ["CheckAlive", "CheckAliveInterval"];
const CREDENTIALS: [&str; 2] = ["Username", "Password"];
const PREFIX_LISTS: [&str; 2] = ["AllowedIPs", "DisallowedIPs"];
/// The shell reads these, so a `$` or a `;` in them is not wireproxy's.
const HOOKS: [&str; 4] = ["PreUp", "PostUp", "PreDown", "PostDown"];

pub(crate) struct ProxyFile {
    pub tunnel: Source,
    pub sections: Vec<Section>,
    pub warnings: Vec<Warning>,
}

pub(crate) enum Source {
    /// An ordinary file, which the tunnel can reload and store new keys in.
    File(PathBuf),
    Values(Box<Config>),
}

pub(crate) struct Section {
    /// As [`SECTIONS`] spells it.
    pub name: &'static str,
    pub place: Place,
    pub entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub key: String,
    pub value: Text,
    pub place: Place,
    /// A `#` or `;` with no space before it ended the value, which its writer may not have meant.
    pub is_cut_short: bool,
    is_from_environment: bool,
}

#[derive(Clone)]
pub(crate) struct Place(PathBuf, usize);

impl Place {
    pub fn error(&self, message: impl Display) -> Error {
        Error::new(message.to_string()).at(Some(&self.0), self.1)
    }

    pub fn warning(&self, message: impl Display) -> Warning {
        Warning(self.error(message))
    }
}

impl ProxyFile {
    pub fn load(path: &Path) -> Result<ProxyFile, Error> {
        let text = read_file(path, limits::FILE).map_err(|error| error.in_file(path))?;
        if !text.lines().map(Line::new).any(|line| line.is_wireproxys()) {
            // A pipe can't be read twice.
            let tunnel = if path.is_file() {
                Source::File(path.to_owned())
            } else {
                Source::Values(parse(text, path)?)
            };
            return Ok(ProxyFile { tunnel, sections: Vec::new(), warnings: Vec::new() });
        }
        let Split { tunnel, has_allowed_ips, wg_config, sections, mut warnings } =
            Split::new(&text, path)?;
        if has_password(&sections) {
            warnings.extend(warn_if_readable(path));
        }
        let Some(wg_config) = wg_config else {
            let mut config = parse(tunnel, path)?;
            allow_all_by_default(&mut config, &has_allowed_ips);
            return Ok(ProxyFile { tunnel: Source::Values(config), sections, warnings });
        };
        // The parser never sees these lines, and one may be a password that lost its way.
        if let Some(mistake) = Lines::new(&tunnel).find_map(Result::err) {
            return Err(mistake.in_file(path));
        }
        if !tunnel.trim().is_empty() {
            let unused = "WGConfig gives the tunnel, so [Interface] and [Peer] here are not used";
            warnings.push(wg_config.place.warning(unused));
        }
        // wireproxy starts at the working directory.
        let given = Path::new(&*wg_config.value);
        let other = if given.exists() { given.to_owned() } else { folder_of(path).join(given) };
        let text = read_file(&other, limits::FILE)
            .map_err(|error| wg_config.place.error(error.about(WG_CONFIG)))?;
        let inner = Split::new(&text, &other)?;
        warnings.extend(inner.wg_config.map(|Entry { place, .. }| {
            place.warning("WGConfig is ignored in a file that WGConfig names")
        }));
        warnings.extend(inner.warnings);
        warnings.extend(inner.sections.first().map(|Section { name, place, .. }| {
            place.warning(format_args!("[{name}] is ignored in a file that WGConfig names"))
        }));
        let mut config = parse(inner.tunnel, &other)?;
        allow_all_by_default(&mut config, &inner.has_allowed_ips);
        let is_ordinary = !inner.has_allowed_ips.contains(&false)
            && other.is_file()
            && Parser::new(Purpose::Run).parse(text, Some(&other), folder_of(&other)).is_ok();
        let tunnel = if is_ordinary { Source::File(other) } else { Source::Values(config) };
        Ok(ProxyFile { tunnel, sections, warnings })
    }
}

fn parse(text: Text, path: &Path) -> Result<Box<Config>, Error> {
    Ok(Box::new(Parser::new(Purpose::Run).parse(text, Some(path), folder_of(path))?.config))
}

/// Included peers come last, and are left as they are.
fn allow_all_by_default(config: &mut Config, has_allowed_ips: &[bool]) {
    for (peer, _) in config.peers.iter_mut().zip(has_allowed_ips).filter(|(_, has)| !**has) {
        peer.allowed_ips.extend(["0.0.0.0/0", "::/0"].iter().flat_map(|all| all.parse::<Prefix>()));
    }
}

fn has_password(sections: &[Section]) -> bool {
    let mut entries = sections.iter().flat_map(|section| &section.entries);
    entries.any(|entry| entry.key.eq_ignore_ascii_case("Password") && !entry.is_from_environment)
}

fn warn_if_readable(path: &Path) -> Option<Warning> {
    let message = "the file holds a password and other users can read it; run `chmod 600` on it";
    others_can_read(path).then(|| Warning(Error::new(message).in_file(path)))
}

/// A file, taken apart.
#[derive(Default)]
struct Split {
    /// What our own parser reads, with every line where it was.
    tunnel: Text,
    /// For each peer. `DisallowedIPs` counts too, so that what it cuts out stays out.
    has_allowed_ips: Vec<bool>,
    wg_config: Option<Entry>,
    sections: Vec<Section>,
    warnings: Vec<Warning>,
}

impl Split {
    fn new(text: &str, path: &Path) -> Result<Split, Error> {
        let mut split = Split::default();
        let (mut has_header, mut is_in_section) = (false, false);
        for (index, raw) in text.lines().enumerate() {
            let place = || Place(path.to_owned(), index + 1);
            match Line::new(raw) {
                Line::Blank => {}
                Line::Header(_, after) if !is_comment(after) => {
                    return Err(place().error("a section's name must be alone on its line"));
                }
                Line::Header(name, _) => {
                    let own = one_of(&SECTIONS, name);
                    (has_header, is_in_section) = (true, own.is_some());
                    if let Some(name) = own {
                        split.sections.push(Section { name, place: place(), entries: Vec::new() });
                    } else if one_of(&TUNNEL_SECTIONS, name).is_some() {
                        if name.eq_ignore_ascii_case("Peer") {
                            split.has_allowed_ips.push(false);
                        }
                        ["[", name, "]"].iter().for_each(|part| split.tunnel.push(part));
                    } else {
                        return Err(place().error(format_args!(
                            "{} is not a section; use Interface, Peer, {}",
                            quote(name),
                            SECTIONS.join(", ")
                        )));
                    }
                }
                Line::Entry(key, _) if is_in_section && key.eq_ignore_ascii_case(WG_CONFIG) => {
                    return Err(place().error("WGConfig must come before the first section"));
                }
                Line::Entry(key, value) if is_in_section => {
                    let entry = Entry::new(key, value, place())?;
                    let section = split.sections.last_mut().expect("a header began it");
                    if section.entries.len() == MAX_ENTRIES {
                        return Err(place().error("this section has too many lines"));
                    }
                    section.entries.push(entry);
                }
                Line::Other if is_in_section || !has_header => {
                    return Err(place().error("this is not a setting; write `Key = value`"));
                }
                Line::Entry(key, value) if key.eq_ignore_ascii_case(WG_CONFIG) => {
                    if split.wg_config.replace(Entry::new(key, value, place())?).is_some() {
                        return Err(place().error("WGConfig is given twice; remove one"));
                    }
                }
                Line::Entry(key, _) if one_of(&HEALTH_CHECKS, key).is_some() => {
                    let why = "there is no /readyz; `Metrics` serves each peer's state";
                    if split.warnings.len() < limits::WARNINGS {
                        split
                            .warnings
                            .push(place().warning(format_args!("{key} is ignored: {why}")));
                    }
                }
                Line::Entry(key, _) if one_of(&CREDENTIALS, key).is_some() => {
                    return Err(
                        place().error(format_args!("{key} belongs under [Socks5] or [http]"))
                    );
                }
                Line::Entry(..) if !has_header => {
                    return Err(place().error("this setting must be in a section"));
                }
                Line::Entry(key, value) if one_of(&HOOKS, key).is_none() => {
                    let Entry { value, .. } = Entry::new(key, value, place())?;
                    if let Some(has) = split.has_allowed_ips.last_mut() {
                        *has |= one_of(&PREFIX_LISTS, key).is_some() && !value.is_empty();
                    }
                    [key, "=", &value].iter().for_each(|part| split.tunnel.push(part));
                }
                Line::Entry(..) | Line::Other => split.tunnel.push(raw),
            }
            if split.sections.len() > MAX_SECTIONS {
                return Err(place().error(format_args!("there are over {MAX_SECTIONS} sections")));
            }
            split.tunnel.push("\n");
        }
        Ok(split)
    }
}

enum Line<'a> {
    Blank,
    /// The name, and what follows its bracket.
    Header(&'a str, &'a str),
    /// The value still has its quotes and its comment.
    Entry(&'a str, &'a str),
    Other,
}

impl<'a> Line<'a> {
    fn new(line: &'a str) -> Line<'a> {
        let line = line.trim_matches(is_blank);
        if is_comment(line) {
            return Line::Blank;
        }
        if let Some((name, after)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            return Line::Header(name.trim_matches(is_blank), after);
        }
        let Some((key, value)) = line.split_once('=') else { return Line::Other };
        let (key, value) = (key.trim_matches(is_blank), value.trim_matches(is_blank));
        // What is longer may be a key that ends in `=`, and must reach no message.
        let is_word =
            (1..=24).contains(&key.len()) && key.bytes().all(|b| b.is_ascii_alphanumeric());
        if is_word { Line::Entry(key, value) } else { Line::Other }
    }

    fn is_wireproxys(&self) -> bool {
        match *self {
            // A misspelt one too, so that its error lists these sections.
            Line::Header(name, _) => {
                one_of(&TUNNEL_SECTIONS, &Text::without_blanks(name)).is_none()
            }
            Line::Entry(key, value) => {
                let may_start_with_dollar = one_of(&HOOKS, key).or(one_of(&["Name"], key));
                key.eq_ignore_ascii_case(WG_CONFIG)
                    || one_of(&HEALTH_CHECKS, key).is_some()
                    || value.starts_with('$') && may_start_with_dollar.is_none()
            }
            Line::Blank | Line::Other => false,
        }
    }
}

impl Entry {
    fn new(key: &str, raw: &str, place: Place) -> Result<Entry, Error> {
        let quoted = ["\"\"\"", "`", "\"", "'"].iter().find_map(|quote| unquote(raw, quote));
        let before_comment = raw.split(['#', ';']).next().unwrap_or_default();
        let unquoted = before_comment.trim_end_matches(is_blank);
        let (value, after) = quoted.unwrap_or(raw.split_at(unquoted.len()));
        let is_cut_short = after.starts_with(['#', ';']);
        let variable = value.strip_prefix('$').filter(|name| !name.starts_with('$'));
        let value = match variable {
            Some(name) => from_environment(name).ok_or_else(|| {
                // Its name is not shown: it may be a password that starts with `$`.
                let cause = "names a variable that is unset, empty or not one line of text";
                place.error(format_args!("{key} {cause}; for a `$`, write `$$`"))
            })?,
            None => Text::from_iter([value.strip_prefix('$').unwrap_or(value)]),
        };
        let is_from_environment = variable.is_some();
        Ok(Entry { key: key.to_owned(), value, place, is_cut_short, is_from_environment })
    }
}

/// What is between two of `quote`, and what follows. If that is more than a comment, the quotes are
/// part of the value.
fn unquote<'a>(raw: &'a str, quote: &str) -> Option<(&'a str, &'a str)> {
    let rest = raw.strip_prefix(quote)?;
    rest.char_indices().find_map(|(at, _)| {
        let after = rest[at..].strip_prefix(quote)?;
        is_comment(after).then(|| (&rest[..at], after))
    })
}

/// Or nothing at all.
fn is_comment(text: &str) -> bool {
    let text = text.trim_start_matches(is_blank);
    text.is_empty() || text.starts_with(['#', ';'])
}

fn from_environment(name: &str) -> Option<Text> {
    let value = Text::from(env::var(name).ok()?);
    // An empty one is mostly a secret that failed to load, and would turn its protection off.
    (!value.is_empty() && !value.contains('\n')).then_some(value)
}

fn one_of(names: &[&'static str], name: &str) -> Option<&'static str> {
    names.iter().copied().find(|known| known.eq_ignore_ascii_case(name))
}
