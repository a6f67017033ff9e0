//! An HTTP proxy: CONNECT, and plain requests for `http://` URLs.
//!
//! A connection carries one plain request. A second could be for another host, which must not get
//! the first one's server, nor that server our password.

mod head;
#[cfg(test)]
mod tests;

use std::future::pending;
use std::io::{self, ErrorKind};
use std::time::Duration;

use scopeguard::ScopeGuard;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
    copy, copy_buf, sink, split,
};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zeroize::Zeroizing;

use head::{Body, Refusal, Request, Response};

use super::credentials::Credentials;
use super::dialer::Dialer;
use super::listeners::GREETING_TIMEOUT;
use super::relay::{self, relay};
use crate::sockets;

const MAX_HEAD: usize = 64 << 10;
const MAX_LINE: u64 = 8 << 10;
const BUFFER: usize = 64 << 10;
/// How long a client has to read our answer, before a close that may reset the connection.
const LINGER: Duration = Duration::from_secs(2);

pub async fn serve(
    mut client: TcpStream,
    dialer: Dialer,
    credentials: Option<Credentials>,
) -> io::Result<()> {
    let (request, early) = match timeout(GREETING_TIMEOUT, read_head(&mut client)).await? {
        Ok((head, early)) => (Request::parse(&head, credentials.as_ref()), early),
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            (Err(Refusal::bad_request(error)), Default::default())
        }
        Err(error) => return Err(error),
    };
    let request = match request {
        Ok(request) => request,
        Err(refusal) => return refuse(client, refusal).await,
    };
    let mut server = match dialer.connect(&request.target).await {
        Ok(server) => server,
        Err(error) => return refuse(client, Refusal::bad_gateway(&error)).await,
    };
    let Some((head, body)) = request.plain else {
        client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await?;
        server.write_all(&early).await?;
        drop(early);
        relay(&client, &server).await;
        return Ok(());
    };
    server.write_all(&head).await?;
    // A body may end with its connection, so a stop of the proxy must reset both sides.
    relay::reset_on_close(&client);
    let mut both = scopeguard::guard((client, server), |both| relay::reset(&both.0, &both.1));
    let (client, server) = &mut *both;
    let outcome = exchange(client, server, &early, body).await;
    let (client, server) = ScopeGuard::into_inner(both);
    match outcome {
        Ok(()) => linger(client).await,
        Err(Failure::BeforeAnswer(error)) => refuse(client, Refusal::bad_gateway(&error)).await?,
        Err(Failure::Later(error)) => {
            tracing::debug!("the request to {} ended: {error}", request.target);
            relay::reset(&client, &server);
        }
    }
    Ok(())
}

enum Failure {
    BeforeAnswer(io::Error),
    Later(io::Error),
}

/// Sends the request's body while it passes on the response, which may come early.
async fn exchange(
    client: &mut TcpStream,
    server: &mut sockets::TcpStream,
    early: &[u8],
    body: Body,
) -> Result<(), Failure> {
    let (from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = split(server);
    let mut from_client = BufReader::new(early.chain(from_client));
    let request = async {
        // Any other failure may be a server's that wants no more, and has answered.
        if let Err(error) = copy_body(&mut from_client, &mut to_server, body).await
            && matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
        {
            return Err(error);
        }
        copy_buf(&mut from_client, &mut sink()).await?;
        // The client has left, or has closed only its direction. The server may judge which.
        let _ = to_server.shutdown().await;
        pending().await
    };
    let response = async {
        let mut rest = Zeroizing::new(Vec::new());
        let body = loop {
            let mut source = AsyncReadExt::chain(&rest[..], &mut from_server);
            let head = while_client_lives(to_client.as_ref(), read_head(&mut source)).await?;
            let (head, mut after) = head.map_err(Failure::BeforeAnswer)?;
            after.extend(source.into_inner().0);
            rest = after;
            let response = Response::parse(&head).map_err(Failure::BeforeAnswer)?;
            to_client.write_all(&response.head).await.map_err(Failure::Later)?;
            if response.is_final {
                break AsyncReadExt::chain(&rest[..], &mut from_server);
            }
        };
        let mut body = BufReader::with_capacity(BUFFER, body);
        loop {
            let bytes = while_client_lives(to_client.as_ref(), body.fill_buf()).await?;
            let bytes = bytes.map_err(Failure::Later)?;
            if bytes.is_empty() {
                return Ok(());
            }
            let count = to_client.write(bytes).await.map_err(Failure::Later)?;
            body.consume(count);
        }
    };
    tokio::select! {
        sent = request => sent.map_err(Failure::Later),
        answered = response => answered,
    }
}

/// Waits for the server. Nothing else may be reading from the client, and so notice that it left.
async fn while_client_lives<T>(
    client: &TcpStream,
    wait: impl Future<Output = T>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        outcome = wait => Ok(outcome),
        error = relay::failure(client) => Err(Failure::Later(error)),
    }
}

/// Returns a message's head, and the bytes that came after it. They may hold a password.
async fn read_head(
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<(Zeroizing<Vec<u8>>, Zeroizing<Vec<u8>>)> {
    let mut bytes = Zeroizing::new(vec![0; 2 << 10]);
    let mut length: usize = 0;
    loop {
        if length == MAX_HEAD {
            return Err(invalid("the head is longer than 64 KiB"));
        } else if length == bytes.len() {
            // By hand, so that the old bytes are wiped.
            let mut longer = Zeroizing::new(vec![0; 2 * length]);
            longer[..length].copy_from_slice(&bytes);
            bytes = longer;
        }
        let unseen = length;
        length += match from.read(&mut bytes[length..]).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => count,
        };
        // SOCKS and TLS would wait for an answer.
        if !bytes[0].is_ascii_alphabetic() && !bytes[0].is_ascii_whitespace() {
            return Err(invalid("this is not HTTP"));
        }
        let ends_head =
            |&end: &usize| matches!(bytes[..end], [.., b'\n', b'\r', b'\n'] | [.., b'\n', b'\n']);
        if let Some(end) = (unseen + 1..=length).find(ends_head) {
            let after = Zeroizing::new(bytes[end..length].to_vec());
            bytes.truncate(end);
            return Ok((bytes, after));
        }
    }
}

/// Copies one body as it is, and no byte more.
async fn copy_body(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    body: Body,
) -> io::Result<()> {
    if let Body::Length(length) = body {
        return copy_exactly(from, to, length).await;
    }
    loop {
        let line = read_line(from).await?;
        let Ok(httparse::Status::Complete((_, size))) = httparse::parse_chunk_size(&line) else {
            return Err(invalid("a chunk has no size"));
        };
        to.write_all(&line).await?;
        if size == 0 {
            break;
        }
        copy_exactly(from, to, size).await?;
        if read_line(from).await? != b"\r\n" {
            return Err(invalid("a chunk is longer than it says"));
        }
        to.write_all(b"\r\n").await?;
    }
    // The trailer.
    loop {
        let line = read_line(from).await?;
        to.write_all(&line).await?;
        if line == b"\r\n" {
            return Ok(());
        }
    }
}

async fn copy_exactly(
    from: &mut (impl AsyncBufRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
    length: u64,
) -> io::Result<()> {
    if copy_buf(&mut from.take(length), to).await? < length {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

async fn read_line(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(MAX_LINE).read_until(b'\n', &mut line).await?;
    if line.ends_with(b"\r\n") { Ok(line) } else { Err(invalid("a line of the body has no end")) }
}

async fn refuse(mut client: TcpStream, refusal: Refusal) -> io::Result<()> {
    client.write_all(refusal.to_response().as_bytes()).await?;
    linger(client).await;
    // Clients ask without a password first, and that is no fault.
    if refusal.is_challenge() { Ok(()) } else { Err(io::Error::other(refusal.why)) }
}

async fn linger(mut client: TcpStream) {
    let _ = relay::finish(&client);
    let _ = timeout(LINGER, copy(&mut client, &mut sink())).await;
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}
