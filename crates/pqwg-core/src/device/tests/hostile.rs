//! A peer that has a session, and lies in its control messages.

use crate::control::message::Message;
use crate::control::proof::{Handshakes, Prover};
use crate::control::{NewPair, parts};
use crate::crypto::Secret;
use crate::crypto::symmetric::hash;
use crate::peer_keys::PairName;
use crate::tests::network::*;
use crate::{Change, DropCause, KeyChange, PeerConfig, PrivateKey, Refusal, Suite};

/// The victim leads, so that the liar can answer for any key. Returns both hosts.
fn victim_and_liar(suite: Suite) -> (Network, usize, usize) {
    let network = Network::with_key_updates(suite);
    let victim = if network.fingerprint(A) < network.fingerprint(B) { A } else { B };
    (network, victim, 1 - victim)
}

impl Network {
    fn say(&mut self, host: usize, message: &Message) {
        let peer = self.peer_of(host, 1 - host);
        let parts = parts::split(&message.encode()).collect::<Vec<_>>();
        self.act(host, |device, now, out| device.lock(&peer, now, out).send_plain(parts.iter()));
    }

    /// Answers with an InitHello of `holder`'s for the link `link`, and claims that it is from `claimed`.
    fn lie(&mut self, liar: usize, [holder, claimed]: [&PrivateKey; 2], link: PairName) {
        let (victim, mut random) = (self.hosts[1 - liar].key.public_key(), || Secret::new([7; 32]));
        let pair = NewPair { own: holder.public_key().fingerprint(), theirs: victim.clone() };
        let (_, init_hello) =
            Handshakes::new(vec![holder.clone()], (link, None), &mut random).start(&pair).unwrap();
        self.say(
            liar,
            &Message::Answer { key: claimed.public_key(), to: victim.fingerprint(), init_hello },
        );
        self.run(0.1);
    }

    fn own_link(&self) -> PairName {
        PairName { own: self.fingerprint(A), theirs: self.fingerprint(B) }
    }

    #[track_caller]
    fn assert_declined(&mut self, victim: usize, why: Refusal) {
        self.run(3.0);
        let link = self.link(victim);
        assert_eq!(link.key_change, Some(KeyChange::Declined(why)));
        assert_eq!(link.config.key.fingerprint(), self.fingerprint(1 - victim));
        assert!(self.reaches(victim, 1 - victim));
    }
}

#[test]
fn a_key_that_it_does_not_hold() {
    for suite in [Suite::WireGuard, Suite::L3MlKem768] {
        let (mut network, victim, liar) = victim_and_liar(suite);
        network.lie(liar, [&key(suite, 5), &key(suite, 6)], network.own_link());
        network.assert_declined(victim, Refusal::BadProof);
    }
}

/// The key's holder is the liar's peer too, and makes the proof for that link.
#[test]
fn a_relayed_proof() {
    for suite in [Suite::WireGuard, Suite::L3MlKem768] {
        let (mut network, victim, liar) = victim_and_liar(suite);
        let (holder, mut random) = (key(suite, 5), || Secret::new([7; 32]));
        let pair = NewPair {
            own: holder.public_key().fingerprint(),
            theirs: key(suite, victim).public_key(),
        };
        let reverse = NewPair { own: pair.theirs.fingerprint(), theirs: holder.public_key() };
        let other_link = PairName { own: network.fingerprint(liar), theirs: pair.own };
        for (link, holds) in [(network.own_link(), true), (other_link, false)] {
            let mut prover = Handshakes::new(vec![holder.clone()], (link, None), &mut random);
            let (initiator, init_hello) = prover.start(&pair).unwrap();
            let mut coins = || Secret::new([8; 32]);
            let mut verifier =
                Handshakes::new(vec![key(suite, victim)], (network.own_link(), None), &mut coins);
            let proof = verifier.respond(&reverse, &init_hello).filter(|(resp_hello, expected)| {
                prover.finish(&pair, initiator, resp_hello) == Some(*expected)
            });
            assert_eq!(proof.is_some(), holds, "{suite}");
        }

        network.lie(liar, [&holder, &holder], other_link);
        network.say(liar, &Message::Confirmation([0; 16]));
        network.run(3.0);
        assert_eq!(network.link(victim).config.keys(), network.peer_config(liar).keys());
    }
}

#[test]
fn an_ordinary_init_hello_as_a_proof() {
    let (mut network, victim, liar) = victim_and_liar(Suite::WireGuard);
    let honest = network.add_host(key(Suite::WireGuard, 5));
    network.dial(honest, victim, |_| {});
    let datagram = network.intercept(|it| it.send(honest, victim, b"hello")).remove(0);
    let (key, to) = (key(Suite::WireGuard, 5).public_key(), network.fingerprint(victim));
    network.say(liar, &Message::Answer { key, to, init_hello: datagram.bytes[8..116].to_vec() });
    network.assert_declined(victim, Refusal::BadProof);
}

#[test]
fn a_key_that_it_holds_but_that_is_anothers() {
    let suite = Suite::WireGuard;
    for as_next in [false, true] {
        let mut network = Network::with_key_updates(suite);
        let mut other = PeerConfig::new(key(suite, 5 + usize::from(as_next)).public_key());
        other.next_key = Some(key(suite, 5).public_key().into()).filter(|_| as_next);
        network.apply(B, Change::new().set_peer(other.clone()));
        network.rotate(A, &key(suite, 5));
        network.run(0.5);
        let hub = &network.hosts[B].device;
        assert_eq!(hub.peer(other.key.fingerprint(), network.now(B)).unwrap().config, other);
        assert_eq!(network.link(B).config.keys(), network.peer_config(A).keys());
        assert_eq!(network.link(B).key_change, Some(KeyChange::Declined(Refusal::KeyInUse)));
    }
}

#[test]
fn a_weaker_suite_from_either_side() {
    for victim in [A, B] {
        for weaker in [Suite::WireGuard, Suite::L2MlKem1024, Suite::L3MlKem768] {
            let mut network = Network::with_key_updates(Suite::L3MlKem1024);
            network.apply(victim, Change::new().set_private_key(key(weaker, victim)));
            network.say(1 - victim, &Message::Offer(key(weaker, 5).public_key()));
            network.assert_declined(victim, Refusal::Weaker);
        }
    }
}

#[test]
fn an_offer_in_a_session_of_the_old_pair() {
    let mut network = Network::with_key_updates(Suite::WireGuard);
    let offer = Message::Offer(key(Suite::L3MlKem768, 6).public_key());
    let stolen = network.intercept(|it| it.say(B, &offer));
    network.rotate(B, &key(Suite::WireGuard, 5));
    network.run(1.0);
    stolen.iter().for_each(|datagram| network.deliver(datagram));
    assert_eq!(network.drops(A, DropCause::WrongKeyPair), 2);
    assert_eq!(network.hosts[A].device.private_keys().len(), 1);
}

#[test]
fn a_flood_of_offers_gets_a_few_answers_and_one_key() {
    let mut network = Network::with_key_updates(Suite::WireGuard);
    network.hosts[B].frozen = true;
    for number in 0..2000u32 {
        let bytes = hash(&[&number.to_le_bytes()]);
        let key = crate::PublicKey::from_bytes(Suite::L1MlKem768, &bytes).unwrap();
        network.say(B, &Message::Offer(key));
        network.run(0.001);
    }
    network.run(0.1);
    assert!(network.drops(A, DropCause::Overloaded) > 1900);
    assert_eq!(network.hosts[A].device.private_keys().len(), 2);
    assert_eq!(network.link(A).config.next_key, None);
    assert!(network.reaches(A, B));
}
