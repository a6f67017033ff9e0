//! The secret order of the support, as a Beneš network: 25 layers of masked swaps.

use zeroize::Zeroize;

use super::Points;
use crate::cpu::Cpu;
use crate::field::M;

const LAYERS: usize = 2 * M - 1;
/// One bit for each pair of points.
const LAYER_BYTES: usize = (1 << M) / 16;
pub(super) const CONTROL_BYTES: usize = LAYERS * LAYER_BYTES;

/// For each layer, a bit at the lower point of each pair that it swaps.
pub(super) struct Network(Vec<Points>);

/// A layer pairs the points whose numbers differ in this bit alone.
fn bit_of(layer: usize) -> usize {
    layer.min(LAYERS - 1 - layer)
}

impl Network {
    /// Reads the control bits of a standard secret key, which number each layer's pairs in order.
    pub fn new(control: &[u8; CONTROL_BYTES]) -> Network {
        let mut masks = vec![Points::default(); LAYERS];
        for (layer, bytes) in control.as_chunks::<LAYER_BYTES>().0.iter().enumerate() {
            let stride = 1 << bit_of(layer);
            for pair in 0..8 * LAYER_BYTES {
                let point = 2 * pair - pair % stride;
                let swaps = u64::from(bytes[pair / 8] >> (pair % 8) & 1);
                masks[layer].0[point / 64] |= swaps << (point % 64);
            }
        }
        Network(masks)
    }

    /// Moves bit i to the point where the support has its element i.
    pub fn scatter<C: Cpu>(&self, cpu: C, bits: &mut Points) {
        for (layer, mask) in self.0.iter().enumerate().rev() {
            swap(cpu, bits, mask, bit_of(layer));
        }
    }

    /// The inverse of [`Self::scatter`].
    pub fn gather<C: Cpu>(&self, cpu: C, bits: &mut Points) {
        for (layer, mask) in self.0.iter().enumerate() {
            swap(cpu, bits, mask, bit_of(layer));
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.0.iter_mut().zeroize();
    }
}

fn swap<C: Cpu>(cpu: C, bits: &mut Points, mask: &Points, bit: usize) {
    cpu.run(
        #[inline(always)]
        || match bit {
            0..6 => swap_bits(bits, mask, 1 << bit),
            6 => swap_words::<1>(bits, mask),
            7 => swap_words::<2>(bits, mask),
            8 => swap_words::<4>(bits, mask),
            9 => swap_words::<8>(bits, mask),
            10 => swap_words::<16>(bits, mask),
            11 => swap_words::<32>(bits, mask),
            _ => swap_words::<64>(bits, mask),
        },
    );
}

#[inline(always)]
fn swap_bits(bits: &mut Points, mask: &Points, stride: u32) {
    for (word, mask) in bits.0.iter_mut().zip(&mask.0) {
        let difference = (*word ^ *word >> stride) & mask;
        *word ^= difference ^ difference << stride;
    }
}

#[inline(always)]
fn swap_words<const STRIDE: usize>(bits: &mut Points, mask: &Points) {
    for start in (0..bits.0.len()).step_by(2 * STRIDE) {
        for i in start..start + STRIDE {
            let difference = (bits.0[i] ^ bits.0[i + STRIDE]) & mask.0[i];
            bits.0[i] ^= difference;
            bits.0[i + STRIDE] ^= difference;
        }
    }
}
