//! A host's TCP/IP, with no I/O: packets and the time go in, and packets come out.
//!
//! TCP itself, the packets' formats and the answers of a closed port are smoltcp's. The tables that
//! find a packet's socket are ours, so that idle sockets cost nothing.

mod connection;
mod device;
mod fragments;
mod packet;
mod recovery;
mod socket;
mod tcp;
#[cfg(test)]
mod tests;
mod udp;

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use smoltcp::iface::SocketSet;
use smoltcp::wire::IpProtocol;

pub use connection::Connection;
pub use device::Outbox;
use device::{Device, instant};
use fragments::Reassembly;
use packet::Packet;
pub use packet::{Flow, is_unicast};
#[cfg(feature = "cli")]
pub use tcp::MAX_CONNECTIONS;
use tcp::Tcp;
use udp::Udp;

/// The upper half of the ports is given to those who ask for any.
const FIRST_EPHEMERAL_PORT: u16 = 0x8000;

pub struct Stack {
    pub tcp: Tcp,
    pub udp: Udp,
    addresses: Vec<IpAddr>,
    mtu: usize,
    reassembly: Reassembly,
}

impl Stack {
    pub fn new(mut addresses: Vec<IpAddr>, mtu: usize) -> Stack {
        addresses.retain(|&address| is_unicast(address));
        let (udp, reassembly) = Default::default();
        Stack { tcp: Tcp::new(mtu), udp, addresses, mtu, reassembly }
    }

    /// Takes a packet from the tunnel. [`Tcp::transmit`] must follow a batch of them.
    pub fn receive(&mut self, bytes: &[u8], now: Duration, out: &mut Outbox) {
        let Some(packet) = Packet::parse(bytes) else { return };
        if !is_unicast(packet.source) || !self.addresses.contains(&packet.destination) {
            return;
        }
        let Some(fragment) = packet.fragment else { return self.deliver(packet, bytes, now, out) };
        if let Some(payload) = self.reassembly.add(&packet, fragment, now) {
            let whole = Packet { fragment: None, payload: &payload, ..packet };
            self.deliver(whole, &whole.to_bytes(), now, out);
        }
    }

    fn deliver(&mut self, packet: Packet, bytes: &[u8], now: Duration, out: &mut Outbox) {
        let needs_answer = match packet.protocol {
            IpProtocol::Tcp => {
                packet.tcp().is_some_and(|it| !self.tcp.receive(it, bytes, now, out))
            }
            IpProtocol::Udp => packet.udp().is_some_and(|it| !self.udp.receive(it)),
            IpProtocol::Icmp | IpProtocol::Icmpv6 => {
                if let Some(report) = packet.report() {
                    self.tcp.hear(&report, now);
                }
                packet.is_ping()
            }
            _ => false,
        };
        if needs_answer {
            // An interface with no sockets answers a ping, and says that a port is closed.
            let mut device = Device { incoming: Some(bytes), outbox: out, mtu: self.mtu };
            let mut interface = device.interface(packet.destination);
            let mut no_sockets = SocketSet::new(Vec::new());
            interface.poll_ingress_single(instant(now), &mut device, &mut no_sockets);
        }
    }

    /// The packets that carry one datagram.
    pub fn udp_packets(&self, flow: Flow, data: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        const LONGEST: usize = fragments::MAX_PAYLOAD - packet::UDP_HEADER;
        if data.len() > LONGEST {
            let reason = format!("a datagram has at most {LONGEST} bytes");
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        let packet = Packet {
            source: flow.local.ip(),
            destination: flow.remote.ip(),
            protocol: IpProtocol::Udp,
            fragment: None,
            payload: &flow.outgoing_udp(data),
        };
        Ok(fragments::split(packet, self.mtu, || random() as u32))
    }
}

/// The first ephemeral port after `last` that `is_free`, going round.
fn free_port(last: u16, is_free: impl Fn(u16) -> bool) -> io::Result<u16> {
    let ports = (1..=FIRST_EPHEMERAL_PORT).map(|it| last.wrapping_add(it) | FIRST_EPHEMERAL_PORT);
    let found = ports.into_iter().find(|&port| is_free(port));
    found.ok_or_else(|| io::Error::new(ErrorKind::AddrInUse, "no port is free in the tunnel"))
}

fn in_use(port: u16) -> io::Error {
    io::Error::new(ErrorKind::AddrInUse, format!("port {port} is in use in the tunnel"))
}

/// The tunnel has drawn random bytes before, and then it does not fail.
pub fn random() -> u64 {
    getrandom::u64().unwrap_or_default()
}
