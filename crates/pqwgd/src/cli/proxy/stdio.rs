//! Standard input and output, joined to one connection.

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::os::fd::BorrowedFd;
use std::pin::pin;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::ioctl_fionbio;
use rustix::net::{Shutdown, shutdown};
use scopeguard::ScopeGuard;
use tokio::io::{AsyncReadExt, AsyncWriteExt, stdin, stdout};

use super::address::HostPort;
use super::dialer::Dialer;
use crate::sockets::TcpStream;
use crate::sys::explain;

const BUFFER: usize = 128 << 10;

/// Runs until both directions have ended. Any other end, a signal's too, resets the connection.
pub async fn join(dialer: Dialer, remote: HostPort) -> io::Result<()> {
    let server = dialer.connect(&remote).await?;
    // Before that of the output, which may be the same socket and is given back earlier.
    let _mode = make_blocking(rustix::stdio::stdin())?;
    let unfinished = scopeguard::guard((), |()| server.abort());
    let (mut receive, mut send) = (pin!(receive(&server)), pin!(send(&server)));
    let outcome = tokio::select! {
        received = &mut receive => match received {
            Ok(()) => send.await,
            // Our reader has had enough.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            Err(error) => Err(error),
        },
        sent = &mut send => {
            if sent.is_err() {
                server.abort();
            }
            // What has arrived must still come out.
            match receive.await {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
                received => sent.and(received),
            }
        }
    };
    outcome.map_err(|error| explain(error, remote))?;
    ScopeGuard::into_inner(unfinished);
    Ok(())
}

/// tokio reads and writes these on threads that expect to block. Our parent may share their mode, so
/// dropping the result puts that back. Until then, it keeps the file open.
fn make_blocking(descriptor: BorrowedFd<'_>) -> io::Result<Option<impl Drop + use<>>> {
    if !fcntl_getfl(descriptor)?.contains(OFlags::NONBLOCK) {
        return Ok(None);
    }
    let copy = descriptor.try_clone_to_owned()?;
    ioctl_fionbio(&copy, false)?;
    Ok(Some(scopeguard::guard(copy, |copy| _ = ioctl_fionbio(copy, true))))
}

async fn receive(server: &TcpStream) -> io::Result<()> {
    let _mode = make_blocking(rustix::stdio::stdout())?;
    let (mut output, mut buffer) = (stdout(), vec![0; BUFFER]);
    loop {
        let read =
            poll_fn(|cx| server.poll_read_with(cx, |mut it| Read::read(&mut it, &mut buffer)));
        match read.await? {
            0 => return close_output(),
            count => output.write_all(&buffer[..count]).await?,
        }
        output.flush().await?;
    }
}

async fn send(server: &TcpStream) -> io::Result<()> {
    let (mut input, mut buffer) = (stdin(), vec![0; BUFFER]);
    loop {
        let count = tokio::select! {
            biased;
            count = input.read(&mut buffer) => count?,
            error = server.failure() => return Err(error),
        };
        if count == 0 {
            return poll_fn(|cx| server.poll_close(cx)).await;
        }
        let mut rest = &buffer[..count];
        while !rest.is_empty() {
            poll_fn(|cx| server.poll_write_with(cx, |room| Read::read(&mut rest, room))).await?;
        }
    }
}

/// Tells our reader that the output is over. The descriptor stays taken, so that no file gets it.
fn close_output() -> io::Result<()> {
    let (input, output) = (rustix::fs::fstat(io::stdin())?, rustix::fs::fstat(io::stdout())?);
    // One socket may be both, and then the input keeps it open.
    if (input.st_dev, input.st_ino) == (output.st_dev, output.st_ino) {
        let _ = shutdown(io::stdout(), Shutdown::Write);
    }
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
