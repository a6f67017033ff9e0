//! One end of a link: the real rules and the real machine, with a disk, and ideal cryptography.
//!
//! What is modelled is the part of `device/` around them: it drops the machine when the pair in use
//! changes, and takes control messages only from sessions of that pair.

use std::hash::{Hash, Hasher};

use crate::control::message::Message;
use crate::control::proof::Prover;
use crate::control::succession::{Succession, View};
use crate::control::{Action, Input, NewPair, Request};
use crate::crypto::symmetric::{Mac, mac};
use crate::keyring::Policy;
use crate::peer_keys::{PairName, newest};
use crate::tests::network::key;
use crate::{Fingerprint, PeerKey, PeerKeys, PublicKey, Refusal, Suite};

/// What the owner does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Command {
    Rotate(Suite),
    Retire,
}

/// On the network. Each pair is named as its sender does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Packet {
    InitHello(PairName),
    RespHello(PairName),
    InitConf(PairName),
    Control(PairName, Vec<u8>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Receive(Packet),
    /// With the pair at this place in the list.
    Dial(usize),
    Tick,
    Collect,
    Write,
    FailToWrite,
    Crash,
    /// The owner's next command.
    Obey,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Update {
    Confirmed(PeerKeys),
    Proposed(PeerKeys),
    KeyWanted(Suite),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Side {
    /// It numbers its keys from here.
    first_key: usize,
    pub has_fixed_endpoint: bool,
    pub commands: &'static [Command],

    // On disk.
    pub own: Vec<PublicKey>,
    made: Vec<PublicKey>,
    pub upgrade_to: Option<Suite>,
    pub keys: PeerKeys,

    // In memory.
    pub session: Option<PairName>,
    machine: Succession<()>,
    request: Option<Request>,
    writing: Option<Update>,
}

/// What a step sends, and whether it asks for a handshake.
#[derive(Clone, Default)]
pub struct Effects {
    pub sent: Vec<Packet>,
    pub dials: bool,
}

pub fn mirrored(pair: PairName) -> PairName {
    PairName { own: pair.theirs, theirs: pair.own }
}

impl Side {
    pub fn new(suite: Suite, [ours, theirs]: [usize; 2], commands: &'static [Command]) -> Side {
        let own = vec![key(suite, ours).public_key()];
        Side {
            first_key: ours,
            has_fixed_endpoint: true,
            commands,
            made: own.clone(),
            own,
            upgrade_to: None,
            keys: PeerKeys::new(key(suite, theirs).public_key()),
            session: None,
            machine: Succession::default(),
            request: None,
            writing: None,
        }
    }

    pub fn in_force(&self) -> PeerKeys {
        self.session.map_or(self.keys.clone(), |pair| self.keys.after(pair, &self.own, true))
    }

    pub fn pairs_of(&self, keys: &PeerKeys) -> Vec<PairName> {
        keys.pairs(&self.own).into_iter().map(PairName::of).collect()
    }

    fn view<'a>(&'a self, keys: &'a PeerKeys) -> View<'a> {
        let policy = Policy { key_updates: true, upgrade_to: self.upgrade_to };
        View {
            keys,
            is_stored: *keys == self.keys,
            own: &self.own,
            policy,
            has_fixed_endpoint: self.has_fixed_endpoint,
        }
    }

    /// Whether `later` is `earlier`, or a key of this side that may follow it.
    pub fn may_follow(&self, earlier: Fingerprint, later: Fingerprint) -> bool {
        let find = |name| self.made.iter().enumerate().find(|(_, key)| key.fingerprint() == name);
        let (Some((first, earlier)), Some((second, later))) = (find(earlier), find(later)) else {
            return false;
        };
        if earlier.suite() == later.suite() {
            first <= second
        } else {
            earlier.suite().can_move_to(later.suite())
        }
    }

    pub fn is_at_rest(&self) -> bool {
        self.request.is_none() && self.writing.is_none()
    }

    pub fn outline(&self) -> Side {
        let (machine, request, writing) = Default::default();
        Side { machine, request, writing, ..self.clone() }
    }

    pub fn take(&mut self, step: &Step) -> Effects {
        let mut effects = Effects::default();
        let pairs = self.pairs_of(&self.in_force());
        match step {
            Step::Dial(place) => {
                effects.sent.extend(pairs.get(*place).copied().map(Packet::InitHello))
            }
            Step::Receive(Packet::Control(pair, bytes))
                if self.session == Some(mirrored(*pair)) =>
            {
                self.give(Input::Received(Message::decode(bytes).unwrap()), &mut effects);
            }
            Step::Receive(Packet::InitHello(pair)) if pairs.contains(&mirrored(*pair)) => {
                effects.sent.push(Packet::RespHello(mirrored(*pair)));
            }
            Step::Receive(Packet::RespHello(pair)) if pairs.contains(&mirrored(*pair)) => {
                effects.sent.push(Packet::InitConf(mirrored(*pair)));
                self.confirm(mirrored(*pair), &mut effects);
            }
            Step::Receive(Packet::InitConf(pair)) if pairs.contains(&mirrored(*pair)) => {
                self.confirm(mirrored(*pair), &mut effects);
            }
            Step::Receive(_) => {}
            Step::Tick => self.give(Input::Tick, &mut effects),
            Step::Collect if self.writing.is_none() => self.writing = self.collect(),
            Step::Collect => {}
            Step::Write => self.write(&mut effects),
            Step::FailToWrite => {
                if let Some(Update::Proposed(_) | Update::KeyWanted(_)) = self.writing.take() {
                    self.give(Input::NotGranted(Refusal::NotStored), &mut effects);
                }
            }
            Step::Crash => {
                (self.session, self.machine, self.request, self.writing) = Default::default()
            }
            Step::Obey => self.obey(&mut effects),
        }
        effects
    }

    fn give(&mut self, input: Input, effects: &mut Effects) {
        let Some(pair) = self.session else { return };
        let (keys, mut machine) = (self.in_force(), std::mem::take(&mut self.machine));
        match machine.step(&self.view(&keys), input, &mut Ideal(pair)) {
            Some(Action::Send(message)) => {
                effects.sent.push(Packet::Control(pair, message.encode().to_vec()))
            }
            Some(Action::Ask(request)) => self.request = Some(request),
            Some(Action::Dial) => effects.dials = true,
            Some(Action::Finish(_)) | None => {}
        }
        self.machine = machine;
    }

    fn confirm(&mut self, pair: PairName, effects: &mut Effects) {
        if self.session.replace(pair) != Some(pair) {
            (self.machine, self.request) = Default::default();
        }
        self.give(Input::Connected, effects);
    }

    fn collect(&mut self) -> Option<Update> {
        if self.in_force() != self.keys {
            return Some(Update::Confirmed(self.in_force()));
        }
        match self.request.take()? {
            Request::MakeKey(suite) => Some(Update::KeyWanted(suite)),
            request => request.applied_to(&self.keys, &self.own).map(Update::Proposed),
        }
    }

    fn write(&mut self, effects: &mut Effects) {
        match self.writing.take() {
            Some(Update::Confirmed(keys) | Update::Proposed(keys)) => self.keys = keys,
            Some(Update::KeyWanted(suite)) if newest(&self.own, suite).is_none() => {
                self.make_key(suite)
            }
            _ => return,
        }
        self.give(Input::Configured, effects);
    }

    fn make_key(&mut self, suite: Suite) {
        let count = self.made.iter().filter(|key| key.suite() == suite).count();
        self.made.push(key(suite, self.first_key + count).public_key());
        self.own.extend(self.made.last().cloned());
    }

    fn obey(&mut self, effects: &mut Effects) {
        match self.commands.split_off_first() {
            Some(&Command::Rotate(suite)) => {
                self.make_key(suite);
                self.upgrade_to = Some(suite);
            }
            Some(Command::Retire) => {
                let (needed, all) = (self.keys.needed_keys(&self.own), self.own.clone());
                let is_newest = |key: &PublicKey| newest(&all, key.suite()) == Some(key);
                self.own.retain(|key| is_newest(key) || needed.contains(&key.fingerprint()));
            }
            None => return,
        }
        self.give(Input::Configured, effects);
    }
}

/// A proof names its keys and its link, and can't be forged. It has no randomness, so an old one
/// is as good as a new one, which is worse than the real thing.
struct Ideal(PairName);

impl Ideal {
    fn tag(&self, pair: &NewPair) -> Mac {
        let mut names = [self.0.own, self.0.theirs, pair.own, pair.theirs.fingerprint()];
        names[..2].sort();
        names[2..].sort();
        mac(&[0; 32], names.map(|name| *name.as_bytes()).as_flattened())
    }
}

impl Prover for Ideal {
    type Initiator = ();

    fn start(&mut self, pair: &NewPair) -> Option<((), Vec<u8>)> {
        let mut init_hello = self.tag(pair).to_vec();
        init_hello.resize(crate::wire::Hello::Init.layout(pair.theirs.suite()).body_len, 0);
        Some(((), init_hello))
    }

    fn respond(&mut self, pair: &NewPair, init_hello: &[u8]) -> Option<(Vec<u8>, Mac)> {
        let tag = self.tag(pair);
        init_hello.starts_with(&tag).then(|| (tag.to_vec(), tag))
    }

    fn finish(&mut self, pair: &NewPair, (): (), resp_hello: &[u8]) -> Option<Mac> {
        Some(self.tag(pair)).filter(|tag| tag == resp_hello)
    }
}

impl Hash for PublicKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint().hash(state);
    }
}

impl Hash for PeerKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fingerprint().hash(state);
    }
}
