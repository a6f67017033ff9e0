use serde_json::Value;

use crate::kernel::Kernel;

fn kernels() -> impl Iterator<Item = Kernel> {
    Kernel::vectorised().chain([Kernel::portable(), Kernel::wide_model()])
}

fn field<const N: usize>(case: &Value, name: &str) -> [u8; N] {
    let bytes = hex::decode(case[name].as_str().expect("a string")).expect("hex");
    bytes.try_into().expect("the field's length")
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
