//! Changing keys under running tunnels, and enrolling with a token.

mod fleet;
mod invitations;
mod overlap;
mod succession;

use pqwg_tests::{Host, wait_until};
use serde_json::Value;

fn key_list(host: &Host) -> Value {
    host.run("pqwgd key list ./wg0.conf --json").parse().unwrap()
}

/// Each peer that has not moved, as `name: reason`.
fn not_moved(host: &Host) -> Vec<String> {
    let line = |peer: &Value| {
        let why = peer["refusal"].as_str().or(peer["reason"].as_str());
        format!("{}: {}", peer["name"].as_str().unwrap_or("?"), why.unwrap())
    };
    key_list(host)["not_moved"].as_array().unwrap().iter().map(line).collect()
}

#[track_caller]
fn wait_until_only(host: &Host, stragglers: &[&str]) {
    wait_until(&format!("only {stragglers:?} have not moved on {}", host.name()), || {
        not_moved(host) == stragglers
    });
}

fn first_peer(host: &Host) -> Value {
    host.run("pqwgd show wg0 --json").parse::<Value>().unwrap()["peers"][0].take()
}

fn restart(host: &Host) -> pqwg_tests::Process {
    host.start_until_ready(host.pqwgd().arg("-cwg0.conf"))
}
