//! A hub with a crowd of connected clients changes its keys.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use pqwg_benches::report::Report;
use pqwg_benches::stats::figure;
use pqwg_core::PublicKey;
use pqwg_tests::{Crowd, PATIENCE, Pair, machine};

use crate::hubs::{HUB, hub_conf};

pub fn report(clients: usize, versions: &[String]) {
    let pair = Pair::new("wireguard");
    let mut crowd = Crowd::new(&pair.b, clients, &pair.a_keys, HUB);
    let conf = crowd.enrol(&pair.a, hub_conf(&pair.a_keys).set("KeyUpdates", "on"));
    let _hub = pair.a.start_pqwgd("wg0", conf);
    assert_eq!(crowd.ping(PATIENCE), clients, "not all clients connected");

    let rows = ["From `wireguard` to `l3-mlkem768`", "To a new `l3-mlkem768` key"].map(|label| {
        let rotate = || rotate(&pair, &mut crowd, clients);
        let (seconds, rewrites) = counting_rewrites(&pair.a.dir().join("wg0.conf"), rotate);
        let row =
            vec![label.to_owned(), clients.to_string(), figure(seconds), rewrites.to_string()];
        eprintln!("{}", row.join("  "));
        row
    });
    let mut report = Report::new("rotation");
    report.table(
        &["`key rotate`", "Clients", "All have moved, s", "Rewrites of the hub's file"],
        rows,
    );
    report.text(machine::describe(versions));
    report.publish();
}

/// The seconds until both ends of every link have stored the new key.
fn rotate(pair: &Pair, crowd: &mut Crowd, clients: usize) -> f64 {
    let start = Instant::now();
    pair.a.run("pqwgd key rotate wg0 --suite l3-mlkem768");
    let key = pair.a.run("pqwgd key list wg0 --public-key l3-mlkem768");
    let key: PublicKey = key.parse().expect("it prints a key");
    let own_key = format!("\nOwnKey = {}", key.fingerprint());
    while crowd.count_with_hub_key(&key) < clients
        || pair.a.read("wg0.conf").matches(&own_key).count() < clients
    {
        if crowd.ping(PATIENCE) < clients || start.elapsed() > PATIENCE {
            return f64::INFINITY;
        }
    }
    start.elapsed().as_secs_f64()
}

/// Each rewrite makes a new file, and the daemon pauses far longer between two than this does.
fn counting_rewrites<T>(file: &Path, work: impl FnOnce() -> T) -> (T, usize) {
    let version = || fs::metadata(file).map(|it| (it.ino(), it.mtime(), it.mtime_nsec())).ok();
    let (is_done, first) = (AtomicBool::new(false), version());
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut versions = vec![first];
            while !is_done.load(Ordering::Relaxed) {
                thread::sleep(Duration::from_millis(5));
                versions.push(version());
            }
            versions.push(version());
            versions.dedup();
            versions.len() - 1
        });
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        (outcome, watcher.join().expect("watching cannot fail"))
    })
}
