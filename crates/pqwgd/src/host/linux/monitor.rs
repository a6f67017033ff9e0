//! Notice of changes to the host's network.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{Protocol, RecvFlags};

use super::netlink;
use crate::host::Changes;
use crate::host::error::{Context, Error};

const PATH_GROUPS: &[u32] = &[
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
];

/// A descriptor that is readable once links, addresses, routes, rules or nftables have changed.
pub(crate) struct Monitor {
    epoll: OwnedFd,
    paths: OwnedFd,
    /// Needs nftables, and the permission to see it.
    firewall: Option<OwnedFd>,
}

impl Monitor {
    pub fn new() -> Result<Self, Error> {
        let open = || {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            let paths = subscribe(&epoll, None, PATH_GROUPS)?;
            let firewall =
                subscribe(&epoll, Some(NETFILTER), &[libc::NFNLGRP_NFTABLES as u32]).ok();
            Ok(Self { epoll, paths, firewall })
        };
        open().cannot("watch the host's network")
    }

    /// Reads all pending notices, without blocking. `None` if there were none.
    pub fn drain(&mut self) -> Option<Changes> {
        let paths = discard(&self.paths);
        let firewall = self.firewall.as_ref().is_some_and(discard);
        (paths || firewall).then_some(Changes { paths })
    }
}

impl AsRawFd for Monitor {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

fn subscribe(epoll: &OwnedFd, protocol: Option<Protocol>, groups: &[u32]) -> io::Result<OwnedFd> {
    let socket = netlink::open(protocol)?;
    let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
    epoll::add(epoll, &socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    Ok(socket)
}

/// Whether anything was pending. What it says doesn't matter, since a repair looks for itself, and
/// so neither does an overflow.
fn discard(socket: &OwnedFd) -> bool {
    let mut any = false;
    while let Ok(_) | Err(Errno::NOBUFS | Errno::INTR) =
        rustix::net::recv(socket, &mut [0; 16], RecvFlags::DONTWAIT)
    {
        any = true;
    }
    any
}
