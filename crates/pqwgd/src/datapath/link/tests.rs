use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;

use pqwg_core::Fingerprint;
use rustix::io::Errno;

use super::*;
use crate::datapath::offload::Coalescer;
use crate::datapath::offload::owned::{EVERYTHING, lay_out};
use crate::datapath::offload::tests::Flow;
use crate::datapath::tests::count_warnings;
use crate::sys::tun::Format as TunFormat;

fn socket_link(framing: Framing) -> (Tun, UnixDatagram) {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let format = TunFormat { framing, merges_tcp: true, merges_udp: true };
    // As it comes to the unprivileged process.
    let (fd, format) = Tun::from_parts(ours.into(), format).try_clone().unwrap().into_parts();
    (Tun::from_parts(fd, format), theirs)
}

/// The packets of one batch.
fn read(link: &dyn Link) -> Vec<Vec<u8>> {
    let mut frames = Frames::new();
    link.read(&mut frames).unwrap();
    assert!(frames.iter().all(|(virtio, _)| virtio == VirtioHeader::NONE));
    frames.iter().map(|(_, packet)| packet.to_vec()).collect()
}

/// Writes one batch. Each packet's first byte names its sender.
fn deliver(link: &ChannelLink, packets: &[Vec<u8>]) {
    let ((buffer, ranges), mut senders) = (lay_out(packets), Senders::default());
    for packet in ranges.iter().map(|range| &buffer[range.clone()]) {
        senders.note(packet, Fingerprint::from_bytes([packet[0]; 32]));
    }
    link.write(&mut Coalescer::with_capacity(0).runs(&buffer, &ranges, link.mergeable()), &senders);
}

/// Writes `packets` to a kernel that fails with `EINVAL` when `refuses`; returns what it took.
fn write_to(link: &Tun, packets: &[Vec<u8>], refuses: fn(VirtioHeader) -> bool) -> Vec<Vec<u8>> {
    let ((buffer, ranges), mut written) = (lay_out(packets), Vec::new());
    for run in Coalescer::with_capacity(0).runs(&buffer, &ranges, link.mergeable()) {
        link.write_run(&run, |parts| {
            let frame: Vec<u8> = parts.iter().flat_map(|part| part.to_vec()).collect();
            if refuses(VirtioHeader::parse(&frame).unwrap()) {
                return Err(Errno::INVAL);
            }
            written.push(frame[VirtioHeader::LEN..].to_vec());
            Ok(frame.len())
        });
    }
    written
}

#[test]
fn refused_merged_writes_lose_nothing_and_are_not_tried_again() {
    let (link, _peer) = socket_link(Framing::Virtio);
    let packets = Flow::new(false, false).pieces(&[1; 450], 100);
    assert_eq!(write_to(&link, &packets, |_| false).len(), 1);

    assert!(write_to(&link, &packets, |_| true).is_empty());
    assert_eq!(link.mergeable(), EVERYTHING, "merging was not at fault");

    let lines = count_warnings(|| {
        for _ in 0..2 {
            assert_eq!(write_to(&link, &packets, |virtio| virtio != VirtioHeader::NONE), packets);
        }
    });
    assert_eq!(lines, 1);
    assert_eq!(link.mergeable(), Mergeable { tcp: true, udp: false });
}

#[test]
fn each_framing_reads_what_it_writes() {
    let family = libc::AF_INET6.to_be_bytes();
    let packet = Flow::new(true, true).packet(b"hello");
    let framings = [Framing::Bare, Framing::VirtioMergeable, Framing::Family];
    for (framing, prefix) in framings.into_iter().zip([&[][..], &[0; 12], &family]) {
        let (link, peer) = socket_link(framing);
        let (buffer, ranges) = lay_out(std::slice::from_ref(&packet));
        let senders = Senders::default();
        link.write(&mut Coalescer::with_capacity(0).runs(&buffer, &ranges, EVERYTHING), &senders);
        let mut frame = vec![0; MAX_FRAME];
        let length = peer.recv(&mut frame).unwrap();
        assert_eq!(frame[..length], [prefix, &packet].concat());

        assert!(read(&link).is_empty());
        peer.send(&frame[..length]).unwrap();
        assert_eq!(read(&link).concat(), packet);
    }
}

#[tokio::test]
async fn a_full_channel_makes_its_sender_wait() {
    let (link, channel) = ChannelLink::pair().unwrap();
    let mut queued = 0;
    while channel.try_send(&[1; 1000]).is_ok() {
        queued += 1;
    }
    assert_eq!(channel.try_send(&[1; 1000]).unwrap_err().kind(), ErrorKind::WouldBlock);

    let drain = async {
        tokio::task::yield_now().await;
        while queued > 0 {
            queued -= read(&link).len();
        }
    };
    let (sent, ()) = tokio::join!(channel.send(&[2; 999]), drain);
    sent.unwrap();
    assert_eq!(read(&link), [[2; 999]]);
    assert!(read(&link).is_empty());
}

#[test]
fn a_flush_keeps_what_was_accepted_and_outlasts_the_channel() {
    let (link, channel) = ChannelLink::pair().unwrap();
    channel.try_send(&[1; 10]).unwrap();
    assert!(link.refuse_more() && link.has_packets());
    assert_eq!(channel.try_send(&[2; 10]).unwrap_err().kind(), ErrorKind::BrokenPipe);
    drop(channel);
    assert_eq!(read(&link), [[1; 10]]);
    assert!(!link.has_packets() && read(&link).is_empty());
}

#[tokio::test]
async fn a_channel_reports_misuse_and_either_ends_going() {
    let (link, channel) = ChannelLink::pair().unwrap();
    let kind = |outcome: io::Result<usize>| outcome.unwrap_err().kind();
    assert_eq!(channel.try_send(&[]).unwrap_err().kind(), ErrorKind::InvalidInput);
    deliver(&link, &[vec![1; 100], vec![2; 10]]);
    drop(link);

    let mut short = [0; 10];
    assert_eq!(kind(channel.recv(&mut short).await), ErrorKind::InvalidInput);
    assert_eq!((channel.recv(&mut short).await.unwrap(), short), (10, [2; 10]));
    assert_eq!(kind(channel.recv(&mut short).await), ErrorKind::BrokenPipe);
    assert_eq!(channel.send(&[1]).await.unwrap_err().kind(), ErrorKind::BrokenPipe);

    let (link, channel) = ChannelLink::pair().unwrap();
    drop(channel);
    assert!(matches!(link.read(&mut Frames::new()), Err(Closed::Gone)));
}

#[test]
fn each_packet_keeps_its_sender_in_a_mixed_batch_and_in_a_full_channel() {
    let (link, channel) = ChannelLink::pair().unwrap();
    let batch = [1, 1, 2, 1, 3, 3].map(|sender| vec![sender; 1000 * usize::from(sender)]);
    let mut buffer = [0; 3000];
    for (batches, expected) in [(1, 6..7), (1000, 2000..3000), (2, 12..13)] {
        (0..batches).for_each(|_| deliver(&link, &batch));
        let mut count = 0;
        while let Ok((length, peer)) = channel.try_recv_from(&mut buffer) {
            let sender = peer.as_bytes()[0];
            assert_eq!(buffer[..length], vec![sender; 1000 * usize::from(sender)]);
            count += 1;
        }
        assert!(expected.contains(&count), "{count}");
    }
}
