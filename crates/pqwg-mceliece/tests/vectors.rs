//! The published test vectors, through the public API.

use pqwg_mceliece::{PublicKey, keygen};
use serde_json::Value;

fn field<const N: usize>(case: &Value, name: &str) -> [u8; N] {
    let bytes = hex::decode(case[name].as_str().expect("a string")).expect("hex");
    bytes.try_into().expect("the field's length")
}

#[test]
fn vectors_match() {
    let keys: Vec<Value> =
        serde_json::from_str(include_str!("vectors/mceliece.json")).expect("JSON");
    for key in &keys {
        let (public, secret) = keygen(&field(key, "delta"));
        let public = PublicKey::from_bytes(&public).expect("our own key");
        for case in key["encapsulations"].as_array().expect("a list") {
            let (ciphertext, sent) = public.encapsulate(&field(case, "coins"));
            assert_eq!(ciphertext, field(case, "ct"));
            assert_eq!(sent.as_bytes(), &field(case, "key"));
            assert_eq!(secret.decapsulate(&ciphertext).as_bytes(), sent.as_bytes());
        }
    }
}
