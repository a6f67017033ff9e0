//! The behaviour of protocol section 6, through the public interface and on a virtual clock.

mod configuration;
mod diagnosis;
mod handshakes;
mod invitations;
mod load;
mod lossy;
pub(crate) mod network;
mod overlap;
mod succession;
mod timers;
mod transport;
