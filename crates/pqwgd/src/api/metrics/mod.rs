//! Prometheus metrics and a health check, served on the `Metrics` address.

pub(crate) mod http;
mod text;

use std::io;
use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::runtime::{Ending, Handle, Runtime};
use crate::sys::thread::{Confinement, join_on_drop};

/// A page is served again for this many times as long as it took to make, so that scrapes of a
/// large hub, however many, take a bounded share of a core.
const REUSE: u32 = 10;
/// An event loop that is silent for this long has stalled, and its timers with it.
const STALLED: Duration = Duration::from_secs(3);

/// What the server serves.
struct Pages {
    tunnel: Handle,
    latest: Option<(Arc<String>, Instant)>,
    previous: Weak<String>,
}

/// Serves until the result is dropped.
pub(crate) fn serve(
    listener: TcpListener,
    tunnel: Handle,
    confinement: &Confinement,
) -> io::Result<Box<dyn Send>> {
    listener.set_nonblocking(true)?;
    let (stopped, stop) = io::pipe()?;
    let thread = confinement.spawn("pqwg-metrics", move || {
        let mut pages = Pages { tunnel, latest: None, previous: Weak::new() };
        let serve = AssertUnwindSafe(|| http::serve(&listener, &stopped, &mut pages));
        let outcome = catch_unwind(serve).unwrap_or(Err(io::Error::other("it panicked")));
        if let Err(error) = outcome {
            pages.tunnel.end(Ending::Died(format!("the metrics server: {error}")));
        }
    })?;
    // Dropped in this order: closing the pipe ends the thread.
    Ok(Box::new((stop, join_on_drop(thread))))
}

impl Pages {
    fn render(&self) -> Option<String> {
        let mut overview = self.tunnel.query_within(STALLED, Runtime::overview)?;
        loop {
            overview.status.peers.extend(overview.page.peers.drain(..).map(|(peer, _)| peer));
            let Some(rest) = overview.page.rest.take() else {
                return Some(text::render(&overview));
            };
            overview.page = self.tunnel.query_within(STALLED, |tunnel| tunnel.page(rest))?;
        }
    }

    /// `None` if the tunnel does not answer.
    fn metrics(&mut self) -> Option<Arc<String>> {
        let start = Instant::now();
        if let Some((page, expiry)) = &self.latest {
            // Slow readers hold on to their page, and two at a time are enough.
            if start < *expiry || self.previous.strong_count() > 0 {
                return Some(page.clone());
            }
            self.previous = Arc::downgrade(page);
        }
        self.latest = None;
        let page = Arc::new(self.render()?);
        self.latest = Some((page.clone(), Instant::now() + start.elapsed() * REUSE));
        Some(page)
    }

    fn is_healthy(&self) -> bool {
        self.tunnel.is_running() && self.tunnel.query_within(STALLED, |_| ()).is_some()
    }
}
