//! Accepts connections and answers their requests in turn.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use zeroize::Zeroizing;

use super::request::{Invalid, Parser, Request};
use super::set::Refusal;
use super::socket::Channel;
use crate::Error;
use crate::tunnel::{Ending, Engine};

/// Further clients wait their turn. Only the socket's owner can be one.
const MAX_CLIENTS: usize = 64;

/// How long a reload waits for the start to finish. Not for ever: a PostUp hook may be asking.
const START_GRACE: Duration = Duration::from_secs(2);

/// A reply may hold keys.
type Reply = Zeroizing<String>;

pub(crate) async fn serve(engine: Arc<Engine>, channel: Channel) -> io::Result<Ending> {
    let listener = match channel {
        Channel::Listener(listener) => UnixListener::from_std(listener)?,
        Channel::Stream(stream) => {
            let _ = converse(engine, UnixStream::from_std(stream)?).await;
            return Ok(Ending::SocketRemoved);
        }
    };
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => _ = clients.spawn(converse(engine.clone(), stream)),
                Err(error) => {
                    tracing::warn!("the control socket cannot accept: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            },
            // A client that hangs up is its own affair, but a panic is ours.
            Some(finished) = clients.join_next() => drop(finished?),
        }
    }
}

async fn converse(engine: Arc<Engine>, mut stream: UnixStream) -> io::Result<()> {
    let mut parser = Parser::default();
    let mut buffer = Zeroizing::new(vec![0; 8192]);
    loop {
        let length = stream.read(&mut buffer).await?;
        if length == 0 {
            break;
        }
        let mut input = &buffer[..length];
        while let Some(request) = parser.feed(&mut input) {
            stream.write_all(answer(&engine, request).await.as_bytes()).await?;
        }
        // A large request is always ready to be read, and other tasks share this thread.
        tokio::task::yield_now().await;
    }
    match parser.finish() {
        Some(request) => stream.write_all(answer(&engine, request).await.as_bytes()).await,
        // `wg` first opens an empty connection, to see whether anybody is there.
        None => Ok(()),
    }
}

async fn answer(engine: &Arc<Engine>, request: Result<Request, Invalid>) -> Reply {
    let request = match request {
        Ok(request) => request,
        Err(Invalid { line, cause, is_set }) => {
            tracing::warn!("refused a control request: line {line}: {cause}");
            return errno(if is_set { -libc::EINVAL } else { libc::EINVAL });
        }
    };
    if matches!(request, Request::Reload) {
        let _ = tokio::time::timeout(START_GRACE, engine.roster.started()).await;
    }
    let reply = engine.run(|engine| {
        Ok(match request {
            Request::Get => super::get::dump(engine)?,
            Request::Set(set) => errno(super::set::apply(engine, set).map_or_else(refuse, |()| 0)),
            Request::Status => format!("status={}\nerrno=0\n\n", engine.status()?.to_json()).into(),
            Request::Reload => engine.reload().map_or_else(explain, |()| errno(0)),
        })
    });
    reply.await.unwrap_or_else(|_| errno(libc::EINVAL))
}

fn errno(number: i32) -> Reply {
    format!("errno={number}\n\n").into()
}

/// `wg` can only print an error number, so the words go to the log.
fn refuse(refusal: Refusal) -> i32 {
    tracing::warn!("refused a change on the control socket: {refusal}");
    match refusal {
        Refusal::Failed(Error::Network(error)) if error.kind() == io::ErrorKind::AddrInUse => {
            -libc::EADDRINUSE
        }
        _ => -libc::EINVAL,
    }
}

fn explain(error: Error) -> Reply {
    let lines: String = error.to_string().lines().map(|line| format!("error={line}\n")).collect();
    format!("{lines}errno={}\n\n", libc::EINVAL).into()
}
