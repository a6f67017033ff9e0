//! The command line of `pqwgd proxy`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueHint};

use super::address::{self, HostPort};
use super::service::{Protocol, Service};
use crate::cli::args::DaemonArgs;

const UDP_IDLE: Duration = Duration::from_secs(120);

#[derive(Debug, Args)]
pub struct ProxyArgs {
    /// The tunnel's file, or one of wireproxy's, which can also give passwords
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: PathBuf,

    /// Serve SOCKS5, with UDP, on HOST:PORT, or on a PORT of 127.0.0.1
    #[arg(long, value_name = "ADDR", value_parser = socks5)]
    socks5: Vec<Service>,

    /// Serve an HTTP proxy on HOST:PORT, or on a PORT of 127.0.0.1
    #[arg(long, value_name = "ADDR", value_parser = http)]
    http: Vec<Service>,

    /// Forward a local port to a host in the tunnel, as in 8080=10.0.0.1:80; add /udp for UDP
    #[arg(long, value_name = "LOCAL=REMOTE", value_parser = forward)]
    forward: Vec<Service>,

    /// Forward a port in the tunnel to a local one, as in 80=127.0.0.1:8080; add /udp for UDP
    #[arg(long, value_name = "PORT=LOCAL", value_parser = expose)]
    expose: Vec<Service>,

    /// Join standard input and output to a host in the tunnel, as ssh's ProxyCommand needs
    #[arg(long, value_name = "HOST:PORT", value_parser = stdio)]
    stdio: Option<Service>,

    #[command(flatten)]
    pub daemon: DaemonArgs,
}

impl ProxyArgs {
    pub fn services(&self) -> impl Iterator<Item = Service> {
        let listeners = [&self.socks5, &self.http, &self.forward, &self.expose];
        listeners.into_iter().flatten().chain(&self.stdio).cloned()
    }
}

fn socks5(text: &str) -> Result<Service, String> {
    Ok(Service::Socks5 { local: HostPort::local(text)?, credentials: None })
}

fn http(text: &str) -> Result<Service, String> {
    Ok(Service::Http { local: HostPort::local(text)?, credentials: None })
}

fn forward(text: &str) -> Result<Service, String> {
    let (local, remote, protocol) = halves(text).ok_or("write it like 8080=10.0.0.1:80")?;
    Ok(Service::Forward { local: HostPort::local(local)?, remote: remote.parse()?, protocol })
}

fn expose(text: &str) -> Result<Service, String> {
    let (port, local, protocol) = halves(text).ok_or("write it like 80=127.0.0.1:8080")?;
    let local = HostPort::local(local)?.into_target()?;
    Ok(Service::Expose { port: address::port(port)?, local, protocol })
}

fn stdio(text: &str) -> Result<Service, String> {
    Ok(Service::Stdio { remote: text.parse()? })
}

fn halves(text: &str) -> Option<(&str, &str, Protocol)> {
    let (text, protocol) = match text.strip_suffix("/udp") {
        Some(text) => (text, Protocol::Udp { idle: UDP_IDLE }),
        None => (text.strip_suffix("/tcp").unwrap_or(text), Protocol::Tcp),
    };
    let (from, to) = text.split_once('=')?;
    Some((from, to, protocol))
}
