//! ChaCha20-Poly1305 over batches of WireGuard packets.
