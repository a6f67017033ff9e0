//! Starting threads, confining them, and noticing when one dies.

use std::cell::OnceCell;
use std::io;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use super::link::Closed;
use super::{Options, Shared, handshakes, worker};

/// More threads than this only queue for the ordered steps. Their batches could also take nonces
/// further out of order than the smallest replay window in use, BoringTun's 1,024.
pub(super) const MAX_PACKET_THREADS: usize = 8;
const MAX_HANDSHAKE_THREADS: usize = 4;

/// Runs first on each thread that parses network input, to confine it.
pub(crate) type ThreadHook = Arc<dyn Fn() -> io::Result<()> + Send + Sync>;

type Errand = Box<dyn FnOnce() + Send>;
type Body = Box<dyn FnOnce(&Shared) -> Result<(), Closed> + Send>;

thread_local! {
    /// Set on confined threads.
    static ERRANDS: OnceCell<mpsc::Sender<Errand>> = const { OnceCell::new() };
}

/// Runs `errand` where it can open files, and waits for it: on a confined thread, by passing it to
/// one that parses no network input; anywhere else, directly. `None` if it panicked over there.
///
/// Key loaders use this, so that the sandbox need not let handshake threads open anything.
pub(crate) fn outside_sandbox<T: Send + 'static>(
    errand: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let Some(errands) = ERRANDS.with(|errands| errands.get().cloned()) else {
        return Some(errand());
    };
    let (reply, outcome) = mpsc::sync_channel(1);
    errands.send(Box::new(move || _ = reply.send(errand()))).ok()?;
    outcome.recv().ok()
}

/// Starts every thread, and returns once all are confined. After an error, `threads` holds those
/// that need joining.
pub(super) fn start(
    shared: &Arc<Shared>,
    options: &Options,
    threads: &mut Vec<JoinHandle<()>>,
) -> io::Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let packet_threads = (options.threads.map_or(cores, NonZeroUsize::get)).min(MAX_PACKET_THREADS);

    let mut bodies = Vec::<(String, Body)>::new();
    let has_help = packet_threads > 1;
    let lead = move |shared: &Shared| worker::lead(shared, has_help);
    bodies.push(("pqwg-packet-0".into(), Box::new(lead)));
    for index in 1..packet_threads {
        bodies.push((format!("pqwg-packet-{index}"), Box::new(worker::help)));
    }
    for index in 0..cores.min(MAX_HANDSHAKE_THREADS) {
        bodies.push((format!("pqwg-shake-{index}"), Box::new(handshakes::serve)));
    }

    let (errands, errand_queue) = mpsc::channel::<Errand>();
    if options.thread_hook.is_some() {
        // It ends when the last confined thread drops its sender.
        let errand_thread = thread::Builder::new().name("pqwg-files".into());
        threads.push(spawn(errand_thread, shared, move |_| {
            errand_queue.into_iter().for_each(|errand| errand());
            Ok(())
        })?);
    }

    let (ready, readiness) = mpsc::channel();
    for (name, body) in bodies {
        let (hook, errands, ready) = (options.thread_hook.clone(), errands.clone(), ready.clone());
        let confined = move |shared: &Shared| {
            let outcome = hook.map_or(Ok(()), |hook| {
                ERRANDS.with(|slot| _ = slot.set(errands));
                catch_unwind(AssertUnwindSafe(&*hook))
                    .unwrap_or_else(|_| Err(io::Error::other("the thread hook panicked")))
            });
            let is_confined = outcome.is_ok();
            _ = ready.send(outcome);
            drop(ready);
            if is_confined { body(shared) } else { Ok(()) }
        };
        threads.push(spawn(thread::Builder::new().name(name), shared, confined)?);
    }
    drop(ready);
    readiness.into_iter().collect()
}

/// However `body` ends, the whole datapath stops and says why: half a tunnel is worse than none.
fn spawn(
    builder: thread::Builder,
    shared: &Arc<Shared>,
    body: impl FnOnce(&Shared) -> Result<(), Closed> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let shared = shared.clone();
    builder.spawn(move || {
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&shared)));
        let thread = thread::current();
        let name = thread.name().unwrap_or_default();
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(Closed::Gone)) => shared.mailbox.link_gone(),
            Ok(Err(Closed::Broken(error))) => {
                shared.mailbox.fail(format!("thread {name} failed: {error}"));
            }
            Err(_) => shared.mailbox.fail(format!("thread {name} panicked")),
        }
        shared.stop();
    })
}
