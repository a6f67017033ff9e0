//! One TCP connection: a smoltcp socket, with an interface and a clock of its own.
//!
//! smoltcp visits every socket of an interface for each packet, so none is shared. That also lets
//! each connection have its own MTU, and lets [`Recovery`] bring its timer forward.

use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use smoltcp::iface::{Interface, PollResult};
use smoltcp::socket::tcp::{CongestionControl, State};
use smoltcp::time::Instant;
use smoltcp::wire::{TcpControl, TcpPacket, TcpRepr, TcpSeqNumber as Sequence};

use super::device::{Device, Outbox, instant};
use super::packet::{Flow, Problem, Report, header_length};
use super::recovery::{Recovery, Resend};
use super::socket::MappedSocket;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(60);
/// A connection ends when the other side has been silent for this long, keepalives unanswered.
const TIMEOUT: Duration = Duration::from_secs(200);
/// The most that a connection sends before others have their turn.
const TURN_BYTES: usize = 64 << 10;

pub struct Connection {
    pub socket: MappedSocket,
    flow: Flow,
    mtu: usize,
    interface: Interface,
    /// How far smoltcp's clock is ahead of ours.
    lead: Duration,
    /// smoltcp discards unread data when TIME-WAIT ends, so its clock stops there.
    stopped_clock: Option<Instant>,
    /// From our SYN on.
    recovery: Option<Recovery>,
    /// What we last offered to receive: from `expected` up to `window_end`.
    expected: Sequence,
    window_end: Sequence,
    window_shift: u8,
    /// The field in the other side's latest ACK.
    their_window: u16,
    has_met_old_connection: bool,
    failure: Option<ErrorKind>,
    has_panicked: bool,
}

impl Connection {
    pub fn connect(flow: Flow, mtu: usize, buffer_size: usize) -> io::Result<Connection> {
        let mut this = Connection::new(flow, mtu, buffer_size)?;
        let context = this.interface.context();
        let started = this.socket.with(|socket| socket.connect(context, flow.remote, flow.local));
        started.map_err(|_| ErrorKind::InvalidInput)?;
        Ok(this)
    }

    /// One that waits for this flow's SYN.
    pub fn listen(flow: Flow, mtu: usize, buffer_size: usize) -> io::Result<Connection> {
        let mut this = Connection::new(flow, mtu, buffer_size)?;
        this.socket
            .with(|socket| socket.listen(flow.local))
            .map_err(|_| ErrorKind::InvalidInput)?;
        Ok(this)
    }

    fn new(flow: Flow, mtu: usize, buffer_size: usize) -> io::Result<Connection> {
        let mut socket = MappedSocket::new(buffer_size)?;
        socket.with(|socket| {
            socket.set_congestion_control(CongestionControl::Cubic);
            // Packets are taken in batches, and one ACK answers a batch.
            socket.set_ack_delay(None);
            socket.set_keep_alive(Some(KEEPALIVE.into()));
            socket.set_timeout(Some(CONNECT_TIMEOUT.into()));
        });
        Ok(Connection {
            socket,
            flow,
            mtu,
            interface: interface(flow, mtu),
            lead: Duration::ZERO,
            stopped_clock: None,
            recovery: None,
            expected: Sequence(0),
            window_end: Sequence(0),
            window_shift: 0,
            their_window: 0,
            has_met_old_connection: false,
            failure: None,
            has_panicked: false,
        })
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.socket.state(), State::SynSent | State::SynReceived)
    }

    /// Why it ended, unless both sides closed it.
    pub fn failure(&self) -> Option<ErrorKind> {
        self.failure
    }

    pub fn abort(&mut self, why: ErrorKind) {
        if self.socket.is_active() {
            self.failure = Some(why);
            self.socket.with(|socket| socket.abort());
        }
    }

    /// Takes a packet, and the `segment` in it. [`transmit`](Self::transmit) must follow.
    pub fn receive(&mut self, packet: &[u8], segment: &TcpRepr, now: Duration, out: &mut Outbox) {
        self.contain_panic(|this| {
            let before = this.socket.state();
            if before == State::Listen || before == State::SynSent {
                this.note_syn(segment, now);
            } else {
                this.split_ack(segment, now, out);
            }
            match this.cut_to_window(segment) {
                Some(rest) => this.feed(&this.flow.incoming_tcp(&rest), now, out),
                None => this.feed(packet, now, out),
            }
            match (before, this.socket.state()) {
                // The server had these ports in TIME-WAIT, which smoltcp's reset has just ended.
                (State::SynSent, State::SynSent) if segment.control == TcpControl::None => {
                    if !std::mem::replace(&mut this.has_met_old_connection, true) {
                        this.expire_timer(now);
                    }
                }
                (before, after) if before == after => {}
                (State::SynSent, State::Closed) => {
                    this.failure = Some(ErrorKind::ConnectionRefused)
                }
                (_, State::Closed) if segment.control == TcpControl::Rst => {
                    this.failure = Some(ErrorKind::ConnectionReset);
                }
                (_, State::TimeWait) => this.stopped_clock = Some(this.clock(now)),
                (_, State::SynReceived) => {}
                _ => this.socket.with(|socket| socket.set_timeout(Some(TIMEOUT.into()))),
            }
        });
    }

    /// Acts on an ICMP error, if it quotes a segment that is in flight.
    pub fn hear(&mut self, report: &Report, now: Duration) {
        let sequence = Sequence(report.sequence as i32);
        if !self.recovery.as_ref().is_some_and(|it| it.in_flight() > 0 && it.covers(sequence)) {
            return;
        }
        match report.problem {
            // Later on, it may be a passing fault (RFC 1122).
            Problem::Unreachable if self.is_opening() => self.abort(ErrorKind::HostUnreachable),
            Problem::Unreachable => {}
            Problem::TooBig { mtu } => {
                let mtu = mtu.max(if self.flow.local.is_ipv4() { 576 } else { 1280 });
                if mtu < self.mtu {
                    self.mtu = mtu;
                    self.interface = interface(self.flow, mtu);
                    self.expire_timer(now);
                }
            }
        }
    }

    /// Sends one turn's worth of what is due, and returns when there will be more.
    pub fn transmit(&mut self, now: Duration, out: &mut Outbox) -> Option<Duration> {
        self.contain_panic(|this| {
            let was_active = this.socket.is_active();
            // First, so that `expected` is up to date for the ACKs that a repair makes up.
            this.send_turn(now, out);
            if let Some(resend) = this.recovery.as_mut().and_then(|it| it.take_resend(now)) {
                this.resend(resend, now, out);
                this.send_turn(now, out);
            }
            this.count_arrivals(now, out);
            if was_active && this.socket.state() == State::Closed {
                this.failure = Some(ErrorKind::TimedOut);
            }
            this.deadline(now)
        })?
    }

    fn send_turn(&mut self, now: Duration, out: &mut Outbox) {
        let (clock, limit) = (self.clock(now), out.bytes() + TURN_BYTES);
        while out.bytes() < limit {
            // Short writes leave at once. But a stream waits until the windows have room for a
            // whole segment, or its segments would grow ever shorter.
            let queued = self.socket.queued();
            let is_stream = self.recovery.as_ref().is_some_and(|it| {
                it.in_flight() >= 2 * it.segment_size && queued >= it.in_flight() + it.segment_size
            });
            self.socket.with(|socket| socket.set_nagle_enabled(is_stream));

            let first = out.len();
            let mut device = Device { incoming: None, outbox: out, mtu: self.mtu };
            let sent =
                self.socket.with_set(|set| self.interface.poll_egress(clock, &mut device, set));
            if sent == PollResult::None {
                return;
            }
            out.since(first).for_each(|packet| self.note_sent(packet, now));
        }
    }

    fn deadline(&mut self, now: Duration) -> Option<Duration> {
        if self.stopped_clock.is_some() || self.socket.state() == State::Closed {
            // All that can be left is a last ACK or reset.
            return (self.timer(now)? == Duration::ZERO).then_some(now);
        }
        let probe = self.recovery.as_ref().and_then(Recovery::probe_at);
        self.timer(now).map(|delay| now + delay).into_iter().chain(probe).min()
    }

    fn resend(&mut self, resend: Resend, now: Duration, out: &mut Outbox) {
        let Some(&Recovery { unacknowledged, .. }) = self.recovery.as_ref() else { return };
        // smoltcp's own timers see to a SYN, a FIN and a closed window.
        if self.socket.queued() == 0 || self.their_window == 0 {
            return;
        }
        // In LAST-ACK it does not count duplicates.
        if resend == Resend::All || self.socket.state() == State::LastAck {
            return self.expire_timer(now);
        }
        // A change of the window and back restarts its count, and three duplicates follow.
        let window = self.their_window;
        let other = if window == 1 { 2 } else { window - 1 };
        for window in [other, window, window, window, window] {
            self.feed_ack(self.expected, unacknowledged, window, now, out);
        }
    }

    /// smoltcp sends a new segment for each duplicate ACK that comes after its repair, but forgets
    /// those that came before it. So they are repeated.
    fn count_arrivals(&mut self, now: Duration, out: &mut Outbox) {
        let Some(recovery) = &mut self.recovery else { return };
        let (count, ack) = (recovery.take_arrivals(), recovery.unacknowledged);
        (0..count).for_each(|_| self.feed_ack(self.expected, ack, self.their_window, now, out));
    }

    /// While data is in flight, smoltcp's next timer is the one that resends it.
    fn expire_timer(&mut self, now: Duration) {
        let delay = self.timer(now).unwrap_or_default();
        if delay < KEEPALIVE / 2 {
            self.lead += delay;
        }
    }

    /// smoltcp opens its congestion window by one segment for an ACK, though a receiver that merges
    /// packets acknowledges dozens at once. So it gets an ACK for each (as RFC 3465 counts).
    fn split_ack(&mut self, segment: &TcpRepr, now: Duration, out: &mut Outbox) {
        let oldest = self.expected - self.socket.buffer_size();
        let (Some(recovery), Some(ack)) = (&mut self.recovery, segment.ack_number) else { return };
        let is_plausible = oldest <= segment.seq_number && segment.seq_number <= self.window_end;
        let is_control = matches!(segment.control, TcpControl::Syn | TcpControl::Rst);
        if is_control || !is_plausible || !recovery.covers(ack) {
            return;
        }
        let (from, step) = (recovery.unacknowledged, recovery.segment_size);
        recovery.on_ack(ack, &segment.sack_ranges, now);
        self.their_window = segment.window_len;

        let sequence = segment.seq_number.max(self.expected);
        for part in (step..ack - from).step_by(step) {
            self.feed_ack(sequence, from + part, segment.window_len, now, out);
        }
        // It ignores the ACK in an old segment. Two of its kind that both resend would never agree.
        if segment.seq_number < self.expected && from < ack {
            self.feed_ack(sequence, ack, segment.window_len, now, out);
        }
        // With only a FIN in flight, a third duplicate would stop its timer and resend nothing.
        // After a change of the window this is none, and still shows that the other side lives.
        let is_closing = matches!(self.socket.state(), State::FinWait1 | State::Closing);
        if is_closing && self.socket.queued() == 0 && from == ack && segment.payload.is_empty() {
            self.feed_ack(sequence, ack, segment.window_len ^ 1, now, out);
        }
    }

    /// What is left of a segment that overruns the window. smoltcp would take its FIN and end the
    /// stream early, and just after its SYN it believes in a window larger than its buffer.
    fn cut_to_window<'a>(&self, segment: &TcpRepr<'a>) -> Option<TcpRepr<'a>> {
        let (start, length) = (segment.seq_number, segment.payload.len());
        let is_control = matches!(segment.control, TcpControl::Syn | TcpControl::Rst);
        if is_control || length == 0 || start + length <= self.window_end {
            return None;
        }
        let control = TcpControl::None;
        if start < self.window_end {
            let payload = &segment.payload[..self.window_end - start];
            return Some(TcpRepr { control, payload, ..*segment });
        }
        // It may be a probe of a closed window. An old byte in its place draws the same ACK.
        let seq_number = self.expected - 1;
        Some(TcpRepr { control, seq_number, payload: &[0], ..*segment })
    }

    fn feed_ack(
        &mut self,
        sequence: Sequence,
        ack: Sequence,
        window: u16,
        now: Duration,
        out: &mut Outbox,
    ) {
        let segment = TcpRepr {
            src_port: self.flow.remote.port(),
            dst_port: self.flow.local.port(),
            control: TcpControl::None,
            seq_number: sequence,
            ack_number: Some(ack),
            window_len: window,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        self.feed(&self.flow.incoming_tcp(&segment), now, out);
    }

    fn feed(&mut self, packet: &[u8], now: Duration, out: &mut Outbox) {
        let (clock, first) = (self.clock(now), out.len());
        let mut device = Device { incoming: Some(packet), outbox: out, mtu: self.mtu };
        self.socket.with_set(|set| self.interface.poll_ingress_single(clock, &mut device, set));
        out.since(first).for_each(|packet| self.note_sent(packet, now));
    }

    fn note_syn(&mut self, segment: &TcpRepr, now: Duration) {
        if segment.control != TcpControl::Syn {
            return;
        }
        if let Some(ack) = segment.ack_number
            && !self.recovery.as_ref().is_some_and(|it| it.unsent == ack)
        {
            return;
        }
        if self.socket.state() == State::Listen {
            // A reset may have ended an earlier attempt.
            self.recovery = None;
        }
        self.expected = segment.seq_number + 1;
        self.window_end = self.expected + usize::from(u16::MAX);
        self.their_window = segment.window_len >> segment.window_scale.unwrap_or(0);
        if segment.window_scale.is_none() {
            self.window_shift = 0;
        }
        if let (Some(recovery), Some(ack)) = (&mut self.recovery, segment.ack_number) {
            recovery.on_ack(ack, &[], now);
        }
    }

    fn note_sent(&mut self, packet: &[u8], now: Duration) {
        let tcp = packet.get(header_length(self.flow.local.ip())..).map(TcpPacket::new_checked);
        let Some(Ok(tcp)) = tcp else { return };
        if tcp.rst() {
            return;
        }
        if tcp.syn() {
            let options = tcp.options_summary();
            self.window_shift = options.ok().and_then(|it| it.window_scale).unwrap_or(0);
        } else {
            self.expected = tcp.ack_number();
            self.window_end = self.expected + (usize::from(tcp.window_len()) << self.window_shift);
        }
        let recovery = self.recovery.get_or_insert_with(|| Recovery::new(tcp.seq_number()));
        recovery.on_sent(tcp.seq_number(), tcp.segment_len(), now);
    }

    fn clock(&self, now: Duration) -> Instant {
        self.stopped_clock.unwrap_or_else(|| instant(now + self.lead))
    }

    /// How long until smoltcp has something to do.
    fn timer(&mut self, now: Duration) -> Option<Duration> {
        let clock = self.clock(now);
        self.socket.with_set(|set| self.interface.poll_delay(clock, set)).map(Duration::from)
    }

    /// smoltcp asserts much about sequence numbers. If a peer proves it wrong, that ends this
    /// connection alone.
    fn contain_panic<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if self.has_panicked {
            return None;
        }
        let result = catch_unwind(AssertUnwindSafe(|| work(self))).ok();
        if result.is_none() {
            self.has_panicked = true;
            self.abort(ErrorKind::ConnectionAborted);
        }
        result
    }
}

fn interface(flow: Flow, mtu: usize) -> Interface {
    Device { incoming: None, outbox: &mut Outbox::default(), mtu }.interface(flow.local.ip())
}
