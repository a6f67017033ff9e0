//! All that crosses the process boundary. Decoding checks each value with the parser that files
//! use, so a message that decodes holds only what a file could.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use pqwg_core::{
    Fingerprint, PeerKey, PeerKeys, Prefix, PresharedKey, PrivateKey, PublicKey, Suite,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

#[cfg(any(fuzzing, test))]
use super::frame;
use super::frame::invalid;
use super::sandbox::User;
use crate::Error;
use crate::config::key_edits::{self, PeerChange, PeerEdit};
use crate::config::{self, Endpoint, invitation, validate};
use crate::privileged::Mark;
use crate::state::State;
use crate::status::Isolation;

/// The parent's first message. It comes with the socket for notices, and any control socket.
#[derive(Serialize, Deserialize)]
pub struct Start {
    pub name: String,
    /// For status alone. A path need not be UTF-8, so it goes as bytes.
    pub config_file: Option<std::ffi::OsString>,
    pub user: User,
    pub threads: Option<NonZeroUsize>,
    pub is_one_conversation: bool,
}

/// From the parent, at any time.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    Stop,
    Reload,
    PathsChanged,
    SocketRemoved,
}

/// From the network process. Most are the methods of [`Privileged`](crate::privileged::Privileged).
#[derive(Serialize, Deserialize)]
pub enum ParentCall {
    Load,
    Review,
    Open,
    LoadState,
    PreUp,
    ListenForMetrics,
    /// Applies what the last `Load` read.
    Apply(Vec<Text<SocketAddr>>),
    PostUp,
    Rebind(Option<u16>, Mark),
    LinkState,
    Unforwarded(Text<IpAddr>, Text<IpAddr>),
    InterfaceIndex(String),
    Resolve(String, u16),
    FollowEndpoints(Vec<Text<SocketAddr>>),
    StoreState(Text<State>),
    StoreKeys(KeyEdits),
    PreDown,
    /// The classical private key, the peers, and the old keys of those that were promoted.
    Save(Option<Secret>, Vec<Peer>, Vec<Text<Fingerprint>>),
    /// The key of a peer whose `PublicKeyFile` is read on demand.
    PublicKey(Text<Fingerprint>),
    Report(Report),
    ReplaceSourcePort,
    /// For IPv6, or else IPv4.
    TcpSocket(bool),
}

/// For the log and the service manager.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Ready {
        port: u16,
        isolation: Isolation,
    },
    Reloading,
    /// With the error, if it failed.
    Reloaded(Option<String>),
    Stopping,
    /// Why it is about to exit with an error.
    Failed(String),
}

/// The reply to `Load`. Lists of peers follow, up to an empty one. Hooks, addresses and all else
/// that concerns the host stay in the parent.
#[derive(Serialize, Deserialize)]
pub struct Loaded {
    private_keys: Vec<(Text<Suite>, Secret)>,
    old_private_keys: Vec<(Text<Suite>, Secret)>,
    key_updates: bool,
    upgrade_to: Option<Text<Suite>>,
    listen_tcp: Option<u16>,
    pub metrics: Option<Text<SocketAddr>>,
    pub save_config: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    text: String,
    is_port_taken: bool,
}

pub type Reply<T> = Result<T, Failure>;

/// A key that stays in one place on the heap, however its message is moved.
#[derive(Serialize)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    pub fn new(key: &[u8; 32]) -> Secret {
        Secret(key.to_vec().into())
    }

    pub fn bytes(&self) -> &[u8; 32] {
        self.0.first_chunk().expect("it is made of 32 bytes")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Secret, D::Error> {
        let key = <&[u8]>::deserialize(deserializer)?.try_into();
        key.map(Secret::new).map_err(serde::de::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    keys: Keys,
    name: Option<String>,
    preshared_key: Option<Secret>,
    endpoint: Option<Text<Endpoint>>,
    allowed_ips: Vec<Text<Prefix>>,
    persistent_keepalive: Option<u16>,
    expires: Option<SystemTime>,
    disabled: bool,
    invitation: Option<Zeroizing<String>>,
}

#[derive(Serialize, Deserialize)]
struct Keys {
    key: Key,
    own_key: Option<Text<Fingerprint>>,
    next_key: Option<Key>,
    next_own_key: Option<Text<Fingerprint>>,
}

#[derive(Serialize, Deserialize)]
enum Key {
    Whole(Text<Suite>, Vec<u8>),
    Named(Text<Suite>, Text<Fingerprint>),
}

#[derive(Serialize, Deserialize)]
pub struct KeyEdits {
    new_keys: Vec<(Text<Suite>, Secret)>,
    peers: Vec<(Text<Fingerprint>, Change)>,
}

#[derive(Serialize, Deserialize)]
enum Change {
    Keys(Box<Keys>, Option<Text<Fingerprint>>),
    EndInvitation,
}

/// A value that goes as its text. serde's own form of an address would lose its IPv6 scope.
pub struct Text<T>(pub T);

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.to_string())
    }
}

impl<'de, T: FromStr> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parsed = <&str>::deserialize(deserializer)?.parse();
        parsed.map(Text).map_err(|_| serde::de::Error::custom("a malformed value"))
    }
}

pub fn to_texts<T>(values: impl IntoIterator<Item = T>) -> Vec<Text<T>> {
    values.into_iter().map(Text).collect()
}

pub fn from_texts<T>(texts: Vec<Text<T>>) -> Vec<T> {
    texts.into_iter().map(|text| text.0).collect()
}

fn to_secrets(keys: &[PrivateKey]) -> Vec<(Text<Suite>, Secret)> {
    keys.iter().map(|key| (Text(key.suite()), Secret::new(key.expose_bytes()))).collect()
}

fn from_secrets(keys: &[(Text<Suite>, Secret)]) -> Vec<PrivateKey> {
    keys.iter().map(|(suite, key)| PrivateKey::from_ref(suite.0, key.bytes())).collect()
}

/// For a key that the file has already.
fn by_name_only(suite: Suite, name: Fingerprint) -> PeerKey {
    PeerKey::on_demand(suite, name, || None)
}

impl Loaded {
    pub fn of(interface: &config::Interface) -> Loaded {
        Loaded {
            private_keys: to_secrets(&interface.private_keys),
            old_private_keys: to_secrets(&interface.old_private_keys),
            key_updates: interface.key_updates,
            upgrade_to: interface.upgrade_to.map(Text),
            listen_tcp: interface.listen_tcp,
            metrics: interface.metrics.map(Text),
            save_config: interface.save_config,
        }
    }

    pub fn into_interface(self) -> config::Interface {
        config::Interface {
            private_keys: from_secrets(&self.private_keys),
            old_private_keys: from_secrets(&self.old_private_keys),
            key_updates: self.key_updates,
            upgrade_to: self.upgrade_to.map(|suite| suite.0),
            listen_tcp: self.listen_tcp,
            metrics: self.metrics.map(|address| address.0),
            save_config: self.save_config,
            ..Default::default()
        }
    }
}

impl Keys {
    /// A key that is not to go whole is only named.
    fn of(keys: &PeerKeys, goes_whole: fn(&PeerKey) -> bool) -> Keys {
        let key = |key: &PeerKey| match goes_whole(key).then(|| key.load()).flatten() {
            Some(whole) => Key::Whole(Text(key.suite()), whole.as_bytes().to_vec()),
            None => Key::Named(Text(key.suite()), Text(key.fingerprint())),
        };
        Keys {
            key: key(&keys.key),
            own_key: keys.own_key.map(Text),
            next_key: keys.next_key.as_ref().map(key),
            next_own_key: keys.next_own_key.map(Text),
        }
    }

    /// `named` makes a key that was only named.
    fn into_keys(self, named: impl Fn(Suite, Fingerprint) -> PeerKey) -> io::Result<PeerKeys> {
        let key = |key| match key {
            Key::Whole(suite, bytes) => {
                PublicKey::from_bytes(suite.0, &bytes).map(PeerKey::from).map_err(invalid)
            }
            Key::Named(suite, name) => Ok(named(suite.0, name.0)),
        };
        let mut keys = PeerKeys::new(key(self.key)?);
        keys.own_key = self.own_key.map(|key| key.0);
        keys.next_key = self.next_key.map(key).transpose()?;
        keys.next_own_key = self.next_own_key.map(|key| key.0);
        Ok(keys)
    }
}

impl KeyEdits {
    pub fn of(edits: &key_edits::KeyEdits) -> KeyEdits {
        let change = |change: &PeerChange| match change {
            PeerChange::Keys(keys, former_next) => {
                let keys = Keys::of(keys, |key| !key.suite().uses_mceliece());
                Change::Keys(keys.into(), former_next.map(Text))
            }
            PeerChange::EndInvitation => Change::EndInvitation,
        };
        let peers = edits.peers.iter().map(|edit| (Text(edit.peer), change(&edit.change)));
        KeyEdits { new_keys: to_secrets(&edits.new_keys), peers: peers.collect() }
    }

    pub fn into_edits(self) -> io::Result<key_edits::KeyEdits> {
        validate::totals(self.peers.len().max(self.new_keys.len()), 0).map_err(invalid)?;
        let edit = |(Text(peer), change)| {
            let change = match change {
                Change::Keys(keys, former_next) => {
                    PeerChange::Keys(keys.into_keys(by_name_only)?, former_next.map(|key| key.0))
                }
                Change::EndInvitation => PeerChange::EndInvitation,
            };
            Ok(PeerEdit { peer, change })
        };
        let peers = self.peers.into_iter().map(edit).collect::<io::Result<_>>()?;
        Ok(key_edits::KeyEdits { new_keys: from_secrets(&self.new_keys), peers })
    }
}

impl Peer {
    /// A key that is not to go whole is only named.
    pub fn of(peer: &config::Peer, goes_whole: fn(&PeerKey) -> bool) -> Peer {
        let config::Peer {
            key: _,
            own_key: _,
            next_key: _,
            next_own_key: _,
            name,
            preshared_key,
            endpoint,
            allowed_ips,
            persistent_keepalive,
            expires,
            disabled,
            invitation,
        } = peer;
        Peer {
            keys: Keys::of(&peer.keys(), goes_whole),
            invitation: invitation.as_deref().map(|it| invitation::to_text(it).to_owned().into()),
            name: name.clone(),
            preshared_key: preshared_key.as_ref().map(|key| Secret::new(key.expose_bytes())),
            endpoint: endpoint.clone().map(Text),
            allowed_ips: to_texts(allowed_ips.iter().copied()),
            persistent_keepalive: persistent_keepalive.and_then(|it| it.as_secs().try_into().ok()),
            expires: *expires,
            disabled: *disabled,
        }
    }

    /// `named` makes a key that was only named.
    pub fn into_peer(
        self,
        named: impl Fn(Suite, Fingerprint) -> PeerKey,
    ) -> io::Result<config::Peer> {
        let keys = self.keys.into_keys(named)?;
        let invitation = self.invitation.map(|text| invitation::parse(&text).map(Box::new));
        Ok(config::Peer {
            key: keys.key,
            own_key: keys.own_key,
            next_key: keys.next_key,
            next_own_key: keys.next_own_key,
            invitation: invitation.transpose().map_err(invalid)?,
            name: self.name,
            preshared_key: self.preshared_key.map(|key| PresharedKey::from_ref(key.bytes())),
            endpoint: self.endpoint.map(|endpoint| endpoint.0),
            allowed_ips: from_texts(self.allowed_ips),
            persistent_keepalive: self
                .persistent_keepalive
                .map(|it| Duration::from_secs(it.into())),
            expires: self.expires,
            disabled: self.disabled,
        })
    }
}

/// The peers to save. `wg` can add only classical ones, so the file has the other keys already.
pub fn check_saved(peers: Vec<Peer>) -> io::Result<Vec<config::Peer>> {
    let prefixes = peers.iter().map(|peer| peer.allowed_ips.len()).sum();
    validate::totals(peers.len(), prefixes).map_err(invalid)?;
    let check = |peer: Peer| {
        let peer = peer.into_peer(by_name_only)?;
        let is_plain = peer.keys() == PeerKeys::new(peer.key.clone()) && peer.invitation.is_none();
        if peer.key.is_on_demand() != peer.key.suite().is_post_quantum() || !is_plain {
            return Err(invalid("a key that wg could not have set"));
        }
        validate::peer(&peer, &config::Interface::default()).map_err(invalid)?;
        Ok(peer)
    };
    peers.into_iter().map(check).collect()
}

impl Start {
    pub fn config_file(&self) -> Option<PathBuf> {
        self.config_file.clone().map(PathBuf::from)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure { text: error.to_string(), is_port_taken: error.is_port_taken() }
    }
}

impl From<Failure> for Error {
    fn from(Failure { text, is_port_taken }: Failure) -> Error {
        if is_port_taken {
            return Error::Network(io::Error::new(io::ErrorKind::AddrInUse, text));
        }
        Error::Host(io::Error::other(text))
    }
}

/// Takes `body` as the parent takes a call, short of acting on it.
#[cfg(any(fuzzing, test))]
pub fn read_call(body: &[u8]) -> io::Result<()> {
    let call = frame::decode(body)?;
    frame::decode::<ParentCall>(&frame::encode(&call)?[4..]).expect("what decodes also encodes");
    match call {
        ParentCall::Save(_, peers, _) => check_saved(peers).map(drop),
        ParentCall::StoreKeys(edits) => edits.into_edits().map(drop),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn peer(suite: Suite) -> config::Peer {
        let mut peer = config::Peer::new(PrivateKey::from_bytes(suite, [1; 32]).public_key());
        peer.name = Some("a b".into());
        peer.preshared_key = Some(PresharedKey::from_bytes([2; 32]));
        peer.endpoint = Some(Endpoint::Address("[fe80::1%7]:5".parse().unwrap()));
        peer.allowed_ips.push("10.0.0.0/8".parse().unwrap());
        peer.persistent_keepalive = Some(Duration::from_secs(25));
        peer.expires = Some(SystemTime::now());
        peer.disabled = true;
        peer
    }

    fn save(peer: &config::Peer, with_key: bool) -> Vec<u8> {
        let peer = Peer::of(peer, if with_key { |_| true } else { |_| false });
        frame::encode(&ParentCall::Save(None, vec![peer], vec![])).unwrap()[4..].to_vec()
    }

    #[test]
    fn the_fuzzers_seeds_are_calls() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fuzz/seeds/parent_call");
        let seed = |name| frame::decode(&std::fs::read(format!("{folder}/{name}")).unwrap());
        assert!(matches!(seed("apply"), Ok(ParentCall::Apply(_))));
        assert!(matches!(seed("state"), Ok(ParentCall::StoreState(_))));
        assert!(matches!(seed("save"), Ok(ParentCall::Save(..))));
    }

    #[test]
    fn a_peer_crosses_unchanged_unless_a_file_could_not_hold_it() {
        let mut classical = peer(Suite::WireGuard);
        let Ok(ParentCall::Save(_, peers, _)) = frame::decode(&save(&classical, true)) else {
            panic!()
        };
        assert_eq!(check_saved(peers).unwrap(), [classical.clone()]);

        classical.name = Some("x\nPostUp = reboot".into());
        assert!(read_call(&save(&classical, true)).is_err());
        assert!(read_call(&save(&peer(Suite::default()), false)).is_ok());
        assert!(read_call(&save(&peer(Suite::default()), true)).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_call_is_taken_or_blamed_on_its_sender(
            damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        ) {
            let mut body = save(&peer(Suite::WireGuard), true);
            for (at, byte) in damage {
                *at.get_mut(&mut body) = byte;
            }
            let blame = read_call(&body).err().map(|error| error.kind());
            prop_assert!(matches!(blame, None | Some(io::ErrorKind::InvalidData)));
        }
    }
}
