//! What the proxy is asked to serve.

use std::time::Duration;

use super::address::HostPort;
use super::credentials::Credentials;

#[derive(Clone, Debug)]
pub enum Service {
    Socks5 {
        local: HostPort,
        credentials: Option<Credentials>,
    },
    Http {
        local: HostPort,
        credentials: Option<Credentials>,
    },
    /// From a port of this machine to a host in the tunnel.
    Forward {
        local: HostPort,
        remote: HostPort,
        protocol: Protocol,
    },
    /// From a port in the tunnel to a host that this machine reaches.
    Expose {
        port: u16,
        local: HostPort,
        protocol: Protocol,
    },
    Stdio {
        remote: HostPort,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    /// A sender is forgotten after `idle` with no datagram either way.
    Udp {
        idle: Duration,
    },
}

impl Service {
    pub fn is_stdio(&self) -> bool {
        matches!(self, Service::Stdio { .. })
    }
}
