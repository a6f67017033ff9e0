//! TCP streams and listeners.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use smoltcp::socket::tcp::{RecvError, Socket, State};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::driver::{Shared, stopped};
use super::stack::{Connection, Flow};

/// A TCP connection through the tunnel. Use it through tokio's [`AsyncRead`] and [`AsyncWrite`].
///
/// Short writes leave at once, as with `TCP_NODELAY`. No kernel delivers what is left when the
/// tunnel stops, so `shutdown` waits until the other side has acknowledged everything.
///
/// Dropping it closes the connection in the background, or resets it if there is unread data.
pub struct TcpStream {
    shared: Arc<Shared>,
    flow: Flow,
}

/// Takes TCP connections from the tunnel, on one port of all our addresses.
pub struct TcpListener {
    shared: Arc<Shared>,
    port: u16,
    changed: Arc<Notify>,
}

impl TcpStream {
    pub(super) async fn connect(
        shared: Arc<Shared>,
        local: IpAddr,
        remote: SocketAddr,
    ) -> io::Result<TcpStream> {
        let flow = {
            let mut stack = shared.stack.lock();
            shared.check_running()?;
            stack.tcp.connect(local, remote)?
        };
        shared.work.notify_one();
        let stream = TcpStream { shared, flow };
        poll_fn(|cx| stream.poll_connect(cx)).await?;
        Ok(stream)
    }

    /// Our address in the tunnel, and the port.
    pub fn local_addr(&self) -> SocketAddr {
        self.flow.local
    }

    /// The other side's address and port.
    pub fn peer_addr(&self) -> SocketAddr {
        self.flow.remote
    }

    fn poll_connect(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut stack = self.shared.stack.lock();
        let connection = stack.tcp.get(self.flow);
        if connection.is_opening() {
            connection.socket.with(|socket| socket.register_send_waker(cx.waker()));
            return Poll::Pending;
        }
        // A server may have said something before it reset the connection.
        if connection.failure().is_some() && !connection.socket.has_unread() {
            return Poll::Ready(Err(error_of(connection)));
        }
        Poll::Ready(Ok(()))
    }

    /// Lends received bytes to `take`, which says how many it took. At the end of the stream it is
    /// not called, and the count is 0.
    pub(crate) fn poll_read_with(
        &self,
        cx: &mut Context,
        take: impl FnOnce(&[u8]) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        self.poll_move(|socket| {
            if socket.may_recv() && !socket.can_recv() {
                socket.register_recv_waker(cx.waker());
                return Poll::Pending;
            }
            Poll::Ready(match socket.recv(|bytes| with_count(take(bytes))) {
                Ok(taken) => Some(taken),
                Err(RecvError::Finished) => Some(Ok(0)),
                Err(RecvError::InvalidState) => None,
            })
        })
    }

    /// Lends room to `fill`, which says how much of it is to be sent.
    pub(crate) fn poll_write_with(
        &self,
        cx: &mut Context,
        fill: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        self.poll_move(|socket| {
            if socket.may_send() && !socket.can_send() {
                socket.register_send_waker(cx.waker());
                return Poll::Pending;
            }
            Poll::Ready(socket.send(|room| with_count(fill(room))).ok())
        })
    }

    /// Ends our direction, and is ready when the other side has all of it.
    pub(crate) fn poll_close(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut stack = self.shared.stack.lock();
        let socket = &mut stack.tcp.get(self.flow).socket;
        if matches!(socket.state(), State::Established | State::CloseWait) {
            socket.with(|socket| socket.close());
            stack.tcp.make_due(self.flow);
            self.shared.work.notify_one();
        }
        let connection = stack.tcp.get(self.flow);
        match connection.socket.state() {
            State::FinWait2 | State::TimeWait => Poll::Ready(Ok(())),
            State::Closed if connection.socket.queued() == 0 => Poll::Ready(Ok(())),
            State::Closed => Poll::Ready(Err(error_of(connection))),
            _ => {
                connection.socket.with(|socket| socket.register_send_waker(cx.waker()));
                Poll::Pending
            }
        }
    }

    /// Resets the connection, so that the other side takes no broken stream for a whole one.
    #[cfg(feature = "cli")]
    pub(crate) fn abort(&self) {
        let mut stack = self.shared.stack.lock();
        stack.tcp.get(self.flow).abort(ErrorKind::ConnectionAborted);
        stack.tcp.make_due(self.flow);
        self.shared.work.notify_one();
    }

    /// Waits for a reset or a timeout, which no read reports after the other side's FIN. It shares
    /// a waker with reads, so both must be in one task.
    #[cfg(feature = "cli")]
    pub(crate) async fn failure(&self) -> io::Error {
        poll_fn(|cx| {
            let mut stack = self.shared.stack.lock();
            let connection = stack.tcp.get(self.flow);
            if connection.failure().is_some() {
                return Poll::Ready(error_of(connection));
            }
            connection.socket.with(|socket| socket.register_recv_waker(cx.waker()));
            Poll::Pending
        })
        .await
    }

    /// `move_bytes` gives `None` if its direction is closed. Otherwise the connection may then have
    /// data or a new window to send.
    fn poll_move(
        &self,
        move_bytes: impl FnOnce(&mut Socket) -> Poll<Option<io::Result<usize>>>,
    ) -> Poll<io::Result<usize>> {
        let mut stack = self.shared.stack.lock();
        let connection = stack.tcp.get(self.flow);
        let moved = ready!(connection.socket.with(move_bytes));
        let count = moved.ok_or_else(|| error_of(connection))??;
        stack.tcp.make_due(self.flow);
        drop(stack);
        self.shared.work.notify_one();
        Poll::Ready(Ok(count))
    }
}

/// As smoltcp's closures return it.
fn with_count(result: io::Result<usize>) -> (usize, io::Result<usize>) {
    (*result.as_ref().unwrap_or(&0), result)
}

fn error_of(connection: &Connection) -> io::Error {
    match connection.failure() {
        Some(ErrorKind::NetworkDown) => stopped(),
        failure => failure.unwrap_or(ErrorKind::BrokenPipe).into(),
    }
}

impl AsyncRead for TcpStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let copy = |bytes: &[u8]| {
            let count = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..count]);
            Ok(count)
        };
        self.poll_read_with(cx, copy).map_ok(drop)
    }
}

impl AsyncWrite for TcpStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |room| io::Read::read(&mut bytes, room))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_close(cx)
    }
}

impl Drop for TcpStream {
    fn drop(&mut self) {
        self.shared.stack.lock().tcp.release(self.flow, self.shared.now());
        self.shared.work.notify_one();
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Flow { local, remote } = &self.flow;
        f.debug_struct("TcpStream").field("local", local).field("peer", remote).finish()
    }
}

impl TcpListener {
    pub(super) fn bind(shared: Arc<Shared>, port: u16) -> io::Result<TcpListener> {
        shared.check_running()?;
        let (port, changed) = shared.stack.lock().tcp.listen(port)?;
        Ok(TcpListener { shared, port, changed })
    }

    /// Waits for a connection, and returns it with the caller's address. Dropping the future loses
    /// none.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let flow = self.shared.wait_for(&self.changed, |stack| stack.tcp.accept(self.port)).await?;
        Ok((TcpStream { shared: self.shared.clone(), flow }, flow.remote))
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        self.shared.stack.lock().tcp.unlisten(self.port);
        self.shared.work.notify_one();
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpListener").field("port", &self.port).finish()
    }
}
