//! Long packets, with three jobs in each step: apply one packet's keystream, make one packet's
//! one-time key in the first lane, and compute one packet's tag in the scalar unit.
//!
//! | Step `i` of | Keystream for | One-time key for | Tag of |
//! |---|---|---|---|
//! | sealing | `i` | `i` | `i - 1` |
//! | opening | `i - 2`, if authentic | `i` | `i - 1` |
//!
//! At MTU 1420 a step fills three passes exactly: 24 ChaCha20 blocks with the key, and room for
//! 90 blocks of Poly1305.

use std::arch::x86_64::*;

use super::{Cipher, LANES};
use crate::batch::{BLOCK_LEN, Keystream, wipe, xor_block};
use crate::poly1305::{OneTimeKey, Poly1305, Tag};
use crate::{Packet, TAG_LEN};

#[target_feature(enable = "avx2,bmi2")]
pub(super) fn seal(key: &[u8; 32], packets: &mut [Packet<'_>]) {
    let mut pipeline = Pipeline::new(key);
    let mut previous: Option<&mut Packet<'_>> = None;
    for packet in packets {
        let counter = packet.counter;
        let ciphertext = previous.as_deref().map_or(&[][..], Packet::text);
        pipeline.step((counter, packet.text_mut()), counter, ciphertext);
        if let Some(previous) = previous.replace(packet) {
            previous.set_tag(&pipeline.tag);
        }
    }
    if let Some(last) = previous {
        let tag = Poly1305::new(&pipeline.one_time_key).finish(last.text(), last.text().len());
        last.set_tag(&tag);
    }
}

#[target_feature(enable = "avx2,bmi2")]
pub(super) fn open(key: &[u8; 32], packets: &mut [Packet<'_>]) -> u64 {
    let mut pipeline = Pipeline::new(key);
    let mut authentic = 0;
    let mut keyed: Option<(usize, &mut Packet<'_>)> = None;
    let mut verified: Option<&mut Packet<'_>> = None;
    let mut waiting = packets.iter_mut().enumerate();
    loop {
        let next = waiting.next();
        if next.is_none() && keyed.is_none() && verified.is_none() {
            return authentic;
        }
        pipeline.step(
            verified.take().map_or((0, &mut []), |packet| (packet.counter, packet.text_mut())),
            next.as_ref().map_or(0, |(_, packet)| packet.counter),
            keyed.as_ref().map_or(&[], |(_, packet)| packet.text()),
        );
        if let Some((i, packet)) = keyed
            && packet.has_tag(&pipeline.tag)
        {
            authentic |= 1 << i;
            verified = Some(packet);
        }
        keyed = next;
    }
}

struct Pipeline {
    cipher: Cipher,
    stream: Keystream<LANES>,
    /// What the last step made.
    one_time_key: OneTimeKey,
    tag: Tag,
}

impl Pipeline {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(key: &[u8; 32]) -> Pipeline {
        Pipeline {
            cipher: Cipher::new(key),
            stream: Keystream::new(),
            one_time_key: [0; 32],
            tag: [0; TAG_LEN],
        }
    }

    /// Applies packet `counter`'s keystream to `text`, computes the tag of `ciphertext` under the
    /// last step's one-time key, and makes the one-time key of packet `key_counter`.
    #[target_feature(enable = "avx2,bmi2")]
    fn step(&mut self, (counter, text): (u64, &mut [u8]), key_counter: u64, ciphertext: &[u8]) {
        let mut mac = Poly1305::new(&self.one_time_key);
        let mut unabsorbed = ciphertext;
        let mut blocks = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        let (nonce, key_nonce) = (broadcast(counter), broadcast(key_counter));

        self.cipher.state[12] = blocks;
        self.cipher.state[14] = _mm256_blend_epi32::<1>(nonce[0], key_nonce[0]);
        self.cipher.state[15] = _mm256_blend_epi32::<1>(nonce[1], key_nonce[1]);
        self.cipher.keystream(&mut self.stream, &mut mac, &mut unabsorbed);
        self.one_time_key = self.stream.one_time_key(0);
        let (first, rest) = text.split_at_mut(text.len().min((LANES - 1) * BLOCK_LEN));
        xor(first, &self.stream.0[1..]);

        self.cipher.state[14..].copy_from_slice(&nonce);
        for chunk in rest.chunks_mut(LANES * BLOCK_LEN) {
            blocks = _mm256_add_epi32(blocks, _mm256_set1_epi32(LANES as i32));
            self.cipher.state[12] = blocks;
            self.cipher.keystream(&mut self.stream, &mut mac, &mut unabsorbed);
            xor(chunk, &self.stream.0);
        }
        self.tag = mac.finish(unabsorbed, ciphertext.len());
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        wipe(&mut self.one_time_key);
        wipe(&mut self.tag);
    }
}

/// The counter's low and high word, in every lane.
#[inline]
#[target_feature(enable = "avx2")]
fn broadcast(counter: u64) -> [__m256i; 2] {
    [_mm256_set1_epi32(counter as i32), _mm256_set1_epi32((counter >> 32) as i32)]
}

#[inline(always)]
fn xor(text: &mut [u8], stream: &[[u8; BLOCK_LEN]]) {
    let (whole, tail) = text.as_chunks_mut::<BLOCK_LEN>();
    for (text, block) in whole.iter_mut().zip(stream) {
        xor_block(text, block);
    }
    if let Some(block) = stream.get(whole.len()) {
        xor_block(tail, block);
    }
}
