//! Connections over loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use pqwg_core::{Change, Device, PeerConfig, PrivateKey, Suite};
use proptest::prelude::*;

use super::framing::MAX_FRAME;
use super::*;
use crate::sys::{clock, tcp};

struct Accepted {
    connections: TcpConnections,
    path: Path,
    far: TcpStream,
}

impl Accepted {
    fn new() -> Accepted {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let far = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        far.set_nodelay(true).unwrap();
        let (socket, remote, local) = tcp::accept(&listener.into()).unwrap();
        let path = Path::new(remote).via(local.ip(), 0).over(Protocol::Tcp);
        let connections = TcpConnections::new(Arc::new(|| {})).unwrap();
        connections.attach(path, socket).unwrap();
        Accepted { connections, path, far }
    }

    /// Waits a moment for the first datagram.
    fn receive(&self) -> Vec<Vec<u8>> {
        let fd = self.connections.poll_fds()[0];
        let mut fds = [rustix::event::PollFd::new(&fd, rustix::event::PollFlags::IN)];
        rustix::event::poll(&mut fds, Some(&Duration::from_millis(20).try_into().unwrap()))
            .unwrap();
        let (mut buffer, mut received) = (vec![0; 2 * MAX_FRAME], ArrayVec::new());
        self.connections.receive(0, buffer.chunks_exact_mut(MAX_FRAME), &mut received).unwrap();
        let slots = buffer.chunks_exact_mut(MAX_FRAME).zip(received);
        slots.flat_map(|(slot, received)| datagrams(&mut slot[..received.length])).collect()
    }
}

fn datagrams(mut frames: &mut [u8]) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| framing::split_off(&mut frames).map(|it| it.to_vec())).collect()
}

fn framed(datagrams: &[Vec<u8>]) -> Vec<u8> {
    datagrams.iter().flat_map(|it| [&(it.len() as u16).to_be_bytes(), &it[..]].concat()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn datagrams_arrive_whole_however_the_stream_is_cut(
        lengths in prop::collection::vec(prop::sample::select(&[32, 33, 1452, 65_535][..]), 1..8),
        cuts in prop::collection::vec(prop::sample::select(&[1, 2, 33, 1000, 30_000][..]), 6),
    ) {
        let mut accepted = Accepted::new();
        accepted.connections.trust(accepted.path);
        let sent: Vec<_> = lengths.iter().zip(1..).map(|(&length, byte)| vec![byte; length]).collect();
        let (stream, mut arrived) = (framed(&sent), Vec::new());
        let mut rest = &stream[..];
        for cut in cuts.into_iter().chain([30_000; 20]) {
            if arrived.len() < sent.len() {
                accepted.far.write_all(rest.split_off(..cut.min(rest.len())).unwrap()).unwrap();
                arrived.extend(accepted.receive());
            }
        }
        prop_assert!(arrived == sent);
    }
}

#[test]
fn a_stranger_is_read_no_further_until_a_peer_has_spoken() {
    let accepted = Accepted::new();
    let mut far = accepted.far.try_clone().unwrap();
    let writer = std::thread::spawn(move || far.write_all(&framed(&vec![vec![4; 1000]; 300])));
    let read_up_to = |goal, mut count| {
        while count < goal {
            count += accepted.receive().len();
        }
        count
    };
    let count =
        read_up_to(MAX_FRAME / 1002, 0) + (0..5).map(|_| accepted.receive().len()).sum::<usize>();
    assert!(count <= 2 * MAX_FRAME / 1002);
    accepted.connections.trust(accepted.path);
    assert_eq!(read_up_to(300, count), 300);
    writer.join().unwrap().unwrap();
}

#[test]
fn a_reader_that_stalls_loses_whole_datagrams_and_holds_bounded_memory() {
    let Accepted { connections, path, mut far } = Accepted::new();
    let key = |byte| PrivateKey::from_bytes(Suite::L3MlKem768, [byte; 32]);
    let (device, mut out, peer) = (Device::new([1; 32]), Output::new(), key(2).public_key());
    let change = Change::new().set_private_key(key(1)).set_peer(PeerConfig::new(peer.clone()));
    device.apply(change, clock::now(), &mut out).unwrap();
    device.set_path(peer.fingerprint(), path, clock::now(), &mut out);
    device.connect(peer.fingerprint(), clock::now(), &mut out);
    while device.run_handshake(clock::now(), &mut out) {}
    let hello: Vec<_> = out.transmits().map(|transmit| transmit.data.to_vec()).collect();

    (0..10_000).for_each(|_| connections.send(&out, &mut |_| {}));
    let dropped = connections.drops().send as usize;
    assert!(dropped > 0 && (200 << 10..300 << 10).contains(&connections.all_queued.load(Relaxed)));
    let reader = std::thread::spawn(move || {
        let mut stream = Vec::new();
        far.read_to_end(&mut stream).unwrap();
        datagrams(&mut stream)
    });
    while connections.all_queued.load(Relaxed) > 0 {
        connections.poll().unwrap();
    }
    connections.close(path);
    let arrived = reader.join().unwrap();
    assert!(arrived.len() + dropped == 20_000 && arrived.iter().all(|it| hello.contains(it)));

    connections.send(&out, &mut |_| {});
    assert!(connections.next_change().is_none(), "a connection that we accepted is not dialled");
}
