//! `HASH`, `MAC`, `KDFn` and `AEAD`. A list of slices stands for their concatenation.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use blake2::digest::{Digest, KeyInit, Mac as _, consts::U16};
use blake2::{Blake2s256, Blake2sMac};
use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::Secret;

pub const TAG_LEN: usize = 16;
pub const MAC_LEN: usize = 16;

pub type Hash = [u8; 32];
pub type Mac = [u8; MAC_LEN];
pub type Tag = [u8; TAG_LEN];

pub fn hash(parts: &[&[u8]]) -> Hash {
    finish(Blake2s256::new(), parts)
}

fn finish(mut hasher: Blake2s256, parts: &[&[u8]]) -> Hash {
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().into()
}

pub fn mac<const KEY_LEN: usize>(key: &[u8; KEY_LEN], message: &[u8]) -> Mac {
    const { assert!(KEY_LEN <= 32) };
    let keyed = Blake2sMac::<U16>::new_from_slice(key).expect("BLAKE2s takes up to 32 key bytes");
    keyed.chain_update(message).finalize().into_bytes().into()
}

/// Compares in constant time.
pub fn equal(a: &[u8], b: &[u8]) -> bool {
    a.ct_eq(b).into()
}

fn hmac(key: &[u8; 32], parts: &[&[u8]]) -> Secret {
    let keyed = |pad: u8| {
        let mut block = Zeroizing::new([pad; 64]);
        block.iter_mut().zip(key).for_each(|(padded, byte)| *padded ^= byte);
        Blake2s256::new_with_prefix(&block[..])
    };
    let inner = Secret::new(finish(keyed(0x36), parts));
    Secret::new(finish(keyed(0x5c), &[&inner[..]]))
}

/// HKDF on HMAC-BLAKE2s with `N` outputs.
pub fn kdf<const N: usize>(key: &[u8; 32], input: &[&[u8]]) -> [Secret; N] {
    let extracted = hmac(key, input);
    let mut outputs: [Secret; N] = std::array::from_fn(|_| Secret::default());
    let mut previous: &[u8] = &[];
    for (output, number) in outputs.iter_mut().zip(1u8..) {
        *output = hmac(&extracted, &[previous, &[number]]);
        previous = &output[..];
    }
    outputs
}

pub fn kdf1(key: &[u8; 32], input: &[&[u8]]) -> Secret {
    let [output] = kdf(key, input);
    output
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
