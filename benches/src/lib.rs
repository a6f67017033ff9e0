//! Benchmarks of pqwg beside its rivals.
