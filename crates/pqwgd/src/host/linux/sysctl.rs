//! The kernel parameters that a tunnel changes, which all of a host's tunnels share.
//!
//! A tunnel that needs a value which another has set copies that one's journal entry. Whichever
//! drops the last such entry puts the old value back.

use std::path::PathBuf;
use std::{fmt, fs, io};

use nix::net::if_::{if_indextoname, if_nametoindex};

use crate::host::error::{Context, Error, first_failure};
use crate::host::journal::{Entry, Journal, Sysctl};

const ALL: &str = "all";
const DEFAULT: &str = "default";

const FORWARDING: &str = "forwarding";
/// IPv6 forwarding for one link, since Linux 6.17.
const FORCE_FORWARDING: &str = "force_forwarding";
const ACCEPT_RA: &str = "accept_ra";
const SEND_REDIRECTS: &str = "send_redirects";
const SRC_VALID_MARK: &str = "src_valid_mark";

// The values of `accept_ra`.
const UNLESS_FORWARDING: i32 = 1;
const EVEN_IF_FORWARDING: i32 = 2;

/// Why parameters are changed. Those of one purpose are set and restored together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Reverse path filtering heeds the mark.
    ValidMark,
    /// Each link's own setting decides on redirects, and so ours can go without.
    NoRedirects,
    Forwarding {
        ipv6: bool,
    },
}

/// A parameter as it is now, and its next value unless another change brings that about.
type Change = (Sysctl, Option<i32>);

/// Gives the parameters of `purpose` their values for the tunnel on `link`. It writes only if it
/// must, since containers have `/proc/sys` read-only.
pub(super) fn hold(purpose: Purpose, link: &str, journal: &mut Journal) -> Result<(), Error> {
    check_mounted()?;
    hold_after(purpose, link, journal, |_| Ok(())).map(drop)
}

/// Without `/proc`, every parameter would seem to need no change.
pub(super) fn check_mounted() -> Result<(), Error> {
    fs::metadata(folder(false)).map(drop).cannot("reach the kernel's parameters in /proc/sys")
}

/// [`hold`], which calls `prepare` once the changes are in the journal and before they are made.
/// Returns whether there were any.
pub(super) fn hold_after(
    purpose: Purpose,
    link: &str,
    journal: &mut Journal,
    prepare: impl FnOnce(&Journal) -> Result<(), Error>,
) -> Result<bool, Error> {
    let _lock = journal.lock_out_others();
    let changes = purpose.changes(link);
    // Tried first, so that a change that can't be made is not journaled.
    for (parameter, _) in &changes {
        parameter.open()?;
    }

    let own = purpose.find_all(journal.entries()).into_iter();
    let shared = journal.others().into_iter().flat_map(|(_, entries)| purpose.find_all(&entries));
    let new = changes.iter().map(|(parameter, _)| Sysctl {
        index: if_nametoindex(parameter.link.as_str()).ok(),
        ..parameter.clone()
    });
    let mut held = Vec::<Sysctl>::new();
    for parameter in own.chain(shared).chain(new) {
        // A link that is being renamed has no files for a moment.
        let exists = || parameter.index.is_some() || parameter.read().is_some();
        if !held.iter().any(|it| it.is(&parameter)) && exists() {
            held.push(parameter);
        }
    }
    let held: Vec<Entry> = held.into_iter().map(Entry::Sysctl).collect();
    journal.record(held.iter().cloned())?;
    journal.retain(|entry| !purpose.covers(entry) || held.contains(entry));
    prepare(journal)?;

    for (parameter, value) in &changes {
        value.map_or(Ok(()), |value| parameter.write(value))?;
    }
    Ok(!changes.is_empty())
}

/// Undoes [`hold`], whichever run called it, but for what another tunnel still holds.
pub(super) fn release(purpose: Purpose, journal: &mut Journal) -> Result<(), Error> {
    if !journal.entries().iter().any(|entry| purpose.covers(entry)) {
        return Ok(());
    }
    let _lock = journal.lock_out_others();
    let held = purpose.find_all(journal.entries());
    let shared: Vec<Sysctl> =
        journal.others().iter().flat_map(|(_, entries)| purpose.find_all(entries)).collect();
    let ours = held.iter().rev().filter(|it| !shared.iter().any(|other| other.is(it)));
    first_failure(ours.filter(|it| it.is_to_restore()).map(|it| it.write(it.was)))?;
    journal.retain(|entry| !purpose.covers(entry));
    Ok(())
}

/// Whether IPv4 packets that come from `link` are forwarded.
pub(super) fn forwards(link: &str) -> bool {
    is_on(false, link, FORWARDING)
}

/// The links that forward only since [`hold`], each with whether that is in IPv6.
pub(super) fn opened_links(journal: &Journal) -> Vec<(String, bool)> {
    let is_opened = |held: &Sysctl| {
        let is_link = ![ALL, DEFAULT].contains(&held.link.as_str());
        is_link && held.name != ACCEPT_RA && held.was == 0 && !held.is_overruled()
    };
    let held = forwarding_entries(journal.entries());
    held.filter(is_opened).map(|held| (held.link, held.ipv6)).collect()
}

/// The other tunnels that hold forwarding on.
pub(super) fn other_gateways(journal: &Journal) -> impl Iterator<Item = String> {
    let others = journal.others().into_iter();
    others.filter(|(_, entries)| forwarding_entries(entries).next().is_some()).map(|(name, _)| name)
}

fn forwarding_entries(entries: &[Entry]) -> impl Iterator<Item = Sysctl> {
    [false, true].into_iter().flat_map(|ipv6| Purpose::Forwarding { ipv6 }.find_all(entries))
}

impl Purpose {
    pub const ALL: [Self; 4] = [
        Self::ValidMark,
        Self::NoRedirects,
        Self::Forwarding { ipv6: false },
        Self::Forwarding { ipv6: true },
    ];

    /// The parameter of this purpose that `entry` is about.
    fn find(self, entry: &Entry) -> Option<Sysctl> {
        let held = match entry {
            Entry::Sysctl(held) if !held.link.contains('/') => held.clone(),
            Entry::SrcValidMark => Sysctl::new(false, ALL, SRC_VALID_MARK),
            _ => return None,
        };
        let purpose = match held.name.as_str() {
            SRC_VALID_MARK => Self::ValidMark,
            SEND_REDIRECTS => Self::NoRedirects,
            FORWARDING | FORCE_FORWARDING | ACCEPT_RA => Self::Forwarding { ipv6: held.ipv6 },
            _ => return None,
        };
        (purpose == self).then_some(held)
    }

    /// Under the names that their links have now.
    fn find_all(self, entries: &[Entry]) -> Vec<Sysctl> {
        let parameters = entries.iter().filter_map(|entry| self.find(entry));
        parameters.filter_map(Sysctl::follow_link).collect()
    }

    fn covers(self, entry: &Entry) -> bool {
        self.find(entry).is_some()
    }

    /// Forwarding goes on link by link where it can. The host's own switch is then still free for
    /// Docker or the operator to turn on, and we never turn it off under them.
    fn changes(self, link: &str) -> Vec<Change> {
        let each_link = |ipv6, name| {
            let links = links(ipv6).into_iter().filter(|link| link != "lo");
            links.filter_map(|link| change(ipv6, &link, name, 0, 1)).collect()
        };
        match self {
            Self::ValidMark => Vec::from_iter(change(false, ALL, SRC_VALID_MARK, 0, 1)),
            Self::NoRedirects => Vec::from_iter(change(false, ALL, SEND_REDIRECTS, 1, 0)),
            Self::Forwarding { ipv6: false } if is_on(false, ALL, FORWARDING) => {
                Vec::from_iter(change(false, link, FORWARDING, 0, 1))
            }
            Self::Forwarding { ipv6: false } => each_link(false, FORWARDING),
            Self::Forwarding { ipv6: true } if is_on(true, ALL, FORWARDING) => Vec::new(),
            Self::Forwarding { ipv6: true } if current(true, ALL, FORCE_FORWARDING).is_some() => {
                each_link(true, FORCE_FORWARDING)
            }
            Self::Forwarding { ipv6: true } => ipv6_forwarding_on_all_links(),
        }
    }
}

/// The switch for all links overwrites that of each. It also makes the kernel ignore router
/// advertisements and drop the default routes that they gave, unless `accept_ra` is raised first.
fn ipv6_forwarding_on_all_links() -> Vec<Change> {
    let mut links = links(true);
    links.push(DEFAULT.to_owned());
    let listening = links.iter().filter(|link| !is_on(true, link, FORWARDING));
    let raise =
        |link: &String| change(true, link, ACCEPT_RA, UNLESS_FORWARDING, EVEN_IF_FORWARDING);
    let overwritten =
        links.iter().filter_map(|link| Some((current(true, link, FORWARDING)?, None)));
    listening
        .filter_map(raise)
        .chain(overwritten)
        .chain(change(true, ALL, FORWARDING, 0, 1))
        .collect()
}

fn change(ipv6: bool, link: &str, name: &str, from: i32, to: i32) -> Option<Change> {
    current(ipv6, link, name).filter(|now| now.was == from).map(|now| (now, Some(to)))
}

fn current(ipv6: bool, link: &str, name: &str) -> Option<Sysctl> {
    let parameter = Sysctl::new(ipv6, link, name);
    Some(Sysctl { was: parameter.read()?, ..parameter })
}

fn is_on(ipv6: bool, link: &str, name: &str) -> bool {
    current(ipv6, link, name).is_some_and(|now| now.was != 0)
}

fn folder(ipv6: bool) -> PathBuf {
    if ipv6 { "/proc/sys/net/ipv6/conf" } else { "/proc/sys/net/ipv4/conf" }.into()
}

fn links(ipv6: bool) -> Vec<String> {
    let entries = fs::read_dir(folder(ipv6)).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| name != ALL && name != DEFAULT).collect()
}

impl Sysctl {
    fn new(ipv6: bool, link: &str, name: &str) -> Self {
        Self { ipv6, link: link.to_owned(), index: None, name: name.to_owned(), was: 0 }
    }

    /// `None` if the link is gone.
    fn follow_link(self) -> Option<Self> {
        let Some(index) = self.index else { return Some(self) };
        // nix gives an empty name for an index that has none.
        let link = if_indextoname(index).ok()?.into_string().ok().filter(|it| !it.is_empty())?;
        Some(Self { link, ..self })
    }

    fn is(&self, other: &Self) -> bool {
        (self.ipv6, &self.link, &self.name) == (other.ipv6, &other.link, &other.name)
    }

    /// Whether this is forwarding on one link, and somebody has since turned it on for all.
    fn is_overruled(&self) -> bool {
        let for_one_link = if self.ipv6 { FORCE_FORWARDING } else { FORWARDING };
        self.name == for_one_link && is_on(self.ipv6, ALL, FORWARDING)
    }

    /// Not if its link is gone, or if another program has had a say since.
    fn is_to_restore(&self) -> bool {
        match self.read() {
            Some(now) if self.name == ACCEPT_RA => now == EVEN_IF_FORWARDING,
            // In IPv4 the switch for all links works through that of each.
            Some(now) => now != self.was && (self.ipv6 || !self.is_overruled()),
            None => false,
        }
    }

    fn path(&self) -> PathBuf {
        folder(self.ipv6).join(&self.link).join(&self.name)
    }

    fn read(&self) -> Option<i32> {
        fs::read_to_string(self.path()).ok()?.trim().parse().ok()
    }

    /// `None` if its link has just gone.
    fn open(&self) -> Result<Option<fs::File>, Error> {
        match fs::File::options().write(true).open(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some).cannot(format_args!("set {self}")),
        }
    }

    fn write(&self, value: i32) -> Result<(), Error> {
        let Some(mut file) = self.open()? else { return Ok(()) };
        io::Write::write_all(&mut file, value.to_string().as_bytes())
            .cannot(format_args!("set {self} to {value}"))
    }
}

impl fmt::Display for Sysctl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = if self.ipv6 { 6 } else { 4 };
        write!(f, "net.ipv{version}.conf.{}.{}", self.link.escape_debug(), self.name)
    }
}
