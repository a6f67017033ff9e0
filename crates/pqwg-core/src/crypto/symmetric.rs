//! `HASH`, `MAC`, `KDFn` and `AEAD`. A list of slices stands for their concatenation.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use pqwg_aead::blake2s::Hmac;
pub use pqwg_aead::blake2s::{hash, mac};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::Secret;

pub const TAG_LEN: usize = 16;
pub const MAC_LEN: usize = 16;

pub type Hash = [u8; 32];
pub type Mac = [u8; MAC_LEN];
pub type Tag = [u8; TAG_LEN];

/// Compares in constant time.
pub fn equal(a: &[u8], b: &[u8]) -> bool {
    a.ct_eq(b).into()
}

/// HKDF on HMAC-BLAKE2s with `N` outputs.
pub fn kdf<const N: usize>(key: &[u8; 32], input: &[&[u8]]) -> [Secret; N] {
    expand(Hmac::new(key).tag(input).into())
}

pub fn kdf1(key: &[u8; 32], input: &[&[u8]]) -> Secret {
    let [output] = kdf(key, input);
    output
}

/// `KDF1(key, input)` and `HASH(prefix ‖ input)`, in one pass over `input`.
pub fn kdf1_and_hash(key: &[u8; 32], prefix: &Hash, input: &[u8]) -> (Secret, Hash) {
    let (extracted, hash) = Hmac::new(key).tag_and_hash(&[input], &[prefix, input]);
    let [output] = expand(extracted.into());
    (output, hash)
}

fn expand<const N: usize>(extracted: Secret) -> [Secret; N] {
    let hmac = Hmac::new(&extracted);
    let mut outputs: [Secret; N] = std::array::from_fn(|_| Secret::default());
    let mut previous: &[u8] = &[];
    for (output, number) in outputs.iter_mut().zip(1u8..) {
        **output = hmac.tag(&[previous, &[number]]);
        previous = &output[..];
    }
    outputs
}

/// XORs `data` with the ChaCha20 key stream of `key`, from nonce and block zero.
pub fn xor_key_stream(key: &[u8; 32], data: &mut [u8]) {
    ChaCha20::new(key.into(), &[0; 12].into()).apply_keystream(data);
}

/// A handshake key seals one field only, so its nonce can be zero.
fn one_time_cipher(key: &[u8; 32]) -> (LessSafeKey, Nonce) {
    let key = UnboundKey::new(&CHACHA20_POLY1305, key).expect("the key has the cipher's length");
    (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12]))
}

/// Encrypts `text` in place.
pub fn seal(key: &[u8; 32], text: &mut [u8], associated: &[u8]) -> Tag {
    let (cipher, nonce) = one_time_cipher(key);
    let tag = cipher.seal_in_place_separate_tag(nonce, Aad::from(associated), text);
    let tag = tag.expect("handshake fields are far below the cipher's length limit");
    tag.as_ref().try_into().expect("Poly1305 tags have 16 bytes")
}

/// Decrypts `sealed`, which is `N` bytes of text and a tag.
pub fn open<const N: usize>(key: &[u8; 32], sealed: &[u8], associated: &[u8]) -> Option<[u8; N]> {
    let (cipher, nonce) = one_time_cipher(key);
    let mut buffer = Zeroizing::new(sealed.to_vec());
    let plain = cipher.open_in_place(nonce, Aad::from(associated), &mut buffer).ok()?;
    (&*plain).try_into().ok()
}
