//! One packet at a time, through aws-lc-rs.

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};

use crate::{Packet, TAG_LEN};

pub(crate) fn seal(key: &[u8; 32], packets: &mut [Packet<'_>]) {
    let key = expand(key);
    for packet in packets {
        let (text, tag) = packet.data.split_at_mut(packet.data.len() - TAG_LEN);
        let made = key
            .seal_in_place_separate_tag(nonce(packet.counter), Aad::empty(), text)
            .expect("the text is far below the cipher's limit");
        tag.copy_from_slice(made.as_ref());
    }
}

pub(crate) fn open(key: &[u8; 32], packets: &mut [Packet<'_>]) -> u64 {
    let key = expand(key);
    let mut authentic = 0;
    for (i, packet) in packets.iter_mut().enumerate() {
        match key.open_in_place(nonce(packet.counter), Aad::empty(), packet.data) {
            Ok(_) => authentic |= 1 << i,
            Err(_) => packet.data.fill(0),
        }
    }
    authentic
}

fn expand(key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).expect("the key has 32 bytes"))
}

fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}
