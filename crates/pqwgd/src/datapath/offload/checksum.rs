//! The Internet checksum (RFC 1071), in the machine's own byte order.

use std::ops::Add;

/// 32-bit lanes in a step. The compiler turns the steps into whatever vectors the target has.
const LANES: usize = 8;
const STEP: usize = 4 * LANES;

/// A one's complement sum of 16-bit words. Of several parts, only the last may have an odd length.
#[derive(Clone, Copy)]
pub(super) struct Sum(u64);

/// Sums words without widening them: the low halves' sum is the wrapped total less the high halves'.
/// That is exact for 65,536 steps, or 2 MiB.
#[derive(Default)]
struct Lanes {
    total: [u32; LANES],
    high: [u32; LANES],
}

impl Sum {
    pub(super) fn of(bytes: &[u8]) -> Sum {
        let (steps, tail) = bytes.as_chunks();
        let mut lanes = Lanes::default();
        steps.iter().for_each(|step| lanes.add(step));
        lanes.finish() + Sum::of_short(tail)
    }

    /// Copies and sums in one pass. The two have the same length.
    pub(super) fn of_copy(to: &mut [u8], from: &[u8]) -> Sum {
        let ((to_steps, to_tail), (steps, tail)) = (to.as_chunks_mut(), from.as_chunks());
        let mut lanes = Lanes::default();
        for (to, step) in to_steps.iter_mut().zip(steps) {
            *to = *step;
            lanes.add(step);
        }
        to_tail.copy_from_slice(tail);
        lanes.finish() + Sum::of_short(tail)
    }

    /// Quicker than [`of`](Self::of) on a header.
    #[inline]
    pub(super) fn of_short(bytes: &[u8]) -> Sum {
        let (words, rest) = bytes.as_chunks();
        let last = match *rest {
            [a] => [a, 0, 0, 0],
            [a, b] => [a, b, 0, 0],
            [a, b, c] => [a, b, c, 0],
            _ => [0; 4],
        };
        let widen = |word: &[u8; 4]| u64::from(u32::from_ne_bytes(*word));
        Sum(words.iter().map(widen).sum::<u64>() + widen(&last))
    }

    /// The sum of a big-endian field that holds `value`.
    pub(super) fn of_field(value: u16) -> Sum {
        Sum(value.to_be().into())
    }

    /// The sum itself, as it would stand in a packet.
    pub(super) fn to_bytes(self) -> [u8; 2] {
        self.fold().to_ne_bytes()
    }

    /// The checksum field that makes this sum valid.
    pub(super) fn checksum(self) -> [u8; 2] {
        (!self.fold()).to_ne_bytes()
    }

    /// As [`checksum`](Self::checksum), but never zero, which to UDP means that there is none.
    pub(super) fn nonzero_checksum(self) -> [u8; 2] {
        match self.checksum() {
            [0, 0] => [0xff; 2],
            checksum => checksum,
        }
    }

    /// Whether this sum, taken over a checksum field too, checks out.
    pub(super) fn is_valid(self) -> bool {
        self.fold() == 0xffff
    }

    fn fold(self) -> u16 {
        // Adding a word to its own rotation leaves the sum of its halves, with carry, on top.
        let sum = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
    }
}

impl Add for Sum {
    type Output = Sum;

    fn add(self, other: Sum) -> Sum {
        Sum(self.0 + other.0)
    }
}

impl Lanes {
    #[inline(always)]
    fn add(&mut self, step: &[u8; STEP]) {
        let (words, _) = step.as_chunks();
        for ((total, high), word) in self.total.iter_mut().zip(&mut self.high).zip(words) {
            let word = u32::from_ne_bytes(*word);
            *total = total.wrapping_add(word);
            *high = high.wrapping_add(word >> 16);
        }
    }

    #[inline(always)]
    fn finish(self) -> Sum {
        let lanes = self.total.into_iter().zip(self.high);
        let halves =
            |(total, high): (u32, u32)| u64::from(total.wrapping_sub(high << 16)) + u64::from(high);
        Sum(lanes.map(halves).sum())
    }
}
