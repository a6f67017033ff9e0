//! What a network stack in this process must know of its tunnel.

use std::sync::{Arc, Weak};

use pqwg_core::Device;

use super::Runtime;
use crate::config::Interface;

impl Runtime {
    /// The settings, the routes and the MTU.
    pub(crate) fn for_sockets(&self) -> (Interface, Weak<Device>, u16) {
        (self.control.interface().without_keys(), Arc::downgrade(&self.device), self.mtu)
    }
}
