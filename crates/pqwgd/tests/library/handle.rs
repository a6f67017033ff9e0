//! The handle's clones, its events and its errors.

use std::error::Error as _;
use std::future::poll_fn;
use std::io;
use std::net::UdpSocket;
use std::pin::Pin;
use std::task::{Context, Waker};

use futures_core::Stream;
use pqwgd::{Ending, Error, Event, Tunnel, config};
use rustix::io::Errno;

use crate::node::{Identity, connected, plain_hub, soon, until};

fn is_free(port: u16) -> bool {
    UdpSocket::bind(("0.0.0.0", port)).is_ok()
}

#[tokio::test]
async fn a_tunnel_runs_until_its_last_clone_is_dropped() {
    let (mut hub, client) = connected(plain_hub).await;
    let port = hub.tunnel.listen_port();
    hub.tunnel = hub.tunnel.clone();
    let theirs = hub.tunnel.clone();
    let task = tokio::spawn(async move { theirs.add_peer(Identity::new(3).peer()).await });
    task.await.unwrap().unwrap();
    assert_eq!(hub.tunnel.status().await.unwrap().peers.len(), 2);
    client.reaches(&hub).await;

    drop(hub.tunnel);
    until("the port is free", async || is_free(port)).await;
}

#[tokio::test]
async fn any_clone_shuts_it_down_and_each_waits_for_the_end() {
    let (hub, _client) = connected(plain_hub).await;
    let port = hub.tunnel.listen_port();
    let mut abandoned = Box::pin(hub.tunnel.clone().shutdown());
    let _ = abandoned.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    drop(abandoned);

    let shut_down = async |tunnel: Tunnel| tunnel.shutdown().await.is_ok() && is_free(port);
    let both = async { tokio::join!(shut_down(hub.tunnel.clone()), shut_down(hub.tunnel.clone())) };
    assert_eq!(soon(both).await, (true, true));
    assert!(matches!(hub.tunnel.status().await, Err(Error::Stopped)));
    assert_eq!(soon(hub.tunnel.stopped()).await, Ending::ShutDown);
}

#[tokio::test]
async fn events_are_a_stream_that_ends_with_the_tunnel() {
    async fn next<S: Stream + Unpin>(stream: &mut S) -> Option<S::Item> {
        soon(poll_fn(|context| Pin::new(&mut *stream).poll_next(context))).await
    }

    let (hub_id, id) = (Identity::new(1), Identity::new(2));
    let hub = hub_id.start(hub_id.builder([id.peer()])).await;
    let client = id.dial(&hub).await;
    let mut events = client.tunnel.events();
    // A wait that is given up must lose nothing, and leave no stale waker.
    assert!(Pin::new(&mut events).poll_next(&mut Context::from_waker(Waker::noop())).is_pending());

    let (event, ()) = tokio::join!(next(&mut events), client.reaches(&hub));
    assert!(matches!(event, Some(Event::Connected { peer, .. }) if peer == hub_id.fingerprint()));
    client.tunnel.shutdown().await.unwrap();
    while next(&mut events).await.is_some() {}
    assert_eq!(events.next().await, None);
}

#[tokio::test]
async fn an_error_gives_its_cause() {
    let taken = UdpSocket::bind("0.0.0.0:0").unwrap();
    let mut config = config::Config::default();
    config.interface.listen_port = Some(taken.local_addr().unwrap().port());
    let error = Tunnel::builder("test", config).start_in_process().await.unwrap_err();
    let cause = error.source().and_then(|it| it.downcast_ref::<io::Error>());
    assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::AddrInUse));
    assert_eq!(root_errno(&error), Some(Errno::ADDRINUSE));

    let builder = Identity::new(1).builder([]).socket_hook(|_| Err(Errno::PERM.into()));
    assert_eq!(root_errno(&builder.start_in_process().await.unwrap_err()), Some(Errno::PERM));
    let error = Identity::new(1).config([]).save("/nonexistent/wg0.conf").unwrap_err();
    assert_eq!(root_errno(&error), Some(Errno::NOENT));

    let error = Tunnel::from_file("/nonexistent/wg0.conf").start_in_process().await.unwrap_err();
    assert!(error.source().is_some_and(|it| it.is::<config::Error>()));
    assert_eq!(root_errno(&error), Some(Errno::NOENT));
    assert!(Error::Stopped.source().is_none());
}

fn root_errno(error: &(dyn std::error::Error + 'static)) -> Option<Errno> {
    match error.source() {
        Some(cause) => root_errno(cause),
        None => Errno::from_io_error(error.downcast_ref()?),
    }
}
