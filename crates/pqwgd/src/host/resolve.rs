//! Looking up endpoints.
//!
//! A name matters most when the tunnel is down, and then the system's resolver is no use if it
//! asks through that tunnel, or if the kill switch stops it. So while a tunnel holds the host's
//! DNS or default route, we first ask the servers that the host had before, around the tunnel.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;

use parking_lot::Mutex;
use socket2::{Socket, Type};

use super::lookup::{Lookup, Server};
use super::name_servers::NameServers;
use super::os;
use crate::sys::socket::SocketFactory;

const MAX_SERVERS: usize = 4;

/// Resolves endpoint names. The default one is the system's resolver and nothing more.
#[derive(Clone, Default)]
pub(crate) struct Resolver(Arc<Mutex<ResolverSettings>>);

#[derive(Clone, Default)]
struct ResolverSettings {
    /// What takes a socket around the tunnel: a mark on Linux, an interface on macOS.
    bypass: Option<u32>,
    tunnel_servers: Vec<IpAddr>,
    /// The host's settings before ours, which resolvconf may hide later.
    found: NameServers,
    factory: SocketFactory,
}

impl Resolver {
    pub(super) fn new() -> Self {
        let settings = ResolverSettings { found: os::name_servers(), ..Default::default() };
        Self(Arc::new(Mutex::new(settings)))
    }

    pub fn use_sockets_from(&self, factory: SocketFactory) {
        self.0.lock().factory = factory;
    }

    pub(super) fn follow_tunnel(&self, bypass: Option<u32>, servers: &[IpAddr]) {
        let mut settings = self.0.lock();
        settings.bypass = bypass;
        settings.tunnel_servers = servers.to_vec();
    }

    /// The addresses of `host`, best first and at least one. `run` has [`Lookup::run`] called,
    /// which may block for many seconds.
    pub fn resolve(
        &self,
        host: &str,
        run: impl FnOnce(Lookup) -> io::Result<Vec<SocketAddr>>,
    ) -> io::Result<Vec<SocketAddr>> {
        let settings = self.0.lock().clone();
        let is_diverted = settings.bypass.is_some() || !settings.tunnel_servers.is_empty();
        let is_scoped_address = host.contains(':');
        let mut lookup = Lookup::default();
        if is_diverted && !is_scoped_address {
            let NameServers { addresses, search } = settings.outside(os::name_servers());
            let servers = addresses.into_iter().filter_map(|at| settings.server(at).ok()).collect();
            lookup = Lookup { servers, search };
        }
        let mut found = run(lookup)?;
        if found.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        }
        found.retain(|address| settings.factory.address(address.is_ipv6()).is_some());
        if found.is_empty() {
            let text = "the name has no address of the IP version that the tunnel is bound to";
            return Err(io::Error::new(io::ErrorKind::NotFound, text));
        }
        found.sort_by_cached_key(|address| settings.connect(*address).is_err());
        Ok(found)
    }
}

impl ResolverSettings {
    /// The host's servers, less the tunnel's own. It may have moved to another network since the
    /// start, so those of `now` come first.
    fn outside(&self, mut now: NameServers) -> NameServers {
        now.addresses.retain(|server| !self.tunnel_servers.contains(&server.ip()));
        if now.addresses.is_empty() {
            now.search.clone_from(&self.found.search);
        }
        let mut addresses = Vec::new();
        for server in now.addresses.iter().chain(&self.found.addresses) {
            if !addresses.contains(server) && addresses.len() < MAX_SERVERS {
                addresses.push(*server);
            }
        }
        NameServers { addresses, ..now }
    }

    fn server(&self, address: SocketAddr) -> io::Result<Server> {
        Ok(Server { udp: self.connect(address)?, tcp: self.socket(address, Type::STREAM)? })
    }

    /// Fails if there is no route to `address` around the tunnel.
    fn connect(&self, address: SocketAddr) -> io::Result<UdpSocket> {
        let socket = self.socket(address, Type::DGRAM)?;
        socket.connect(&address.into())?;
        Ok(socket.into())
    }

    fn socket(&self, to: SocketAddr, kind: Type) -> io::Result<Socket> {
        let socket = self.factory.open(to.is_ipv6(), kind)?;
        if let Some(bypass) = self.bypass.filter(|_| !to.ip().is_loopback()) {
            os::bypass_tunnel(&socket, to, bypass)?;
        }
        Ok(socket)
    }
}

#[test]
fn the_tunnels_own_servers_are_not_asked_from_outside() {
    let [ours, old, new] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
    let dns = |servers: &[&str]| NameServers::new(servers.iter().copied(), Vec::new());
    let tunnel_servers = vec![ours.parse().unwrap()];
    let settings = ResolverSettings { tunnel_servers, found: dns(&[old]), ..Default::default() };
    assert_eq!(settings.outside(dns(&[ours, new, old])), dns(&[new, old]));
    assert_eq!(settings.outside(dns(&[ours])), dns(&[old]));
}

#[test]
fn a_name_gives_only_addresses_that_the_sockets_can_reach_and_the_hook_sees_the_test() {
    let [ipv4, ipv6] = ["127.0.0.1:9", "[::1]:9"].map(|it| it.parse::<SocketAddr>().unwrap());
    let (mut factory, seen) = (SocketFactory::default(), Arc::new(Mutex::new(0)));
    let count = seen.clone();
    factory.choose(ipv4.ip());
    factory.hook = Some(Arc::new(move |_| {
        *count.lock() += 1;
        Ok(())
    }));
    let resolver = Resolver::default();
    resolver.use_sockets_from(factory);
    assert_eq!(resolver.resolve("hub", |_| Ok(vec![ipv6, ipv4, ipv4])).unwrap(), [ipv4; 2]);
    assert_eq!(*seen.lock(), 2);
    assert!(resolver.resolve("hub", |_| Ok(vec![ipv6])).is_err());
}
