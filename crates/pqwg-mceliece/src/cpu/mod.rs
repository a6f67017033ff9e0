//! The few operations that differ between instruction sets. All else is written once, on these.
//!
//! A [`Cpu`] value is made only after its features are detected, and vectors are made only from a
//! `Cpu` or from each other. So holding either one proves that its instructions exist.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod portable;

/// An instruction set.
pub(crate) trait Cpu: Vectors + Send + Sync + 'static {
    /// Calls `work` in a function of its own, compiled for this instruction set. Only what is
    /// inlined into `work` gets the instructions, hence `#[inline(always)]` all over this crate.
    fn run<R>(self, work: impl FnOnce() -> R) -> R;
}

/// Where vectors come from.
pub(crate) trait Vectors: Copy {
    type Bits: Bits;
    type Elements: Elements;
    /// An array of 2t field elements.
    type Rows: Copy + AsMut<[Self::Elements]>;

    /// Reads the first [`Bits::WORDS`] words.
    fn load_bits(self, words: &[u64]) -> Self::Bits;

    /// The same, but better read again at each use than kept in a scarce register.
    #[inline(always)]
    fn reload_bits(self, words: &[u64]) -> Self::Bits {
        self.load_bits(words)
    }

    /// Repeats one word.
    fn splat_bits(self, word: u64) -> Self::Bits;

    fn zero_rows(self) -> Self::Rows;

    /// Prepares to multiply by `scalar`.
    fn factor(self, scalar: u16) -> <Self::Elements as Elements>::Factor;
}

/// A vector of bits, for bitsliced arithmetic.
pub(crate) trait Bits: Copy {
    const WORDS: usize;

    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// Writes the first [`Self::WORDS`] words.
    fn store(self, words: &mut [u64]);
}

/// A vector of field elements, for multiplying many by one scalar. Lane numbers are public.
pub(crate) trait Elements: Select {
    const LANES: usize;
    /// The linear map that multiplies by a scalar.
    type Factor: Select;

    /// Reads the first [`Self::LANES`] elements.
    fn load(&mut self, elements: &[u16]);
    /// Writes the first [`Self::LANES`] elements.
    fn store(self, elements: &mut [u16]);
    fn first(self) -> u16;
    /// Drops the first lane, and appends a zero.
    fn shift_down(self) -> Self;
    fn clear(self, lane: usize) -> Self;
    /// `a * x + b * y`.
    fn combine(a: &Self::Factor, x: Self, b: &Self::Factor, y: Self) -> Self;
}

/// A choice without a branch.
pub(crate) trait Select: Copy {
    /// `other` if `mask` is all ones, `self` if it is zero.
    fn select(self, other: Self, mask: u32) -> Self;
}

impl<V: Select, const LEN: usize> Select for [V; LEN] {
    #[inline(always)]
    fn select(mut self, other: Self, mask: u32) -> Self {
        for (own, other) in self.iter_mut().zip(&other) {
            *own = own.select(*other, mask);
        }
        self
    }
}

impl Select for u8 {
    #[inline(always)]
    fn select(self, other: u8, mask: u32) -> u8 {
        self ^ (self ^ other) & mask as u8
    }
}
