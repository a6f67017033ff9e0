#[cfg(target_arch = "x86_64")]
mod avx512_model;
mod decoding;
#[cfg(feature = "library-crypto")]
mod pqclean;
mod primitives;

use std::sync::LazyLock;
use std::{array, thread};

use pq_mceliece::{Algorithm, DecapsulationKey};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::cpu::portable::Portable;
use crate::decode::{Decoder, SECRET_KEY_LEN};
use crate::encapsulate::Matrix;
use crate::keccak::Shake256;
use crate::kernel::{self, Kernel, STACK_BYTES};
use crate::{PUBLIC_KEY_LEN, PublicKey};
use pqwg_tests::secrets::{assert_wipes_its_stack, conceal, reveal};

/// A key of the test vectors, in the standard's formats.
struct Key {
    vectors: Value,
    public: Vec<u8>,
    secret: DecapsulationKey,
}

impl Key {
    fn decoder(&self, kernel: &dyn Kernel) -> Decoder {
        kernel.prepare(self.secret.value().try_into().expect("the standard's length"))
    }
}

static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| {
    let text = include_str!("../../tests/vectors/mceliece.json");
    let keys: Vec<Value> = serde_json::from_str(text).expect("JSON");
    assert_eq!(keys.len(), 3);
    let generate = |vectors| {
        let pair =
            Algorithm::McEliece460896.generate_keypair_from_seed(field::<32>(&vectors, "delta"));
        let (public, secret) = pair.expect("a seed of 32 bytes");
        let public = public.value().to_vec();
        Key { vectors, public, secret }
    };
    keys.into_iter().map(generate).collect()
});

/// All that this CPU can run, fastest first.
fn real_kernels() -> Vec<Box<dyn Kernel>> {
    kernel::vectorised().chain([Box::new(Portable) as _]).collect()
}

fn kernels() -> Vec<Box<dyn Kernel>> {
    #[cfg(target_arch = "x86_64")]
    let model = avx512_model::detect().map(|model| Box::new(model) as _);
    #[cfg(not(target_arch = "x86_64"))]
    let model = None;
    real_kernels().into_iter().chain(model).collect()
}

fn field<const N: usize>(case: &Value, name: &str) -> [u8; N] {
    let bytes = hex::decode(case[name].as_str().expect("a string")).expect("hex");
    bytes.try_into().expect("the field's length")
}

/// Repeatable bytes that look random.
fn noise<const N: usize>(seed: usize) -> [u8; N] {
    let mut bytes = vec![0; N.next_multiple_of(8)];
    Shake256::new(Portable, &seed.to_le_bytes()).read(&mut bytes);
    array::from_fn(|i| bytes[i])
}

#[test]
fn every_kernel_matches_the_vectors() {
    for key in KEYS.iter() {
        let matrix = Matrix::from_rows(&key.public);
        for kernel in kernels() {
            let (decoder, name) = (key.decoder(&*kernel), kernel.name());
            let cases = key.vectors["encapsulations"].as_array().expect("a list");
            for case in cases {
                let (ciphertext, sent) = kernel.encapsulate(&matrix, &field(case, "coins"));
                assert_eq!(ciphertext, field(case, "ct"), "{name}");
                assert_eq!(sent.as_bytes(), &field(case, "key"), "{name}");
            }
            for case in cases.iter().chain([&key.vectors["rejection"]]) {
                let received = kernel.decapsulate(&decoder, &field(case, "ct"));
                assert_eq!(received.as_bytes(), &field(case, "key"), "{name}");
            }
        }
    }
}

#[test]
fn the_public_api_matches_the_vectors_on_a_small_stack() {
    let exchange = |vectors: &Value| {
        let (bytes, secret) = crate::keygen(&field(vectors, "delta"));
        assert_eq!(Sha256::digest(&bytes)[..], field::<32>(vectors, "pk_sha256"));
        let case = &vectors["encapsulations"][0];
        let public = PublicKey::from_bytes(&bytes).expect("our own key");
        let (ciphertext, sent) = public.encapsulate(&field(case, "coins"));
        assert_eq!(sent.as_bytes(), &field(case, "key"));
        assert_eq!(secret.decapsulate(&ciphertext).0, sent.0);
    };
    for key in KEYS.iter() {
        let kib = if cfg!(feature = "library-crypto") { 256 } else { 128 };
        let small = thread::Builder::new().stack_size(kib << 10);
        let thread = small.spawn(move || exchange(&key.vectors));
        thread.expect("a thread").join().expect("no panic");
    }
}

#[test]
fn a_public_key_of_the_wrong_length_is_refused() {
    for length in [0, 1, PUBLIC_KEY_LEN - 1, PUBLIC_KEY_LEN + 1, 2 * PUBLIC_KEY_LEN] {
        assert!(PublicKey::from_bytes(&vec![0; length]).is_none());
    }
}

#[test]
fn every_kernel_passes_its_self_check() {
    for kernel in kernels() {
        assert!(kernel::agrees_with_portable(&*kernel), "{}", kernel.name());
    }
    let fastest = real_kernels()[0].name();
    let expected = if cfg!(feature = "library-crypto") { Portable.name() } else { fastest };
    assert_eq!(kernel::best().name(), expected);
}

#[test]
fn every_call_wipes_the_stack_that_it_used() {
    let key = &KEYS[0];
    let matrix = Matrix::from_rows(&key.public);
    for kernel in real_kernels() {
        let decoder = key.decoder(&*kernel);
        assert_wipes_its_stack(STACK_BYTES, || drop(key.decoder(&*kernel)));
        assert_wipes_its_stack(STACK_BYTES, || drop(kernel.encapsulate(&matrix, &[1; _])));
        assert_wipes_its_stack(STACK_BYTES, || drop(kernel.decapsulate(&decoder, &[2; _])));
    }
    let seed = field(&key.vectors, "delta");
    assert_wipes_its_stack(STACK_BYTES, || drop(crate::keygen(&seed)));
}

/// `.ci/constant-time` runs this under valgrind, which follows secrets whatever their values. So
/// noise serves as the keys.
#[test]
fn constant_time() {
    let matrix = Matrix::from_rows(&vec![0x5a; PUBLIC_KEY_LEN]);
    let exchange = |kernel: &dyn Kernel| {
        let (mut key, mut coins) = (noise::<SECRET_KEY_LEN>(0), noise(1));
        conceal(&mut key);
        conceal(&mut coins);
        let (ciphertext, sent) = kernel.encapsulate(&matrix, &coins);
        let received = kernel.decapsulate(&kernel.prepare(&key), &ciphertext);
        [&ciphertext[..], sent.as_bytes(), received.as_bytes()].map(reveal)
    };
    for kernel in kernels() {
        assert_eq!(exchange(&*kernel), exchange(&Portable), "{}", kernel.name());
    }
}
