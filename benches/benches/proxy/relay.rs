//! A long or lossy path, for kernels without netem: a UDP relay that delays datagrams, and drops
//! some at random.

use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use pqwg_tests::Host;
use socket2::SockRef;

const SOCKET_BUFFER: usize = 4 << 20;
const MAX_QUEUED: usize = 1 << 14;

#[derive(Clone, Copy)]
pub struct Path {
    pub round_trip: Duration,
    /// In each direction.
    pub loss_percent: u64,
}

/// It stops when it is dropped.
pub struct Relay(Arc<AtomicBool>);

impl Relay {
    /// Passes datagrams between `server` and the first other sender that it hears on `address`.
    pub fn start(host: &Host, address: &str, server: SocketAddr, path: Path) -> Relay {
        let socket = Arc::new(host.enter(|| UdpSocket::bind(address)).expect("the port is free"));
        SockRef::from(&*socket).set_recv_buffer_size(SOCKET_BUFFER).expect("it is open");
        socket.set_read_timeout(Some(Duration::from_millis(100))).expect("it is open");
        let (queue, delayed) = mpsc::sync_channel::<(Instant, SocketAddr, Vec<u8>)>(MAX_QUEUED);
        let sender = socket.clone();
        thread::spawn(move || {
            for (due, target, datagram) in delayed {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = sender.send_to(&datagram, target);
            }
        });
        let relay = Relay(Arc::default());
        let is_stopped = relay.0.clone();
        thread::spawn(move || {
            let (dice, client, mut buffer) = (RandomState::new(), OnceLock::new(), [0; 2048]);
            for count in (0_u64..).take_while(|_| !is_stopped.load(Ordering::Relaxed)) {
                let Ok((length, source)) = socket.recv_from(&mut buffer) else { continue };
                let client = *client.get_or_init(|| source);
                let target = if source == client { server } else { client };
                if dice.hash_one(count) % 100 >= path.loss_percent {
                    let due = Instant::now() + path.round_trip / 2;
                    let _ = queue.try_send((due, target, buffer[..length].to_vec()));
                }
            }
        });
        relay
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
