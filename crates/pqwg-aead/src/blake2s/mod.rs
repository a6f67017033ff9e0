//! BLAKE2s (RFC 7693) and its HMAC, as WireGuard's handshake uses them.
//!
//! One compression is a chain of dependent steps that leaves half of an AVX2 register idle, so a
//! second one comes free. The handshake has many such pairs: the two pads of an HMAC, and each
//! public value, which enters both the chaining key and the transcript hash. Where the kernel is
//! missing or slower, the blake2 crate does the work.
//!
//! A list of slices stands for their concatenation. Results and working copies are not wiped: a
//! caller with secrets wipes the first, and its stack.
//!
//! ```
//! use pqwg_aead::blake2s::{Hmac, hash};
//!
//! let hmac = Hmac::new(&[7; 32]);
//! let both = hmac.tag_and_hash(&[b"one"], &[b"t", b"wo"]);
//! assert_eq!(both, (hmac.tag(&[b"one"]), hash(&[b"two"])));
//! ```

#[cfg(target_arch = "x86_64")]
mod avx2;
mod dispatch;
mod library;
#[cfg(target_arch = "x86_64")]
mod stream;
#[cfg(test)]
pub(crate) mod tests;

use std::sync::LazyLock;

use dispatch::{Backend, State};

const BLOCK_LEN: usize = 64;

type Block = [u8; BLOCK_LEN];
type Digest = [u8; 32];
type Parts<'a> = &'a [&'a [u8]];

/// For one message at a time.
static FASTEST_ALONE: LazyLock<Backend> =
    LazyLock::new(|| Backend::fastest_at(|backend| backend.start(0, 32).finish(&[&[0; 1024]])));

/// For what a handshake does with an HMAC: several short keys and messages for each long one.
static FASTEST_HMAC: LazyLock<Backend> = LazyLock::new(|| {
    Backend::fastest_at(|backend| {
        let long = Hmac::on(backend, &[0; 32]).tag_and_hash(&[&[0; 1024]], &[&[0; 1024]]);
        (0..5).fold(long.0, |key, _| Hmac::on(backend, &key).tag(&[&[1]]))
    })
});

/// The 32-byte hash.
pub fn hash(parts: &[&[u8]]) -> [u8; 32] {
    FASTEST_ALONE.start(0, 32).finish(parts)
}

/// The keyed hash, of 16 bytes. The key has 1 to 32 bytes.
pub fn mac<const KEY_LEN: usize>(key: &[u8; KEY_LEN], message: &[u8]) -> [u8; 16] {
    const { assert!(KEY_LEN > 0 && KEY_LEN <= 32) };
    let digest = FASTEST_ALONE.start(KEY_LEN, 16).finish(&[&padded(key, 0), message]);
    std::array::from_fn(|i| digest[i])
}

/// HMAC-BLAKE2s under one key. It is wiped when dropped.
pub struct Hmac {
    backend: Backend,
    inner_pad: Block,
    /// The states after the inner and the outer pad.
    keyed: [State; 2],
}

impl Hmac {
    /// Hashes the two pads, once for all messages.
    pub fn new(key: &[u8; 32]) -> Hmac {
        Hmac::on(*FASTEST_HMAC, key)
    }

    fn on(backend: Backend, key: &[u8; 32]) -> Hmac {
        let pads = [padded(key, 0x36), padded(key, 0x5c)];
        Hmac { backend, inner_pad: pads[0], keyed: backend.start_both(&pads) }
    }

    /// The tag of a message.
    pub fn tag(&self, parts: &[&[u8]]) -> [u8; 32] {
        // BLAKE2s marks its last block, and that of an empty message is the pad.
        let inner =
            if is_empty(parts) { hash(&[&self.inner_pad]) } else { self.keyed[0].finish(parts) };
        self.keyed[1].finish(&[&inner])
    }

    /// The [`tag`](Self::tag) of one message and the [`hash`] of another. A kernel makes both in
    /// the time of the longer.
    pub fn tag_and_hash(&self, tagged: &[&[u8]], hashed: &[&[u8]]) -> ([u8; 32], [u8; 32]) {
        if is_empty(tagged) {
            return (self.tag(tagged), hash(hashed));
        }
        let unkeyed = self.backend.start(0, 32);
        let [inner, digest] = State::finish_both([(&self.keyed[0], tagged), (&unkeyed, hashed)]);
        (self.keyed[1].finish(&[&inner]), digest)
    }
}

impl Drop for Hmac {
    fn drop(&mut self) {
        // Whole words at a time: a handshake makes dozens of these.
        self.inner_pad = [0; BLOCK_LEN];
        self.keyed.fill(self.backend.start(0, 32));
        zeroize::optimization_barrier(self);
    }
}

impl std::fmt::Debug for Hmac {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hmac(..)")
    }
}

fn is_empty(parts: Parts) -> bool {
    parts.iter().all(|part| part.is_empty())
}

/// A block of `pad` bytes, with `key` XORed into its start.
#[inline]
fn padded(key: &[u8], pad: u8) -> Block {
    let mut block = [pad; BLOCK_LEN];
    block.iter_mut().zip(key).for_each(|(padded, byte)| *padded ^= byte);
    block
}
