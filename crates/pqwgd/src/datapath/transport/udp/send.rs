//! Sending, and what to try when a send fails.
//!
//! | A send fails with | We resend | And remember |
//! |---|---|---|
//! | a segment over the path's MTU | unsegmented, for the kernel to fragment | the peer's narrow path |
//! | any other refusal of GSO | unsegmented | to spare that address GSO for a while |
//! | an unusable source address | from the address that routing picks | to forget the old one |
//! | anything else | nothing, and go on to the next message | |

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arrayvec::ArrayVec;
use pqwg_core::{Ecn, Fingerprint, Path, Transmit};
use rustix::io::Errno;

use super::SendFeedback;
use crate::sys::clock;
use crate::sys::udp::{MAX_SENT, Outgoing};

/// The UDP payload that fits IPv6's least MTU.
const ALWAYS_FITS: usize = 1232;
const GSO_PAUSE_SECONDS: u64 = 30;

/// Datagrams for one address, end to end.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message<'m> {
    pub path: Path,
    pub peer: Option<Fingerprint>,
    pub data: &'m [u8],
    pub ecn: Ecn,
    /// With `Some`, the kernel cuts `data` to this size and refuses to fragment.
    pub segment_size: Option<u16>,
    pub wants_timestamps: bool,
}

/// The system calls, which tests replace.
pub(super) trait SendCalls {
    /// Sends some of `messages`, all of one address family, and says how many; or fails on the first.
    fn send_some(&self, messages: &[Message]) -> Result<usize, Errno>;
    fn max_datagram(&self, remote: SocketAddr) -> Option<usize>;
}

pub(super) struct Sender {
    has_gso: bool,
    /// Until which second GSO is paused, by a hash of the address: whether it works depends on the
    /// route.
    gso_pauses: [AtomicU64; 64],
    has_warned: AtomicBool,
    drops: AtomicU64,
}

impl<'m> From<Transmit<'m>> for Message<'m> {
    fn from(transmit: Transmit<'m>) -> Message<'m> {
        let (data, size) = (transmit.data, transmit.segment_size.min(transmit.data.len()));
        // Asking for GSO on one long datagram is how we hear that it would be fragmented.
        let wants_gso = size < data.len() || size > ALWAYS_FITS;
        Message {
            path: transmit.path,
            peer: transmit.peer,
            data,
            ecn: transmit.ecn,
            segment_size: u16::try_from(size).ok().filter(|&size| wants_gso && size > 0),
            wants_timestamps: false,
        }
    }
}

impl<'m> Message<'m> {
    pub(super) fn outgoing(&self) -> Outgoing<'m> {
        let Message { path, data, ecn, segment_size, wants_timestamps, .. } = *self;
        Outgoing { path, data, ecn, segment_size, wants_timestamps }
    }

    /// The length of each datagram but the last.
    pub(super) fn datagram_len(&self) -> usize {
        self.segment_size.map_or(self.data.len(), usize::from).max(1)
    }

    pub(super) fn datagram_count(&self) -> usize {
        self.data.len().div_ceil(self.datagram_len())
    }

    fn unsegmented(self) -> impl Iterator<Item = Message<'m>> {
        self.data.chunks(self.datagram_len()).enumerate().map(move |(index, data)| Message {
            data,
            segment_size: None,
            wants_timestamps: self.wants_timestamps && index == 0,
            ..self
        })
    }
}

impl Sender {
    pub(super) fn new(has_gso: bool) -> Sender {
        Sender {
            has_gso,
            gso_pauses: [const { AtomicU64::new(0) }; _],
            has_warned: AtomicBool::new(false),
            drops: AtomicU64::new(0),
        }
    }

    /// How many datagrams were not sent.
    pub(super) fn drops(&self) -> u64 {
        self.drops.load(Ordering::Relaxed)
    }

    pub(super) fn count_drops(&self, datagrams: usize) {
        self.drops.fetch_add(datagrams as u64, Ordering::Relaxed);
    }

    /// Returns whether everything went at the first try.
    pub(super) fn send<'m>(
        &self,
        kernel: &dyn SendCalls,
        messages: impl Iterator<Item = Message<'m>>,
        report: &mut dyn FnMut(SendFeedback),
    ) -> bool {
        let mut batch = ArrayVec::<Message, MAX_SENT>::new();
        let mut all_went = true;
        let mut push = |message: Message<'m>| {
            let is_ipv4 = message.path.remote.is_ipv4();
            if batch.is_full() || batch.last().is_some_and(|m| m.path.remote.is_ipv4() != is_ipv4) {
                all_went &= self.flush(kernel, &batch, report);
                batch.clear();
            }
            batch.push(message);
        };
        for message in messages {
            if message.segment_size.is_none() || self.may_use_gso(message.path.remote) {
                push(message);
            } else {
                message.unsegmented().for_each(&mut push);
            }
        }
        all_went & self.flush(kernel, &batch, report)
    }

    fn flush(
        &self,
        kernel: &dyn SendCalls,
        mut batch: &[Message],
        report: &mut dyn FnMut(SendFeedback),
    ) -> bool {
        let mut all_went = true;
        while let [first, rest @ ..] = batch {
            batch = match kernel.send_some(batch) {
                Ok(sent) => &batch[sent.max(1)..],
                Err(Errno::INTR) => batch,
                Err(error) => {
                    all_went = false;
                    self.recover(kernel, *first, error, report);
                    rest
                }
            };
        }
        all_went
    }

    /// Each resend lacks the segment size or the source, so this ends.
    fn recover(
        &self,
        kernel: &dyn SendCalls,
        mut message: Message,
        error: Errno,
        report: &mut dyn FnMut(SendFeedback),
    ) {
        if let Some(size) = message.segment_size
            && matches!(error, Errno::IO | Errno::INVAL | Errno::MSGSIZE)
        {
            // `EINVAL` has other causes too: GSO is to blame only if doing without it helps.
            if !self.send(kernel, message.unsegmented(), report) {
                return;
            }
            let remote = message.path.remote;
            let max = (error != Errno::IO).then(|| kernel.max_datagram(remote)).flatten();
            match (max.filter(|&max| max < size.into()), message.peer) {
                (Some(max), Some(peer)) => report(SendFeedback::NarrowPath(peer, max)),
                (Some(_), None) => {}
                (None, _) => self.pause_gso(remote, error),
            }
        } else if message.path.local.is_some() && may_mean_stale_source(error) {
            if let Some(peer) = message.peer {
                report(SendFeedback::StaleSource(peer));
            }
            message.path = Path::new(message.path.remote);
            self.flush(kernel, &[message], report);
        } else {
            self.count_drops(message.datagram_count());
            tracing::debug!("cannot send to {}: {error}", message.path.remote);
        }
    }

    pub(super) fn may_use_gso(&self, remote: SocketAddr) -> bool {
        let until = self.gso_pause(remote).load(Ordering::Relaxed);
        self.has_gso && (until == 0 || clock::monotonic().as_secs() >= until)
    }

    fn pause_gso(&self, remote: SocketAddr, error: Errno) {
        let until = clock::monotonic().as_secs() + GSO_PAUSE_SECONDS;
        self.gso_pause(remote).store(until, Ordering::Relaxed);
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!("UDP GSO fails toward {remote}: sending datagrams singly ({error})");
        }
    }

    fn gso_pause(&self, remote: SocketAddr) -> &AtomicU64 {
        let mix = |octets: &[u8]| octets.iter().fold(0, |mix, octet| mix ^ usize::from(*octet));
        let hash = match remote.ip() {
            IpAddr::V4(address) => mix(&address.octets()),
            IpAddr::V6(address) => mix(&address.octets()),
        };
        &self.gso_pauses[hash % self.gso_pauses.len()]
    }
}

/// Which one depends on the family, the system and its version.
fn may_mean_stale_source(error: Errno) -> bool {
    let unroutable = [Errno::NETUNREACH, Errno::HOSTUNREACH, Errno::NETDOWN];
    let absent = [Errno::INVAL, Errno::ADDRNOTAVAIL, Errno::NODEV, Errno::NXIO];
    unroutable.contains(&error) || absent.contains(&error)
}
