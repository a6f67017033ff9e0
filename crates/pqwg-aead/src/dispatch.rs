//! Chooses the code for this CPU, once, and then for each batch.

use std::sync::LazyLock;

use zeroize::Zeroizing;

use crate::{Key, Packet, TAG_LEN, library};
#[cfg(target_arch = "x86_64")]
use crate::{avx2::Avx2, avx512::Avx512};

#[derive(Clone, Copy)]
pub(crate) enum Backend {
    Library,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

/// With fewer packets than this, the library is faster: our kernels pay for lanes that stay
/// empty. Measured with AVX2 on Zen 3.
const MIN_PACKETS: usize = 4;

impl Backend {
    /// What this CPU can run, fastest first.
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
    }

    /// The fastest backend that works here. A kernel that a compiler, an emulator or a CPU gets
    /// wrong then costs speed, not security.
    pub(crate) fn best() -> Backend {
        static BEST: LazyLock<Backend> = LazyLock::new(|| {
            Backend::supported()
                .find(|&backend| {
                    agrees_with_library(
                        |key, packets| backend.seal(key, packets),
                        |key, packets| backend.open(key, packets),
                    )
                })
                .unwrap_or(Backend::Library)
        });
        *BEST
    }

    pub(crate) fn for_batch(self, packets: &[Packet<'_>]) -> Backend {
        // The kernels count a packet's blocks in 32 bits and leave the check to the library.
        let is_huge = |packet: &Packet<'_>| u32::try_from(packet.data.len()).is_err();
        if packets.len() < MIN_PACKETS || packets.iter().any(is_huge) {
            Backend::Library
        } else {
            self
        }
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

    pub(crate) fn seal(self, key: &Key, packets: &mut [Packet<'_>]) {
        match self {
            Backend::Library => key.library.seal(packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(cpu) => cpu.seal(&key.bytes, packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(cpu) => cpu.seal(&key.bytes, packets),
        }
    }

    pub(crate) fn open(self, key: &Key, packets: &mut [Packet<'_>]) -> u64 {
        match self {
            Backend::Library => key.library.open(packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2(cpu) => cpu.open(&key.bytes, packets),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512(cpu) => cpu.open(&key.bytes, packets),
        }
    }
}

/// Seals and opens a batch of short packets and one of long packets, each wider than any kernel
/// and with one forgery.
pub(crate) fn agrees_with_library(
    seal: impl Fn(&Key, &mut [Packet<'_>]),
    open: impl Fn(&Key, &mut [Packet<'_>]) -> u64,
) -> bool {
    const PACKETS: usize = 19;
    const FORGED: usize = 5;
    let bytes = std::array::from_fn(|i| (i as u8).wrapping_mul(167) ^ 0x5a);
    let key = Key {
        bytes: Zeroizing::new(bytes),
        library: library::Key::new(&bytes),
        backend: Backend::Library,
    };
    [7, 83].into_iter().all(|step| {
        let plain: Vec<Vec<u8>> = (0..PACKETS)
            .map(|i| (0..i * step + TAG_LEN).map(|at| (at + i) as u8).collect())
            .collect();
        let (mut ours, mut theirs) = (plain.clone(), plain);
        seal(&key, &mut numbered(&mut ours));
        key.library.seal(&mut numbered(&mut theirs));
        let sealed_alike = ours == theirs;

        ours[FORGED][0] ^= 1;
        theirs[FORGED][0] ^= 1;
        let authentic = open(&key, &mut numbered(&mut ours));
        sealed_alike
            && authentic == key.library.open(&mut numbered(&mut theirs))
            && (0..PACKETS).all(|i| i == FORGED || ours[i] == theirs[i])
    })
}

fn numbered(buffers: &mut [Vec<u8>]) -> Vec<Packet<'_>> {
    // The counters cross from one half of the nonce into the other.
    (0x0123_4567_ffff_fff8..).zip(buffers).map(|(counter, data)| Packet { counter, data }).collect()
}
