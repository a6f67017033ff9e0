//! In place of `pqwg_aead::blake2s`: a hash that mixes well, and resists no attack.

pub fn hash(parts: &[&[u8]]) -> [u8; 32] {
    keyed(&[], parts)
}

pub fn mac<const KEY_LEN: usize>(key: &[u8; KEY_LEN], message: &[u8]) -> [u8; 16] {
    *keyed(key, &[message]).first_chunk().unwrap()
}

pub struct Hmac([u8; 32]);

impl Hmac {
    pub fn new(key: &[u8; 32]) -> Hmac {
        Hmac(*key)
    }

    pub fn tag(&self, parts: &[&[u8]]) -> [u8; 32] {
        keyed(&self.0, parts)
    }

    pub fn tag_and_hash(&self, tagged: &[&[u8]], hashed: &[&[u8]]) -> ([u8; 32], [u8; 32]) {
        (self.tag(tagged), hash(hashed))
    }
}

fn keyed(key: &[u8], parts: &[&[u8]]) -> [u8; 32] {
    let state = absorb([1, 2, 3, 4], key);
    let state = match parts {
        [whole] => absorb(state, whole),
        _ => absorb(state, &parts.concat()),
    };
    state.map(u64::to_le_bytes).as_flattened().try_into().unwrap()
}

fn absorb(mut lanes: [u64; 4], bytes: &[u8]) -> [u64; 4] {
    let (blocks, tail) = bytes.as_chunks::<32>();
    let mut last = [0; 32];
    last[..tail.len()].copy_from_slice(tail);
    for block in blocks.iter().chain([&last]) {
        for (lane, word) in lanes.iter_mut().zip(block.as_chunks().0) {
            *lane = mix(*lane ^ u64::from_le_bytes(*word));
        }
    }
    let all = lanes.iter().fold(bytes.len() as u64, |all, lane| mix(all ^ lane));
    lanes.map(|lane| mix(mix(lane) ^ all))
}

fn mix(word: u64) -> u64 {
    let product = u128::from(word ^ 0x6a09_e667_f3bc_c909) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
