//! Tells a service manager how we stand, if one listens on `NOTIFY_SOCKET`.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;

use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, SockAddr, Socket, Type};

pub fn ready(status: &str) {
    notify(&format!("READY=1\nSTATUS={}", status.lines().next().unwrap_or_default()));
}

pub fn reloading() {
    let now = clock_gettime(ClockId::Monotonic);
    let microseconds = now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000;
    notify(&format!("RELOADING=1\nMONOTONIC_USEC={microseconds}"));
}

pub fn stopping() {
    notify("STOPPING=1");
}

fn notify(message: &str) {
    let Some(address) = std::env::var_os("NOTIFY_SOCKET") else { return };
    if let Err(error) = send(address, message) {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}

fn send(address: OsString, message: &str) -> io::Result<usize> {
    let mut address = address.into_vec();
    // A leading `@` stands for the zero byte of an abstract address.
    if let Some(first @ b'@') = address.first_mut() {
        *first = 0;
    }
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    socket.set_write_timeout(Some(std::time::Duration::from_secs(1)))?;
    socket.send_to(message.as_bytes(), &SockAddr::unix(OsString::from_vec(address))?)
}
