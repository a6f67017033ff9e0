//! Random reloads, calls, `wg` edits and failures, on a real event loop over a fake host. After
//! each, the core and the host must agree with a naive model.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use pqwg_core::{Fingerprint, Prefix, PresharedKey, PrivateKey, Suite};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option, sample};

use super::{Options, Runtime, spawn};
use crate::config::{Config, Endpoint, Peer};
use crate::control::wg::{PeerSet, PrefixEdit, Set};
use crate::control::{PeerChanges, Request, endpoint_address};
use crate::datapath::ChannelLink;
use crate::host::fake::Fake;
use crate::privileged::{LinkSource, Local};

/// Key 0 is our own, and the odd ones are post-quantum.
const KEYS: u8 = 7;

#[derive(Clone, Debug)]
enum Step {
    Configure(Vec<Peer>),
    SetPeer(Box<Peer>),
    RemovePeer(Fingerprint),
    /// Peers to remove, and peers to set.
    Peers(Vec<Fingerprint>, Vec<Peer>),
    /// Whether it replaces all peers, and for each peer whether it is removed or starts afresh.
    Wg(bool, Vec<(Peer, bool, bool)>),
}

#[derive(Clone, Default)]
struct Model {
    configured: Vec<Peer>,
    /// Each with the address in use.
    running: Vec<(Peer, Option<SocketAddr>)>,
    former: Vec<Fingerprint>,
}

fn key(number: u8) -> PrivateKey {
    let suite = if number % 2 == 1 { Suite::default() } else { Suite::WireGuard };
    PrivateKey::from_bytes(suite, [number + 1; 32])
}

fn config(peers: Vec<Peer>) -> Config {
    let mut config = Config::default();
    config.interface.private_keys.push(key(0));
    config.peers = peers;
    config
}

fn any_peer() -> impl Strategy<Value = Peer> {
    let keys: Vec<_> =
        (0..KEYS * 8).map(|n| key(n.min(1) * (1 + n % (KEYS - 1))).public_key()).collect();
    let prefixes = ["10.0.0.1/32", "10.0.0.2/32", "10.0.0.0/24", "fd00::/8", "0.0.0.0/0"];
    let prefixes = sample::select(prefixes.map(|it| it.parse::<Prefix>().unwrap()).to_vec());
    let settings = (option::of("[ab]"), option::of(1..3u8), option::of(1..3u16), 0..40);
    (sample::select(keys), collection::vec(prefixes, 0..3), settings).prop_map(
        |(key, allowed_ips, (name, secret, port, dice))| Peer {
            name,
            preshared_key: secret.map(|byte| PresharedKey::from_bytes([byte; 32])),
            endpoint: port.map(|port| Endpoint::Address(([127, 0, 0, 1], port).into())),
            allowed_ips,
            persistent_keepalive: (dice == 0).then_some(Duration::MAX),
            ..Peer::new(key)
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    let rarely = || prop::bool::weighted(0.25);
    prop_oneof![
        collection::vec(any_peer(), 0..4).prop_map(Step::Configure),
        any_peer().prop_map(|peer| Step::SetPeer(peer.into())),
        any_peer().prop_map(|peer| Step::RemovePeer(peer.key.fingerprint())),
        (
            collection::vec(any_peer().prop_map(|peer| peer.key.fingerprint()), 0..2),
            collection::vec(any_peer(), 0..4)
        )
            .prop_map(|(removed, set)| Step::Peers(removed, set)),
        (rarely(), collection::vec((any_peer(), rarely(), rarely()), 0..4))
            .prop_map(|(replace, peers)| Step::Wg(replace, peers)),
    ]
}

fn request(step: Step) -> Request {
    let edit = |(peer, remove, afresh): (Peer, bool, bool)| {
        let set = PeerSet {
            remove,
            preshared_key: peer.preshared_key.clone().map(Some),
            endpoint: endpoint_address(&peer),
            replace_allowed_ips: afresh,
            allowed_ips: peer.allowed_ips.iter().copied().map(PrefixEdit::Add).collect(),
            ..PeerSet::default()
        };
        (peer.key.fingerprint(), set)
    };
    match step {
        Step::Configure(peers) => Request::Configure(Box::new(config(peers))),
        Step::SetPeer(peer) => Request::Peers(PeerChanges::new().set_peer(*peer)),
        Step::RemovePeer(peer) => Request::Peers(PeerChanges::new().remove_peer(peer)),
        Step::Peers(removed, set) => {
            let changes = removed.into_iter().fold(PeerChanges::new(), PeerChanges::remove_peer);
            Request::Peers(set.into_iter().fold(changes, PeerChanges::set_peer))
        }
        Step::Wg(replace_peers, peers) => {
            let peers = peers.into_iter().map(edit).collect();
            Request::Wg(Set { replace_peers, peers, ..Set::default() })
        }
    }
}

impl Model {
    /// `None` if the step must be refused.
    fn after(&self, step: Step) -> Option<Model> {
        let (mut next, own) = (self.clone(), key(0).public_key().into());
        match step {
            Step::Configure(peers) => {
                self.configured.iter().for_each(|old| next.forget(old.key.fingerprint()));
                next.running.clear();
                for mut peer in peers {
                    if next.configured.iter().any(|earlier| earlier.key == peer.key) {
                        return None;
                    }
                    next.set(self, peer.clone(), &own)?;
                    let was_configured = self.configured.iter().find(|old| old.key == peer.key);
                    let from_wg =
                        self.find(&peer).and_then(|(old, _)| old.preshared_key).filter(|key| {
                            was_configured.is_none_or(|old| old.preshared_key.as_ref() != Some(key))
                        });
                    next.running.last_mut()?.0.preshared_key =
                        peer.preshared_key.take().or(from_wg);
                }
            }
            Step::SetPeer(peer) => next.set(self, *peer, &own)?,
            Step::RemovePeer(peer) => {
                let mut known = self.configured.iter().chain(self.running.iter().map(|it| &it.0));
                known.find(|known| known.key.fingerprint() == peer)?;
                next.forget(peer);
            }
            Step::Peers(removed, set) => {
                let named = set.iter().map(|peer| peer.key.fingerprint()).chain(removed.clone());
                if named.collect::<BTreeSet<_>>().len() < removed.len() + set.len() {
                    return None;
                }
                let set = set.into_iter().map(|peer| Step::SetPeer(peer.into()));
                for step in removed.into_iter().map(Step::RemovePeer).chain(set) {
                    next = next.after(step)?;
                }
            }
            Step::Wg(replace, edits) => {
                next.running.retain(|_| !replace);
                for (edit, remove, afresh) in edits.into_iter().filter(|it| it.0.key != own) {
                    let current = next.find(&edit);
                    next.running.retain(|(peer, _)| peer.key != edit.key);
                    if !remove {
                        next.edit_as_wg(self, current, edit, afresh)?;
                    }
                }
            }
        }
        Some(next)
    }

    fn find(&self, like: &Peer) -> Option<(Peer, Option<SocketAddr>)> {
        self.running.iter().find(|(peer, _)| peer.key == like.key).cloned()
    }

    fn forget(&mut self, peer: Fingerprint) {
        let gone = self.configured.extract_if(.., |it| it.key.fingerprint() == peer);
        self.former.extend(gone.filter(|it| it.key.suite().is_post_quantum()).map(|_| peer));
        self.running.retain(|(it, _)| it.key.fingerprint() != peer);
    }

    fn set(&mut self, before: &Model, peer: Peer, own: &pqwg_core::PeerKey) -> Option<()> {
        if peer.key == *own || peer.persistent_keepalive.is_some() {
            return None;
        }
        let address = match before.find(&peer) {
            Some((old, address)) if old.endpoint == peer.endpoint => address,
            old => endpoint_address(&peer).or(old.and_then(|(_, address)| address)),
        };
        self.forget(peer.key.fingerprint());
        self.former.retain(|former| *former != peer.key.fingerprint());
        for other in &mut self.configured {
            other.allowed_ips.retain(|prefix| !peer.allowed_ips.contains(prefix));
        }
        self.configured.push(peer.clone());
        self.run(peer, address);
        Some(())
    }

    fn run(&mut self, peer: Peer, address: Option<SocketAddr>) {
        for (other, _) in &mut self.running {
            other.allowed_ips.retain(|prefix| !peer.allowed_ips.contains(prefix));
        }
        self.running.push((peer, address));
    }

    fn edit_as_wg(
        &mut self,
        before: &Model,
        current: Option<(Peer, Option<SocketAddr>)>,
        edit: Peer,
        afresh: bool,
    ) -> Option<()> {
        if self.former.contains(&edit.key.fingerprint()) {
            return None;
        }
        // A peer that is named again keeps its name, and where it is.
        let (mut peer, mut address) = current.unwrap_or_else(|| {
            let blank = Peer::new(edit.key.clone());
            let configured = self.configured.iter().find(|peer| peer.key == edit.key);
            match before.find(&edit) {
                Some((old, at)) => (Peer { name: old.name, endpoint: old.endpoint, ..blank }, at),
                None => (Peer { name: configured.and_then(|it| it.name.clone()), ..blank }, None),
            }
        });
        if let Some(given) = endpoint_address(&edit).filter(|&given| Some(given) != address) {
            (peer.endpoint, address) = (edit.endpoint, Some(given));
        }
        peer.preshared_key = edit.preshared_key.or(peer.preshared_key);
        peer.allowed_ips.retain(|_| !afresh);
        peer.allowed_ips.extend(edit.allowed_ips);
        self.run(peer, address);
        Some(())
    }
}

type View = (Option<String>, Option<PresharedKey>, Option<SocketAddr>, BTreeSet<Prefix>);

fn view_of_core(runtime: &Runtime) -> BTreeMap<Fingerprint, View> {
    let view = |pqwg_core::PeerStatus { config, .. }| {
        let name = runtime.control.peer(config.key.fingerprint()).unwrap().name.clone();
        let prefixes = config.allowed_ips.into_iter().collect();
        (config.key.fingerprint(), (name, config.preshared_key, config.endpoint, prefixes))
    };
    let peers = runtime.device.peers(crate::sys::clock::now());
    assert_eq!(peers.len(), runtime.status().peers.len());
    peers.into_iter().map(view).collect()
}

async fn follow(steps: Vec<(Step, bool)>) {
    let (host, (link, _packets)) = (Fake::default(), ChannelLink::pair().unwrap());
    let options = Options {
        name: "test".into(),
        config_file: None,
        privileged: Arc::new(Local::new("test", LinkSource::Channel, None).on_host(host.host())),
        has_socket: true,
        has_state_file: false,
        threads: None,
        cores: NonZeroUsize::MIN,
        confinement: Default::default(),
        max_connections: 0,
        isolation: None,
        after_large_change: || {},
        serve_metrics: |_, _, _| unreachable!(),
    };
    // `wg` would take a post-quantum fingerprint that it has never seen for a classical key.
    let post_quantum = (1..KEYS).step_by(2).map(|it| Peer::new(key(it).public_key()));
    let first = (Step::Configure(post_quantum.collect()), false);

    let (started, start) = tokio::sync::oneshot::channel();
    let tunnel = spawn(options, Some(config(vec![])), Some(Box::new(link)), started).unwrap();
    start.await.unwrap();
    let mut model = Model::default();
    for (step, host_fails) in std::iter::once(first).chain(steps) {
        host.fail_next(host_fails);
        let expected = model.after(step.clone());
        let expected = expected.filter(|_| !host_fails || matches!(step, Step::Wg(..)));
        let outcome = tunnel.handle.change(request(step)).await;
        assert_eq!(outcome.is_ok(), expected.is_some(), "{outcome:?}");
        model = expected.unwrap_or(model);

        let view = |(peer, address): (Peer, _)| {
            let prefixes = peer.allowed_ips.into_iter().collect();
            (peer.key.fingerprint(), (peer.name, peer.preshared_key, address, prefixes))
        };
        let expected: BTreeMap<_, View> = model.running.iter().cloned().map(view).collect();
        assert_eq!(tunnel.handle.query(view_of_core).await.unwrap(), expected);
        let routes = model.configured.iter().flat_map(|peer| peer.allowed_ips.clone());
        assert_eq!(BTreeSet::from_iter(host.routes()), routes.collect(), "wg adds no route");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_core_and_the_host_follow_the_model(
        steps in collection::vec((any_step(), prop::bool::weighted(0.15)), 1..30),
    ) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(follow(steps));
    }
}
