//! A test bed of small Linux hosts, for tests and benchmarks of pqwgd. It needs root.
//!
//! Each [`Host`] has its own network, `/run`, `/var/lib` and view of `/etc`, so tests may run in
//! parallel and reuse names, addresses and ports. A host and all that runs in it end with the
//! test, even one that is killed. Helpers panic on failure, with the output that explains it.
//!
//! ```no_run
//! use pqwg_tests::{Conf, Host, Keys, connect};
//!
//! let (hub, client) = (Host::new("hub"), Host::new("client"));
//! connect((&hub, "eth0", "192.0.2.1/24"), (&client, "eth0", "192.0.2.2/24"));
//!
//! let (hub_keys, client_keys) = (Keys::generate("pqwg"), Keys::generate("pqwg"));
//! let hub_conf = Conf::new(&hub_keys)
//!     .set("Address", "10.0.0.1/24")
//!     .set("ListenPort", 51820)
//!     .peer(&client_keys, "10.0.0.2");
//! let client_conf = Conf::new(&client_keys)
//!     .set("Address", "10.0.0.2/24")
//!     .peer(&hub_keys, "10.0.0.0/24")
//!     .set("Endpoint", "192.0.2.1:51820");
//!
//! let _hub = hub.start_pqwgd("wg0", &hub_conf);
//! let _client = client.start_pqwgd("wg0", &client_conf);
//! client.wait_for_ping("10.0.0.1");
//! ```
//!
//! [`Pair`] does all of that in one call.

mod capture;
mod conf;
mod crowd;
mod daemons;
mod download;
mod ecn;
mod host;
mod hubs;
mod namespaces;
mod network;
mod pair;
mod process;
mod snapshot;
mod traffic;
mod wait;

pub use capture::{Capture, Packet};
pub use conf::{Conf, Keys};
pub use crowd::{Crowd, raise_descriptor_limit};
pub use daemons::{pqwgd_path, wireguard_go_path};
pub use download::Download;
pub use host::Host;
pub use hubs::TwoHubs;
pub use network::{Bridge, connect};
pub use pair::Pair;
pub use process::{Outcome, Process};
pub use snapshot::Snapshot;
pub use traffic::{Iperf, Ping, Pinger};
pub use wait::{PATIENCE, wait_for, wait_until, within};
