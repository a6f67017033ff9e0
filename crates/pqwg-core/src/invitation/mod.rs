//! Enrolling a peer with one line of text (protocol section 10).

mod join;
mod token;

use std::net::IpAddr;

pub use join::Join;
pub use token::{Token, TokenError};

use crate::{Prefix, PresharedKey, PublicKey};

/// A hub's record of a token, for [`PeerConfig::invitation`](crate::PeerConfig::invitation).
///
/// The invited peer's key is the token's [guest key](Token::guest_key) at first, and it has no
/// session with that. Its real key comes as a [`KeyUpdate::Proposed`](crate::KeyUpdate::Proposed).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invitation {
    /// The hub must hold the token's own key, and a key in its suite.
    pub token: Token,
    /// What the client is told, with the invited peer's preshared key.
    pub settings: ClientSettings,
    /// Set it once the invited peer has connected. Whoever comes then is told that the token is used.
    pub is_used: bool,
}

impl Invitation {
    /// An invitation that has not been used.
    pub fn new(token: Token, settings: ClientSettings) -> Invitation {
        Invitation { token, settings, is_used: false }
    }
}

/// How a hub would have a client set up its end of the tunnel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientSettings {
    /// The client's addresses.
    pub addresses: Vec<IpAddr>,
    /// What it should send to the hub.
    pub routes: Vec<Prefix>,
    /// The DNS servers to use.
    pub name_servers: Vec<IpAddr>,
    /// The tunnel's MTU.
    pub mtu: Option<u16>,
    /// Whether nothing should leave outside the tunnel.
    pub kill_switch: bool,
}

impl ClientSettings {
    /// How many addresses, routes and name servers there may be in all.
    pub const MAX_ITEMS: usize = 400;

    /// Whether they are within [`MAX_ITEMS`](Self::MAX_ITEMS).
    pub fn fits(&self) -> bool {
        self.addresses.len() + self.routes.len() + self.name_servers.len() <= Self::MAX_ITEMS
    }
}

/// A hub's answer to a [`Join`]. Store it before you connect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Welcome {
    /// The key that the hub has proved.
    pub hub: PublicKey,
    /// The link's preshared key.
    pub preshared_key: Option<PresharedKey>,
    /// These are the hub's wishes. Ask the user before taking a default route or name servers.
    pub settings: ClientSettings,
}
