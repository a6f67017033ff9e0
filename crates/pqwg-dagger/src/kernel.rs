//! The builds of `c/saber.c`, and the choice among them.

use std::sync::OnceLock;

use crate::{CIPHERTEXT_LEN, PUBLIC_KEY_LEN, SECRET_LEN, SecretKey, SharedKey};

/// The table that each build exports. Its parameters fix the sizes of the buffers.
#[repr(C)]
pub(crate) struct Functions {
    pub keygen: unsafe extern "C" fn(public_key: *mut u8, secret: *mut u8, coins: *const u8),
    pub encapsulate: unsafe extern "C" fn(
        ciphertext: *mut u8,
        key: *mut u8,
        public_key: *const u8,
        coins: *const u8,
    ),
    pub decapsulate: unsafe extern "C" fn(key: *mut u8, secret: *const u8, ciphertext: *const u8),
}

unsafe extern "C" {
    safe static pqwg_dagger_portable: Functions;
    #[cfg(target_arch = "x86_64")]
    safe static pqwg_dagger_avx2: Functions;
    #[cfg(target_arch = "x86_64")]
    safe static pqwg_dagger_avx512: Functions;
}

#[cfg(test)]
#[link(name = "pqwg_dagger_wide", kind = "static")]
unsafe extern "C" {
    safe static pqwg_dagger_wide: Functions;
}

/// A build at Dagger's parameters that this CPU can run.
#[derive(Clone, Copy)]
pub(crate) struct Kernel(&'static Functions);

impl Kernel {
    /// The fastest kernel that agrees with the portable one.
    pub fn best() -> Kernel {
        static BEST: OnceLock<Kernel> = OnceLock::new();
        *BEST.get_or_init(|| {
            let portable = Kernel::portable();
            if cfg!(feature = "library-crypto") {
                return portable;
            }
            let sound = |kernel: &Kernel| kernel.sample() == portable.sample();
            Kernel::vectorised().find(sound).unwrap_or(portable)
        })
    }

    pub fn portable() -> Kernel {
        Kernel(&pqwg_dagger_portable)
    }

    /// The AVX-512 build's source and lane count, lowered by the compiler to baseline instructions.
    #[cfg(test)]
    pub fn wide_model() -> Kernel {
        Kernel(&pqwg_dagger_wide)
    }

    #[cfg(test)]
    pub fn is(self, other: Kernel) -> bool {
        std::ptr::eq(self.0, other.0)
    }

    /// Fastest first.
    #[cfg(target_arch = "x86_64")]
    pub fn vectorised() -> impl Iterator<Item = Kernel> {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("bmi1") && has!("bmi2");
        let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512vl");
        [(avx512, &pqwg_dagger_avx512), (avx2, &pqwg_dagger_avx2)]
            .into_iter()
            .filter_map(|(present, functions)| present.then_some(Kernel(functions)))
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn vectorised() -> impl Iterator<Item = Kernel> {
        std::iter::empty()
    }

    /// Every output of one exchange on fixed coins.
    fn sample(self) -> Vec<u8> {
        let (public_key, secret) = self.keygen(&[1; 64]);
        let (ciphertext, sent) = self.encapsulate(&public_key, &[2; 32]);
        let received = self.decapsulate(&secret, &ciphertext);
        [&public_key[..], &ciphertext, &sent.0[..], &received.0[..]].concat()
    }

    pub fn keygen(self, coins: &[u8; 64]) -> ([u8; PUBLIC_KEY_LEN], SecretKey) {
        let mut public_key = [0; PUBLIC_KEY_LEN];
        let mut secret = SecretKey(Box::new([0; SECRET_LEN]));
        // SAFETY: the CPU runs this build, and the buffers have Dagger's sizes.
        unsafe {
            (self.0.keygen)(public_key.as_mut_ptr(), secret.0.as_mut_ptr(), coins.as_ptr());
        }
        (public_key, secret)
    }

    pub fn encapsulate(
        self,
        public_key: &[u8; PUBLIC_KEY_LEN],
        coins: &[u8; 32],
    ) -> ([u8; CIPHERTEXT_LEN], SharedKey) {
        let mut ciphertext = [0; CIPHERTEXT_LEN];
        let mut key = SharedKey(Box::default());
        // SAFETY: the CPU runs this build, and the buffers have Dagger's sizes.
        unsafe {
            (self.0.encapsulate)(
                ciphertext.as_mut_ptr(),
                key.0.as_mut_ptr(),
                public_key.as_ptr(),
                coins.as_ptr(),
            );
        }
        (ciphertext, key)
    }

    pub fn decapsulate(self, secret: &SecretKey, ciphertext: &[u8; CIPHERTEXT_LEN]) -> SharedKey {
        let mut key = SharedKey(Box::default());
        // SAFETY: the CPU runs this build, and the buffers have Dagger's sizes.
        unsafe { (self.0.decapsulate)(key.0.as_mut_ptr(), secret.0.as_ptr(), ciphertext.as_ptr()) };
        key
    }
}
