//! AVX-512 with GFNI.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64 as isa;

use super::Cpu;
use super::avx2::Avx2;

mod vectors;

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        let wide = has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("gfni");
        Avx2::detect().filter(|_| wide).map(Avx512)
    }
}

impl Cpu for Avx512 {
    #[inline(always)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt,avx512f,avx512bw,avx512vl,gfni")]
        #[inline(never)]
        fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves these features.
        unsafe { with_avx512(work) }
    }
}
