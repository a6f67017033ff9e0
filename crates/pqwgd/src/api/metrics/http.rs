//! Just enough HTTP for a scraper and a health check, on one thread with fixed bounds.
//!
//! Requests come from the network, so they stay off the control plane: this thread can be
//! sandboxed, and no client can hold up the tunnel or make memory grow.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Pages;

/// A further connection replaces the oldest, so idle ones can't shut a health check out.
const MAX_CONNECTIONS: usize = 16;
/// The longest request that is waited for.
pub const MAX_REQUEST: usize = 8192;
const TIME_LIMIT: Duration = Duration::from_secs(10);

const PLAIN: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Debug, PartialEq, Eq)]
pub enum Target {
    Metrics,
    Health,
    Refusal(&'static str),
}

struct Connection {
    stream: TcpStream,
    deadline: Instant,
    request: Vec<u8>,
    response: Option<Response>,
}

struct Response {
    head: String,
    body: Arc<String>,
    sent: usize,
}

/// Serves until the other end of `stop` is closed. The listener must be non-blocking.
pub(super) fn serve(
    listener: &TcpListener,
    stop: &PipeReader,
    pages: &mut Pages,
) -> io::Result<()> {
    let mut connections = VecDeque::<Connection>::new();
    loop {
        let mut watched =
            vec![PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        watched.extend(connections.iter().map(Connection::interest));
        let wait = connections.front().and_then(|oldest| {
            Timespec::try_from(oldest.deadline.saturating_duration_since(Instant::now())).ok()
        });
        match poll(&mut watched, wait.as_ref()) {
            Err(rustix::io::Errno::INTR) => continue,
            result => result?,
        };
        if !watched[0].revents().is_empty() {
            return Ok(());
        }

        match listener.accept() {
            Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                if connections.len() == MAX_CONNECTIONS {
                    connections.pop_front();
                }
                let deadline = Instant::now() + TIME_LIMIT;
                let request = Vec::new();
                connections.push_back(Connection { stream, deadline, request, response: None });
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // Out of descriptors, the listener stays readable: don't spin on it.
            _ => std::thread::sleep(Duration::from_millis(50)),
        }
        connections.retain_mut(|connection| {
            let blocked = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
            connection.advance(pages).is_err_and(blocked) && Instant::now() < connection.deadline
        });
    }
}

impl Connection {
    fn interest(&self) -> PollFd<'_> {
        let flags = if self.response.is_some() { PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(&self.stream, flags)
    }

    /// Goes as far as the socket allows. `Ok` means that the connection is finished.
    fn advance(&mut self, pages: &mut Pages) -> io::Result<()> {
        loop {
            if let Some(response) = &mut self.response {
                return response.send(&mut self.stream);
            }
            let mut buffer = [0; 1024];
            match self.stream.read(&mut buffer)? {
                0 => return Ok(()),
                length => self.request.extend_from_slice(&buffer[..length]),
            }
            let wants_body = !self.request.starts_with(b"HEAD ");
            self.response = route(&self.request).map(|it| Response::to(it, wants_body, pages));
        }
    }
}

/// The page that `request` asks for, or `None` while it is incomplete.
pub fn route(request: &[u8]) -> Option<Target> {
    let has = |end: &[u8]| request.windows(end.len()).any(|window| window == end);
    if !has(b"\r\n\r\n") && !has(b"\n\n") {
        let too_long = request.len() >= MAX_REQUEST;
        return too_long.then_some(Target::Refusal("431 Request Header Fields Too Large"));
    }
    let mut words = request.split(|byte| b" ?\r\n".contains(byte));
    Some(match (words.next(), words.next()) {
        (Some(b"GET" | b"HEAD"), Some(b"/metrics")) => Target::Metrics,
        (Some(b"GET" | b"HEAD"), Some(b"/health" | b"/healthz")) => Target::Health,
        (Some(b"GET" | b"HEAD"), _) => Target::Refusal("404 Not Found"),
        _ => Target::Refusal("405 Method Not Allowed"),
    })
}

impl Response {
    fn to(target: Target, wants_body: bool, pages: &mut Pages) -> Response {
        let plain = |status, text: &str| (status, PLAIN, Arc::new(text.to_owned()));
        let unavailable = || plain("503 Service Unavailable", "not running\n");
        let (status, kind, body) = match target {
            Target::Metrics => {
                pages.metrics().map_or_else(unavailable, |page| ("200 OK", PROMETHEUS, page))
            }
            Target::Health if pages.is_healthy() => plain("200 OK", "ok\n"),
            Target::Health => unavailable(),
            Target::Refusal(status) => plain(status, "try GET /metrics or /health\n"),
        };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        Response { head, body: if wants_body { body } else { Arc::default() }, sent: 0 }
    }

    fn send(&mut self, stream: &mut TcpStream) -> io::Result<()> {
        while self.sent < self.head.len() + self.body.len() {
            let rest = match self.sent.checked_sub(self.head.len()) {
                None => &self.head.as_bytes()[self.sent..],
                Some(sent) => &self.body.as_bytes()[sent..],
            };
            self.sent += stream.write(rest)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn requests_find_their_pages() {
        assert_eq!(route(b"GET /metrics?x=1 HTTP/1.1\r\nHost: a\r\n\r\n"), Some(Target::Metrics));
        assert_eq!(route(b"HEAD /health HTTP/1.0\n\n"), Some(Target::Health));
        assert_eq!(route(b"GET /metrics HTTP/1.1\r\nHost: a\r\n"), None);
        assert_eq!(
            route(b"GET /metricsx HTTP/1.1\r\n\r\n"),
            Some(Target::Refusal("404 Not Found"))
        );
        assert!(matches!(route(b"PUT /metrics HTTP/1.1\r\n\r\n"), Some(Target::Refusal(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 16, ..Default::default()
        })]

        #[test]
        fn no_request_is_awaited_past_the_limit(
            request in prop::collection::vec(any::<u8>(), MAX_REQUEST),
        ) {
            prop_assert!(route(&request).is_some());
        }
    }
}
