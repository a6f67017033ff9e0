//! Each Poly1305 against the definition, on the keys and texts that strain its limbs.

use num_bigint::BigUint;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Batch;
use crate::TAG_LEN;
use crate::avx512::Model;
use crate::batch::{GROUP, Kernel};
use crate::poly1305::OneTimeKey;
use crate::portable::Portable;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1305),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Keys that come from ChaCha20 never reach the rare carries. These do.
    #[test]
    fn poly1305_carries_at_the_extremes(
        key in extreme_bytes(4..=4),
        mut text in extreme_bytes(0..=70),
    ) {
        let key: OneTimeKey = key.try_into().expect("four words are 32 bytes");
        check_poly1305(&key, &mut text);
    }
}

fn extreme_bytes(words: std::ops::RangeInclusive<usize>) -> impl Strategy<Value = Vec<u8>> {
    let word =
        prop_oneof![4 => Just(u64::MAX), 2 => 0..3u64, 1 => u64::MAX - 8.., 1 => any::<u64>()];
    prop::collection::vec(word.prop_map(u64::to_le_bytes), words).prop_map(|words| words.concat())
}

#[test]
fn poly1305_reduces_fully_around_the_prime() {
    // With r = 1, h is the sum of the blocks: here from 10 below the prime to 10 above.
    let mut key = [0; 32];
    key[0] = 1;
    for below in 0..=20u128 {
        let lengths_block = 32 << 64;
        let block = (u128::MAX - lengths_block) - below;
        check_poly1305(&key, &mut [block.to_le_bytes(), 6u128.to_le_bytes()].concat());
        // And through the routes for long packets. 32 more zero blocks add 8·2^130, which is 40.
        let block = block - (512 << 64) - 40;
        let blocks = [[block, 6].as_slice(), &[0; 32]].concat();
        check_poly1305(&key, &mut blocks.into_iter().flat_map(u128::to_le_bytes).collect());
    }
}

#[test]
fn poly1305_of_the_largest_key_and_blocks() {
    for len in (0..=600).chain([4096]) {
        check_poly1305(&[0xff; 32], &mut vec![0xff; len]);
    }
}

/// Steers the accumulator so that each limb in turn is full or empty, in every width that a kernel
/// uses, just before a block of all ones is added to it.
#[test]
fn poly1305_from_the_worst_accumulators() {
    let key = [0xff; 32];
    let inverse = multiplier(&key).modinv(&prime()).expect("r is not zero");
    let limb_ends = [26, 44, 52, 64, 78, 88, 104, 128, 129].map(|bits| BigUint::from(1u8) << bits);
    let targets = limb_ends.into_iter().flat_map(|end| [&end - 1u8, prime() - &end, end]);
    for target in targets.chain([prime() - 1u8, BigUint::ZERO]) {
        for blocks_before in [1, 7, 8, 15, 16, 31, 32, 63, 64] {
            // One block in four that would give the target is in range, so try several starts.
            let steered = (0..=255).find_map(|first| {
                let mut text = vec![0xff; 16 * blocks_before];
                text[0] = first;
                let block = (&target * &inverse + prime() - accumulate(&key, &text)) % prime();
                (block.bits() == 129).then(|| [&text, &block.to_bytes_le()[..16]].concat())
            });
            let text = steered.expect("one of the starts fits");
            assert_eq!(accumulate(&key, &text), target);
            for blocks_after in [0, 1, 40] {
                check_poly1305(&key, &mut [text.clone(), vec![0xff; 16 * blocks_after]].concat());
            }
        }
    }
}

fn prime() -> BigUint {
    (BigUint::from(1u8) << 130) - 5u8
}

fn multiplier(key: &OneTimeKey) -> BigUint {
    let clamp = BigUint::from(0x0fff_fffc_0fff_fffc_0fff_fffc_0fff_ffff_u128);
    BigUint::from_bytes_le(&key[..16]) & clamp
}

fn accumulate(key: &OneTimeKey, message: &[u8]) -> BigUint {
    let (r, prime) = (multiplier(key), prime());
    message.chunks(16).fold(BigUint::ZERO, |h, block| {
        (h + BigUint::from_bytes_le(&[block, &[1]].concat())) * &r % &prime
    })
}

/// The AEAD's tag, as RFC 8439 defines it, in arbitrary precision.
pub fn defined_tag(key: &OneTimeKey, associated: &[u8], text: &[u8]) -> Vec<u8> {
    let lengths = [associated, text].map(|part| (part.len() as u64).to_le_bytes()).concat();
    let h = accumulate(key, &[padded(associated), padded(text), lengths].concat());
    let mut tag = (h + BigUint::from_bytes_le(&key[16..])).to_bytes_le();
    tag.resize(TAG_LEN, 0);
    tag
}

pub fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut padded = bytes.to_vec();
    padded.resize(bytes.len().next_multiple_of(16), 0);
    padded
}

/// Compares each Poly1305 with the definition.
pub fn check_poly1305(key: &OneTimeKey, text: &mut Vec<u8>) {
    let (len, expected) = (text.len(), defined_tag(key, &[], text));
    text.resize(len + TAG_LEN, 0);
    check_tags(Portable, key, text, &expected, "scalar");
    check_tags(Model, key, text, &expected, "modelled IFMA");
    #[cfg(target_arch = "x86_64")]
    {
        if let Some(cpu) = crate::avx512::Avx512::detect() {
            check_tags(cpu, key, text, &expected, "IFMA");
        }
        if let Some(cpu) = crate::avx2::Avx2::detect() {
            assert_eq!(
                cpu.interleaved_tag(key, &crate::Packet { counter: 0, data: text }),
                *expected,
                "assembly"
            );
        }
    }
}

/// Alone and in a full group, which take different routes.
fn check_tags(kernel: impl Kernel, key: &OneTimeKey, data: &[u8], expected: &[u8], name: &str) {
    for count in [1, GROUP] {
        let mut batch = Batch(vec![(0, data.to_vec()); count]);
        let mut tags = [[0; TAG_LEN]; GROUP];
        kernel.tags(&vec![*key; count], &batch.packets(), &mut tags);
        assert_eq!(tags[..count], vec![expected; count], "{name}");
    }
}
