//! The KEM compiled for each instruction set, and the choice among them.

use std::hint::black_box;
use std::sync::OnceLock;

use crate::cpu::Cpu;
use crate::cpu::portable::Portable;
use crate::decode::{Decoded, Decoder, SECRET_KEY_LEN};
use crate::encapsulate::{self, Matrix};
use crate::keccak::Shake256;
use crate::{CIPHERTEXT_LEN, SharedKey};

/// How deep any operation goes. A test checks it.
pub(crate) const STACK_BYTES: usize = if cfg!(optimised) { 32 << 10 } else { 88 << 10 };

pub(crate) trait Kernel: Send + Sync {
    #[cfg(test)]
    fn name(&self) -> &'static str;
    fn prepare(&self, key: &[u8; SECRET_KEY_LEN]) -> Decoder;
    fn encapsulate(&self, matrix: &Matrix, coins: &[u8; 32]) -> ([u8; CIPHERTEXT_LEN], SharedKey);
    fn decapsulate(&self, decoder: &Decoder, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey;
    /// Decapsulation's inner results, which implicit rejection would hide from a comparison.
    fn decode(&self, decoder: &Decoder, ciphertext: &[u8; CIPHERTEXT_LEN]) -> Decoded;
}

impl<C: Cpu> Kernel for C {
    #[cfg(test)]
    fn name(&self) -> &'static str {
        std::any::type_name::<C>()
    }

    fn prepare(&self, key: &[u8; SECRET_KEY_LEN]) -> Decoder {
        then_wipe_stack(|| Decoder::new(*self, key))
    }

    fn encapsulate(&self, matrix: &Matrix, coins: &[u8; 32]) -> ([u8; CIPHERTEXT_LEN], SharedKey) {
        let mut key = SharedKey(Box::default());
        let ciphertext =
            then_wipe_stack(|| encapsulate::encapsulate(*self, matrix, coins, &mut key.0));
        (ciphertext, key)
    }

    fn decapsulate(&self, decoder: &Decoder, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        let mut key = SharedKey(Box::default());
        then_wipe_stack(|| decoder.decapsulate(*self, ciphertext, &mut key.0));
        key
    }

    fn decode(&self, decoder: &Decoder, ciphertext: &[u8; CIPHERTEXT_LEN]) -> Decoded {
        decoder.decode(*self, ciphertext)
    }
}

/// A secret key on the best kernel.
#[cfg(not(feature = "library-crypto"))]
pub(crate) struct Decapsulator(Decoder);

#[cfg(not(feature = "library-crypto"))]
impl Decapsulator {
    pub(crate) fn new(key: &[u8; SECRET_KEY_LEN]) -> Decapsulator {
        Decapsulator(best().prepare(key))
    }

    pub(crate) fn decapsulate(&self, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        best().decapsulate(&self.0, ciphertext)
    }
}

/// The fastest kernel that agrees with the portable one.
pub(crate) fn best() -> &'static dyn Kernel {
    if cfg!(feature = "library-crypto") {
        return &Portable;
    }
    static BEST: OnceLock<Box<dyn Kernel>> = OnceLock::new();
    let choose = || {
        let sound = vectorised().find(|kernel| agrees_with_portable(kernel.as_ref()));
        sound.unwrap_or_else(|| Box::new(Portable))
    };
    BEST.get_or_init(choose).as_ref()
}

/// Those that this CPU can run, fastest first.
#[cfg(target_arch = "x86_64")]
pub(crate) fn vectorised() -> impl Iterator<Item = Box<dyn Kernel>> {
    use crate::cpu::{avx2::Avx2, avx512::Avx512};
    let avx512 = <Avx512>::detect().map(|cpu| Box::new(cpu) as Box<dyn Kernel>);
    let avx2 = Avx2::detect().map(|cpu| Box::new(cpu) as Box<dyn Kernel>);
    avx512.into_iter().chain(avx2)
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn vectorised() -> impl Iterator<Item = Box<dyn Kernel>> {
    std::iter::empty()
}

/// Runs every stage on fixed noise. Real keys take too long to make, and the arithmetic is the same.
pub(crate) fn agrees_with_portable(kernel: &dyn Kernel) -> bool {
    let mut noise = vec![0; SECRET_KEY_LEN];
    Shake256::new(Portable, &[]).read(&mut noise);
    let key = noise.first_chunk().expect("it has this length");
    let matrix = Matrix::from_rows(&noise);
    let sample = |kernel: &dyn Kernel| {
        let decoder = kernel.prepare(key);
        let (ciphertext, sent) = kernel.encapsulate(&matrix, &[1; 32]);
        let received = kernel.decapsulate(&decoder, &ciphertext);
        let decoded = kernel.decode(&decoder, &ciphertext);
        (ciphertext, *sent.0, *received.0, decoded)
    };
    sample(kernel) == sample(&Portable)
}

/// Overwrites the frames that `work` used. Unlike wiping named variables, this also reaches moved
/// copies and spilled registers.
pub(crate) fn then_wipe_stack<R>(work: impl FnOnce() -> R) -> R {
    then_wipe::<STACK_BYTES, R>(work)
}

pub(crate) fn then_wipe<const BYTES: usize, R>(work: impl FnOnce() -> R) -> R {
    let result = Portable.run(work);
    Portable.run(|| {
        black_box(&mut [0u8; BYTES]);
    });
    result
}
