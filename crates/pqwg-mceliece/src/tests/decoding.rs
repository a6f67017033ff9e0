//! Chosen errors, on every kernel, against the portable one and against `pq-mceliece`.

use std::collections::BTreeSet;

use pq_mceliece::{Algorithm, Ciphertext};

use super::{KEYS, Key, kernels, noise};
use crate::cpu::portable::Portable;
use crate::keccak::session_key;
use crate::kernel::Kernel;
use crate::{CIPHERTEXT_LEN, N, T};

const ROWS: usize = 8 * CIPHERTEXT_LEN;

type Error = BTreeSet<usize>;

fn bit(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 8] >> (index % 8) & 1
}

fn syndrome(key: &Key, error: &Error) -> [u8; CIPHERTEXT_LEN] {
    let mut syndrome = [0; _];
    for row in 0..ROWS {
        for &column in error {
            let entry = match column.checked_sub(ROWS) {
                Some(column) => bit(&key.public, row * (N - ROWS) + column),
                None => u8::from(column == row),
            };
            syndrome[row / 8] ^= entry << (row % 8);
        }
    }
    syndrome
}

/// `weight` positions that include `wanted`.
fn error_with(wanted: Option<usize>, weight: usize, seed: usize) -> Error {
    let (mut error, bytes) = (Error::from_iter(wanted), noise::<1024>(seed));
    for word in bytes.as_chunks().0 {
        if error.len() < weight {
            error.insert(usize::from(u16::from_le_bytes(*word)) % N);
        }
    }
    assert_eq!(error.len(), weight);
    error
}

/// Where the field's zero is, by following it through the control bits. From n on is outside the support.
fn place_of_zero(key: &Key) -> usize {
    let control = &key.secret.value()[40 + 2 * T..];
    (0..25).fold(0, |place, layer: usize| {
        let stride = 1 << layer.min(24 - layer);
        let pair = place / (2 * stride) * stride + place % stride;
        place ^ (stride * usize::from(bit(control, 4096 * layer + pair)))
    })
}

/// The keys that every implementation agrees on.
fn decapsulate_everywhere(key: &Key, ciphertexts: &[[u8; CIPHERTEXT_LEN]]) -> Vec<[u8; 32]> {
    let by_library = |ciphertext| {
        let ciphertext = Ciphertext::from_bytes(Algorithm::McEliece460896, ciphertext);
        let shared = key.secret.decapsulate(&ciphertext.expect("the right length"));
        shared.expect("implicit rejection").value().try_into().expect("32 bytes")
    };
    let expected: Vec<[u8; 32]> = ciphertexts.iter().map(by_library).collect();
    let portable = key.decoder(&Portable);
    for kernel in kernels() {
        let decoder = key.decoder(&*kernel);
        for (case, ciphertext) in ciphertexts.iter().enumerate() {
            let shared = kernel.decapsulate(&decoder, ciphertext);
            assert_eq!(*shared.0, expected[case], "{}, case {case}", kernel.name());
            let same =
                kernel.decode(&decoder, ciphertext) == Portable.decode(&portable, ciphertext);
            assert!(same, "{}, case {case}", kernel.name());
        }
    }
    expected
}

/// Errors of weight t, and no others, must give the key that their sender would have.
fn check(key: &Key, errors: &[Error]) {
    let ciphertexts: Vec<_> = errors.iter().map(|error| syndrome(key, error)).collect();
    let received = decapsulate_everywhere(key, &ciphertexts);
    for ((error, ciphertext), received) in errors.iter().zip(&ciphertexts).zip(received) {
        let (mut bytes, mut sent) = ([0; N / 8], [0; 32]);
        for position in error {
            bytes[position / 8] |= 1 << (position % 8);
        }
        session_key(Portable, 1, &bytes, ciphertext, &mut sent);
        assert_eq!(received == sent, error.len() == T, "{error:?}");
    }
}

#[test]
fn only_weight_t_is_accepted() {
    let weights = [0, 1, 2, T / 2, T - 2, T - 1, T, T + 1, T + 2, 2 * T];
    for key in KEYS.iter() {
        let errors = (0..30).map(|seed| error_with(None, weights[seed % weights.len()], seed));
        check(key, &errors.collect::<Vec<_>>());
    }
}

/// With t - 1 errors the locator has a spurious root at zero, so counting roots is not enough.
#[test]
fn the_zero_of_the_support_is_no_special_case() {
    let keys: Vec<_> = KEYS.iter().filter(|key| place_of_zero(key) < N).collect();
    assert!(!keys.is_empty(), "no key has zero in its support");
    for key in keys {
        let zero = place_of_zero(key);
        let mut errors = vec![Error::from([zero])];
        for (seed, weight) in [T - 1, T, T + 1].repeat(3).into_iter().enumerate() {
            errors.push(error_with(Some(zero), weight, seed));
            errors.push(error_with(None, weight, seed));
        }
        check(key, &errors);
    }
}

#[test]
fn errors_at_the_edges_decode() {
    let runs = [0, ROWS - T, ROWS - T / 2, ROWS, N - T].map(|start| (start..start + T).collect());
    check(&KEYS[0], &runs);
}

/// One decoding in about 40 meets a zero discrepancy, and so takes Berlekamp-Massey's rare path.
#[test]
fn many_valid_ciphertexts_decode() {
    let errors: Vec<_> = (100..400).map(|seed| error_with(None, T, seed)).collect();
    check(&KEYS[1], &errors);
}

#[test]
fn corrupted_and_arbitrary_ciphertexts_are_rejected_alike() {
    for key in KEYS.iter() {
        let valid = syndrome(key, &error_with(None, T, 0));
        let mut ciphertexts = vec![valid, [0xff; _]];
        for seed in 0..20 {
            let mut flipped = valid;
            flipped[seed * 8] ^= 1 << (seed % 8);
            ciphertexts.extend([flipped, noise(seed)]);
        }
        let keys = decapsulate_everywhere(key, &ciphertexts);
        assert_eq!(BTreeSet::from_iter(&keys).len(), keys.len());
    }
}
