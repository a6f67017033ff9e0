//! The JSON form of [`Status`]. It has types of its own, so that the format and the Rust API can
//! each stay stable without tying the other down.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pqwg_core::Protocol;
use serde::{Deserialize, Serialize};

use super::key_change::{from_names, key_change_names};
use super::{Cause, Dropped, Isolation, KeyStatus, PeerStatus, Reason, RecentDrop, Status};
use crate::sys::clock::unix_seconds;

/// Fields may be added within a version; none is removed or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Document {
    version: u32,
    name: String,
    config_file: Option<String>,
    listen_port: u16,
    fwmark: Option<u32>,
    mtu: u16,
    under_load: bool,
    classical_peers: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    isolation: Option<Isolation>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kill_switch: Option<bool>,
    keys: Vec<Key>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    old_keys: Vec<Key>,
    #[serde(default)]
    recent_drops: Vec<DropEntry>,
    /// Last, so that it can be written in pieces.
    peers: Vec<Peer>,
}

#[derive(Serialize, Deserialize)]
struct Key {
    suite: String,
    fingerprint: String,
}

#[derive(Serialize, Deserialize)]
struct Peer {
    name: Option<String>,
    suite: String,
    fingerprint: String,
    has_preshared_key: bool,
    endpoint: Option<SocketAddr>,
    endpoint_name: Option<String>,
    allowed_ips: Vec<String>,
    /// Seconds.
    persistent_keepalive: Option<u64>,
    connected: bool,
    reason: Option<String>,
    /// Seconds since 1970.
    last_handshake: Option<u64>,
    rx_bytes: u64,
    tx_bytes: u64,
    last_heard: Option<u64>,
    expires: Option<u64>,
    unconfirmed_call: Option<Call>,
    #[serde(skip_serializing_if = "Option::is_none")]
    own_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_change: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transport: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path_mtu: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    packet_limit: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    round_trip_us: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Call {
    source: SocketAddr,
    time: u64,
}

/// A handshake has a `source_port` and a `suite`, and a packet a `destination`.
#[derive(Serialize, Deserialize)]
struct DropEntry {
    cause: String,
    time: u64,
    peer: Option<String>,
    source: IpAddr,
    source_port: Option<u16>,
    suite: Option<String>,
    destination: Option<IpAddr>,
}

/// What follows [`head`] and all [`peers`].
pub(crate) const TAIL: &str = "]}";

/// The document up to its first peer.
pub(crate) fn head(status: &Status, classical_peers: usize) -> String {
    let key = |key: &KeyStatus| Key {
        suite: key.suite.to_string(),
        fingerprint: key.fingerprint.to_string(),
    };
    let mut text = to_text(&Document {
        version: VERSION,
        name: status.name.clone(),
        config_file: status.config_file.as_ref().map(|path| path.display().to_string()),
        listen_port: status.listen_port,
        fwmark: status.fwmark,
        mtu: status.mtu,
        under_load: status.under_load,
        classical_peers,
        isolation: status.isolation.clone(),
        kill_switch: status.kill_switch,
        keys: status.keys.iter().map(key).collect(),
        old_keys: status.old_keys.iter().map(key).collect(),
        recent_drops: status.recent_drops.iter().map(DropEntry::from).collect(),
        peers: Vec::new(),
    });
    text.truncate(text.len() - TAIL.len());
    text
}

/// More peers, after `listed` others.
pub(crate) fn peers<'a>(peers: impl Iterator<Item = &'a PeerStatus>, listed: usize) -> String {
    let mut text = String::new();
    for (peer, index) in peers.zip(listed..) {
        text.extend([if index == 0 { "" } else { "," }, &to_text(&Peer::from(peer))]);
    }
    text
}

fn to_text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("strings and numbers always serialise")
}

fn from_seconds(seconds: u64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

impl Status {
    /// One line of versioned JSON, as `pqwgd show IFACE --json` prints it.
    pub fn to_json(&self) -> String {
        head(self, self.classical_peers()) + &peers(self.peers.iter(), 0) + TAIL
    }

    /// Reads what [`Status::to_json`] wrote; `None` if it is anything else, or another version.
    pub fn from_json(text: &str) -> Option<Status> {
        let document: Document = serde_json::from_str(text).ok()?;
        if document.version != VERSION {
            return None;
        }
        let key = |key: Key| {
            Some(KeyStatus {
                suite: key.suite.parse().ok()?,
                fingerprint: key.fingerprint.parse().ok()?,
            })
        };
        Some(Status {
            name: document.name,
            config_file: document.config_file.map(Into::into),
            listen_port: document.listen_port,
            fwmark: document.fwmark,
            mtu: document.mtu,
            under_load: document.under_load,
            isolation: document.isolation,
            kill_switch: document.kill_switch,
            keys: document.keys.into_iter().map(key).collect::<Option<_>>()?,
            old_keys: document.old_keys.into_iter().map(key).collect::<Option<_>>()?,
            // A newer daemon may know more causes.
            recent_drops: document.recent_drops.into_iter().filter_map(DropEntry::parse).collect(),
            peers: document.peers.into_iter().map(Peer::parse).collect::<Option<_>>()?,
        })
    }
}

impl From<&PeerStatus> for Peer {
    fn from(peer: &PeerStatus) -> Peer {
        let call = |(source, time)| Some(Call { source, time: unix_seconds(time)? });
        let (key_change, refusal) = peer.key_change.map(key_change_names).unzip();
        Peer {
            name: peer.name.clone(),
            suite: peer.suite.to_string(),
            fingerprint: peer.fingerprint.to_string(),
            has_preshared_key: peer.has_preshared_key,
            endpoint: peer.endpoint,
            endpoint_name: peer.endpoint_name.clone(),
            allowed_ips: peer.allowed_ips.iter().map(ToString::to_string).collect(),
            persistent_keepalive: peer.persistent_keepalive.map(|every| every.as_secs()),
            connected: peer.connected,
            reason: peer.reason.map(|reason| reason.name().to_owned()),
            last_handshake: peer.last_handshake.and_then(unix_seconds),
            rx_bytes: peer.rx_bytes,
            tx_bytes: peer.tx_bytes,
            last_heard: peer.last_heard.and_then(unix_seconds),
            expires: peer.expires.and_then(unix_seconds),
            unconfirmed_call: peer.unconfirmed_call.and_then(call),
            own_key: peer.own_key.map(|key| key.to_string()),
            next_key: peer.next_key.map(|key| key.to_string()),
            key_change: key_change.map(str::to_owned),
            refusal: refusal.flatten().map(str::to_owned),
            transport: peer.transport.map(|it| it.name().to_owned()),
            path_mtu: peer.path_mtu,
            packet_limit: peer.packet_limit,
            round_trip_us: peer.round_trip.map(|time| time.as_micros() as u64),
        }
    }
}

impl Peer {
    fn parse(self) -> Option<PeerStatus> {
        let prefixes = self.allowed_ips.iter().map(|prefix| prefix.parse().ok());
        let call = |call: Call| Some((call.source, from_seconds(call.time)?));
        let is_transport = |it: &Protocol| self.transport.as_deref() == Some(it.name());
        Some(PeerStatus {
            allowed_ips: prefixes.collect::<Option<_>>()?,
            name: self.name,
            suite: self.suite.parse().ok()?,
            fingerprint: self.fingerprint.parse().ok()?,
            has_preshared_key: self.has_preshared_key,
            endpoint: self.endpoint,
            endpoint_name: self.endpoint_name,
            transport: Protocol::ALL.iter().copied().find(is_transport),
            path_mtu: self.path_mtu,
            packet_limit: self.packet_limit,
            round_trip: self.round_trip_us.map(Duration::from_micros),
            persistent_keepalive: self.persistent_keepalive.map(Duration::from_secs),
            connected: self.connected,
            reason: self.reason.as_deref().map(Reason::from_name),
            last_handshake: self.last_handshake.and_then(from_seconds),
            rx_bytes: self.rx_bytes,
            tx_bytes: self.tx_bytes,
            last_heard: self.last_heard.and_then(from_seconds),
            expires: self.expires.and_then(from_seconds),
            unconfirmed_call: self.unconfirmed_call.and_then(call),
            own_key: self.own_key.map(|key| key.parse()).transpose().ok()?,
            next_key: self.next_key.map(|key| key.parse()).transpose().ok()?,
            key_change: self.key_change.and_then(|name| from_names(&name, self.refusal.as_deref())),
        })
    }
}

impl From<&RecentDrop> for DropEntry {
    fn from(recent: &RecentDrop) -> DropEntry {
        let (source_port, suite, destination) = match recent.dropped {
            Dropped::Handshake { source, suite } => (Some(source.port()), Some(suite), None),
            Dropped::Packet { destination, .. } => (None, None, Some(destination)),
        };
        DropEntry {
            cause: recent.cause.name().to_owned(),
            time: unix_seconds(recent.time).unwrap_or(0),
            peer: recent.peer.map(|peer| peer.to_string()),
            source: recent.dropped.source(),
            source_port,
            suite: suite.map(|suite| suite.to_string()),
            destination,
        }
    }
}

impl DropEntry {
    fn parse(self) -> Option<RecentDrop> {
        let dropped = match self.destination {
            Some(destination) => Dropped::Packet { source: self.source, destination },
            None => Dropped::Handshake {
                source: SocketAddr::new(self.source, self.source_port?),
                suite: self.suite?.parse().ok()?,
            },
        };
        Some(RecentDrop {
            cause: Cause::all().find(|cause| cause.name() == self.cause)?,
            peer: self.peer.map(|peer| peer.parse()).transpose().ok()?,
            dropped,
            time: from_seconds(self.time)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Scripts depend on this text: any change but an addition needs a new version.
    const SAMPLE: &str = concat!(
        r#"{"version":1,"name":"wg0","config_file":"/etc/wireguard/wg0.conf","listen_port":51820,"#,
        r#""fwmark":null,"mtu":1420,"under_load":false,"classical_peers":1,"#,
        r#""keys":[{"suite":"l3-mlkem768","#,
        r#""fingerprint":"AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE="}],"#,
        r#""recent_drops":[{"cause":"bad_mac1","time":1800000001,"peer":null,"#,
        r#""source":"192.0.2.9","source_port":7,"suite":"pqwg","destination":null},"#,
        r#"{"cause":"forwarding_off","time":1800000000,"#,
        r#""peer":"AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=","#,
        r#""source":"10.0.0.2","source_port":null,"suite":null,"destination":"10.0.0.3"}],"#,
        r#""peers":[{"name":"a \"b\"\n\u001b[2J","suite":"wireguard","#,
        r#""fingerprint":"AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgI=","has_preshared_key":true,"#,
        r#""endpoint":"[2001:db8::1]:7","endpoint_name":"hub.example:7","#,
        r#""allowed_ips":["10.0.0.0/24"],"persistent_keepalive":25,"connected":false,"#,
        r#""reason":"no_reply","last_handshake":1800000000,"rx_bytes":1,"tx_bytes":2,"#,
        r#""last_heard":1800000002,"expires":1900000000,"#,
        r#""unconfirmed_call":{"source":"192.0.2.2:7","time":1800000003}}]}"#,
    );

    #[test]
    fn the_format_is_stable() {
        let status = Status::from_json(SAMPLE).unwrap();
        assert_eq!(status.peers[0].reason, Some(Reason::NoReply));
        assert_eq!(status.to_json(), SAMPLE);
    }

    #[test]
    fn additions_are_read_and_other_versions_are_not() {
        let newer = SAMPLE.replace("no_reply", "solar_flare").replace(r#""mtu""#, r#""x":0,"mtu""#);
        assert_eq!(Status::from_json(&newer).unwrap().peers[0].reason, Some(Reason::Other));
        let newer = SAMPLE.replace("bad_mac1", "solar_flare");
        assert_eq!(Status::from_json(&newer).unwrap().recent_drops.len(), 1);
        assert_eq!(Status::from_json(&SAMPLE.replace(r#""version":1"#, r#""version":2"#)), None);
    }
}
