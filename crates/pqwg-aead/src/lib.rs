//! ChaCha20-Poly1305 over batches of WireGuard packets.

mod library;

use std::fmt;

use zeroize::Zeroize;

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
pub struct Key([u8; 32]);

impl Key {
    /// Takes a copy of `bytes`.
    pub fn new(bytes: &[u8; 32]) -> Key {
        Key(*bytes)
    }

    /// Encrypts each packet in place and writes its tag.
    pub fn seal(&self, packets: &mut [Packet<'_>]) {
        library::seal(&self.0, packets);
    }

    /// Decrypts in place. Bit `i` of the result is set if packet `i` is authentic.
    #[must_use]
    pub fn open(&self, packets: &mut [Packet<'_>]) -> u64 {
        assert!(packets.len() <= MAX_BATCH);
        library::open(&self.0, packets)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
