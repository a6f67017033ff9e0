//! Every kernel against PQClean's Classic McEliece, in both directions and with both sides' keys.

use pqcrypto_classicmceliece::mceliece460896 as pqclean;
use pqcrypto_traits::kem::{Ciphertext, PublicKey, SecretKey, SharedSecret};
use pqwg_tests::secrets::assert_wipes_its_stack;

use super::{KEYS, kernels, noise};
use crate::CIPHERTEXT_LEN;
use crate::encapsulate::Matrix;
use crate::pqclean::{Decapsulator, STACK_BYTES};

/// The library keeps whole public keys, and a matrix as large, on the stack.
fn on_a_large_stack(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::Builder::new().stack_size(32 << 20).spawn(test);
    thread.expect("a thread").join().expect("no panic");
}

fn exchange(public: &[u8], secret: &[u8]) {
    let their_public = pqclean::PublicKey::from_bytes(public).unwrap();
    let their_secret = pqclean::SecretKey::from_bytes(secret).unwrap();
    let theirs = |ciphertext: &[u8]| {
        pqclean::decapsulate(&Ciphertext::from_bytes(ciphertext).unwrap(), &their_secret)
    };
    let matrix = Matrix::from_rows(public);
    for kernel in kernels() {
        let (decoder, name) = (kernel.prepare(secret.try_into().unwrap()), kernel.name());
        for round in 0..8 {
            let (ciphertext, sent) = kernel.encapsulate(&matrix, &noise(round));
            assert_eq!(theirs(&ciphertext).as_bytes(), sent.as_bytes(), "{name}");

            let (sent, ciphertext) = pqclean::encapsulate(&their_public);
            let mut ciphertext: [u8; CIPHERTEXT_LEN] = ciphertext.as_bytes().try_into().unwrap();
            let received = kernel.decapsulate(&decoder, &ciphertext);
            assert_eq!(received.as_bytes(), sent.as_bytes(), "{name}");

            ciphertext[19 * round] ^= 1 << round;
            let rejection = kernel.decapsulate(&decoder, &ciphertext);
            assert_ne!(rejection.as_bytes(), sent.as_bytes(), "{name}");
            assert_eq!(rejection.as_bytes(), theirs(&ciphertext).as_bytes(), "{name}");
        }
    }
}

#[test]
fn with_our_keys() {
    on_a_large_stack(|| KEYS.iter().for_each(|key| exchange(&key.public, key.secret.value())));
}

#[test]
fn with_its_key() {
    on_a_large_stack(|| {
        let (public, secret) = pqclean::keypair();
        exchange(public.as_bytes(), secret.as_bytes());
    });
}

#[test]
fn its_decapsulation_is_wiped_from_the_stack() {
    let key = Decapsulator::new(KEYS[0].secret.value().try_into().unwrap());
    assert_wipes_its_stack(STACK_BYTES, || drop(key.decapsulate(&[2; _])));
}
