//! A router's tunnels, by index and by peer. A tunnel is listed until it is dropped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Device, NewError};
use crate::Fingerprint;

/// The part of an index that a sid has room for.
const INDEX_MASK: u32 = 0x00ff_ffff;

#[derive(Default)]
pub struct Members(Arc<Mutex<Tables>>);

#[derive(Default)]
struct Tables {
    /// Each index as the caller gave it, by its low 24 bits.
    indexes: HashMap<u32, u32>,
    devices: HashMap<Fingerprint, Arc<Device>>,
}

/// Dropping it takes its tunnel off the lists.
pub struct Membership {
    tables: Weak<Mutex<Tables>>,
    index: u32,
    peer: Fingerprint,
}

impl Members {
    pub fn add(
        &self,
        index: u32,
        peer: Fingerprint,
        device: Arc<Device>,
    ) -> Result<Membership, NewError> {
        let mut tables = self.0.lock();
        if tables.devices.contains_key(&peer) {
            return Err(NewError::DuplicatePeer);
        }
        if tables.indexes.contains_key(&(index & INDEX_MASK)) {
            return Err(NewError::DuplicateIndex);
        }
        tables.indexes.insert(index & INDEX_MASK, index);
        tables.devices.insert(peer, device);
        Ok(Membership { tables: Arc::downgrade(&self.0), index, peer })
    }

    pub fn len(&self) -> usize {
        self.0.lock().indexes.len()
    }

    pub fn index(&self, low_bits: u32) -> Option<u32> {
        self.0.lock().indexes.get(&low_bits).copied()
    }

    pub fn device(&self, peer: Fingerprint) -> Option<Arc<Device>> {
        self.0.lock().devices.get(&peer).cloned()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(tables) = self.tables.upgrade() {
            let mut tables = tables.lock();
            tables.indexes.remove(&(self.index & INDEX_MASK));
            tables.devices.remove(&self.peer);
        }
    }
}
