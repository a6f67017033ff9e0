use pq_mceliece::Algorithm;
use serde_json::Value;

use crate::cpu::portable::Portable;
use crate::encapsulate::Matrix;
use crate::kernel::{self, Kernel};

fn kernels() -> Vec<Box<dyn Kernel>> {
    let mut kernels: Vec<_> = kernel::vectorised().collect();
    kernels.push(Box::new(Portable));
    kernels
}

fn field<const N: usize>(case: &Value, name: &str) -> [u8; N] {
    let bytes = hex::decode(case[name].as_str().expect("a string")).expect("hex");
    bytes.try_into().expect("the field's length")
}

#[test]
fn vectors_match() {
    let keys: Vec<Value> =
        serde_json::from_str(include_str!("../../tests/vectors/mceliece.json")).expect("JSON");
    for key in &keys {
        let (public, secret) = Algorithm::McEliece460896
            .generate_keypair_from_seed(field::<32>(key, "delta"))
            .unwrap();
        let public = Matrix::from_rows(public.value());
        for kernel in kernels() {
            let secret = kernel.prepare(secret.value().try_into().unwrap());
            for case in key["encapsulations"].as_array().expect("a list") {
                let (ciphertext, sent) = kernel.encapsulate(&public, &field(case, "coins"));
                assert_eq!(ciphertext, field(case, "ct"));
                assert_eq!(sent.as_bytes(), &field(case, "key"));
                assert_eq!(
                    kernel.decapsulate(&secret, &ciphertext).as_bytes(),
                    sent.as_bytes(),
                    "{}",
                    kernel.name()
                );
            }
        }
    }
}
