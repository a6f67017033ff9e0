//! Tokens, and the exchange that they start.

use super::network::*;
use crate::{
    Change, ClientSettings, DropCause, Event, Invitation, Join, Output, Path, PeerConfig,
    PresharedKey, PrivateKey, Refusal, Suite, Token, TokenError, Welcome,
};

const SUITE: Suite = Suite::L3MlKem768;

/// B is the hub. A stands for the client once it has joined.
fn invited(suite: Suite) -> (Network, Token) {
    let (mut network, carrier) = (Network::new(), key(Token::CARRIER, 9));
    network.add_host(key(suite, A));
    network.add_host(key(suite, B));
    let expires = network.now(B).wall + seconds(3600.0);
    let token = Token::new(&carrier.public_key(), "hub:1", suite, expires, &[1; 32]).unwrap();
    let settings =
        ClientSettings { addresses: vec![inner_address(A).into()], ..Default::default() };
    let mut peer = PeerConfig { key: token.guest_key().into(), ..network.peer_config(A) };
    peer.preshared_key = Some(PresharedKey::from_bytes([2; 32]));
    peer.invitation = Some(Box::new(Invitation::new(token.clone(), settings)));
    network.apply(B, Change::new().set_old_private_keys([carrier]).set_peer(peer));
    (network, token)
}

/// Runs a client for up to a minute. It misses the datagrams from the hub that `loses` picks.
fn join(
    network: &mut Network,
    token: &Token,
    key: PrivateKey,
    mut loses: impl FnMut(&mut Network, usize) -> bool,
) -> Option<Result<Welcome, Refusal>> {
    let seed = crate::crypto::symmetric::hash(&[&network.log.len().to_le_bytes()]);
    let (join, mut out) = (Join::new(token, key, seed, network.now(A)), Output::new());
    let (from, to) = (([203, 0, 113, 1], 7).into(), network.hosts[B].address);
    join.dial(to, network.now(A), &mut out);
    let (mut read, mut count) = (network.log.len(), 0);
    for _ in 0..600 {
        let now = network.now(A);
        let replies: Vec<_> =
            network.log[read..].iter().filter(|it| it.to == from).cloned().collect();
        for mut datagram in replies {
            count += 1;
            if !loses(network, count) {
                join.device().open(
                    [(Path::new(to), &mut datagram.bytes[..])],
                    now,
                    &mut out,
                    |_, _| {},
                );
            }
        }
        read = network.log.len();
        join.device().handle_timeout(now, &mut out);
        while join.device().run_handshake(now, &mut out) {}
        for bytes in out.transmits().flat_map(|transmit| transmit.datagrams()) {
            network.deliver(&Datagram { sent: network.time, from, to, bytes: bytes.to_vec() });
        }
        out.clear();
        network.run(0.1);
        if let Some(outcome) = join.outcome() {
            return Some(outcome);
        }
    }
    None
}

#[test]
fn a_token_becomes_a_working_link_in_any_suite_with_small_keys() {
    for &suite in Suite::ALL.iter().filter(|suite| !suite.uses_mceliece()) {
        let (mut network, token) = invited(suite);
        let welcome = join(&mut network, &token, key(suite, A), |_, _| false).unwrap().unwrap();
        assert_eq!(welcome.hub, key(suite, B).public_key());
        assert_eq!(welcome.settings.addresses, [inner_address(A)]);
        assert!(!network.hosts[B].events.iter().any(|it| matches!(it, Event::Connected { .. })));
        network.dial(A, B, |hub| hub.preshared_key = welcome.preshared_key);
        assert!(network.reaches(A, B) && network.reaches(B, A));
    }
}

#[test]
fn it_survives_the_loss_of_any_datagram_and_a_restart_of_the_hub_at_any() {
    for (at, restarts) in (1..=7).flat_map(|at| [(at, false), (at, true)]) {
        let (mut network, token) = invited(SUITE);
        let loses = |network: &mut Network, count| {
            if restarts && count == at {
                let change = Change::new().set_old_private_keys([key(Token::CARRIER, 9)]);
                let change = change.set_peer(network.link(B).config);
                network.restart(B);
                network.apply(B, change);
            }
            count == at
        };
        assert!(join(&mut network, &token, key(SUITE, A), loses).unwrap().is_ok());
        assert_eq!(network.link(B).config.key.fingerprint(), network.fingerprint(A));
    }
}

#[test]
fn only_the_same_key_gets_the_answer_again_and_only_until_it_is_used() {
    let (mut network, token) = invited(SUITE);
    let attempt =
        |network: &mut Network, number| join(network, &token, key(SUITE, number), |_, _| false);
    let first = attempt(&mut network, A);
    let olds = [key(Token::CARRIER, 9), key(SUITE, B)];
    network.apply(B, Change::new().set_old_private_keys(olds).set_private_key(key(SUITE, 6)));
    assert_eq!(attempt(&mut network, 5), Some(Err(Refusal::InvitationUsed)));
    assert_eq!(attempt(&mut network, A), first);

    let mut peer = network.link(B).config;
    peer.invitation.as_mut().unwrap().is_used = true;
    network.apply(B, Change::new().set_peer(peer));
    assert_eq!(attempt(&mut network, A), Some(Err(Refusal::InvitationUsed)));
}

#[test]
fn an_expired_or_revoked_invitation_and_a_key_in_use_enrol_nobody() {
    let (mut network, token) = invited(SUITE);
    let attempt =
        |network: &mut Network, number| join(network, &token, key(SUITE, number), |_, _| false);
    network.apply(B, Change::new().set_peer(PeerConfig::new(key(SUITE, 5).public_key())));
    for number in [5, B] {
        assert_eq!(attempt(&mut network, number), Some(Err(Refusal::KeyInUse)));
    }
    network.run(3600.0);
    assert_eq!(attempt(&mut network, A), Some(Err(Refusal::InvitationExpired)));
    network.apply(B, Change::new().remove_peer(token.guest_key().fingerprint()));
    assert_eq!(attempt(&mut network, A), None);
}

#[test]
fn a_guest_carries_no_packets() {
    let (mut network, token) = invited(SUITE);
    let (guest, psk) = token.secrets();
    let mut hub = PeerConfig { key: token.hub_key().clone().into(), ..network.peer_config(B) };
    (hub.preshared_key, hub.endpoint) = (Some(psk.clone()), Some(network.hosts[B].address));
    network.apply(A, Change::new().set_private_key(guest.clone()).set_peer(hub));
    assert!(!network.reaches(A, B) && !network.reaches(B, A));
    assert_eq!(network.drops(B, DropCause::SourceNotAllowed), 1);
}

#[test]
fn a_token_is_short_survives_mail_and_shows_any_slip() {
    let (hub, endpoints) = (key(Token::CARRIER, 9).public_key(), "x".repeat(71));
    let token = Token::new(&hub, &endpoints, SUITE, std::time::UNIX_EPOCH, &[1; 32]).unwrap();
    let text = token.expose_text();
    assert!(text.len() < 200 && !format!("{token:?}").contains(&text[60..70]));
    assert_eq!(format!("\u{feff}> “{}\r\n> {}”\n", &text[..70], &text[70..]).parse(), Ok(token));

    for at in 6..text.len() {
        let other = if &text[at..=at] == "A" { "B" } else { "A" };
        for slip in [[&text[..at], other, &text[at + 1..]].concat(), text[..at].to_owned()] {
            assert_eq!(slip.parse::<Token>(), Err(TokenError::Mistyped));
        }
    }
    assert_eq!(text.replacen('1', "2", 1).parse::<Token>(), Err(TokenError::UnknownVersion));
    assert_eq!(hub.to_inline().parse::<Token>(), Err(TokenError::NotAToken));
    assert_eq!(Token::new(&hub, "a\nPostUp=x", SUITE, std::time::UNIX_EPOCH, &[1; 32]), None);
}
