//! Requests to the metrics server, which must not care how they are cut.
#![no_main]

use pqwgd::fuzzing::{MAX_REQUEST, route};

libfuzzer_sys::fuzz_target!(|request: &[u8]| {
    let whole = route(request);
    assert!(whole.is_some() || request.len() < MAX_REQUEST);
    let start = &request[..request.len().min(MAX_REQUEST - 1) / 2];
    assert!(route(start).is_none_or(|early| Some(early) == whole));
});
