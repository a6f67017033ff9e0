//! The backends, and the choice between a kernel and the library for each batch.

use crate::{Key, Packet};
#[cfg(target_arch = "x86_64")]
use crate::{avx2::Avx2, avx512::Avx512, batch};

#[derive(Clone, Copy)]
pub(crate) enum Backend {
    Library,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Seal,
    Open,
}

impl Backend {
    /// What this CPU and this build can run, widest first.
    pub(crate) fn supported() -> impl Iterator<Item = Backend> {
        [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Backend::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Backend::Avx2),
            Some(Backend::Library),
        ]
        .into_iter()
        .flatten()
        .filter(|backend| crate::USES_KERNELS || matches!(backend, Backend::Library))
    }

    /// Leaves to the library the batches that it does faster, as measured on Zen 4. It opens a
    /// packet in one pass, while a kernel makes the keys, the tags and the texts one after another.
    #[inline]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(crate) fn for_batch(self, direction: Direction, packets: &[Packet<'_>]) -> Backend {
        // A kernel wins from this many packets on, or from this many bytes.
        let (count, bytes) = match (self, direction) {
            (Backend::Library, _) => (usize::MAX, usize::MAX),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx2(_), Direction::Seal) => (2, usize::MAX),
            // Its first tag overlaps with no decryption, so that must be a small part of the work.
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx2(_), Direction::Open) if is_mostly_one_jumbo(packets) => {
                return Backend::Library;
            }
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx2(_), Direction::Open) => (4, usize::MAX),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx512(_), Direction::Seal) => (2, 340),
            #[cfg(target_arch = "x86_64")]
            (Backend::Avx512(_), Direction::Open) => (3, 700),
        };
        let total = match packets {
            [only] => only.data.len(),
            _ => packets.iter().map(|packet| packet.data.len()).sum(),
        };
        let kernel_wins = packets.len() >= count || total >= bytes;
        // The kernels count a packet's blocks in 32 bits and leave the check to the library.
        if kernel_wins && u32::try_from(total).is_ok() { self } else { Backend::Library }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Backend::Library => "aws-lc-rs",
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(_) => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(_) => "AVX-512",
        }
    }

    #[inline(always)]
    pub(crate) fn seal(self, key: &Key, packets: &mut [Packet<'_>]) {
        match self {
            Backend::Library => key.library.seal(packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(cpu) => cpu.seal(&key.bytes, packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(cpu) => batch::seal(cpu, &key.bytes, packets),
        }
    }

    #[inline(always)]
    pub(crate) fn open(self, key: &Key, packets: &mut [Packet<'_>]) -> u64 {
        match self {
            Backend::Library => key.library.open(packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(cpu) => cpu.open(&key.bytes, packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(cpu) => batch::open(cpu, &key.bytes, packets),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn is_mostly_one_jumbo(packets: &[Packet<'_>]) -> bool {
    let lengths = packets.iter().map(|packet| packet.data.len());
    lengths.clone().max().is_some_and(|longest| longest > 2048 && 3 * longest > lengths.sum())
}
