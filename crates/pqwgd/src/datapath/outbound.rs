//! From the link to the network.

use std::sync::atomic::Ordering;
use std::time::Duration;

use pqwg_core::{Output, Sealer};

use super::fit::Fitted;
use super::link::{Closed, Frames};
use super::narrow::MIN_PACKET;
use super::offload::{self, Slots};
use super::sequencer::PeerSet;
use super::{Fill, Shared, Transport, icmp};
use crate::sys::clock;

/// Reads, encrypts and sends one batch.
pub(super) fn carry(
    shared: &Shared,
    transport: &dyn Transport,
    frames: &mut Frames,
    out: &mut Output,
) -> Result<Fill, Closed> {
    let reading = shared.outbound.begin_reading();
    let fill = shared.link.read(frames)?;
    if fill == Fill::Empty {
        return Ok(fill);
    }
    let ticket = reading.finish();

    let now = clock::now();
    let mut sealer = shared.device.sealer(now, out);
    for (virtio, packet) in frames.iter() {
        if shared.loops.has_looped((virtio, packet), &shared.device, &shared.notices, now) {
            continue;
        }
        let peer = || shared.device.peer_for(offload::addresses(packet)?.1);
        let limit = shared.narrow.limit(now.monotonic, peer);
        let is_long = packet.len() > MIN_PACKET;
        let probed = || shared.device.packet_limit(offload::addresses(packet)?.1);
        if let Some(probed) = is_long.then(probed).flatten() {
            let mut fitted =
                Fitted { slots: &mut sealer, limit: probed, shared, now: now.monotonic };
            offload::segment(
                virtio,
                packet,
                Some(limit.unwrap_or(probed).min(probed)),
                &mut fitted,
            );
        } else {
            offload::segment(virtio, packet, limit, &mut sealer);
        }
    }
    sealer.finish();
    out.unroutable().for_each(|packet| answer_unroutable(shared, packet, now.monotonic));

    let mut peers = PeerSet::default();
    out.transmits().filter_map(|transmit| transmit.peer).for_each(|peer| peers.add(peer));
    ticket.wait(peers);
    shared.dispatch(transport, out);
    Ok(fill)
}

#[cold]
fn answer_unroutable(shared: &Shared, packet: &[u8], now: Duration) {
    let Some((_, destination)) = offload::addresses(packet) else { return };
    // In this order, since the peer may have come after the packet was dropped.
    if !shared.are_peers_pending.load(Ordering::Acquire)
        && shared.device.peer_for(destination).is_none()
        && icmp::may_answer(packet)
        && shared.icmp_errors.take(now)
    {
        shared.link.write_icmp_error(&icmp::unreachable(packet));
    }
}

impl Slots for Sealer<'_> {
    fn push_with(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        Sealer::push_with(self, length, fill);
    }
}
