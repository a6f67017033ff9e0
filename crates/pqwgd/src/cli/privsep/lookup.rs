//! A name lookup, in a short-lived process without privilege.
//!
//! The system's resolver reads the network, so the parent must not call it. It also opens files and
//! sockets, so the network process can't. A new copy of the program holds no key.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use super::messages::{Text, from_texts, to_texts};
use super::{User, frame, sandbox};
use crate::host::Lookup;
use crate::sys::process::{open_null, own_program};

/// The program's name in that process.
const NAME: &str = "pqwgd-dns";
const LARGEST_ANSWER: usize = 16 << 10;
const MAX_ADDRESSES: usize = 64;
const PATIENCE: Duration = Duration::from_secs(120);

/// A host, a port, the search domains, and who to be.
type Question = (String, u16, Vec<String>, User);
type Answer = Result<Vec<Text<SocketAddr>>, String>;

pub(super) fn run(
    lookup: Lookup,
    host: &str,
    port: u16,
    user: &User,
) -> io::Result<Vec<SocketAddr>> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(PATIENCE))?;
    let mut process = Command::new(own_program()?)
        .arg0(NAME)
        .stdin(OwnedFd::from(theirs))
        .stdout(open_null()?)
        .stderr(open_null()?)
        .spawn()
        .map_err(|error| io::Error::other(format!("cannot start {NAME}: {error}")))?;

    let (sockets, search) = lookup.into_parts();
    let question: Question = (host.to_owned(), port, search, user.clone());
    let asked = frame::send(&ours, &question, &Vec::from_iter(sockets.iter().map(AsFd::as_fd)));
    drop(sockets);
    let answer = asked.and_then(|()| {
        let length = frame::read_length(&mut ours, LARGEST_ANSWER)?;
        frame::read_body::<Answer>(&mut ours, length)
    });
    let _ = process.kill();
    process.wait()?;
    let answer = answer.map_err(|error| io::Error::other(format!("{NAME} failed: {error}")))?;
    answer.map(from_texts).map_err(io::Error::other)
}

/// `None` unless this process was started by [`run`].
pub fn run_if_asked() -> Option<ExitCode> {
    let is_asked = std::env::args_os().next()? == NAME;
    is_asked.then(|| if answer().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn answer() -> io::Result<()> {
    let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ((host, port, search, user), sockets): (Question, _) = frame::receive(&parent)?;
    sandbox::drop_privileges(&user, Some(c"pqwgd-dns"))?;
    let lookup = Lookup::from_parts(sockets, search);
    let answer: Answer = match lookup.run(&host, port, &Default::default()) {
        Ok(found) => Ok(to_texts(found.into_iter().take(MAX_ADDRESSES))),
        Err(error) => Err(error.to_string()),
    };
    frame::send(&parent, &answer, &[])
}
