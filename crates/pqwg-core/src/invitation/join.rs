//! A client's side of an invitation.

use std::net::SocketAddr;
use std::sync::Arc;

use super::{Token, Welcome};
use crate::control::enrolment::Enrolment;
use crate::{Change, Device, Fingerprint, Now, Output, PeerConfig, PrivateKey, Refusal};

/// Takes up an invitation. Drive its [`device`](Self::device) like any other, until there is an
/// [`outcome`](Self::outcome). It carries no packets.
#[derive(Debug)]
pub struct Join {
    device: Device,
    hub: Fingerprint,
}

impl Join {
    /// Enrols `key`, which must be in the token's suite. Store the key first: after a crash, only
    /// the same key gets the hub's answer again. `seed` is as in [`Device::new`].
    pub fn new(token: &Token, key: PrivateKey, seed: [u8; 32], now: Now) -> Join {
        let (guest, preshared_key) = token.secrets();
        let mut hub = PeerConfig::new(token.hub_key().clone());
        hub.preshared_key = Some(preshared_key.clone());
        let join = Join { device: Device::new(seed), hub: hub.key.fingerprint() };
        let change = Change::new().set_private_key(guest.clone()).set_peer(hub);
        join.device.apply(change, now, &mut Output::new()).expect("one key and one peer agree");
        if let Some(hub) = join.device.find_peer(join.hub) {
            hub.state.lock().enrolment = Some(Arc::new(Enrolment::Hub(key)));
        }
        join
    }

    /// Calls the hub at one of the token's endpoints. Call it again to try another.
    pub fn dial(&self, endpoint: SocketAddr, now: Now, out: &mut Output) {
        self.device.set_endpoint(self.hub, endpoint, now, out);
        self.device.connect(self.hub, now, out);
    }

    /// The device that talks to the hub.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The hub's answer or refusal, once it has come.
    pub fn outcome(&self) -> Option<Result<Welcome, Refusal>> {
        let hub = self.device.find_peer(self.hub)?;
        let state = hub.state.lock();
        state.channel.as_ref()?.outcome.as_deref().cloned()
    }
}
