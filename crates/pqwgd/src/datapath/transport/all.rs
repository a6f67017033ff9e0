//! All of a tunnel's transports, as one.

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::slice::ChunksExactMut;
use std::sync::Arc;

use arrayvec::ArrayVec;
use pqwg_core::Output;

use super::{MAX_RECEIVED, MAX_SOURCES, Received, SendFeedback, SocketDrops, Transport};
use super::{TcpConnections, UdpSockets};

pub struct Transports {
    udp: UdpSockets,
    /// A port that we no longer send from, but that peers may still call.
    former_udp: Option<UdpSockets>,
    /// `None` until TCP is used, so that it costs nothing.
    pub tcp: Option<Arc<TcpConnections>>,
    /// Those of the sockets that were closed.
    earlier_drops: SocketDrops,
}

impl Transports {
    pub fn new(udp: UdpSockets) -> Transports {
        Transports { udp, former_udp: None, tcp: None, earlier_drops: SocketDrops::default() }
    }

    /// Moves to another port, and closes the others.
    pub fn replace_udp(&mut self, udp: UdpSockets) {
        self.close_former_udp();
        self.move_source_port(udp);
        self.close_former_udp();
    }

    /// Sends from another port. The first that is left in this way still receives.
    pub fn move_source_port(&mut self, udp: UdpSockets) {
        let left = std::mem::replace(&mut self.udp, udp);
        match self.former_udp {
            Some(_) => self.earlier_drops = self.earlier_drops + left.drops(),
            None => self.former_udp = Some(left),
        }
    }

    pub fn close_former_udp(&mut self) {
        if let Some(former) = self.former_udp.take() {
            self.earlier_drops = self.earlier_drops + former.drops();
        }
    }

    fn each(&self) -> impl Iterator<Item = &dyn Transport> {
        let udp = std::iter::once(&self.udp).chain(&self.former_udp).map(|it| it as &dyn Transport);
        udp.chain(self.tcp.as_deref().map(|it| it as &dyn Transport))
    }
}

impl Transport for Transports {
    fn poll_fds(&self) -> ArrayVec<BorrowedFd<'_>, MAX_SOURCES> {
        self.each().flat_map(Transport::poll_fds).collect()
    }

    fn receive(
        &self,
        mut source: usize,
        slots: ChunksExactMut<u8>,
        received: &mut ArrayVec<Received, MAX_RECEIVED>,
    ) -> io::Result<()> {
        for transport in self.each() {
            match source.checked_sub(transport.poll_fds().len()) {
                Some(later) => source = later,
                None => return transport.receive(source, slots, received),
            }
        }
        Err(ErrorKind::NotFound.into())
    }

    fn send(&self, out: &Output, feedback: &mut dyn FnMut(SendFeedback)) {
        self.udp.send(out, feedback);
        if let Some(tcp) = &self.tcp {
            tcp.send(out, feedback);
        }
    }

    fn drops(&self) -> SocketDrops {
        self.each().map(Transport::drops).fold(self.earlier_drops, |sum, drops| sum + drops)
    }
}
