//! ChaCha20-Poly1305 (RFC 8439) over batches of WireGuard packets.
//!
//! A packet is too short to keep a vector unit busy, so this crate works on many at once. It has
//! kernels for AVX2 and for AVX-512 with IFMA. The first use checks and times those that the CPU
//! has, and takes the fastest. The smallest batches, and other CPUs, go to aws-lc-rs. Every route
//! gives the same bytes. With the feature `library-crypto`, or without optimisation, no kernel
//! is run.
//!
//! As in WireGuard, the nonce is four zero bytes and the little-endian counter, and there is no
//! associated data. The [`blake2s`] module has the handshake's hash.
//!
//! ```
//! use pqwg_aead::{Key, Packet, TAG_LEN};
//!
//! let key = Key::new(&[7; 32]);
//! let mut data = [b"hello".as_slice(), &[0; TAG_LEN]].concat();
//! let mut batch = [Packet { counter: 0, data: &mut data }];
//! key.seal(&mut batch);
//! assert_eq!(key.open(&mut batch), 0b1);
//! assert_eq!(&data[..5], b"hello");
//! ```

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(any(target_arch = "x86_64", test))]
mod avx512;
#[cfg(any(target_arch = "x86_64", test))]
mod batch;
#[cfg_attr(pqwg_insecure_fuzzing, path = "../../../fuzz/stand_ins/blake2s.rs")]
pub mod blake2s;
mod dispatch;
mod library;
#[cfg(any(target_arch = "x86_64", test))]
mod poly1305;
#[cfg(test)]
mod portable;
mod self_check;
#[cfg(test)]
mod tests;

#[cfg(all(pqwg_insecure_fuzzing, not(fuzzing)))]
compile_error!("fuzz/rustc-wrapper swaps in fake cryptography; unset RUSTC_WRAPPER");

use std::fmt;

use zeroize::Zeroizing;

use crate::dispatch::{Backend, Direction};

/// Unoptimised, a kernel is far slower than the library, and one frame of it takes up to 280 KiB.
const USES_KERNELS: bool = cfg!(all(optimised, not(feature = "library-crypto")));

/// Bytes of authentication tag at the end of each packet.
pub const TAG_LEN: usize = 16;

/// The most packets that one call takes.
pub const MAX_BATCH: usize = 64;

/// One packet of a batch.
pub struct Packet<'a> {
    /// The packet's number. It must never repeat when sealing under one key.
    pub counter: u64,
    /// The text, followed by [`TAG_LEN`] bytes for the tag.
    pub data: &'a mut [u8],
}

/// A transport key, wiped when dropped.
///
/// Making one allocates; sealing and opening don't.
pub struct Key {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    bytes: Zeroizing<[u8; 32]>,
    library: library::Key,
    backend: Backend,
}

impl Key {
    /// Takes a copy of `bytes`.
    pub fn new(bytes: &[u8; 32]) -> Key {
        Key::on(self_check::ranking()[0], bytes)
    }

    /// Like [`Key::new`], but with the backend that `name` names in place of the fastest, for
    /// benchmarks. `None` unless it is one of [`backend_names`].
    pub fn with_backend(bytes: &[u8; 32], name: &str) -> Option<Key> {
        let backend = self_check::ranking().iter().find(|backend| backend.name() == name)?;
        Some(Key::on(*backend, bytes))
    }

    fn on(backend: Backend, bytes: &[u8; 32]) -> Key {
        Key { bytes: Zeroizing::new(*bytes), library: library::Key::new(bytes), backend }
    }

    /// Encrypts each packet in place and writes its tag. Lengths may differ.
    ///
    /// # Panics
    ///
    /// If there are more than [`MAX_BATCH`] packets, or one has no room for its tag.
    pub fn seal(&self, packets: &mut [Packet<'_>]) {
        assert!(packets.len() <= MAX_BATCH, "the batch is too large");
        assert!(
            packets.iter().all(|packet| packet.data.len() >= TAG_LEN),
            "a packet has no room for its tag"
        );
        self.backend.for_batch(Direction::Seal, packets).seal(self, packets);
    }

    /// Decrypts the authentic packets in place, and returns a mask with bit `i` set if packet `i`
    /// is one of them.
    ///
    /// The others, which include any shorter than a tag, hold ciphertext or zeros afterwards,
    /// never plaintext.
    ///
    /// # Panics
    ///
    /// If there are more than [`MAX_BATCH`] packets.
    #[must_use = "only the packets in the mask are authentic"]
    pub fn open(&self, packets: &mut [Packet<'_>]) -> u64 {
        assert!(packets.len() <= MAX_BATCH, "the batch is too large");
        self.backend.for_batch(Direction::Open, packets).open(self, packets)
    }
}

/// Names the code that large batches use on this CPU, for logs and benchmarks.
pub fn backend_name() -> &'static str {
    self_check::ranking()[0].name()
}

/// Names every backend that works on this CPU, fastest first.
pub fn backend_names() -> impl Iterator<Item = &'static str> {
    self_check::ranking().iter().map(|backend| backend.name())
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

impl fmt::Debug for Packet<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet")
            .field("counter", &self.counter)
            .field("len", &self.data.len())
            .finish()
    }
}
