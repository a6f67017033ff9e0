//! The kernels' portable twin: one block at a time, as RFC 8439 writes it.
//!
//! Only tests use it, since the library is faster on every CPU that has no kernel here.

use crate::batch::{CONSTANTS, DOUBLE_ROUNDS, Kernel, Keystream, Lanes, QUARTER_ROUNDS};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl<const N: usize> Kernel<N> for Portable {
    fn keystream(self, key: &[u8; 32], lanes: &Lanes<N>, out: &mut Keystream<N>) {
        let mut initial = [0; 16];
        let shared = CONSTANTS.as_chunks().0.iter().chain(key.as_chunks().0);
        for (word, bytes) in initial.iter_mut().zip(shared) {
            *word = u32::from_le_bytes(*bytes);
        }
        for (lane, block) in out.0.iter_mut().enumerate() {
            initial[12] = lanes.block[lane];
            initial[14] = lanes.counter_low[lane];
            initial[15] = lanes.counter_high[lane];
            let mixed = rounds(initial);
            for (i, bytes) in block.as_chunks_mut().0.iter_mut().enumerate() {
                *bytes = mixed[i].wrapping_add(initial[i]).to_le_bytes();
            }
        }
    }
}

fn rounds(mut x: [u32; 16]) -> [u32; 16] {
    for _ in 0..DOUBLE_ROUNDS {
        for [a, b, c, d] in QUARTER_ROUNDS {
            for (sum, addend, mixed, bits) in
                [(a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)]
            {
                x[sum] = x[sum].wrapping_add(x[addend]);
                x[mixed] = (x[mixed] ^ x[sum]).rotate_left(bits);
            }
        }
    }
    x
}
