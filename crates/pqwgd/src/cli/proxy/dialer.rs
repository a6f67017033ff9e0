//! The proxy's one way to a host that a client names: through the tunnel.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use super::address::HostPort;
use crate::sockets::{Sockets, TcpStream};
use crate::sys::explain;

#[derive(Clone)]
pub struct Dialer {
    pub sockets: Sockets,
    pub preference: Preference,
}

/// Which of a name's addresses are tried first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Preference {
    #[default]
    Ipv4,
    Ipv6,
}

impl Dialer {
    pub async fn connect(&self, target: &HostPort) -> io::Result<TcpStream> {
        let connect =
            async { self.sockets.connect_to_any(self.lookup(target).await?, target.port).await };
        let stream = connect.await.map_err(|error| cannot_reach(target, error))?;
        tracing::debug!("connected to {target}");
        Ok(stream)
    }

    /// For UDP, which has no answer to choose by: the first address that has a route.
    pub async fn resolve(&self, target: &HostPort) -> io::Result<SocketAddr> {
        let addresses = self.lookup(target).await.map_err(|error| cannot_reach(target, error))?;
        let routes = addresses.into_iter().map(|ip| self.sockets.route((ip, target.port).into()));
        let route = routes.reduce(Result::or).unwrap_or(Err(ErrorKind::NotFound.into()));
        Ok(route.map_err(|error| cannot_reach(target, error))?.1)
    }

    async fn lookup(&self, target: &HostPort) -> io::Result<Vec<IpAddr>> {
        let mut addresses = self.sockets.lookup(&target.host).await?;
        addresses.sort_by_key(|ip| ip.is_ipv6() != (self.preference == Preference::Ipv6));
        Ok(addresses)
    }
}

pub fn cannot_reach(target: &HostPort, error: io::Error) -> io::Error {
    explain(error, format!("cannot reach {target}"))
}
