//! What an application may choose about the sockets that reach its peers.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use super::explain;

pub type SocketHook = Arc<dyn Fn(BorrowedFd<'_>) -> io::Result<()> + Send + Sync>;

/// By default, sockets take every address of the host, and nobody sees them.
#[derive(Clone, Default)]
pub struct SocketFactory {
    /// For IPv4, and then IPv6. Once one is chosen, a family without one is not used.
    chosen: [Option<IpAddr>; 2],
    pub hook: Option<SocketHook>,
}

impl SocketFactory {
    pub fn choose(&mut self, address: IpAddr) {
        let address = address.to_canonical();
        self.chosen[usize::from(address.is_ipv6())] = Some(address);
    }

    pub fn has_chosen(&self) -> bool {
        self.chosen != [None; 2]
    }

    /// Refuses what the system would bind to, though nothing can be sent from it.
    pub fn check(&self) -> io::Result<()> {
        let is_group = |it: &&IpAddr| it.is_multicast() || **it == Ipv4Addr::BROADCAST;
        let Some(group) = self.chosen.iter().flatten().find(is_group) else { return Ok(()) };
        let text = format!("cannot bind to {group}; use one of this host's own addresses");
        Err(io::Error::new(ErrorKind::InvalidInput, text))
    }

    /// What a socket of this family binds to, if the family is used.
    pub fn address(&self, is_ipv6: bool) -> Option<IpAddr> {
        if self.has_chosen() {
            return self.chosen[usize::from(is_ipv6)];
        }
        Some(if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() })
    }

    pub fn may_send_from(&self, local: IpAddr) -> bool {
        self.address(local.is_ipv6()).is_some_and(|it| it.is_unspecified() || it == local)
    }

    /// A socket that the hook has seen, and that is neither bound nor connected.
    pub fn open(&self, is_ipv6: bool, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(if is_ipv6 { Domain::IPV6 } else { Domain::IPV4 }, kind, None)?;
        self.show(&socket)?;
        Ok(socket)
    }

    pub fn show(&self, socket: &Socket) -> io::Result<()> {
        let Some(hook) = &self.hook else { return Ok(()) };
        // Without its number, lest a refusal pass for a host that lacks IPv6.
        hook(socket.as_fd()).map_err(|error| explain(error, "the socket hook failed"))
    }
}
