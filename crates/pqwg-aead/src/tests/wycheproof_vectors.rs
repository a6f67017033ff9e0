//! Project Wycheproof's ChaCha20-Poly1305 cases.
//!
//! Our interface has no associated data, and nonces that start with four zero bytes. No case has
//! both, so each half of the AEAD gets the cases that it can take.

use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use wycheproof::aead::{Test, TestName, TestSet};

use super::Subject;
use super::poly1305::{check_poly1305, defined_tag, padded};
use crate::{Key, Packet, TAG_LEN};

fn cases() -> impl Iterator<Item = Test> {
    let groups = TestSet::load(TestName::ChaCha20Poly1305).expect("the crate has it").test_groups;
    groups.into_iter().filter(|group| group.nonce_size == 96).flat_map(|group| group.tests)
}

/// The definition must give Wycheproof's verdict, and every kernel the definition's tag for the same
/// key and blocks. They were chosen to strain the carries.
#[test]
fn every_poly1305_takes_the_blocks() {
    let mut count = 0;
    for case in cases() {
        let mut key = [0; 32];
        ChaCha20::new_from_slices(&case.key, &case.nonce).unwrap().apply_keystream(&mut key);
        let is_authentic = defined_tag(&key, &case.aad, &case.ct) == *case.tag;
        assert_eq!(is_authentic, !case.result.must_fail(), "case {}", case.tc_id);

        let mut blocks = [padded(&case.aad), padded(&case.ct)].concat();
        check_poly1305(&key, &mut blocks.clone());
        blocks
            .extend([case.aad.len(), case.ct.len()].map(|len| (len as u64).to_le_bytes()).concat());
        check_poly1305(&key, &mut blocks);
        count += 1;
    }
    assert!(count >= 316, "{count}");
}

#[test]
fn every_chacha20_gives_the_ciphertexts() {
    let cases: Vec<_> = cases().filter(|case| case.nonce[..4] == [0; 4]).collect();
    assert!(cases.len() >= 10);
    for case in cases {
        let key = Key::new(case.key[..].try_into().unwrap());
        let counter = u64::from_le_bytes(case.nonce[4..].try_into().unwrap());
        for (subject, count) in Subject::all().flat_map(|subject| [(subject, 1), (subject, 19)]) {
            let mut texts = vec![[&case.pt[..], &[0; TAG_LEN]].concat(); count];
            let mut batch: Vec<_> = texts.iter_mut().map(|data| Packet { counter, data }).collect();
            subject.seal(&key, &mut batch);
            let all_match = texts.iter().all(|text| text.starts_with(&case.ct));
            assert!(all_match, "case {} on {}", case.tc_id, subject.name());
        }
    }
}
