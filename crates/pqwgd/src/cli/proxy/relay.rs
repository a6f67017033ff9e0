//! Joins a connection on the host to one in the tunnel.
//!
//! Bytes move straight between the kernel and the tunnel's TCP buffers, so a relay has none.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::pin;
use std::task::ready;
use std::time::Duration;

use scopeguard::ScopeGuard;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::net::TcpStream as HostStream;

use crate::sockets::TcpStream;

const KEEPALIVE: Duration = Duration::from_secs(60);

/// Runs until both directions have ended. A reset on either side is passed on as one.
pub async fn relay(host: &HostStream, tunnel: &TcpStream) {
    reset_on_close(host);
    let both = scopeguard::guard((), |()| reset(host, tunnel));
    let outcome = tokio::select! {
        biased;
        carried = carry(host, tunnel) => carried,
        error = failure(host) => Err(error),
    };
    match outcome {
        Ok(()) => ScopeGuard::into_inner(both),
        Err(error) => tracing::debug!("the connection with {} ended: {error}", tunnel.peer_addr()),
    }
}

/// Waits for a reset or a failed keepalive, which goes unseen while nothing reads or writes.
pub async fn failure(host: &HostStream) -> io::Error {
    let error = host.ready(Interest::ERROR).await.and_then(|_| host.take_error());
    error.unwrap_or_else(Some).unwrap_or(ErrorKind::ConnectionReset.into())
}

async fn carry(host: &HostStream, tunnel: &TcpStream) -> io::Result<()> {
    let mut inward = pin!(into_tunnel(host, tunnel));
    let mut outward = pin!(out_of_tunnel(tunnel, host));
    // In this order, so that what came from the tunnel before a reset is passed on first.
    tokio::select! {
        biased;
        received = &mut outward => received?,
        sent = &mut inward => {
            sent?;
            return outward.await;
        }
    }
    tokio::select! {
        biased;
        sent = inward => sent,
        error = tunnel.failure() => {
            tracing::debug!("{} left after its last byte: {error}", tunnel.peer_addr());
            // This fails only if bytes were lost. A needless reset would cut off a slow reader.
            poll_fn(|cx| tunnel.poll_close(cx)).await
        }
    }
}

/// Neither side may take a broken stream for a whole one.
pub fn reset(host: &HostStream, tunnel: &TcpStream) {
    tunnel.abort();
    reset_on_close(host);
}

/// It holds even if the process is killed.
pub fn reset_on_close(host: &HostStream) {
    let _ = SockRef::from(host).set_linger(Some(Duration::ZERO));
}

/// Ends a whole stream. In this order, since macOS takes no option once both directions have ended.
pub fn finish(host: &HostStream) -> io::Result<()> {
    SockRef::from(host).set_linger(None)?;
    SockRef::from(host).shutdown(Shutdown::Write)
}

/// Short writes leave at once, and a client that vanishes gives up its place in time.
pub fn prepare(host: &HostStream) {
    let _ = host.set_nodelay(true);
    let _ = SockRef::from(host).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
}

async fn into_tunnel(host: &HostStream, tunnel: &TcpStream) -> io::Result<()> {
    loop {
        let moved = poll_fn(|cx| {
            ready!(host.poll_read_ready(cx))?;
            tunnel.poll_write_with(cx, |room| host.try_read(room))
        });
        match moved.await {
            Ok(0) => return poll_fn(|cx| tunnel.poll_close(cx)).await,
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}

async fn out_of_tunnel(tunnel: &TcpStream, host: &HostStream) -> io::Result<()> {
    loop {
        let moved = poll_fn(|cx| {
            ready!(host.poll_write_ready(cx))?;
            tunnel.poll_read_with(cx, |bytes| host.try_write(bytes))
        });
        match moved.await {
            Ok(0) => return finish(host),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
}
