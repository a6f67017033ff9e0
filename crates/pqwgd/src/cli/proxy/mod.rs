//! `proxy`: a tunnel with no root and no interface, which programs reach through local ports.

mod address;
mod args;
mod credentials;
mod dialer;
mod http;
mod listeners;
mod names;
mod relay;
mod sections;
mod service;
mod socks5;
mod stdio;
mod udp;

use std::time::Duration;
use std::{io, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::emulate_default_handler;
use tokio::sync::mpsc;
use tracing::level_filters::LevelFilter;

pub use args::ProxyArgs;
use dialer::{Dialer, Preference};
use listeners::{MAX_CLIENTS, Services};
use sections::Meaning;
use service::Service;

use super::logging::{self, Destination};
use super::run::systemd;
use super::{Outcome, wrong_usage};
use crate::config::wireproxy::{ProxyFile, Source};
use crate::config::{Config, Interface};
use crate::{Error, PeerStatus, Tunnel, sys};

/// A peer that keeps sending must not keep us from stopping.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run(args: &ProxyArgs) -> Outcome {
    let file = ProxyFile::load(&args.config)?;
    let Meaning { mut services, preference, warnings, errors } = Meaning::of(file.sections);
    if !errors.is_empty() {
        let lines: Vec<_> = errors.iter().map(ToString::to_string).collect();
        return Err(lines.join("\npqwgd: ").into());
    }
    services.extend(args.services());
    if services.is_empty() {
        return Err(wrong_usage("give --socks5, --http, --forward, --expose or --stdio"));
    }
    // Beside ssh, standard error is the user's terminal.
    let usual_level = match services.iter().filter(|service| service.is_stdio()).count() {
        0 => LevelFilter::INFO,
        1 => LevelFilter::WARN,
        _ => return Err(wrong_usage("standard input and output can go to only one host")),
    };
    logging::init(args.daemon.log_level_or(usual_level), args.daemon.log_format);
    logging::start(args.daemon.log.as_deref().map(Destination::file).transpose()?, false)?;
    file.warnings.iter().chain(&warnings).for_each(|warning| tracing::warn!("{warning}"));

    sys::process::allow_descriptors(4 * MAX_CLIENTS as u64);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(args, file.tunnel, services, preference));
    // A read of standard input can't be cancelled.
    runtime.shutdown_background();
    logging::flush();
    if let Some(signal) = outcome? {
        emulate_default_handler(signal)?;
    }
    Ok(())
}

/// Returns the signal that cut standard I/O short, if one did. A pipeline must learn of that.
async fn serve(
    args: &ProxyArgs,
    source: Source,
    wanted: Vec<Service>,
    preference: Preference,
) -> Outcome<Option<i32>> {
    let mut signals = signals()?;
    let has_file = matches!(source, Source::File(_));
    let mut builder = match source {
        Source::File(path) => Tunnel::from_file(path).name("proxy"),
        Source::Values(config) => {
            config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
            Tunnel::builder("proxy", *config)
        }
    };
    if let Some(threads) = args.daemon.threads {
        builder = builder.threads(threads);
    }
    let (tunnel, sockets) = builder.start_with_sockets().await?;
    warn_of_unused(sockets.interface(), has_file);
    if wanted.iter().any(|service| matches!(service, Service::Expose { .. })) {
        warn_if_unreachable(&tunnel.status().await?.peers);
    }

    let has_stdio = wanted.iter().any(Service::is_stdio);
    let mut services = Services::new(Dialer { sockets: sockets.clone(), preference });
    for service in wanted {
        services.start(service).await?;
    }
    tracing::info!("the proxy is ready");
    systemd::ready("the proxy is ready");
    let outcome = loop {
        tokio::select! {
            // Only a dead worker ends it, and `shutdown` names that.
            _ = tunnel.stopped() => break Err(Error::Stopped.into()),
            ended = services.first_to_end() => break ended.map(|()| None).map_err(Into::into),
            signal = signals.recv() => match signal {
                // ssh ends its ProxyCommand with SIGHUP.
                Some(SIGHUP) if !has_stdio => reload(&tunnel, sockets.interface(), has_file).await,
                _ => break Ok(signal.filter(|_| has_stdio)),
            },
        }
    };
    systemd::stopping();
    let _ = tokio::time::timeout(STOP_TIMEOUT, services.stop()).await;
    tunnel.shutdown().await?;
    outcome
}

async fn reload(tunnel: &Tunnel, in_use: &Interface, has_file: bool) {
    if !has_file {
        tracing::warn!("ignoring SIGHUP: only a tunnel in an ordinary file of its own is reloaded");
        return;
    }
    // The tunnel logs the outcome.
    let Ok(()) = tunnel.reload().await else { return };
    let Ok(Config { interface: new, .. }) = tunnel.config().await else { return };
    if (&new.addresses, &new.dns_servers, &new.dns_search, new.mtu)
        != (&in_use.addresses, &in_use.dns_servers, &in_use.dns_search, in_use.mtu)
    {
        tracing::warn!("a new Address, DNS or MTU takes effect only when the proxy is restarted");
    }
}

fn warn_of_unused(interface: &Interface, has_file: bool) {
    let Interface { pre_up, post_up, pre_down, post_down, .. } = interface;
    if [pre_up, post_up, pre_down, post_down].iter().any(|hooks| !hooks.is_empty()) {
        tracing::warn!(
            "the proxy runs no hooks, so PreUp, PostUp, PreDown and PostDown are ignored"
        );
    }
    if interface.kill_switch {
        tracing::warn!("KillSwitch is ignored: programs that skip the proxy are not stopped");
    }
    if interface.gateway.is_some() {
        tracing::warn!("Gateway is ignored: the proxy forwards no packets between peers");
    }
    if interface.key_updates && !has_file {
        tracing::warn!("KeyUpdates needs the tunnel in an ordinary file; name that with WGConfig");
    }
}

/// A peer that we call learns where we are only from our packets, and a NAT soon forgets.
fn warn_if_unreachable(peers: &[PeerStatus]) {
    let is_called = |peer: &&PeerStatus| peer.endpoint.is_some() || peer.endpoint_name.is_some();
    if peers.iter().filter(is_called).any(|peer| peer.persistent_keepalive.is_none()) {
        tracing::warn!(
            "a peer with an Endpoint has no PersistentKeepalive, so it may not reach the exposed \
             ports; set `PersistentKeepalive = 25` under its [Peer]"
        );
    }
}

fn signals() -> io::Result<mpsc::Receiver<i32>> {
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let (sender, receiver) = mpsc::channel(1);
    let pass_on = move || signals.forever().try_for_each(|signal| sender.blocking_send(signal));
    thread::Builder::new().name("pqwg-signals".into()).spawn(pass_on)?;
    Ok(receiver)
}
