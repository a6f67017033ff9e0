//! Decapsulation by PQClean's code, for the feature `library-crypto`.

use pqcrypto_classicmceliece::mceliece460896::{Ciphertext, SecretKey, decapsulate};
use pqcrypto_traits::kem::{Ciphertext as _, SecretKey as _, SharedSecret as _};
use zeroize::Zeroizing;

use crate::decode::SECRET_KEY_LEN;
use crate::{CIPHERTEXT_LEN, SharedKey, kernel};

/// How deep the library goes, with the copies of the key that it is passed in. A test checks it.
pub(crate) const STACK_BYTES: usize = 224 << 10;

/// The library's own type for a key is never wiped, so one is made on the stack for each call.
pub(crate) struct Decapsulator(Zeroizing<Vec<u8>>);

impl Decapsulator {
    pub(crate) fn new(key: &[u8; SECRET_KEY_LEN]) -> Decapsulator {
        Decapsulator(key.to_vec().into())
    }

    pub(crate) fn decapsulate(&self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        const FITS: &str = "the standard fixes the length";
        let mut key = SharedKey(Box::default());
        kernel::then_wipe::<STACK_BYTES, _>(|| {
            let secret = SecretKey::from_bytes(&self.0).expect(FITS);
            let shared = decapsulate(&Ciphertext::from_bytes(ciphertext).expect(FITS), &secret);
            key.0.copy_from_slice(shared.as_bytes());
        });
        key
    }
}
