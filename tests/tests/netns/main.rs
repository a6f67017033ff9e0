//! Tests between network namespaces. They need root and a built `pqwgd`:
//!
//! ```text
//! cargo build && cargo test -p pqwg-tests --test netns -- --ignored
//! ```

#![cfg(target_os = "linux")]

mod across_a_rekey;
mod control;
mod control_socket;
mod crowds;
mod datapath;
mod dead_keys;
mod ecn;
mod failover;
mod host;
mod inspect;
mod keys;
mod manual;
mod mistakes;
mod overload;
mod path_mtu;
mod peer_life;
mod proxy;
mod queues;
mod refusals;
mod released;
mod roaming;
mod routing;
mod scenarios;
mod silence;
mod suites;
mod tcp;
mod test_bed;
mod wg;
mod wg_quick;
mod wireguard_go;
