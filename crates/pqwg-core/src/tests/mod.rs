//! The behaviour of protocol sections 6 to 11, through the public interface and on a virtual clock.

mod configuration;
mod diagnosis;
mod endpoints;
mod handshakes;
mod invitations;
mod load;
mod lossy;
pub(crate) mod network;
mod overlap;
mod path_mtu;
mod stock_hubs;
mod succession;
mod timers;
mod transport;
