//! Answers to the DNS queries that go around the tunnel.
#![no_main]

use pqwgd::fuzzing::Query;

libfuzzer_sys::fuzz_target!(|response: &[u8]| {
    let query = Query::new(0x1234, "vpn.test", false).unwrap();
    if let Some(answer) = query.answer(response) {
        assert_eq!(response[..2], query.0[..2]);
        // The shortest record with an address has 15 bytes.
        assert!(answer.addresses.len() <= (response.len() - query.0.len()) / 15);
    }
});
