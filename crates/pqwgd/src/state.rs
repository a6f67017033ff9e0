//! The state file: where and when each peer was last heard, how far our handshake timestamps have
//! got, and how keys have moved while `KeyUpdates` was off. It holds no secret. Without it the next
//! start is slower, and a promoted peer's old key works until its next session.
//!
//! ```text
//! pqwgd-state 4
//! clock REACHED CEILING
//! peer FINGERPRINT LAST-ADDRESS [CONFIGURED-ADDRESS]
//! dialled FINGERPRINT LOCAL-ADDRESS
//! seen FINGERPRINT TIME
//! uses FINGERPRINT OWN-KEY
//! promoted OLD-KEY NEXT-KEY [NEXT-OWN-KEY]
//! end
//! ```
//!
//! Version 1 has only the `clock` and `peer` lines. Version 2 adds `seen`, and version 4 `dialled`.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pqwg_core::Fingerprint;

use crate::config::Peer;
use crate::sys::file;

const HEADER: &str = "pqwgd-state 4";
const OLD_HEADERS: [&str; 3] = ["pqwgd-state 1", "pqwgd-state 2", "pqwgd-state 3"];
const MAX_SIZE: u64 = 256 << 20;

/// How far ahead of the clock a write reserves timestamps.
const RESERVE: Duration = Duration::from_secs(600);
/// How far timestamps may get past the last write before the next one is due.
const RENEW_AFTER: Duration = Duration::from_secs(60);
/// The year 9999: anything later is damage.
const LATEST: u64 = 253_402_300_799;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub clock: ClockMark,
    pub peers: HashMap<Fingerprint, LastEndpoint>,
    pub last_seen: HashMap<Fingerprint, SystemTime>,
    /// The key of ours that each peer last used, while we have old ones.
    pub own_keys: HashMap<Fingerprint, Fingerprint>,
    pub promotions: Promotions,
}

/// The promotions that the configuration does not show: by a peer's old key, its next pair.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Promotions(HashMap<Fingerprint, (Fingerprint, Option<Fingerprint>)>);

impl Promotions {
    /// Notes that `peer` has moved to its next pair.
    pub fn insert(&mut self, peer: &Peer) {
        let next = peer.next_key.as_ref().map(|next| (next.fingerprint(), peer.next_own_key));
        self.0.extend(next.map(|next| (peer.key.fingerprint(), next)));
    }

    pub fn next_key(&self, old: Fingerprint) -> Option<Fingerprint> {
        Some(self.0.get(&old)?.0)
    }

    pub fn old_keys(&self) -> Vec<Fingerprint> {
        self.0.keys().copied().collect()
    }

    pub fn extend(&mut self, more: Promotions) {
        self.0.extend(more.0);
    }

    #[cfg(feature = "cli")]
    pub fn apply_to_all(&self, peers: &mut [Peer]) {
        for peer in peers {
            if let Some(promoted) = self.apply(peer) {
                *peer = promoted;
            }
        }
    }

    /// The peer as it is after its promotion, if it has had one.
    pub fn apply(&self, peer: &Peer) -> Option<Peer> {
        let key = peer.next_key.clone()?;
        if *self.0.get(&peer.key.fingerprint())? != (key.fingerprint(), peer.next_own_key) {
            return None;
        }
        let own_key =
            peer.next_own_key.or(peer.own_key.filter(|_| key.suite() == peer.key.suite()));
        Some(Peer { key, own_key, next_key: None, next_own_key: None, ..peer.clone() })
    }
}

/// Where a peer was last heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LastEndpoint {
    pub address: SocketAddr,
    /// Its `Endpoint` at the time, so that an edit of that line wins over this.
    pub configured: Option<SocketAddr>,
    /// The address of ours that it dialled, if it has no `Endpoint`.
    pub local: Option<IpAddr>,
}

/// Peers refuse a timestamp that is not above the last one, so a restart must know a bound on
/// those that were used, even if the process was killed before it could write the last of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClockMark {
    /// The later of the wall clock and the last timestamp, at the write.
    reached: SystemTime,
    /// Above every timestamp used before the next write.
    ceiling: SystemTime,
}

impl ClockMark {
    pub fn new(wall: SystemTime, last_timestamp: Option<SystemTime>) -> ClockMark {
        let reached = last_timestamp.map_or(wall, |last| last.max(wall));
        // Ahead of the clock, timestamps grow by a nanosecond each, so a second is plenty.
        ClockMark { reached, ceiling: (wall + RESERVE).max(reached + Duration::from_secs(1)) }
    }

    /// Where timestamps must resume. A clock that has not gone back is simply trusted:
    /// timestamps from the future would lock us out if this file were then lost.
    pub fn resume_from(&self, wall: SystemTime) -> Option<SystemTime> {
        (wall < self.reached).then_some(self.ceiling)
    }

    pub fn needs_renewal(&self, last_timestamp: SystemTime) -> bool {
        last_timestamp >= self.ceiling.min(self.reached + RENEW_AFTER)
    }
}

impl State {
    pub fn path(folder: &Path, interface: &str) -> PathBuf {
        folder.join(format!("{interface}.state"))
    }

    pub fn load(path: &Path) -> Option<State> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| file.take(MAX_SIZE).read_to_string(&mut text));
        let state = match read {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => Err(error.to_string()),
            Ok(_) => text.parse().map_err(str::to_owned),
        };
        state.inspect_err(|why| tracing::warn!("ignoring {}: {why}", path.display())).ok()
    }

    /// Replaces the file atomically. Only its owner may read it, since it tells where peers are.
    pub fn store(&self, path: &Path) -> io::Result<()> {
        file::create_private_folder(file::folder_of(path))?;
        file::replace(path, self.to_string().as_bytes())
    }

    fn parse(text: &str) -> Option<State> {
        let mut lines = text.strip_suffix("\nend\n")?.lines();
        lines.next().filter(|line| *line == HEADER || OLD_HEADERS.contains(line))?;
        let (reached, ceiling) = lines.next()?.strip_prefix("clock ")?.split_once(' ')?;
        let clock = ClockMark { reached: parse_time(reached)?, ceiling: parse_time(ceiling)? };
        let (peers, last_seen, own_keys, promotions) = Default::default();
        let mut state = State { clock, peers, last_seen, own_keys, promotions };
        for line in lines {
            let mut words = line.splitn(4, ' ');
            let (kind, peer, value) = (words.next()?, words.next()?.parse().ok()?, words.next()?);
            match (kind, words.next()) {
                ("peer", configured) => {
                    let configured = configured.map(str::parse).transpose().ok()?;
                    let address = value.parse().ok()?;
                    state.peers.insert(peer, LastEndpoint { address, configured, local: None });
                }
                ("dialled", None) => state.peers.get_mut(&peer)?.local = Some(value.parse().ok()?),
                ("seen", None) => _ = state.last_seen.insert(peer, parse_time(value)?),
                ("uses", None) => _ = state.own_keys.insert(peer, value.parse().ok()?),
                ("promoted", own) => {
                    let own = own.map(str::parse).transpose().ok()?;
                    state.promotions.0.insert(peer, (value.parse().ok()?, own));
                }
                _ => return None,
            }
        }
        Some(state)
    }
}

impl FromStr for State {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<State, &'static str> {
        State::parse(text).ok_or("it is damaged, or of another version")
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (reached, ceiling) = (time_text(self.clock.reached), time_text(self.clock.ceiling));
        writeln!(f, "{HEADER}\nclock {reached} {ceiling}")?;
        for (peer, LastEndpoint { address, configured, local }) in &self.peers {
            match configured {
                Some(configured) => writeln!(f, "peer {peer} {address} {configured}")?,
                None => writeln!(f, "peer {peer} {address}")?,
            }
            if let Some(local) = local {
                writeln!(f, "dialled {peer} {local}")?;
            }
        }
        for (peer, &time) in &self.last_seen {
            writeln!(f, "seen {peer} {}", time_text(time))?;
        }
        for (peer, own) in &self.own_keys {
            writeln!(f, "uses {peer} {own}")?;
        }
        for (old, (next, own)) in &self.promotions.0 {
            match own {
                Some(own) => writeln!(f, "promoted {old} {next} {own}")?,
                None => writeln!(f, "promoted {old} {next}")?,
            }
        }
        writeln!(f, "end")
    }
}

fn time_text(time: SystemTime) -> String {
    let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    format!("{}.{:09}", since_1970.as_secs(), since_1970.subsec_nanos())
}

fn parse_time(text: &str) -> Option<SystemTime> {
    let (seconds, nanoseconds) = text.split_once('.')?;
    let seconds = seconds.parse().ok().filter(|&seconds| seconds <= LATEST)?;
    UNIX_EPOCH.checked_add(Duration::new(seconds, nanoseconds.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        UNIX_EPOCH + Duration::new(1_800_000_000 + seconds, 5)
    }

    fn sample() -> State {
        let last = |address: &str, configured: &str| LastEndpoint {
            address: address.parse().unwrap(),
            configured: configured.parse().ok(),
            local: configured.is_empty().then_some([192, 0, 2, 9].into()),
        };
        let peers = HashMap::from([
            (Fingerprint::from_bytes([1; 32]), last("192.0.2.1:1", "")),
            (Fingerprint::from_bytes([2; 32]), last("[fe80::1%2]:2", "192.0.2.2:3")),
        ]);
        let last_seen = HashMap::from([(Fingerprint::from_bytes([3; 32]), at(7))]);
        let [a, b, c] = [4, 5, 6].map(|byte| Fingerprint::from_bytes([byte; 32]));
        let promotions = Promotions(HashMap::from([(a, (b, None)), (c, (c, Some(a)))]));
        let own_keys = HashMap::from([(a, b)]);
        State { clock: ClockMark::new(at(0), None), peers, last_seen, own_keys, promotions }
    }

    #[test]
    fn what_is_stored_is_loaded() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("new/wg0.state");
        assert_eq!(State::load(&path), None);
        sample().store(&path).unwrap();
        assert_eq!(State::load(&path), Some(sample()));
    }

    #[test]
    fn damage_and_other_versions_are_ignored() {
        let text = sample().to_string();
        for length in 0..text.len() {
            assert_eq!(State::parse(&text[..length]), None);
        }
        assert_eq!(State::parse(&text.replace("state 4", "state 5")), None);
        assert_eq!(State::parse(&text.replace("clock 18", "clock 1844674407")), None);
    }

    #[test]
    fn only_a_clock_that_went_back_is_overruled() {
        let mark = ClockMark::new(at(100_000), Some(at(99_000)));
        assert_eq!(mark.resume_from(at(100_001)), None);
        // Past any timestamp that the killed process may have used since the write.
        assert!(mark.resume_from(at(0)).unwrap() > at(100_000) + RENEW_AFTER);
        assert!(!mark.needs_renewal(at(100_001)) && mark.needs_renewal(at(100_060)));
    }

    #[test]
    fn restarts_behind_the_clock_do_not_run_away() {
        let mark = ClockMark::new(at(0), Some(at(100_000)));
        assert_eq!(mark.resume_from(at(5)), Some(at(100_001)));
    }
}
