//! What the network does to a datagram.

use std::net::SocketAddr;
use std::time::Duration;

use pqwg_core::Suite;

use crate::node::Known;
use crate::world::{Task, World};
use pqwg_tests::protocol::fixtures::Header;
use pqwg_tests::protocol::insider;

#[derive(Clone)]
pub struct Datagram {
    pub from: SocketAddr,
    pub bytes: Vec<u8>,
    pub is_damaged: bool,
}

/// Chances are in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: usize,
    pub duplication: usize,
    /// Each datagram gets its own delay up to this many milliseconds, which reorders them.
    pub jitter: usize,
    /// An attacker damages a datagram, copies it from elsewhere, or holds it back for minutes.
    pub mischief: usize,
    pub dagger_failure: usize,
}

const LEAST_DELAY: Duration = Duration::from_millis(5);

impl World {
    pub fn carry(&mut self, sender: usize, to: SocketAddr, peer: Option<&Known>, bytes: Vec<u8>) {
        let mut datagram = Datagram { from: self.nodes[sender].address, bytes, is_damaged: false };
        self.disturb_dagger(peer, &mut datagram.bytes);
        let Some(receiver) = self.nodes.iter().position(|node| node.address == to) else { return };
        if datagram.bytes.len() > self.limits[sender][receiver] {
            return self.count("too long");
        }
        if self.time < self.cut_until[sender][receiver] || self.dice.percent(self.weather.loss) {
            return self.count("lost");
        }
        if self.dice.percent(self.weather.duplication) {
            self.count("duplicated");
            self.launch(receiver, datagram.clone());
        }
        if self.dice.percent(self.weather.mischief) {
            match self.dice.below(3) {
                0 => {
                    self.count("damaged");
                    // The last 16 bytes may be a mac2, which is not always checked.
                    let at = self.dice.below(datagram.bytes.len() - 16);
                    datagram.bytes[at] ^= 1 << self.dice.below(8);
                    datagram.is_damaged = true;
                }
                1 => {
                    let from = ([203, 0, 113, self.dice.byte()], 9).into();
                    self.launch(receiver, Datagram { from, ..datagram.clone() });
                }
                _ => return self.withhold(receiver, datagram),
            }
        }
        self.launch(receiver, datagram);
    }

    fn launch(&mut self, receiver: usize, datagram: Datagram) {
        let delay = LEAST_DELAY + self.dice.time(&[self.weather.jitter]);
        if delay > Duration::from_secs(5) {
            self.count("delayed over 5 s");
        }
        self.after(delay, receiver, Task::Receive(vec![datagram]));
    }

    fn withhold(&mut self, receiver: usize, datagram: Datagram) {
        let delay = self.dice.time(&[240_000]);
        if self.time + delay < self.heals_at {
            self.count("withheld");
            self.after(delay, receiver, Task::Receive(vec![datagram]));
        }
    }

    /// Dagger fails once in 2^25 handshakes, and gives the initiator a wrong key for a RespHello
    /// whose mac1 is valid. Flipping the top bit of a coefficient of `ct2` does the same.
    fn disturb_dagger(&mut self, peer: Option<&Known>, datagram: &mut [u8]) {
        match (Header::read(datagram), peer) {
            (Some(Header::InitHello { suite, sid_i, .. }), Some(peer)) if suite.uses_mceliece() => {
                let body = insider::init_hello_part(datagram).to_vec();
                self.dagger_init_hellos.entry(sid_i).or_insert((peer.clone(), body));
            }
            (Some(Header::RespHello { suite, sid_i, .. }), _)
                if suite.uses_mceliece() && self.dice.percent(self.weather.dagger_failure) =>
            {
                let (peer, body) = &self.dagger_init_hellos[&sid_i];
                let mac_key = insider::mac_key(suite, peer.keys, peer.psk.as_ref(), body);
                let genuine = datagram.to_vec();
                insider::fix_mac1(datagram, &mac_key);
                assert!(datagram == genuine, "the insider has the wrong mac_key");

                let ct2_end = 12 + if suite == Suite::Pqwg { 0 } else { 32 } + 960;
                datagram[ct2_end - 1] ^= 0x80;
                insider::fix_mac1(datagram, &mac_key);
                self.count("Dagger failure");
            }
            _ => {}
        }
    }
}
