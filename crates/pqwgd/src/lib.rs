//! A post-quantum WireGuard daemon, and the library behind it.

pub mod config;
