//! Our C at Saber's parameters, against PQClean's Saber.

use pqcrypto_saber::saber;
use pqcrypto_traits::kem::{PublicKey, SecretKey};
use sha3::{Digest, Sha3_256, Sha3_512};

use super::noise;
use crate::SECRET_LEN;
use crate::kernel::Functions;

const PUBLIC_KEY_LEN: usize = 992;
const CIPHERTEXT_LEN: usize = 1088;
/// PQClean packs a secret's coefficients in 13 bits.
const PACKED_SECRET_LEN: usize = SECRET_LEN * 13 / 8;

#[link(name = "pqwg_saber_portable", kind = "static")]
unsafe extern "C" {
    safe static pqwg_saber_portable: Functions;
}

unsafe extern "C" {
    fn PQCLEAN_SABER_CLEAN_indcpa_kem_enc(
        ct: *mut u8,
        m: *const u8,
        seed: *const u8,
        pk: *const u8,
    );
    fn PQCLEAN_SABER_CLEAN_indcpa_kem_dec(m: *mut u8, sk: *const u8, ct: *const u8);
}

fn our_keygen(coins: &[u8; 64]) -> ([u8; PUBLIC_KEY_LEN], [u8; SECRET_LEN]) {
    let (mut public, mut secret) = ([0; _], [0; _]);
    // SAFETY: the buffers have Saber's sizes.
    unsafe {
        (pqwg_saber_portable.keygen)(public.as_mut_ptr(), secret.as_mut_ptr(), coins.as_ptr())
    };
    (public, secret)
}

fn our_encapsulation(
    public: &[u8; PUBLIC_KEY_LEN],
    coins: &[u8; 32],
) -> ([u8; CIPHERTEXT_LEN], [u8; 32]) {
    let (mut ciphertext, mut key) = ([0; _], [0; _]);
    let encapsulate = pqwg_saber_portable.encapsulate;
    // SAFETY: the buffers have Saber's sizes.
    unsafe {
        encapsulate(ciphertext.as_mut_ptr(), key.as_mut_ptr(), public.as_ptr(), coins.as_ptr())
    };
    (ciphertext, key)
}

fn our_decapsulation(secret: &[u8; SECRET_LEN], ciphertext: &[u8; CIPHERTEXT_LEN]) -> [u8; 32] {
    let mut key = [0; _];
    // SAFETY: the buffers have Saber's sizes.
    unsafe {
        (pqwg_saber_portable.decapsulate)(key.as_mut_ptr(), secret.as_ptr(), ciphertext.as_ptr())
    };
    key
}

fn their_encapsulation(
    public: &[u8; PUBLIC_KEY_LEN],
    coins: &[u8; 32],
) -> ([u8; CIPHERTEXT_LEN], [u8; 32]) {
    let (digest, mut ciphertext) = (Sha3_512::digest(coins), [0; _]);
    let (message, seed) = digest.split_at(32);
    // SAFETY: the buffers have Saber's sizes.
    unsafe {
        PQCLEAN_SABER_CLEAN_indcpa_kem_enc(
            ciphertext.as_mut_ptr(),
            message.as_ptr(),
            seed.as_ptr(),
            public.as_ptr(),
        )
    };
    (ciphertext, Sha3_256::digest(message).into())
}

fn their_decapsulation(
    secret: &[u8; PACKED_SECRET_LEN],
    ciphertext: &[u8; CIPHERTEXT_LEN],
) -> [u8; 32] {
    let mut message = [0; 32];
    // SAFETY: the buffers have Saber's sizes.
    unsafe {
        PQCLEAN_SABER_CLEAN_indcpa_kem_dec(
            message.as_mut_ptr(),
            secret.as_ptr(),
            ciphertext.as_ptr(),
        )
    };
    Sha3_256::digest(message).into()
}

fn in_their_format(secret: &[u8; SECRET_LEN]) -> [u8; PACKED_SECRET_LEN] {
    let mut packed = [0; _];
    for bit in 0..13 * SECRET_LEN {
        let byte = secret[bit / 13];
        let coefficient = (byte & 15).count_ones().wrapping_sub((byte >> 4).count_ones());
        packed[bit / 8] |= ((coefficient >> (bit % 13) & 1) as u8) << (bit % 8);
    }
    packed
}

#[test]
fn saber_agrees_under_our_keys() {
    for seed in 0..100 {
        let (public, secret) = our_keygen(&noise(seed));
        let (ciphertext, key) = their_encapsulation(&public, &noise(seed));
        assert_eq!(our_encapsulation(&public, &noise(seed)), (ciphertext, key));
        assert_eq!(our_decapsulation(&secret, &ciphertext), key);
        // Only arbitrary ciphertexts come near the rounding boundary, where a wrong h2 shows.
        let theirs = their_decapsulation(&in_their_format(&secret), &noise(seed));
        assert_eq!(our_decapsulation(&secret, &noise(seed)), theirs);
    }
}

#[test]
fn saber_agrees_under_its_own_keys() {
    for seed in 0..20 {
        let (public, secret) = saber::keypair();
        let public = public.as_bytes().try_into().expect("Saber's size");
        let secret = secret.as_bytes().first_chunk().expect("the CPA key comes first");
        let (ciphertext, key) = our_encapsulation(public, &noise(seed));
        assert_eq!(their_encapsulation(public, &noise(seed)), (ciphertext, key));
        assert_eq!(their_decapsulation(secret, &ciphertext), key);
    }
}
