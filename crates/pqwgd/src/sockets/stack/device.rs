//! What smoltcp takes for a network card: at most one packet in, and a list of packets out.

use std::net::IpAddr;
use std::time::Duration;

use smoltcp::iface::{Config, Interface};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

/// Packets that wait to go into the tunnel.
#[derive(Default)]
pub struct Outbox {
    /// It keeps its length, so that room for a packet need not be cleared.
    buffer: Vec<u8>,
    ends: Vec<usize>,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The packets from the one at `index` on.
    pub fn since(&self, index: usize) -> impl Iterator<Item = &[u8]> {
        let start = |index: usize| if index == 0 { 0 } else { self.ends[index - 1] };
        (index..self.len()).map(move |index| &self.buffer[start(index)..self.ends[index]])
    }

    pub fn clear(&mut self) {
        self.ends.clear();
    }
}

pub struct Device<'a> {
    pub incoming: Option<&'a [u8]>,
    pub outbox: &'a mut Outbox,
    pub mtu: usize,
}

pub struct Incoming<'a>(&'a [u8]);

impl Device<'_> {
    /// An interface with this one address, which must be unicast.
    pub fn interface(&mut self, address: IpAddr) -> Interface {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = super::random();
        let mut interface = Interface::new(config, self, Instant::ZERO);
        let length = if address.is_ipv4() { 32 } else { 128 };
        interface.update_ip_addrs(|all| all.extend([IpCidr::new(address.into(), length)]));
        interface
    }
}

pub fn instant(time: Duration) -> Instant {
    Instant::from_micros(time.as_micros() as i64)
}

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Outbox
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, &mut Outbox)> {
        Some((Incoming(self.incoming.take()?), self.outbox))
    }

    /// It never refuses, since smoltcp would then forget a retransmission. Callers stop in time.
    fn transmit(&mut self, _: Instant) -> Option<&mut Outbox> {
        Some(self.outbox)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.mtu;
        // These were checked before the packet was given to a connection.
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut Outbox {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let (start, end) = (self.bytes(), self.bytes() + length);
        if self.buffer.len() < end {
            self.buffer.resize(end, 0);
        }
        let result = write(&mut self.buffer[start..end]);
        self.ends.push(end);
        result
    }
}
