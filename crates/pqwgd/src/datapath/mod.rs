//! Everything between the link and the transport.
//!
//! ```text
//!            under a lock          in parallel                       in ticket order
//! outbound   read link, ticket  →  segment + checksum, encrypt   →   sendmmsg, UDP GSO
//! inbound    recvmmsg, ticket   →  decrypt in place, coalesce    →   writev to the link
//! ```
//!
//! One *packet thread* sleeps in `poll` and carries batches both ways from end to end, so a reply or
//! an ACK that the kernel makes during our write costs no wake-up. When it has a core to itself and
//! still cannot keep up ([`load`]), it calls in further threads, which run the same steps and sleep
//! again once the backlog is gone. A batch is emitted after every earlier batch that shares a peer
//! with it ([`sequencer`]): one flow stays in order over many cores, and different peers' batches are
//! emitted side by side.
//!
//! Outbound bytes are copied once, from the link's large packet into the slot where they are
//! encrypted. Inbound bytes are not copied. Nothing is allocated for a packet, and no send waits.
//!
//! Public-key work runs in a small fixed pool ([`handshakes`]). Timers and configuration belong to
//! the datapath's owner, which hears from these threads through [`Notice`]s.
//!
//! # System calls
//!
//! The datapath is given its [`Link`] and [`Transport`]. It needs no privilege, opens no file and
//! makes no socket. On Linux it makes these calls, apart from those of the allocator and the log:
//!
//! | When | Calls |
//! |---|---|
//! | [`Datapath::start`], [`ChannelLink::pair`] | `pipe2`, `ioctl(FIONBIO)`, and those that start a thread |
//! | [`UdpSockets::from_fds`] | `getsockname`, `getsockopt` |
//! | Waiting and waking | `ppoll`, `futex`, `sched_yield`, and `read` and `write` on a pipe |
//! | The link | `read`, `writev` |
//! | The sockets | `recvmmsg`, `sendmmsg`, `getsockopt`, and `connect` to ask for a path's MTU |
//! | A probe of the MTU | `setsockopt(IP_MTU_DISCOVER)`, and the same in IPv6 |
//! | TCP, where it is used | `epoll_create1`, `fcntl(F_DUPFD_CLOEXEC)`, `epoll_ctl`, `epoll_wait`, `recvfrom`, `sendmsg` |
//! | Time, and the seeds of hash tables | `clock_gettime`, `getrandom` |
//! | The end | `close`, and those that end a thread |
//!
//! [`Tun::from_parts`] makes none. The other constructors, [`Tun::state`], [`Tun::unforwarded`] and
//! [`UdpSockets::set_mark`] are for the privileged side.

mod fit;
mod flush;
#[cfg(any(fuzzing, test))]
pub(crate) mod fuzzing;
mod handshakes;
mod icmp;
mod inbound;
mod link;
mod load;
mod loops;
mod narrow;
mod notices;
mod offload;
mod outbound;
mod quota;
mod sequencer;
#[cfg(test)]
mod tests;
mod threads;
mod transport;
mod wake;
mod worker;

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;

use parking_lot::{RwLock, RwLockWriteGuard};
use pqwg_core::{Device, Output};

pub use link::PacketChannel;
pub(crate) use link::{ChannelLink, Link, Tun};
pub(crate) use notices::{Notice, Sample};
pub(crate) use transport::{SocketDrops, TcpChange, TcpConnections, Transport, Transports};
pub(crate) use transport::{UdpSockets, means_no_ipv6, tcp::framing};

use crate::sys::clock;
use crate::sys::thread::Confinement;
pub(crate) use crate::sys::tun::LinkState;
use loops::LoopGuard;
use narrow::NarrowPaths;
use notices::Notices;
use quota::Quota;
use sequencer::Sequencer;
use transport::SendFeedback;
use wake::{PollFlag, Wakeup};

/// How a [`Datapath`] starts.
#[derive(Clone)]
pub(crate) struct Options {
    /// The most packet threads to use; by default this follows `cores`.
    pub threads: Option<NonZeroUsize>,
    /// How many cores the process may use.
    pub cores: NonZeroUsize,
    /// Starts the threads. An error from its hook fails the start.
    pub confinement: Confinement,
    /// Called, on any thread, after each new notice. It must not wait.
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

/// The running packet threads and handshake pool. Dropping it stops and joins them.
pub(crate) struct Datapath {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

/// How much of a batch one read filled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub(crate) enum Fill {
    Empty,
    Partial,
    /// More is probably waiting.
    Full,
}

/// What all threads share.
struct Shared {
    device: Arc<Device>,
    link: Box<dyn Link>,
    /// Read-locked for each round of a thread, the wait in `poll` included.
    transport: RwLock<Transports>,
    narrow: NarrowPaths,
    loops: LoopGuard,
    icmp_errors: Quota<{ icmp::ERRORS_PER_SECOND }>,
    fragment_id: AtomicU32,
    /// See [`Datapath::set_peers_pending`].
    are_peers_pending: AtomicBool,
    outbound: Sequencer,
    inbound: Sequencer,
    /// Gets the first packet thread out of `poll`.
    interrupt: PollFlag,
    backlog: Wakeup,
    handshakes: Wakeup,
    notices: Notices,
    stopping: AtomicBool,
}

impl Datapath {
    /// Starts the threads, and returns once they are confined.
    pub(crate) fn start(
        device: Arc<Device>,
        link: Box<dyn Link>,
        sockets: UdpSockets,
        options: Options,
    ) -> io::Result<Datapath> {
        let notices = Notices::new(options.wake.clone());
        let mut datapath = Datapath {
            shared: Arc::new(Shared::new(device, link, sockets, notices)?),
            threads: Vec::new(),
        };
        threads::start(&datapath.shared, &options, &mut datapath.threads)?;
        Ok(datapath)
    }

    /// Sends what a call into the core left in `out`, wakes the handshake pool, turns its events and
    /// deadline into notices, and clears it. Never blocks.
    pub(crate) fn dispatch(&self, out: &mut Output) {
        self.shared.dispatch(&*self.shared.transport.read(), out);
    }

    /// The next notice, if one is waiting.
    pub(crate) fn next_notice(&self) -> Option<Notice> {
        self.shared.notices.take()
    }

    /// Packets wait meanwhile. On return, the sockets that `edit` has dropped are closed.
    pub(crate) fn edit_transports(&self, edit: impl FnOnce(&mut Transports)) {
        edit(&mut self.shared.pause());
    }

    /// The host gets a route before the core gets its peer. Meanwhile a packet without a peer is
    /// nobody's mistake, and draws no ICMP error.
    pub(crate) fn set_peers_pending(&self, are_pending: bool) {
        self.shared.are_peers_pending.store(are_pending, Ordering::Release);
    }

    pub(crate) fn are_peers_pending(&self) -> bool {
        self.shared.are_peers_pending.load(Ordering::Acquire)
    }

    /// What every transport so far has dropped.
    pub(crate) fn socket_drops(&self) -> SocketDrops {
        self.shared.transport.read().drops()
    }
}

impl Drop for Datapath {
    fn drop(&mut self) {
        self.shared.stop();
        for thread in self.threads.drain(..) {
            // A panic has been reported as a notice already.
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn new(
        device: Arc<Device>,
        link: Box<dyn Link>,
        sockets: UdpSockets,
        notices: Notices,
    ) -> io::Result<Shared> {
        Ok(Shared {
            device,
            link,
            transport: RwLock::new(Transports::new(sockets)),
            narrow: NarrowPaths::default(),
            loops: LoopGuard::new(),
            icmp_errors: Quota::default(),
            fragment_id: getrandom::u32().unwrap_or_default().into(),
            are_peers_pending: AtomicBool::new(false),
            outbound: Sequencer::default(),
            inbound: Sequencer::default(),
            interrupt: PollFlag::new()?,
            backlog: Wakeup::default(),
            handshakes: Wakeup::default(),
            notices,
            stopping: AtomicBool::new(false),
        })
    }

    fn dispatch(&self, transport: &dyn Transport, out: &mut Output) {
        if out.wants_handshake() {
            self.handshakes.wake();
        }
        out.transmits().for_each(|transmit| self.loops.note_sent(&transmit));
        transport.send(out, &mut |feedback| match feedback {
            SendFeedback::StaleSource(peer) => self.device.forget_local_address(peer),
            SendFeedback::NarrowPath(peer, max) => self.narrow.learn(peer, max, clock::monotonic()),
        });
        self.notices.post(out.events(), out.deadline());
        out.clear();
    }

    /// Keeps the packet threads between two rounds.
    fn pause(&self) -> RwLockWriteGuard<'_, Transports> {
        self.interrupt.raise();
        let transports = self.transport.write();
        self.interrupt.lower();
        transports
    }

    fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.interrupt.raise();
        self.backlog.close();
        self.handshakes.close();
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }
}
