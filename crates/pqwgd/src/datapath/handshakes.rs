//! The pool that does public-key work, so that packets never wait behind it.

use pqwg_core::Output;

use super::Shared;
use super::link::Closed;
use crate::sys::clock;

/// The loop of one thread of the pool.
pub(super) fn serve(shared: &Shared) -> Result<(), Closed> {
    let mut out = Output::new();
    loop {
        let mut units_in_a_row = 0;
        while !shared.is_stopping() {
            if shared.device.run_handshake(clock::now(), &mut out) {
                shared.dispatch(&*shared.transport.read(), &mut out);
                units_in_a_row += 1;
                if units_in_a_row == 2 {
                    // There is a queue: share it.
                    shared.handshakes.wake();
                }
            } else if !shared.device.prepare() {
                break;
            }
        }
        if !shared.handshakes.wait() {
            return Ok(());
        }
    }
}
