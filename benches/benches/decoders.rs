//! Our McEliece decoder beside the libraries'. They must first agree on valid and invalid
//! ciphertexts. PQClean's is slow to compile, and joins in only on request:
//!
//! ```sh
//! RUSTFLAGS='--cfg pqclean' cargo bench -p pqwg-benches --bench decoders
//! ```

#![allow(unexpected_cfgs, reason = "`pqclean` comes from the command line")]

use std::hint::black_box;
use std::time::Instant;

use pq_mceliece::{Algorithm, Ciphertext};
use pqwg_benches::stats::{Samples, figure};
use pqwg_mceliece::CIPHERTEXT_LEN;

const N: usize = 4608;
const T: usize = 96;
const ROWS: usize = 8 * CIPHERTEXT_LEN;

type Decoder<'a> = (&'static str, Box<dyn Fn(&[u8; CIPHERTEXT_LEN]) -> [u8; 32] + 'a>);

fn main() {
    let seed = [1; 32];
    let (public, ours) = pqwg_mceliece::keygen(&seed);
    let (_, standard) =
        Algorithm::McEliece460896.generate_keypair_from_seed(seed).expect("32 bytes");
    let prepared = standard.prepare();
    let pq_mceliece = |ciphertext: &[u8; CIPHERTEXT_LEN]| {
        let ciphertext = Ciphertext::from_bytes(Algorithm::McEliece460896, ciphertext);
        let key = prepared.decapsulate(&ciphertext.expect("the length is right"));
        key.expect("rejection is implicit").value().try_into().expect("keys have 32 bytes")
    };
    let mut decoders: Vec<Decoder<'_>> = vec![
        ("pqwg-mceliece", Box::new(|ciphertext| *ours.decapsulate(ciphertext).as_bytes())),
        ("pq-mceliece, prepared key", Box::new(pq_mceliece)),
    ];
    decoders.extend(pqclean(standard.value()));

    let ciphertexts = ciphertexts(&public, place_of_zero(standard.value()));
    for (case, ciphertext) in ciphertexts.iter().enumerate() {
        for (name, decoder) in &decoders[1..] {
            assert_eq!(decoder(ciphertext), decoders[0].1(ciphertext), "{name}, case {case}");
        }
    }
    println!("{} decoders agree on {} ciphertexts", decoders.len(), ciphertexts.len());
    if std::env::args().any(|argument| argument == "--bench") {
        time(&decoders, &ciphertexts);
    }
}

/// Takes turns, so that a change in the machine's speed touches all alike.
fn time(decoders: &[Decoder<'_>], ciphertexts: &[[u8; CIPHERTEXT_LEN]]) {
    let mut rounds = vec![Vec::new(); decoders.len()];
    for _ in 0..31 {
        for ((_, decoder), rounds) in decoders.iter().zip(&mut rounds) {
            let start = Instant::now();
            for ciphertext in ciphertexts {
                black_box(decoder(ciphertext));
            }
            rounds.push(start.elapsed().as_secs_f64() * 1e6 / ciphertexts.len() as f64);
        }
    }
    for ((name, _), rounds) in decoders.iter().zip(rounds) {
        println!("{name:32} {} µs", figure(rounds.into_iter().collect::<Samples>().median()));
    }
}

#[cfg(pqclean)]
fn pqclean(standard: &[u8]) -> Option<Decoder<'static>> {
    use pqcrypto_classicmceliece::mceliece460896 as kem;
    use pqcrypto_traits::kem::{Ciphertext, SecretKey, SharedSecret};
    let secret = kem::SecretKey::from_bytes(standard).expect("the format is the standard's");
    let decoder = move |ciphertext: &[u8; CIPHERTEXT_LEN]| {
        let ciphertext = kem::Ciphertext::from_bytes(ciphertext).expect("the length is right");
        kem::decapsulate(&ciphertext, &secret).as_bytes().try_into().expect("keys have 32 bytes")
    };
    Some(("pqcrypto-classicmceliece", Box::new(decoder)))
}

#[cfg(not(pqclean))]
fn pqclean(_: &[u8]) -> Option<Decoder<'static>> {
    None
}

fn bit(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 8] >> (index % 8) & 1
}

/// Follows the field's zero through the key's control bits, to its place in the support.
fn place_of_zero(standard: &[u8]) -> usize {
    let control = &standard[40 + 2 * T..];
    let place = (0..25).fold(0, |place, layer: usize| {
        let stride = 1 << layer.min(24 - layer);
        let pair = place / (2 * stride) * stride + place % stride;
        place ^ (stride * usize::from(bit(control, 4096 * layer + pair)))
    });
    assert!(place < N, "this seed's support lacks zero");
    place
}

/// Syndromes of errors of weights around t and far from it, with and without the support's zero.
fn ciphertexts(public: &[u8], zero: usize) -> Vec<[u8; CIPHERTEXT_LEN]> {
    let mut ciphertexts = Vec::new();
    for weight in [0, 1, T - 1, T, T + 1, 1000] {
        // Steps coprime to n repeat no position.
        for step in [1, 5, 47, 143, 1001, 2999] {
            for first in [0, 1] {
                let positions = (first..first + weight).map(|i| (zero + i * step) % N);
                ciphertexts.push(syndrome(public, positions));
            }
        }
    }
    ciphertexts
}

fn syndrome(public: &[u8], positions: impl Iterator<Item = usize>) -> [u8; CIPHERTEXT_LEN] {
    let mut syndrome = [0; _];
    for column in positions {
        for row in 0..ROWS {
            let entry = match column.checked_sub(ROWS) {
                Some(column) => bit(public, row * (N - ROWS) + column),
                None => u8::from(column == row),
            };
            syndrome[row / 8] ^= entry << (row % 8);
        }
    }
    syndrome
}
