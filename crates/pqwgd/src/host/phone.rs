//! Android and iOS, where the system sets up the host, and gives the app a descriptor.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::path::Path;

use socket2::Socket;

use super::name_servers::NameServers;
use super::{Changes, Error, Host, Settings};

impl Host {
    pub fn prepare(_: &str, _: &Settings, _: &Path) -> Result<Self, Error> {
        Err(Error::NotOurs)
    }
}

/// There is never one. Android forbids apps to bind a routing socket, and iOS publishes none.
pub(crate) enum NetworkMonitor {}

impl NetworkMonitor {
    pub fn new(_: Option<&Host>) -> Result<Self, Error> {
        Err(Error::NotOurs)
    }

    pub fn read(&mut self) -> io::Result<Option<Changes>> {
        match *self {}
    }

    pub fn sockets(&self) -> Vec<BorrowedFd<'_>> {
        match *self {}
    }
}

/// Only the system's resolver knows them.
pub(super) fn name_servers() -> NameServers {
    NameServers::default()
}

/// The app does this, in its socket hook.
pub(super) fn bypass_tunnel(_: &Socket, _: SocketAddr, _: u32) -> io::Result<()> {
    Err(Error::NotOurs.into())
}
