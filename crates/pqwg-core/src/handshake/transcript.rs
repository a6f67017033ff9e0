//! The state `C`, `H` and `k`, and the steps that advance it.

use std::sync::OnceLock;

use super::Purpose;
use crate::Suite;
use crate::crypto::Secret;
use crate::crypto::symmetric::{self, Hash, TAG_LEN, hash, kdf, kdf1_and_hash};
use crate::keys::Id;
use crate::suite::SUITE_COUNT;

/// `Body` is the message at hand: a `Vec` being written, a slice being read, or `()` between two.
#[derive(Clone)]
pub struct Transcript<Body = ()> {
    chaining_key: Secret,
    pub hash: Hash,
    message_key: Secret,
    body: Body,
}

impl Transcript {
    pub fn start(suite: Suite, purpose: Purpose, id_r: &Id) -> Transcript {
        static CONSTANTS: [OnceLock<(Hash, Hash)>; SUITE_COUNT] = [const { OnceLock::new() }; _];
        let (chaining_key, named) = &match purpose {
            Purpose::Session => {
                *CONSTANTS[suite as usize].get_or_init(|| constants(suite, purpose))
            }
            Purpose::Proof => constants(suite, purpose),
        };
        let transcript = Transcript {
            chaining_key: Secret::new(*chaining_key),
            hash: hash(&[named, id_r]),
            message_key: Secret::default(),
            body: (),
        };
        transcript.trace();
        transcript
    }
}

/// The first `C`, and `H` before the responder's id enters it.
fn constants(suite: Suite, purpose: Purpose) -> (Hash, Hash) {
    let (chaining_key, identifier): (Hash, &[u8]) = if purpose == Purpose::Proof {
        (hash(&[b"pqwg v1 proof ", suite.name().as_bytes()]), b"Proof of possession")
    } else if suite.is_post_quantum() {
        (hash(&[b"pqwg v1 ", suite.name().as_bytes()]), b"Post-quantum WireGuard")
    } else {
        (hash(&[b"Noise_IKpsk2_25519_ChaChaPoly_BLAKE2s"]), b"WireGuard v1 zx2c4 Jason@zx2c4.com")
    };
    (chaining_key, hash(&[&chaining_key, identifier]))
}

impl<Body> Transcript<Body> {
    /// Moves on to `next`, and returns the body so far.
    fn turn<Next>(self, next: Next) -> (Transcript<Next>, Body) {
        let Transcript { chaining_key, hash, message_key, body } = self;
        (Transcript { chaining_key, hash, message_key, body: next }, body)
    }

    pub fn write(self) -> Transcript<Vec<u8>> {
        self.turn(Vec::new()).0
    }

    pub fn read(self, body: &[u8]) -> Transcript<&[u8]> {
        self.turn(body).0
    }

    pub fn end_message(self) -> (Transcript, Body) {
        self.turn(())
    }

    pub fn mix(&mut self, secret: &[u8]) {
        [self.chaining_key, self.message_key] = kdf(&self.chaining_key, &[secret]);
        self.trace();
    }

    /// InitHello's `KDF3`. Returns `mac_key`.
    pub fn mix_link(&mut self, link: &Secret) -> Secret {
        let mac_key;
        [self.chaining_key, self.message_key, mac_key] = kdf(&self.chaining_key, &[&link[..]]);
        self.trace();
        mac_key
    }

    /// RespHello's `KDF3`.
    pub fn mix_and_hash(&mut self, secret: &Secret) {
        let tau;
        [self.chaining_key, tau, self.message_key] = kdf(&self.chaining_key, &[&secret[..]]);
        self.extend_hash(&tau[..]);
    }

    /// Its own inverse.
    fn mask(&self, bytes: &[u8]) -> Vec<u8> {
        let mut masked = bytes.to_vec();
        symmetric::xor_key_stream(&self.message_key, &mut masked);
        masked
    }

    /// The keys with which the initiator and the responder send.
    pub fn split(self) -> [Secret; 2] {
        kdf(&self.chaining_key, &[])
    }

    fn absorb_public(&mut self, bytes: &[u8]) {
        (self.chaining_key, self.hash) = kdf1_and_hash(&self.chaining_key, &self.hash, bytes);
        self.trace();
    }

    fn extend_hash(&mut self, bytes: &[u8]) {
        self.hash = hash(&[&self.hash, bytes]);
        self.trace();
    }

    /// The test vectors give `C` and `H` after every step.
    fn trace(&self) {
        #[cfg(test)]
        super::vectors::record(&self.chaining_key, &self.hash);
    }
}

impl Transcript<Vec<u8>> {
    pub fn absorb(&mut self, bytes: &[u8]) {
        self.absorb_public(bytes);
        self.body.extend_from_slice(bytes);
    }

    /// `absorb(mask(bytes))`.
    pub fn absorb_masked(&mut self, bytes: &[u8]) {
        self.absorb(&self.mask(bytes));
    }

    pub fn seal(&mut self, plain: &[u8]) {
        let mut sealed = plain.to_vec();
        let tag = symmetric::seal(&self.message_key, &mut sealed, &self.hash);
        sealed.extend_from_slice(&tag);
        self.extend_hash(&sealed);
        self.body.extend_from_slice(&sealed);
    }
}

/// Each step gives `None` if the body is too short for it.
impl<'a> Transcript<&'a [u8]> {
    pub fn absorb(&mut self, len: usize) -> Option<&'a [u8]> {
        let bytes = self.body.split_off(..len)?;
        self.absorb_public(bytes);
        Some(bytes)
    }

    /// Absorbs the bytes as they were sent, and returns them unmasked.
    pub fn absorb_masked(&mut self, len: usize) -> Option<Vec<u8>> {
        self.absorb(len).map(|masked| self.mask(masked))
    }

    /// Also `None` if the tag is wrong.
    pub fn open<const N: usize>(&mut self) -> Option<[u8; N]> {
        let sealed = self.body.split_off(..N + TAG_LEN)?;
        let plain = symmetric::open(&self.message_key, sealed, &self.hash)?;
        self.extend_hash(sealed);
        Some(plain)
    }
}
