//! Two stacks on a virtual clock, joined by a path that the test may spoil.

use std::collections::VecDeque;
use std::net::SocketAddr;

use proptest::prelude::*;
use smoltcp::socket::tcp::RecvError;
use smoltcp::wire::{TcpControl, TcpRepr, TcpSeqNumber, checksum};

use super::socket::MappedSocket;
use super::*;

const V4: [&str; 2] = ["10.0.0.2", "10.0.0.1"];
const V6: [&str; 2] = ["fd00::2", "fd00::1"];
const CLIENT: usize = 0;
const SERVER: usize = 1;
const MTU: usize = 1420;
/// That of the first connections.
const BUFFER: usize = 4 << 20;
const DELAY: Duration = Duration::from_millis(10);
const TICK: Duration = Duration::from_millis(1);

/// Says whether a packet from this side gets through.
type Filter = Box<dyn FnMut(usize, &[u8]) -> bool>;

struct Net {
    stacks: [Stack; 2],
    addresses: [IpAddr; 2],
    now: Duration,
    in_flight: VecDeque<(Duration, usize, Vec<u8>)>,
    filter: Filter,
}

impl Net {
    fn new(addresses: [&str; 2]) -> Net {
        let addresses = addresses.map(|it| it.parse().unwrap());
        let mut stacks = addresses.map(|address| Stack::new(vec![address], MTU));
        stacks[SERVER].tcp.listen(80).unwrap();
        let filter = Box::new(|_, _: &[u8]| true);
        Net { stacks, addresses, now: Duration::ZERO, in_flight: VecDeque::new(), filter }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let mut outboxes = [Outbox::default(), Outbox::default()];
        while let Some((_, to, packet)) = self.in_flight.pop_front_if(|it| it.0 <= self.now) {
            self.stacks[to].receive(&packet, self.now, &mut outboxes[to]);
        }
        for (side, out) in outboxes.iter_mut().enumerate() {
            while self.stacks[side].tcp.transmit(self.now, out) == Some(self.now) {}
            let passed = out.since(0).filter(|packet| (self.filter)(side, packet));
            self.in_flight.extend(passed.map(|it| (self.now + DELAY, 1 - side, it.to_vec())));
        }
    }

    fn wait(&mut self, time: Duration) {
        (0..time.as_millis()).for_each(|_| self.tick());
    }

    fn dial(&mut self, port: u16) -> Flow {
        let [client, server] = self.addresses;
        self.stacks[CLIENT].tcp.connect(client, SocketAddr::new(server, port)).unwrap()
    }

    fn connect(&mut self) -> [Flow; 2] {
        let client = self.dial(80);
        self.wait(4 * DELAY);
        [client, self.stacks[SERVER].tcp.accept(80).unwrap()]
    }

    fn socket(&mut self, side: usize, flow: Flow) -> &mut MappedSocket {
        self.stacks[side].tcp.make_due(flow);
        &mut self.stacks[side].tcp.get(flow).socket
    }

    /// Sends so many bytes from each side, checks them, and returns how long that took.
    fn transfer(&mut self, flows: [Flow; 2], lengths: [usize; 2]) -> Duration {
        let data: Vec<u8> = (0..lengths[0].max(lengths[1])).map(|it| (it % 251) as u8).collect();
        let (start, mut sent, mut arrived) = (self.now, [0; 2], [0; 2]);
        let mut buffer = vec![0; 1 << 20];
        while arrived != lengths {
            assert!(self.now - start < Duration::from_secs(300), "stuck at {arrived:?}");
            for (side, flow) in flows.into_iter().enumerate() {
                let socket = self.socket(side, flow);
                sent[side] +=
                    socket.with(|it| it.send_slice(&data[sent[side]..lengths[side]])).unwrap();
                let count = socket.with(|it| it.recv_slice(&mut buffer)).unwrap();
                assert!(buffer[..count] == data[arrived[1 - side]..][..count]);
                arrived[1 - side] += count;
            }
            self.tick();
        }
        self.now - start
    }

    /// Drops those of the client's data segments whose numbers `is_lost` picks.
    fn lose(&mut self, is_lost: impl Fn(usize) -> bool + 'static) {
        let mut count = 0;
        self.filter = Box::new(move |side, packet| {
            let is_data = side == CLIENT && packet.len() > 100;
            count += usize::from(is_data);
            !(is_data && is_lost(count))
        });
    }

    fn inject(&mut self, side: usize, packet: Packet) -> Vec<Vec<u8>> {
        let mut out = Outbox::default();
        self.stacks[side].receive(&packet.to_bytes(), self.now, &mut out);
        self.stacks[side].tcp.transmit(self.now, &mut out);
        out.since(0).map(<[u8]>::to_vec).collect()
    }

    fn inject_tcp(&mut self, side: usize, flow: Flow, segment: &TcpRepr) -> Vec<Vec<u8>> {
        let mut bytes = flow.incoming_tcp(segment);
        let (source, destination) = (flow.remote.ip().into(), flow.local.ip().into());
        let tcp = &mut bytes[packet::header_length(flow.local.ip())..];
        smoltcp::wire::TcpPacket::new_unchecked(tcp).fill_checksum(&source, &destination);
        self.inject(side, Packet::parse(&bytes).unwrap())
    }
}

fn segment(flow: Flow, control: TcpControl, sequence: TcpSeqNumber) -> TcpRepr<'static> {
    TcpRepr {
        src_port: flow.remote.port(),
        dst_port: flow.local.port(),
        control,
        seq_number: sequence,
        ack_number: None,
        window_len: 1000,
        window_scale: None,
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload: &[],
    }
}

#[test]
fn a_port_that_the_server_has_in_time_wait_costs_one_round_trip() {
    let mut net = Net::new(V4);
    net.filter = Box::new(|_, _| false);
    let flow = net.dial(80);
    net.wait(DELAY);
    let old = segment(flow, TcpControl::None, TcpSeqNumber(7));
    let old = TcpRepr { ack_number: Some(TcpSeqNumber(9)), ..old };
    let mut flags = || -> Vec<u8> {
        net.inject_tcp(CLIENT, flow, &old).iter().map(|packet| packet[20 + 13] & 7).collect()
    };
    let (syn, reset) = (2, 4);
    assert_eq!([flags(), flags()], [vec![reset, syn], vec![reset]]);
}

/// smoltcp alone waits a second for each of these.
#[test]
fn no_usual_loss_waits_for_the_retransmission_timer() {
    const SEGMENTS: usize = 200;
    type IsLost = fn(usize) -> bool;
    let losses: [(&str, IsLost); 7] = [
        ("none", |_| false),
        ("three in a window", |n| [100, 104, 109].contains(&n)),
        ("a long burst", |n| (80..140).contains(&n)),
        ("the last forty", |n| (SEGMENTS - 40..=SEGMENTS).contains(&n)),
        ("the last, twice", |n| n == SEGMENTS || n == SEGMENTS + 1),
        ("the last", |n| n == SEGMENTS),
        ("the last, and the first", |n| n == 1 || n == SEGMENTS + 1),
    ];
    for (name, is_lost) in losses {
        let mut net = Net::new(V4);
        let flows = net.connect();
        net.lose(is_lost);
        let time = net.transfer(flows, [SEGMENTS * (MTU - 40), 0]);
        assert!(time < Duration::from_secs(1), "{name}: {time:?}");
    }
}

/// An ideal TCP sends 1.22 / sqrt(loss) segments in a round trip: 610 a second on this clock. We
/// must be within a fifth of that, on either side.
#[test]
fn steady_loss_leaves_a_standard_rate() {
    const SEGMENTS: usize = 5000;
    let mut net = Net::new(V4);
    let flows = net.connect();
    net.lose(|n| n % 100 == 0);
    let rate = SEGMENTS as f64 / net.transfer(flows, [SEGMENTS * (MTU - 40), 0]).as_secs_f64();
    assert!((490.0..730.0).contains(&rate), "{rate}");
}

/// The receiver here answers a whole flight with one ACK.
#[test]
fn slow_start_doubles_though_acks_are_merged() {
    let mut net = Net::new(V6);
    let flows = net.connect();
    let round_trips = net.transfer(flows, [1 << 20, 0]).div_duration_f64(2 * DELAY);
    assert!(round_trips < 14.0, "{round_trips}");
}

#[test]
fn a_lost_fin_is_resent_after_duplicate_acks() {
    let mut net = Net::new(V4);
    let [client, server] = net.connect();
    net.socket(CLIENT, client).with(|it| it.close());
    net.tick();
    let (.., lost) = net.in_flight.pop_back().unwrap();
    let (_, fin) = Packet::parse(&lost).unwrap().tcp().unwrap();
    assert_eq!(fin.control, TcpControl::Fin);
    let ack = segment(client, TcpControl::None, fin.ack_number.unwrap());
    for _ in 0..5 {
        net.inject_tcp(CLIENT, client, &TcpRepr { ack_number: Some(fin.seq_number), ..ack });
    }
    net.wait(Duration::from_secs(2));
    let end = net.socket(SERVER, server).with(|it| it.recv_slice(&mut [0]));
    assert_eq!(end, Err(RecvError::Finished));
}

#[test]
fn unread_data_outlasts_time_wait_and_then_nothing_is_left() {
    let mut net = Net::new(V4);
    let [client, server] = net.connect();
    net.socket(CLIENT, client).with(|it| it.close());
    net.wait(4 * DELAY);
    net.socket(SERVER, server).with(|it| it.send_slice(b"late")).unwrap();
    net.stacks[SERVER].tcp.release(server, net.now);
    net.wait(Duration::from_secs(30));

    let mut buffer = [0; 8];
    assert_eq!(net.socket(CLIENT, client).with(|it| it.recv_slice(&mut buffer)), Ok(4));
    assert_eq!(
        net.socket(CLIENT, client).with(|it| it.recv_slice(&mut buffer)),
        Err(RecvError::Finished)
    );
    net.stacks[CLIENT].tcp.release(client, net.now);
    net.tick();
    assert_eq!(net.stacks.each_ref().map(|stack| stack.tcp.len()), [0, 0]);
}

#[test]
fn an_idle_connection_lasts_until_its_peer_falls_silent() {
    let mut net = Net::new(V4);
    let [client, _] = net.connect();
    let wait_minutes = |net: &mut Net, minutes| {
        for _ in 0..minutes * 60 {
            net.now += Duration::from_secs(1);
            net.tick();
        }
    };
    wait_minutes(&mut net, 10);
    assert_eq!(net.stacks[CLIENT].tcp.get(client).failure(), None);
    net.filter = Box::new(|_, _| false);
    let unanswered = net.dial(80);
    wait_minutes(&mut net, 4);
    for flow in [client, unanswered] {
        assert_eq!(net.stacks[CLIENT].tcp.get(flow).failure(), Some(ErrorKind::TimedOut));
    }
}

#[test]
fn only_so_many_connections_have_large_buffers_and_each_passes_its_own_on() {
    let mut net = Net::new(V4);
    let flows: Vec<_> = (0..300).map(|_| net.dial(81)).collect();
    let sizes: Vec<_> = flows.iter().map(|&it| net.socket(CLIENT, it).buffer_size()).collect();
    let runs: Vec<_> = sizes.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())).collect();
    assert_eq!(runs, [(BUFFER, 32), (1 << 20, 224), (128 << 10, 44)]);
    net.stacks[CLIENT].tcp.release(flows[0], net.now);
    net.wait(4 * DELAY);
    let next = net.dial(81);
    assert_eq!(net.socket(CLIENT, next).buffer_size(), BUFFER);
}

#[test]
fn a_reader_that_pauses_closes_the_window_and_loses_nothing() {
    let mut net = Net::new(V4);
    let [client, server] = net.connect();
    let (mut sent, mut buffer) = (0, vec![7; 1 << 20]);
    for _ in 0..5000 {
        sent += net.socket(CLIENT, client).with(|it| it.send_slice(&buffer)).unwrap();
        net.tick();
    }
    assert!(sent <= 2 * BUFFER);
    net.socket(CLIENT, client).with(|it| it.close());
    let mut arrived = 0;
    for _ in 0..5000 {
        arrived += net.socket(SERVER, server).with(|it| it.recv_slice(&mut buffer)).unwrap_or(0);
        net.tick();
    }
    assert_eq!(arrived, sent);
    assert_eq!(
        net.socket(SERVER, server).with(|it| it.recv_slice(&mut buffer)),
        Err(RecvError::Finished)
    );
}

#[test]
fn half_open_connections_are_bounded_and_expire() {
    let mut net = Net::new(V4);
    let [client, server] = net.addresses;
    for port in 1..=2 * tcp::BACKLOG as u16 {
        let flow = Flow { local: (server, 80).into(), remote: (client, port).into() };
        net.inject_tcp(SERVER, flow, &segment(flow, TcpControl::Syn, TcpSeqNumber(1)));
    }
    assert_eq!(net.stacks[SERVER].tcp.len(), tcp::BACKLOG);
    net.filter = Box::new(|_, _| false);
    net.now += Duration::from_secs(31);
    net.tick();
    assert_eq!(net.stacks[SERVER].tcp.len(), 0);
    net.filter = Box::new(|_, _| true);
    net.connect();
}

#[test]
fn connections_have_a_limit() {
    let mut net = Net::new(V4);
    let flows: Vec<_> = (0..tcp::MAX_CONNECTIONS).map(|_| net.dial(80)).collect();
    let refused = net.stacks[CLIENT].tcp.connect(flows[0].local.ip(), flows[0].remote);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    net.stacks[CLIENT].tcp.release(flows[0], net.now);
    net.tick();
    net.dial(80);
}

#[test]
fn a_fin_beyond_the_window_does_not_end_the_stream() {
    let mut net = Net::new(V4);
    let flow = Flow {
        local: (net.addresses[SERVER], 80).into(),
        remote: (net.addresses[CLIENT], 9).into(),
    };
    let answer = net.inject_tcp(SERVER, flow, &segment(flow, TcpControl::Syn, TcpSeqNumber(0)));
    let ack_number = Some(Packet::parse(&answer[0]).unwrap().tcp().unwrap().1.seq_number + 1);
    let (mut next, payload) = (TcpSeqNumber(1), &[0; 60_000][..]);
    // The last of these overruns the buffer.
    for control in [TcpControl::None; BUFFER / 60_000].into_iter().chain([TcpControl::Fin]) {
        net.inject_tcp(
            SERVER,
            flow,
            &TcpRepr { ack_number, payload, ..segment(flow, control, next) },
        );
        next += payload.len();
    }
    let socket = net.socket(SERVER, flow);
    assert_eq!(socket.with(|it| it.recv_slice(&mut vec![0; 2 * BUFFER])), Ok(BUFFER));
    assert_eq!(socket.with(|it| it.recv_slice(&mut [0])), Ok(0));
}

#[test]
fn icmp_errors_count_only_if_they_quote_what_is_in_flight() {
    let mut net = Net::new(V4);
    let [destination, source] = net.addresses;
    let flow = net.dial(80);
    net.tick();
    let (.., syn) = net.in_flight.pop_front().unwrap();
    let mut other_sequence = syn.clone();
    other_sequence[24] ^= 0x40;
    for (quoted, failure) in [(other_sequence, None), (syn, Some(ErrorKind::HostUnreachable))] {
        let mut icmp = [&[3, 1, 0, 0, 0, 0, 0, 0], &quoted[..28]].concat();
        let sum = !checksum::data(&icmp);
        icmp[2..4].copy_from_slice(&sum.to_be_bytes());
        let protocol = IpProtocol::Icmp;
        net.inject(
            CLIENT,
            Packet { source, destination, protocol, fragment: None, payload: &icmp },
        );
        assert_eq!(net.stacks[CLIENT].tcp.get(flow).failure(), failure);
    }
}

#[test]
fn fragments_join_in_any_order_and_a_queue_is_bounded() {
    for addresses in [V4, V6] {
        let mut net = Net::new(addresses);
        let [client, server] = net.addresses;
        let flow = Flow { local: (client, 1).into(), remote: (server, 2).into() };
        net.stacks[SERVER].udp.bind(2).unwrap();
        let data: Vec<u8> = (0..65_507).map(|it| (it % 251) as u8).collect();
        for _ in 0..10 {
            let packets = net.stacks[CLIENT].udp_packets(flow, &data).unwrap();
            for packet in packets[1..].iter().rev().chain(&packets) {
                assert!(packet.len() <= MTU);
                net.stacks[SERVER].receive(packet, net.now, &mut Outbox::default());
            }
        }
        let queued: Vec<_> = std::iter::from_fn(|| net.stacks[SERVER].udp.take(2)).collect();
        assert_eq!(queued.len(), udp::QUEUE_BYTES / (data.len() + 64));
        assert!(queued.iter().all(|it| it.0 == data && it.1 == flow.local));
        assert!(net.stacks[CLIENT].udp_packets(flow, &[0; 65_508]).is_err());
    }
}

const CONTROLS: [TcpControl; 4] =
    [TcpControl::None, TcpControl::Psh, TcpControl::Fin, TcpControl::Syn];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn both_directions_arrive_whole_over_a_bad_path(seed: u64, percent in 1..12_u64) {
        let mut net = Net::new(if seed % 2 == 0 { V4 } else { V6 });
        let flows = net.connect();
        let mut state = seed;
        net.filter = Box::new(move |_, _| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % 100 >= percent
        });
        net.transfer(flows, [100_000, 60_000]);
    }

    /// A panic that a connection contained would show as its failure.
    #[test]
    fn no_segment_causes_a_panic(
        segments in prop::collection::vec(
            (0..4_usize, -3000..3000, -3000..9000, 0..300_u16, 0..2000_usize, any::<[i16; 3]>()),
            0..60,
        ),
    ) {
        let mut net = Net::new(V4);
        let [client, _] = net.connect();
        net.socket(CLIENT, client).with(|it| it.send_slice(&[0; 8000])).unwrap();
        net.tick();
        let (.., first) = net.in_flight.pop_back().unwrap();
        let (_, ours) = Packet::parse(&first).unwrap().tcp().unwrap();
        let (sequence, ack) = (ours.ack_number.unwrap().0, ours.seq_number.0);
        net.in_flight.clear();
        net.filter = Box::new(|_, _| false);
        for (control, offset, acked, window_len, length, [left, right, far]) in segments {
            let control = CONTROLS[control];
            // Now and then, a number from half the space away.
            let far = |side| if far % 16 == side { i32::MIN } else { 0 };
            let edge = |it: i16| ack.wrapping_add(it.into()) as u32;
            let start = TcpSeqNumber(sequence.wrapping_add(offset / 1000 * 500) ^ far(1));
            let forged = TcpRepr {
                ack_number: Some(TcpSeqNumber(ack.wrapping_add(acked) ^ far(0))),
                window_len,
                sack_ranges: [Some((edge(left), edge(right))), None, None],
                payload: &vec![0; length.saturating_sub(1000)],
                ..segment(client, control, start)
            };
            net.inject_tcp(CLIENT, client, &forged);
            net.wait(5 * TICK);
        }
        prop_assert_eq!(net.stacks[CLIENT].tcp.get(client).failure(), None);
    }

    #[test]
    fn no_packet_draws_more_than_one_answer(
        is_ipv6: bool,
        protocol in prop::sample::select(vec![0_u8, 1, 6, 17, 44, 58]),
        kind in prop::sample::select(vec![1_u8, 2, 3, 8, 128]),
        rest: Vec<u8>,
        fragment: Option<(u16, bool)>,
    ) {
        let mut net = Net::new(if is_ipv6 { V6 } else { V4 });
        let [source, destination] = net.addresses;
        let fragment = fragment.map(|(at, is_last)| {
            packet::Fragment { id: 1, offset: usize::from(at & !7), is_last }
        });
        let payload = &[&[kind], &rest[..]].concat();
        let packet = Packet { source, destination, protocol: protocol.into(), fragment, payload };
        prop_assert!(net.inject(SERVER, packet).len() <= 1);
    }
}
