//! Segmenting, coalescing and ICMP errors, on any frame.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| pqwgd::fuzzing::run_frame(input));
