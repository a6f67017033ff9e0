//! The task that moves packets between the tunnel and the stack, and runs TCP's timers.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pqwg_core::Device;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::stack::{Outbox, Stack};
use crate::PacketChannel;
use crate::config::Interface;

/// The most packets that are taken in before the answers go out.
const BATCH_PACKETS: usize = 128;
const IDLE: Duration = Duration::from_secs(3600);

/// What the sockets and the task share.
pub(super) struct Shared {
    pub stack: Mutex<Stack>,
    pub packets: PacketChannel,
    /// As it was at the start, and without its keys.
    pub interface: Interface,
    /// For its routes. Its keys must not outlive the tunnel.
    pub device: Weak<Device>,
    /// Tells the task that a connection is due.
    pub work: Notify,
    start: Instant,
    /// The task holds packets that the tunnel has yet to take.
    is_sending: AtomicBool,
    is_stopped: AtomicBool,
}

impl Shared {
    pub fn spawn(
        packets: PacketChannel,
        interface: Interface,
        device: Weak<Device>,
        mtu: u16,
    ) -> Arc<Shared> {
        let addresses = interface.addresses.iter().map(|address| address.ip()).collect();
        let shared = Arc::new(Shared {
            stack: Mutex::new(Stack::new(addresses, mtu.into())),
            packets,
            interface,
            device,
            work: Notify::new(),
            start: Instant::now(),
            is_sending: AtomicBool::new(false),
            is_stopped: AtomicBool::new(false),
        });
        // The guard also fires if the runtime drops the task.
        let guard = scopeguard::guard(shared.clone(), |shared| shared.stop());
        tokio::spawn(async move { guard.drive().await });
        shared
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// Ask under the stack's lock, or the stop may come in between.
    pub fn check_running(&self) -> io::Result<()> {
        if self.is_stopped.load(Ordering::Relaxed) { Err(stopped()) } else { Ok(()) }
    }

    /// Tries `take` after each notice from `changed`, until it gives something.
    pub async fn wait_for<T>(
        &self,
        changed: &Notify,
        mut take: impl FnMut(&mut Stack) -> Option<T>,
    ) -> io::Result<T> {
        loop {
            // Made before the attempt, so that it hears of any change after it.
            let notice = changed.notified();
            {
                let mut stack = self.stack.lock();
                if let Some(found) = take(&mut stack) {
                    return Ok(found);
                }
                self.check_running()?;
            }
            notice.await;
        }
    }

    /// Whether all that can be sent now is with the tunnel's threads.
    #[cfg(feature = "cli")]
    pub fn is_flushed(&self) -> bool {
        let has_due = self.stack.lock().tcp.has_due();
        !has_due && !self.is_sending.load(Ordering::SeqCst) && self.packets.is_drained()
    }

    /// Ends with an error once the tunnel has stopped.
    async fn drive(&self) -> io::Result<()> {
        let mut buffer = vec![0; usize::from(u16::MAX)];
        let mut outbox = Outbox::default();
        let mut timer = pin!(sleep_until(self.start));
        loop {
            let first = tokio::select! {
                length = self.packets.recv(&mut buffer) => Some(length?),
                () = self.work.notified() => None,
                () = &mut timer => None,
            };
            let now = self.now();
            self.is_sending.store(true, Ordering::SeqCst);
            let next = self.turn(first, &mut buffer, now, &mut outbox).unwrap_or(now + IDLE);
            self.packets.send_all(outbox.since(0)).await?;
            self.is_sending.store(false, Ordering::SeqCst);
            outbox.clear();
            if next <= now {
                self.work.notify_one();
            } else if timer.deadline() != self.start + next {
                timer.as_mut().reset(self.start + next);
            }
            // Packets may never stop coming, and their readers need the thread.
            tokio::task::yield_now().await;
        }
    }

    /// `first` is the length of a packet that is in `buffer` already.
    fn turn(
        &self,
        mut first: Option<usize>,
        buffer: &mut [u8],
        now: Duration,
        outbox: &mut Outbox,
    ) -> Option<Duration> {
        let mut stack = self.stack.lock();
        for _ in 0..BATCH_PACKETS {
            let Some(length) = first.take().or_else(|| self.packets.try_recv(buffer).ok()) else {
                break;
            };
            stack.receive(&buffer[..length], now, outbox);
        }
        stack.tcp.transmit(now, outbox)
    }

    fn stop(&self) {
        let mut stack = self.stack.lock();
        self.is_stopped.store(true, Ordering::Relaxed);
        stack.tcp.stop();
        stack.udp.wake_all();
    }
}

pub(super) fn stopped() -> io::Error {
    io::Error::new(ErrorKind::NetworkDown, "the tunnel has stopped")
}
