//! The control socket: WireGuard's cross-platform protocol, plus `status=1` and `reload=1`.

#[cfg(feature = "cli")]
pub mod client;
mod get;
pub mod request;
mod server;
mod set;
mod socket;

pub(crate) use server::serve;
pub use socket::ControlSocket;
pub(crate) use socket::{Channel, Identity, SocketFile};
