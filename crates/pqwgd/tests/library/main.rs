//! Tests of the library's API, over packet channels and loopback UDP. They need no root.

mod binding;
mod handle;
mod lifecycle;
mod metrics;
mod node;
mod packets;
mod peers;
mod reload;
mod socket;
#[cfg(feature = "sockets")]
mod sockets;
mod state;
mod status;
