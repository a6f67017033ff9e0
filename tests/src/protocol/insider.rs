//! Gives altered datagrams a valid mac1.
//!
//! That of an InitHello needs the responder's public key. The others need `mac_key`, which this
//! works out from the responder's private key and the specification, so that the library needs no
//! hook for tests.

use std::sync::OnceLock;

use aws_lc_rs::agreement::{self, UnparsedPublicKey, X25519};
use libcrux_ml_kem::{mlkem768, mlkem1024};
use pqwg_aead::blake2s::{Hmac, hash, mac};
use pqwg_core::{PresharedKey, PrivateKey, PublicKey, Suite};

use super::fixtures::{KEYS_PER_SUITE, key};

/// A key for mac1.
pub type Key = [u8; 32];

/// Replaces the datagram's mac1, if it is long enough to have one.
pub fn fix_mac1(datagram: &mut [u8], key: &Key) {
    let Some(covered) = datagram.len().checked_sub(32) else { return };
    let mac1 = mac(key, &datagram[..covered]);
    datagram[covered..][..16].copy_from_slice(&mac1);
}

/// The mac1 key of InitHellos to `receiver`, and in `wireguard` of RespHellos too.
pub fn public_mac1_key(receiver: &PublicKey) -> Key {
    hash(&[b"mac1----", &id(receiver)])
}

/// The share of an InitHello's body that this datagram carries.
pub fn init_hello_part(datagram: &[u8]) -> &[u8] {
    &datagram[8..datagram.len() - 32]
}

/// The `mac_key` of a PQ handshake between two of the fixtures' keys, named by their numbers.
pub fn mac_key(
    suite: Suite,
    [initiator, responder]: [usize; 2],
    psk: Option<&PresharedKey>,
    init_hello: &[u8],
) -> Key {
    let [public_i, public_r] = [initiator, responder].map(|n| key(suite, n).public_key());
    let (epk_len, ct1_len) = match suite {
        Suite::Pqwg | Suite::PqwgX25519 => (896, 156),
        Suite::L1MlKem768 => (1184, 0),
        Suite::L1MlKem1024 => (1568, 0),
        Suite::L2MlKem768 | Suite::L3MlKem768 => (1184, 1088),
        _ => (1568, 1568),
    };
    let (e_i, rest) = init_hello.split_at(if suite == Suite::Pqwg { 0 } else { 32 });
    let (epk, ct1) = rest[..epk_len + ct1_len].split_at(epk_len);

    // `absorb` and `mix` move `C` alike, and `seal` leaves it alone.
    let mut inputs = [e_i, epk, ct1].map(<[u8]>::to_vec).to_vec();
    if !ct1.is_empty() {
        inputs.push(decapsulate(suite, responder, ct1).to_vec());
    }
    if !e_i.is_empty() {
        let s_r = derive(&key(suite, responder), "x25519");
        inputs.extend([dh(&s_r, e_i), dh(&s_r, &public_i.as_bytes()[..32])]);
    }
    let start = hash(&[b"pqwg v1 ", suite.name().as_bytes()]);
    let steps = inputs.iter().filter(|input| !input.is_empty());
    let chaining_key = steps.fold(start, |chaining_key, input| kdf(1, &chaining_key, input));

    let psk = psk.map_or(&[0; 32], PresharedKey::expose_bytes);
    kdf(3, &chaining_key, &kdf(1, psk, [id(&public_i), id(&public_r)].as_flattened()))
}

fn decapsulate(suite: Suite, responder: usize, ct1: &[u8]) -> Key {
    const FITS: &str = "the suite fixes the length";
    let coins = ["kem", "kem z"].map(|purpose| derive(&key(suite, responder), purpose));
    let both = coins.as_flattened().try_into().expect(FITS);
    match ct1.len() {
        1088 => {
            let pair = mlkem768::generate_key_pair(both);
            mlkem768::decapsulate(pair.private_key(), &ct1.try_into().expect(FITS))
        }
        1568 => {
            let pair = mlkem1024::generate_key_pair(both);
            mlkem1024::decapsulate(pair.private_key(), &ct1.try_into().expect(FITS))
        }
        _ => {
            static SECRETS: [[OnceLock<pqwg_mceliece::SecretKey>; KEYS_PER_SUITE]; 2] =
                [const { [const { OnceLock::new() }; KEYS_PER_SUITE] }; 2];
            let secret = SECRETS[usize::from(suite == Suite::Pqwg)][responder]
                .get_or_init(|| pqwg_mceliece::keygen(&coins[0]).1);
            *secret.decapsulate(ct1.try_into().expect(FITS)).as_bytes()
        }
    }
}

fn dh(secret: &Key, public: &[u8]) -> Vec<u8> {
    let secret = agreement::PrivateKey::from_private_key(&X25519, secret).expect("it has 32 bytes");
    let public = UnparsedPublicKey::new(&X25519, public);
    agreement::agree(&secret, public, (), |shared| Ok(shared.to_vec())).expect("the key is honest")
}

/// One of the secrets that a post-quantum private key stands for.
pub fn derive(private: &PrivateKey, purpose: &str) -> Key {
    kdf(1, private.expose_bytes(), format!("pqwg v1 {} {purpose}", private.suite()).as_bytes())
}

fn id(public: &PublicKey) -> Key {
    /// Hashing half a megabyte for every datagram would be most of the work.
    static LARGE: std::sync::Mutex<Vec<(PublicKey, Key)>> = std::sync::Mutex::new(Vec::new());
    let compute =
        || hash(&[b"pqwg v1 id ", public.suite().name().as_bytes(), &[0], public.as_bytes()]);
    if !public.suite().is_post_quantum() {
        return *public.fingerprint().as_bytes();
    } else if !public.suite().uses_mceliece() {
        return compute();
    }
    let mut known = LARGE.lock().expect("hashing does not panic");
    let place = known.iter().position(|(other, _)| other == public).unwrap_or(known.len());
    if place == known.len() {
        known.push((public.clone(), compute()));
    }
    known[place].1
}

/// The `n`th output of the key derivation.
fn kdf(n: u8, key: &Key, input: &[u8]) -> Key {
    let hmac = Hmac::new(&Hmac::new(key).tag(&[input]));
    (2..=n).fold(hmac.tag(&[&[1]]), |previous, number| hmac.tag(&[&previous, &[number]]))
}
