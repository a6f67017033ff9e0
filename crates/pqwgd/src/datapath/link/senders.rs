//! Which peer each packet of a batch came from.

use pqwg_core::Fingerprint;

/// Where in memory each peer's stretch of packets starts. A batch lies in order in one buffer.
#[derive(Default)]
pub struct Senders(Vec<(usize, Fingerprint)>);

impl Senders {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// For each packet, in order.
    pub fn note(&mut self, packet: &[u8], peer: Fingerprint) {
        if self.0.last().is_none_or(|(_, last)| *last != peer) {
            self.0.push((packet.as_ptr().addr(), peer));
        }
    }

    pub fn of(&self, packet: &[u8]) -> Option<Fingerprint> {
        let started = self.0.partition_point(|&(start, _)| start <= packet.as_ptr().addr());
        self.0[..started].last().map(|&(_, peer)| peer)
    }
}
