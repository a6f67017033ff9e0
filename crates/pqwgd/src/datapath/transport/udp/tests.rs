//! The fallbacks against a pretended kernel, and the real calls over loopback.

use std::cell::RefCell;
use std::net::{IpAddr, UdpSocket};
use std::net::{Ipv4Addr, Ipv6Addr};

use pqwg_core::{Fingerprint, Path};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

const DATA: [u8; 3000] = [7; 3000];

/// Refuses what `fault` says, and records the rest as (port, length, whether it has a source).
struct FakeKernel<F> {
    fault: F,
    max_datagram: usize,
    calls: RefCell<usize>,
    sent: RefCell<Vec<(u16, usize, bool)>>,
}

impl<F: Fn(&Message) -> Option<Errno>> SendCalls for FakeKernel<F> {
    fn send_some(&self, messages: &[Message]) -> Result<usize, Errno> {
        *self.calls.borrow_mut() += 1;
        for (index, message) in messages.iter().enumerate() {
            if let Some(error) = (self.fault)(message) {
                return if index == 0 { Err(error) } else { Ok(index) };
            }
            let Path { remote, local, .. } = message.path;
            let datagrams =
                message.data.chunks(message.segment_size.map_or(usize::MAX, usize::from));
            let record = |datagram: &[u8]| (remote.port(), datagram.len(), local.is_some());
            self.sent.borrow_mut().extend(datagrams.map(record));
        }
        Ok(messages.len())
    }

    fn max_datagram(&self, _: SocketAddr) -> Option<usize> {
        Some(self.max_datagram)
    }
}

fn peer() -> Fingerprint {
    Fingerprint::from_bytes([1; 32])
}

fn message(host: u8) -> Message<'static> {
    Message {
        path: Path::new(([192, 0, 2, host], host.into()).into()).via([192, 0, 2, 99].into(), 1),
        peer: Some(peer()),
        data: &DATA,
        ecn: Default::default(),
        segment_size: Some(1400),
        wants_timestamps: false,
    }
}

fn whole(host: u16, has_source: bool) -> Vec<(u16, usize, bool)> {
    [1400, 1400, 200].map(|length| (host, length, has_source)).into()
}

struct Observed {
    sent: Vec<(u16, usize, bool)>,
    feedback: Vec<SendFeedback>,
    calls: usize,
}

/// Sends to hosts 1, 2 and 3, of which the second has the `fault`.
fn send_three(
    sender: &Sender,
    max_datagram: usize,
    fault: impl Fn(&Message) -> Option<Errno>,
) -> Observed {
    let kernel = FakeKernel {
        fault: |message: &Message| fault(message).filter(|_| message.path.remote.port() == 2),
        max_datagram,
        calls: RefCell::default(),
        sent: RefCell::default(),
    };
    let mut feedback = Vec::new();
    sender.send(&kernel, (1..=3).map(message), &mut |item| feedback.push(item));
    feedback.dedup();
    Observed { sent: kernel.sent.take(), feedback, calls: kernel.calls.take() }
}

fn everything() -> Vec<(u16, usize, bool)> {
    [whole(1, true), whole(2, true), whole(3, true)].concat()
}

#[test]
fn a_refused_gso_send_is_resent_singly_with_one_log_line() {
    for error in [Errno::IO, Errno::INVAL] {
        let sender = Sender::new(true);
        let refuse = |message: &Message| message.segment_size.map(|_| error);
        let lines = crate::datapath::tests::count_warnings(|| {
            let first = send_three(&sender, 1472, refuse);
            assert_eq!((first.sent, first.feedback), (everything(), vec![]));
            let second = send_three(&sender, 1472, refuse);
            assert_eq!((second.sent, second.calls), (everything(), 1));
        });
        assert_eq!(lines, 1);
        assert!(sender.may_use_gso(message(1).path.remote), "other peers keep GSO");
    }
}

#[test]
fn a_narrow_path_is_reported_and_keeps_gso() {
    // Older kernels say `EINVAL`.
    for error in [Errno::MSGSIZE, Errno::INVAL] {
        let sender = Sender::new(true);
        let observed = send_three(&sender, 1232, |message| message.segment_size.map(|_| error));
        assert_eq!(observed.sent, everything());
        assert_eq!(observed.feedback, [SendFeedback::NarrowPath(peer(), 1232)]);
        assert!(sender.may_use_gso(message(2).path.remote));
    }
}

#[test]
fn a_stale_source_is_dropped_and_the_data_still_goes() {
    for error in [Errno::NETUNREACH, Errno::INVAL, Errno::NODEV] {
        let sender = Sender::new(true);
        let observed = send_three(&sender, 1472, |message| message.path.local.map(|_| error));
        assert_eq!(observed.sent, [whole(1, true), whole(2, false), whole(3, true)].concat());
        assert_eq!(observed.feedback, [SendFeedback::StaleSource(peer())]);
        assert!(sender.may_use_gso(message(2).path.remote));
    }
}

#[test]
fn a_dead_destination_costs_the_others_nothing() {
    for error in [Errno::AGAIN, Errno::PERM, Errno::HOSTUNREACH, Errno::INVAL, Errno::IO] {
        let sender = Sender::new(true);
        let observed = send_three(&sender, 1472, |_| Some(error));
        assert_eq!(sender.drops(), 3);
        assert_eq!(observed.sent, [whole(1, true), whole(3, true)].concat());
    }
}

#[test]
fn without_gso_datagrams_go_singly_in_one_call() {
    let observed = send_three(&Sender::new(false), 1472, |m| m.segment_size.map(|_| Errno::IO));
    assert_eq!((observed.sent, observed.calls), (everything(), 1));
}

#[test]
fn datagrams_cross_loopback_with_their_addresses() {
    let (ours, theirs) = (UdpSockets::bind(0, 0).unwrap(), UdpSockets::bind(0, 0).unwrap());
    let ours = UdpSockets::from_fds(ours.try_clone().unwrap().into_fds()).unwrap();
    let has_ipv6 = UdpSocket::bind("[::1]:0").is_ok();
    let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
    for (source, ip) in addresses.into_iter().enumerate().take(1 + usize::from(has_ipv6)) {
        let path = Path::new((ip, theirs.port()).into()).via(ip, 0);
        let messages = [Message { path, ..message(1) }].into_iter();
        ours.sender.send(&ours, messages, &mut |feedback| panic!("{feedback:?}"));

        let (mut buffer, mut received) = (vec![0; 4 * 4096], ArrayVec::new());
        let mut lengths = Vec::new();
        while lengths.len() < 3 {
            let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
            let mut readable = [PollFd::from_borrowed_fd(theirs.poll_fds()[source], PollFlags::IN)];
            assert_eq!(poll(&mut readable, Some(&patience)), Ok(1));
            theirs.receive(source, buffer.chunks_exact_mut(4096), &mut received).unwrap();
            for bundle in &received {
                assert_eq!(bundle.path.remote, (ip, ours.port()).into());
                assert_eq!(bundle.path.local, Some(ip));
                lengths.extend(DATA[..bundle.length].chunks(bundle.segment_size).map(<[u8]>::len));
            }
        }
        assert_eq!(lengths, [1400, 1400, 200]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_probe_finds_loopbacks_mtu() {
    let sockets = UdpSockets::bind(0, 0).unwrap();
    let remote = (Ipv4Addr::LOCALHOST, sockets.port()).into();
    assert!(sockets.max_datagram(remote).is_some_and(|max| max >= 1232));
    assert_eq!(
        sockets
            .ipv4
            .as_ref()
            .unwrap()
            .probe
            .lock()
            .local_addr()
            .unwrap()
            .as_socket()
            .unwrap()
            .port(),
        0
    );
}

#[test]
#[cfg(target_os = "linux")]
fn the_kernel_stamps_a_send_and_counts_what_overflows() {
    use crate::sys::udp::Milestone;

    let sockets = UdpSockets::bind(0, 0).unwrap();
    let path = Path::new((Ipv4Addr::LOCALHOST, sockets.port()).into());
    let stamped = Message { path, wants_timestamps: true, ..message(1) };
    let plain = Message { wants_timestamps: false, ..stamped };
    assert_eq!(sockets.send_some(&[stamped, plain, stamped]), Ok(3));
    let mut stamps = Vec::new();
    udp::read_timestamps(&sockets.ipv4.as_ref().unwrap().socket, |stamp| {
        stamps.push((stamp.id, stamp.stage))
    });
    assert_eq!(
        stamps,
        [
            (0, Milestone::Queued),
            (0, Milestone::Sent),
            (1, Milestone::Queued),
            (1, Milestone::Sent)
        ]
    );

    assert_eq!(sockets.drops(), SocketDrops::default());
    sockets.ipv4.as_ref().unwrap().socket.set_recv_buffer_size(0).unwrap();
    assert_eq!(sockets.send_some(&[Message { segment_size: None, ..plain }; 5]), Ok(5));
    assert_eq!(sockets.drops(), SocketDrops { receive: 5, send: 0 });
}
