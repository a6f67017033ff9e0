//! The AEAD construction for a whole batch, over any [`Kernel`].
//!
//! Each lane of a kernel computes one ChaCha20 block, of any packet. So lanes stay full whatever
//! the packets' lengths. Sealing makes the one-time keys, encrypts, then authenticates. Opening
//! authenticates before it decrypts, so a forgery is never decrypted at all.
//!
//! Everything here is inlined into the kernel's entry point, to be compiled for its instructions.

use subtle::{Choice, ConstantTimeEq};

use crate::poly1305::{OneTimeKey, Poly1305, Tag};
use crate::{MAX_BATCH, Packet, TAG_LEN};

pub(crate) const BLOCK_LEN: usize = 64;

/// The first four words of every ChaCha20 state.
pub(crate) const CONSTANTS: &[u8; 16] = b"expand 32-byte k";

/// The words that each quarter round of a double round mixes: columns, then diagonals.
pub(crate) const QUARTER_ROUNDS: [[usize; 4]; 8] = [
    [0, 4, 8, 12],
    [1, 5, 9, 13],
    [2, 6, 10, 14],
    [3, 7, 11, 15],
    [0, 5, 10, 15],
    [1, 6, 11, 12],
    [2, 7, 8, 13],
    [3, 4, 9, 14],
];

pub(crate) const DOUBLE_ROUNDS: usize = 10;

/// The primitives, `N` lanes at a time.
pub(crate) trait Kernel<const N: usize>: Copy {
    /// Computes the ChaCha20 block that each lane asks for.
    fn keystream(self, key: &[u8; 32], lanes: &Lanes<N>, out: &mut Keystream<N>);

    /// Computes the tags of up to `N` packets.
    #[inline(always)]
    fn tags(self, keys: &[OneTimeKey], packets: &[Packet<'_>], tags: &mut [Tag; N]) {
        for ((key, packet), tag) in keys.iter().zip(packets).zip(tags) {
            *tag = Poly1305::new(key).finish(packet.text(), packet.text().len());
        }
    }
}

/// The words of the ChaCha20 state that differ between lanes.
pub(crate) struct Lanes<const N: usize> {
    /// Word 12. Block 0 is the one-time key; the text starts at block 1.
    pub(crate) block: [u32; N],
    /// Word 14.
    pub(crate) counter_low: [u32; N],
    /// Word 15.
    pub(crate) counter_high: [u32; N],
}

impl<const N: usize> Lanes<N> {
    #[inline(always)]
    fn new() -> Self {
        Lanes { block: [0; N], counter_low: [0; N], counter_high: [0; N] }
    }

    #[inline(always)]
    fn set(&mut self, lane: usize, counter: u64, block: u32) {
        self.block[lane] = block;
        self.counter_low[lane] = counter as u32;
        self.counter_high[lane] = (counter >> 32) as u32;
    }
}

/// One block for each lane, wiped when dropped.
#[repr(align(64))]
pub(crate) struct Keystream<const N: usize>(pub(crate) [[u8; BLOCK_LEN]; N]);

impl<const N: usize> Keystream<N> {
    #[inline(always)]
    pub(crate) fn new() -> Self {
        Keystream([[0; BLOCK_LEN]; N])
    }

    #[inline(always)]
    pub(crate) fn one_time_key(&self, lane: usize) -> OneTimeKey {
        self.0[lane].as_chunks().0[0]
    }
}

impl<const N: usize> Drop for Keystream<N> {
    #[inline(always)]
    fn drop(&mut self) {
        wipe(self.0.as_flattened_mut());
    }
}

#[inline(always)]
pub(crate) fn seal<const N: usize>(
    kernel: impl Kernel<N>,
    key: &[u8; 32],
    packets: &mut [Packet<'_>],
) {
    apply_keystream(kernel, key, packets, u64::MAX);
    let mut tags = [[0; TAG_LEN]; N];
    for group in packets.chunks_mut(N) {
        authenticate(kernel, key, group, &mut tags);
        for (packet, tag) in group.iter_mut().zip(&tags) {
            packet.set_tag(tag);
        }
    }
}

#[inline(always)]
pub(crate) fn open<const N: usize>(
    kernel: impl Kernel<N>,
    key: &[u8; 32],
    packets: &mut [Packet<'_>],
) -> u64 {
    const { assert!(MAX_BATCH <= u64::BITS as usize) };
    let mut authentic = 0;
    let mut tags = [[0; TAG_LEN]; N];
    for (g, group) in packets.chunks(N).enumerate() {
        authenticate(kernel, key, group, &mut tags);
        for (lane, (packet, tag)) in group.iter().zip(&tags).enumerate() {
            authentic |= u64::from(packet.has_tag(tag)) << (g * N + lane);
        }
    }
    // The right tag for a forgery is a secret.
    wipe(tags.as_flattened_mut());
    apply_keystream(kernel, key, packets, authentic);
    authentic
}

/// Computes the tags of up to `N` packets of ciphertext.
#[inline(always)]
fn authenticate<const N: usize>(
    kernel: impl Kernel<N>,
    key: &[u8; 32],
    group: &[Packet<'_>],
    tags: &mut [Tag; N],
) {
    let mut lanes = Lanes::new();
    for (lane, packet) in group.iter().enumerate() {
        lanes.set(lane, packet.counter, 0);
    }
    let mut stream = Keystream::new();
    kernel.keystream(key, &lanes, &mut stream);
    let mut keys = [[0; 32]; N];
    for (lane, key) in keys.iter_mut().enumerate() {
        *key = stream.one_time_key(lane);
    }
    kernel.tags(&keys[..group.len()], group, tags);
    wipe(keys.as_flattened_mut());
}

/// Encrypts or decrypts the packets whose bits are set in `chosen`.
#[inline(always)]
fn apply_keystream<const N: usize>(
    kernel: impl Kernel<N>,
    key: &[u8; 32],
    packets: &mut [Packet<'_>],
    chosen: u64,
) {
    let mut lanes = Lanes::new();
    let mut texts: [&mut [u8]; N] = std::array::from_fn(|_| Default::default());
    let mut stream = Keystream::new();
    let mut filled = 0;
    for (i, packet) in packets.iter_mut().enumerate() {
        if chosen >> i & 1 == 0 {
            continue;
        }
        let counter = packet.counter;
        for (block, text) in (1..).zip(packet.text_mut().chunks_mut(BLOCK_LEN)) {
            lanes.set(filled, counter, block);
            texts[filled] = text;
            filled += 1;
            if filled == N {
                kernel.keystream(key, &lanes, &mut stream);
                xor_blocks(&mut texts, &stream);
                filled = 0;
            }
        }
    }
    if filled > 0 {
        kernel.keystream(key, &lanes, &mut stream);
        xor_blocks(&mut texts[..filled], &stream);
    }
}

#[inline(always)]
fn xor_blocks<const N: usize>(texts: &mut [&mut [u8]], stream: &Keystream<N>) {
    for (text, block) in texts.iter_mut().zip(&stream.0) {
        xor_block(text, block);
    }
}

/// XORs up to one block of text with the start of `block`.
#[inline(always)]
pub(crate) fn xor_block(text: &mut [u8], block: &[u8; BLOCK_LEN]) {
    if let Some(whole) = text.first_chunk_mut() {
        return xor_array(whole, block);
    }
    // WireGuard pads to 16 bytes, except at the MTU, which is nearly always a multiple of 4.
    let (text, block) = xor_pieces::<16>(text, block);
    let (text, block) = xor_pieces::<4>(text, block);
    xor_pieces::<1>(text, block);
}

/// XORs as many pieces of `W` bytes as `text` has, and returns what is left of both.
#[inline(always)]
fn xor_pieces<'t, 's, const W: usize>(
    text: &'t mut [u8],
    stream: &'s [u8],
) -> (&'t mut [u8], &'s [u8]) {
    let (pieces, rest) = text.as_chunks_mut::<W>();
    // Each width leaves at most three pieces for the next. Saying so keeps the loop unrolled.
    for (piece, mask) in pieces.iter_mut().zip(stream.as_chunks().0).take(3) {
        xor_array(piece, mask);
    }
    (rest, &stream[pieces.len() * W..])
}

#[inline(always)]
fn xor_array<const W: usize>(text: &mut [u8; W], mask: &[u8; W]) {
    // On copies, the compiler sees that the two can't overlap, and uses whole vectors.
    let (mut bytes, mask) = (*text, *mask);
    for i in 0..W {
        bytes[i] ^= mask[i];
    }
    *text = bytes;
}

/// Unlike `Zeroize`, which writes byte by byte, this costs next to nothing.
#[inline(always)]
pub(crate) fn wipe<T: Copy + Default>(secret: &mut [T]) {
    secret.fill(T::default());
    zeroize::optimization_barrier(secret);
}

/// A packet that is too short for a tag has no text, and no tag is right for it.
impl Packet<'_> {
    #[inline(always)]
    pub(crate) fn text(&self) -> &[u8] {
        &self.data[..self.data.len().saturating_sub(TAG_LEN)]
    }

    #[inline(always)]
    pub(crate) fn text_mut(&mut self) -> &mut [u8] {
        let len = self.text().len();
        &mut self.data[..len]
    }

    #[inline(always)]
    pub(crate) fn set_tag(&mut self, tag: &Tag) {
        let slot = self.data.last_chunk_mut();
        *slot.expect("Key::seal checked that there is room") = *tag;
    }

    #[inline(always)]
    pub(crate) fn has_tag(&self, tag: &Tag) -> bool {
        self.data.last_chunk().is_some_and(|found| {
            let (found, tag) = (u128::from_le_bytes(*found), u128::from_le_bytes(*tag));
            declassify(found.ct_eq(&tag))
        })
    }
}

/// Whether a packet is authentic is public. The constant-time check excuses this function by name,
/// and sees what comes out of the table as public.
#[inline(never)]
fn declassify(verdict: Choice) -> bool {
    std::hint::black_box(&[false, true])[usize::from(verdict.unwrap_u8() & 1)]
}
