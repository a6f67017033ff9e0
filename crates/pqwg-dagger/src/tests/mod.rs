mod failure;
mod saber;

use std::{array, thread};

use serde_json::Value;

use crate::kernel::Kernel;
use pqwg_tests::secrets::{assert_wipes_its_stack, conceal, reveal};

fn kernels() -> impl Iterator<Item = Kernel> {
    Kernel::vectorised().chain([Kernel::portable(), Kernel::wide_model()])
}

fn field<const N: usize>(case: &Value, name: &str) -> [u8; N] {
    let bytes = hex::decode(case[name].as_str().expect("a string")).expect("hex");
    bytes.try_into().expect("the field's length")
}

/// Repeatable bytes that look random. Seeds 0 and 1 give the extremes instead.
fn noise<const N: usize>(seed: u64) -> [u8; N] {
    let mut state = seed;
    array::from_fn(|_| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(N as u64 | 1);
        match seed {
            0 => 0,
            1 => 0xff,
            _ => (state >> 56) as u8,
        }
    })
}

#[test]
fn every_kernel_matches_the_vectors() {
    let text = include_str!("../../tests/vectors/dagger.json");
    let cases: Vec<Value> = serde_json::from_str(text).expect("JSON");
    assert_eq!(cases.len(), 8);
    for kernel in kernels() {
        for case in &cases {
            let (public_key, secret) = kernel.keygen(&field(case, "keygen_coins"));
            assert_eq!(public_key, field(case, "pk"));
            let (ciphertext, sent) = kernel.encapsulate(&public_key, &field(case, "encaps_coins"));
            assert_eq!(ciphertext, field(case, "ct"));
            assert_eq!(sent.as_bytes(), &field(case, "key"));
            let received = kernel.decapsulate(&secret, &ciphertext);
            assert_eq!(received.as_bytes(), sent.as_bytes());
        }
    }
}

#[test]
fn kernels_agree_on_valid_corrupted_and_arbitrary_input() {
    let outputs = |kernel: Kernel, seed: u64| {
        let (public_key, secret) = kernel.keygen(&noise(seed));
        let (valid, sent) = kernel.encapsulate(&public_key, &noise(seed));
        assert_eq!(kernel.decapsulate(&secret, &valid).0, sent.0);
        let mut corrupted = valid;
        corrupted[seed as usize * 7 % valid.len()] ^= 1 << (seed % 8);
        let keys = [corrupted, noise(seed)].map(|bad| *kernel.decapsulate(&secret, &bad).0);
        let (to_noise, _) = kernel.encapsulate(&noise(seed), &noise(seed));
        (public_key, valid, *sent.0, keys, to_noise)
    };
    for seed in 0..300 {
        let expected = outputs(Kernel::portable(), seed);
        for kernel in kernels() {
            assert_eq!(outputs(kernel, seed), expected, "seed {seed}");
        }
    }
}

#[test]
#[cfg(not(feature = "library-crypto"))]
fn the_widest_kernel_passes_its_self_check() {
    let widest = Kernel::vectorised().next().unwrap_or_else(Kernel::portable);
    assert!(Kernel::best().is(widest));
}

#[test]
fn every_call_wipes_the_stack_that_it_used() {
    const WIPED: usize = 24 << 10;
    for kernel in kernels() {
        let (public_key, secret) = kernel.keygen(&[1; 64]);
        assert_wipes_its_stack(WIPED, || drop(kernel.keygen(&[1; 64])));
        assert_wipes_its_stack(WIPED, || drop(kernel.encapsulate(&public_key, &[2; 32])));
        assert_wipes_its_stack(WIPED, || drop(kernel.decapsulate(&secret, &[3; _])));
    }
}

#[test]
fn a_small_stack_is_enough() {
    let exchange = || {
        let (public_key, secret) = crate::keygen(&[1; 64]);
        let (ciphertext, sent) = crate::encapsulate(&public_key, &[2; 32]);
        assert_eq!(secret.decapsulate(&ciphertext).0, sent.0);
    };
    let thread = thread::Builder::new().stack_size(128 << 10).spawn(exchange);
    thread.expect("a thread").join().expect("no panic");
}

/// `.ci/constant-time` runs this under valgrind.
#[test]
fn constant_time() {
    for kernel in kernels() {
        let (mut keygen_coins, mut coins) = (noise(2), noise(3));
        conceal(&mut keygen_coins);
        conceal(&mut coins);
        let (public_key, secret) = kernel.keygen(&keygen_coins);
        let (ciphertext, sent) = kernel.encapsulate(&public_key, &coins);
        let received = kernel.decapsulate(&secret, &ciphertext);
        assert_eq!(reveal(sent.as_bytes()), reveal(received.as_bytes()));
    }
}

#[test]
#[cfg(feature = "library-crypto")]
fn no_vector_kernel_runs_with_library_crypto() {
    assert!(Kernel::best().is(Kernel::portable()));
}
