//! One long TCP download, and how long it stalls.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Host, PATIENCE, within};

/// A block each pause makes about 20 Mbit/s.
const BLOCK: usize = 25_000;
const PAUSE: Duration = Duration::from_millis(10);
/// Ten minutes' worth.
const BLOCKS: usize = 60_000;
/// More than any buffer on the way holds.
const PROOF_OF_LIFE: usize = 20;

/// It ends when it is dropped.
pub struct Download {
    ends: [TcpStream; 2],
    progress: Arc<Mutex<Progress>>,
    threads: Vec<JoinHandle<()>>,
}

struct Progress {
    blocks: usize,
    latest: Instant,
    longest_gap: Duration,
}

impl Download {
    /// Starts one from `address` on `server`.
    pub fn start(client: &Host, server: &Host, address: &str) -> Download {
        let listener =
            server.enter(|| TcpListener::bind((address, 0))).expect("it has the address");
        let address = listener.local_addr().expect("it is bound");
        let near = client.enter(|| TcpStream::connect_timeout(&address, PATIENCE)).expect("a way");
        let far = listener.accept().expect("the client has connected").0;
        let progress = Progress { blocks: 0, latest: Instant::now(), longest_gap: Duration::ZERO };
        let progress = Arc::new(Mutex::new(progress));
        let [mut reader, mut writer] = [&near, &far].map(|it| it.try_clone().expect("descriptors"));
        let serve = move || {
            let mut blocks = (0..BLOCKS).map(|number| vec![number as u8; BLOCK]);
            while blocks.next().is_some_and(|block| writer.write_all(&block).is_ok()) {
                thread::sleep(PAUSE);
            }
        };
        let shared = progress.clone();
        let fetch = move || {
            let mut block = vec![0; BLOCK];
            while reader.read_exact(&mut block).is_ok() {
                let mut progress = shared.lock().expect("only this thread can panic with it");
                assert!(block.iter().all(|&it| it == progress.blocks as u8), "a byte has changed");
                progress.blocks += 1;
                progress.longest_gap = progress.longest_gap.max(progress.latest.elapsed());
                progress.latest = Instant::now();
            }
        };
        let threads = vec![thread::spawn(serve), thread::spawn(fetch)];
        Download { ends: [near, far], progress, threads }
    }

    /// The longest stall from the start of `event` until the download goes on after it. `None` if it
    /// does not within `limit`.
    pub fn stall(&self, limit: Duration, event: impl FnOnce()) -> Option<Duration> {
        let progress = || self.progress.lock().expect("every byte has been right");
        progress().longest_gap = Duration::ZERO;
        progress().latest = Instant::now();
        event();
        let goal = progress().blocks + PROOF_OF_LIFE;
        within(limit, || Some(progress()).filter(|it| it.blocks >= goal).map(|it| it.longest_gap))
    }

    /// Requires that it goes on after `event`.
    #[track_caller]
    pub fn assert_survives(&self, event: impl FnOnce()) {
        assert!(self.stall(PATIENCE, event).is_some(), "the download hangs");
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.ends.iter().for_each(|end| _ = end.shutdown(Shutdown::Both));
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
