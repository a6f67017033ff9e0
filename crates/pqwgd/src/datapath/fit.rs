//! Makes packets fit a path that probes have found to be narrow.
//!
//! | A packet that is too long | Is |
//! |---|---|
//! | TCP | cut into shorter segments, before it comes here |
//! | IPv4 with "don't fragment", or IPv6 over 1,280 bytes | answered with Packet Too Big |
//! | any other | fragmented |
//!
//! Routers don't fragment IPv6, but a link must carry 1,280 bytes somehow, and no host sends less.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::offload::{self, Slots};
use super::{Shared, icmp};

const IPV6_MIN_MTU: usize = 1280;

/// Passes packets of up to `limit` bytes on to `slots`.
pub(super) struct Fitted<'a, S> {
    pub slots: &'a mut S,
    pub limit: usize,
    pub shared: &'a Shared,
    pub now: Duration,
}

impl<S: Slots> Slots for Fitted<'_, S> {
    fn push_with(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) {
        if length <= self.limit {
            return self.slots.push_with(length, fill);
        }
        let mut packet = vec![0; length];
        fill(&mut packet);
        self.fit(&packet);
    }
}

impl<S: Slots> Fitted<'_, S> {
    fn fit(&mut self, packet: &[u8]) {
        let Fitted { shared, limit, .. } = *self;
        let mtu = match *packet {
            [0x40..0x50, _, _, _, _, _, flags, ..] if flags & 0x40 != 0 => Some(limit),
            [0x60..0x70, ..] if packet.len() > IPV6_MIN_MTU => Some(limit.max(IPV6_MIN_MTU)),
            _ => None,
        };
        match mtu.filter(|_| shared.link.takes_icmp_errors() && icmp::may_answer(packet)) {
            Some(mtu) if shared.icmp_errors.take(self.now) => {
                shared.link.write_icmp_error(&icmp::too_big(packet, mtu as u16));
            }
            Some(_) => {}
            None => {
                let id = shared.fragment_id.fetch_add(1, Relaxed);
                offload::fragment(packet, limit, id, self.slots);
            }
        }
    }
}
