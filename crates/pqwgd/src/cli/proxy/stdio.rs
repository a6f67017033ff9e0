//! Standard input and output, joined to one connection.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, BufReader, copy_buf, split, stdin, stdout};
use tokio::time::timeout;

use super::address::HostPort;
use super::dialer::Dialer;

const BUFFER: usize = 128 << 10;
/// How long the last input may take to arrive, once the other side has said all it will.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Ends when the other side does, since only our exit tells a reader that the output is over.
pub async fn join(dialer: Dialer, remote: HostPort) -> io::Result<()> {
    let (reader, mut writer) = split(dialer.connect(&remote).await?);
    let (mut reader, mut output) = (BufReader::with_capacity(BUFFER, reader), stdout());
    let outcome = {
        let mut input = BufReader::with_capacity(BUFFER, stdin());
        let mut receive = pin!(copy_buf(&mut reader, &mut output));
        let send = async {
            copy_buf(&mut input, &mut writer).await?;
            writer.shutdown().await
        };
        tokio::select! {
            received = &mut receive => received,
            sent = send => match sent {
                // What the other side said before it left must still come out.
                Err(error) => timeout(DRAIN_TIMEOUT, receive).await.unwrap_or(Err(error)),
                Ok(()) => receive.await,
            },
        }
    };
    match outcome {
        // Our reader has had enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => Err(io::Error::new(error.kind(), format!("{remote}: {error}"))),
        Ok(_) => {
            let _ = timeout(DRAIN_TIMEOUT, writer.shutdown()).await;
            Ok(())
        }
    }
}
