//! The adapter on a virtual clock. `tests/boringtun.rs` runs it against BoringTun itself.

mod router;
mod timers;

use std::time::Duration;

use super::{Tunn, TunnResult};
use crate::{PrivateKey, Suite};

const SECOND: Duration = Duration::from_secs(1);

fn key(suite: Suite, number: u32) -> PrivateKey {
    let mut bytes = [7; 32];
    // Clear of the bits that X25519 clamps.
    bytes[4..8].copy_from_slice(&number.to_le_bytes());
    PrivateKey::from_bytes(suite, bytes)
}

fn tunn(own: &PrivateKey, peer: &PrivateKey, keepalive: Option<u16>, index: u32) -> Tunn {
    Tunn::new(own.clone(), peer.public_key(), None, keepalive, index).unwrap()
}

/// An IPv4 packet from the address `number`.
fn packet(number: u32) -> Vec<u8> {
    let mut packet = vec![0; 20];
    packet[..4].copy_from_slice(&[0x45, 0, 0, 20]);
    packet[12..16].copy_from_slice(&number.to_be_bytes());
    packet
}

/// The datagram that a call returns, if any, and all that wait behind it.
fn sent_by(
    tunn: &mut Tunn,
    call: impl for<'a> FnOnce(&mut Tunn, &'a mut [u8]) -> TunnResult<'a>,
) -> Vec<Vec<u8>> {
    let first = match call(tunn, &mut [0; 2048]) {
        TunnResult::WriteToNetwork(datagram) => Some(datagram.to_vec()),
        TunnResult::Done => None,
        other => panic!("{other:?}"),
    };
    first.into_iter().chain(tunn.drain()).collect()
}
