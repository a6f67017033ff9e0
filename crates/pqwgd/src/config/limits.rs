//! Bounds on a configuration, far above real use, so that a wrong file is refused quickly.

/// Bytes in a configuration file or an included one. 100,000 `l3-mlkem1024` peers take 230 MB.
pub const FILE: usize = 512 << 20;
/// Bytes in a line. A McEliece key takes 0.7 MB, and 130,000 IPv6 prefixes at most 6 MB.
pub const LINE: usize = 16 << 20;
/// Bytes in a key file.
pub const KEY_FILE: usize = 4 << 20;
/// Peers in all files together, as in Linux's WireGuard.
pub const PEERS: usize = 1 << 20;
/// Allowed prefixes of all peers together, after `DisallowedIPs` has split them.
pub const PREFIXES: usize = 1 << 22;
/// Bytes in a peer's name.
pub const NAME: usize = 255;
/// Warnings that are kept. The rest are counted.
pub const WARNINGS: usize = 50;
/// Items of `KillSwitchAllow`, which the firewall tries one by one.
pub const DESTINATIONS: usize = 256;
/// Items of an `Endpoint`, which a handshake tries one by one.
pub const ENDPOINTS: usize = 8;
