//! Control messages from a peer that has a session, and tokens.
#![no_main]

use pqwg_core::Token;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(token) = str::from_utf8(input).ok().and_then(|text| text.parse::<Token>().ok()) {
        assert_eq!(token.expose_text().parse(), Ok(token));
    }
    pqwg_core::fuzzing::run_control_script(input);
});
