//! The WireGuard and post-quantum WireGuard protocols, without I/O.
