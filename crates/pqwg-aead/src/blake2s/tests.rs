use blake2::digest::{Digest as _, KeyInit, Mac, consts::U16};
use blake2::{Blake2s256, Blake2sMac};

use super::*;

fn library_hash(message: &[u8]) -> [u8; 32] {
    Blake2s256::digest(message).into()
}

fn library_hmac(key: &[u8; 32], message: &[u8]) -> [u8; 32] {
    let keyed = |pad, rest: &[u8]| library_hash(&[&padded(key, pad), rest].concat());
    keyed(0x5c, &keyed(0x36, message))
}

/// For the constant-time check, since a hash runs only what won the timing.
pub(crate) fn hash_on_every_backend(secret: &[u8; 32]) {
    for backend in Backend::supported() {
        std::hint::black_box(Hmac::on(backend, secret).tag_and_hash(&[secret], &[secret]));
    }
}

#[test]
fn every_length_and_split_agrees_with_the_library() {
    let bytes: Vec<u8> = (0..=255).collect();
    let key = [0xa5; 32];
    for len in 0..=200 {
        let message = &bytes[..len];
        let (digest, tag) = (library_hash(message), library_hmac(&key, message));
        let library_mac = |key: &[u8]| -> [u8; 16] {
            let keyed = Blake2sMac::<U16>::new_from_slice(key).unwrap();
            keyed.chain_update(message).finalize().into_bytes().into()
        };
        assert_eq!(mac(&key, message), library_mac(&key));
        assert_eq!(mac(&[1; 16], message), library_mac(&[1; 16]));
        for hmac in Backend::supported().map(|backend| Hmac::on(backend, &key)) {
            for split in 0..=len {
                let parts = [&message[..split], &[], &message[split..], &[]];
                assert_eq!((hash(&parts), hmac.tag(&parts)), (digest, tag));
                assert_eq!(hmac.tag_and_hash(&parts, &parts[..1]), (tag, library_hash(parts[0])));
                assert_eq!(
                    hmac.tag_and_hash(&parts[..1], &parts),
                    (library_hmac(&key, parts[0]), digest)
                );
            }
        }
    }
}

/// The self-test of RFC 7693, appendix E: a hash of 48 keyed and unkeyed hashes.
#[test]
fn every_backend_matches_the_vectors_of_rfc_7693() {
    fn fibonacci_bytes(len: usize) -> Vec<u8> {
        let start = (0xdead_4bad_u32.wrapping_mul(len as u32), 1);
        let pairs = std::iter::successors(Some(start), |&(a, b)| Some((b, a.wrapping_add(b))));
        pairs.skip(1).take(len).map(|(_, sum)| (sum >> 24) as u8).collect()
    }
    for backend in Backend::supported() {
        let mut digests = Vec::new();
        for digest_len in [16, 20, 28, 32] {
            let key = padded(&fibonacci_bytes(digest_len), 0);
            for message in [0, 3, 64, 65, 255, 1024].map(fibonacci_bytes) {
                let plain = backend.start(0, digest_len).finish(&[&message]);
                let keyed = backend.start(digest_len, digest_len).finish(&[&key, &message]);
                digests.extend_from_slice(&plain[..digest_len]);
                digests.extend_from_slice(&keyed[..digest_len]);
            }
        }
        assert_eq!(
            hex::encode(backend.start(0, 32).finish(&[&digests])),
            "6a411f08ce25adcdfb02aba641451cec53c598b24f4fc787fbdc88797f4c1dfe"
        );
    }
}
