//! What the file lets a network process write, which may have been taken over.

use std::fs;

use pqwg_core::{PeerKey, PublicKey};

use super::*;

fn key(suite: Suite, byte: u8) -> PrivateKey {
    PrivateKey::from_bytes(suite, [byte; 32])
}

fn public(byte: u8) -> PublicKey {
    key(Suite::L1MlKem768, byte).public_key()
}

/// We are 1, and have the peers 2 and 3. The second has the next key 4.
fn text(updates: &str) -> String {
    let [ours, two, three, four] = [
        key(Suite::L1MlKem768, 1).expose_text().to_string(),
        public(2).to_inline(),
        public(3).to_inline(),
        public(4).to_inline(),
    ];
    format!(
        "[Interface]\nPrivateKey = {ours}\nKeyUpdates = {updates}\n\
         [Peer]\nPublicKey = {two}\n[Peer]\nPublicKey = {three}\nNextPublicKey = {four}\n"
    )
}

fn next_of(peer: u8, next: impl Into<PeerKey>, own: u8) -> PeerEdit {
    let mut keys = PeerKeys::new(public(peer));
    keys.next_key = Some(next.into());
    keys.next_own_key = Some(public(own).fingerprint());
    PeerEdit { peer: public(peer).fingerprint(), change: PeerChange::Keys(keys, None) }
}

fn write(text: &str, edits: KeyEdits) -> (Outcomes, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wg0.conf");
    fs::write(&path, text).unwrap();
    (edits.write(&path).unwrap(), fs::read_to_string(&path).unwrap())
}

#[test]
fn only_a_usable_next_key_of_the_peers_own_is_written() {
    use Conflict::*;
    let renamed = PeerEdit {
        peer: public(2).fingerprint(),
        change: PeerChange::Keys(PeerKeys::new(public(9)), None),
    };
    let named_only = PeerKey::on_demand(Suite::L1MlKem768, public(9).fingerprint(), || None);
    let our_secret = PublicKey::from_bytes(Suite::L1MlKem768, &[1; 32]).unwrap();
    for (updates, edit, conflict) in [
        ("off", next_of(2, public(9), 1), FileDiffers),
        ("on", next_of(8, public(9), 1), FileDiffers),
        ("on", next_of(2, public(9), 7), FileDiffers),
        ("on", next_of(3, public(9), 1), FileDiffers),
        ("on", next_of(2, key(Suite::WireGuard, 9).public_key(), 1), FileDiffers),
        ("on", next_of(2, named_only, 1), FileDiffers),
        ("on", renamed, FileDiffers),
        ("on", next_of(2, public(1), 1), KeyInUse),
        ("on", next_of(2, public(3), 1), KeyInUse),
        ("on", next_of(2, public(4), 1), KeyInUse),
        ("on", next_of(2, our_secret, 1), KeyInUse),
    ] {
        let edits = KeyEdits { peers: vec![edit], ..KeyEdits::default() };
        assert_eq!(write(&text(updates), edits), (vec![Err(conflict)], text(updates)));
    }

    let hook = format!("on\nPostUp = wg set %i peer {} endpoint hub:1", public(2).fingerprint());
    for (next, outcome) in [(9, Err(NamedElsewhere)), (2, Ok(()))] {
        let edits = KeyEdits { peers: vec![next_of(2, public(next), 1)], ..KeyEdits::default() };
        assert_eq!(write(&text(&hook), edits).0, [outcome]);
    }

    let peers = vec![next_of(2, public(4), 1), next_of(2, public(9), 1)];
    let (outcomes, written) = write(&text("on"), KeyEdits { peers, ..KeyEdits::default() });
    assert_eq!(outcomes, [Err(KeyInUse), Ok(())]);
    assert_eq!(
        Config::parse(written.as_bytes(), ".").unwrap().peers[0].next_key,
        Some(public(9).into())
    );
}

#[test]
fn a_key_is_made_only_for_a_peer_with_an_endpoint_and_once_for_a_suite() {
    let suites =
        [Suite::L3MlKem768, Suite::L3MlKem768, Suite::L1MlKem768, Suite::WireGuard, Suite::Pqwg];
    let edits =
        KeyEdits { new_keys: suites.map(|suite| key(suite, 9)).into(), ..KeyEdits::default() };
    assert_eq!(write(&text("on"), edits.clone()).1, text("on"));
    let (outcomes, _) = write(&(text("on") + "Endpoint = hub:1\n"), edits);
    assert_eq!(
        outcomes.iter().map(Result::is_ok).collect::<Vec<_>>(),
        [true, false, false, false, false]
    );
}
