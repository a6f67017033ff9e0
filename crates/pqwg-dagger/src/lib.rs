//! Dagger, the ephemeral KEM of PQ-WireGuard.
