//! Every kernel that this CPU has, the modelled AVX-512 and the portable twin, against the library.

mod poly1305;
mod wycheproof_vectors;

use pqwg_tests::secrets;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::avx512::Model;
use crate::batch;
use crate::blake2s;
use crate::dispatch::Backend;
use crate::portable::Portable;
use crate::{Key, MAX_BATCH, Packet, TAG_LEN};

#[derive(Clone, Copy)]
enum Subject {
    /// With its own choice between the library and a kernel.
    PublicInterface,
    Backend(Backend),
    ModelledAvx512,
    Portable,
}

impl Subject {
    fn all() -> impl Iterator<Item = Subject> {
        [Subject::PublicInterface, Subject::ModelledAvx512, Subject::Portable]
            .into_iter()
            .chain(Backend::supported().map(Subject::Backend))
    }

    fn name(self) -> &'static str {
        match self {
            Subject::PublicInterface => "the public interface",
            Subject::Backend(backend) => backend.name(),
            Subject::ModelledAvx512 => "modelled AVX-512",
            Subject::Portable => "the portable twin",
        }
    }

    fn seal(self, key: &Key, packets: &mut [Packet<'_>]) {
        match self {
            Subject::PublicInterface => key.seal(packets),
            Subject::Backend(backend) => backend.seal(key, packets),
            Subject::ModelledAvx512 => batch::seal(Model, &key.bytes, packets),
            Subject::Portable => batch::seal(Portable, &key.bytes, packets),
        }
    }

    fn open(self, key: &Key, packets: &mut [Packet<'_>]) -> u64 {
        match self {
            Subject::PublicInterface => key.open(packets),
            Subject::Backend(backend) => backend.open(key, packets),
            Subject::ModelledAvx512 => batch::open(Model, &key.bytes, packets),
            Subject::Portable => batch::open(Portable, &key.bytes, packets),
        }
    }
}

/// Counters and data, each packet in an allocation of its own so that valgrind sees overruns.
#[derive(Clone, PartialEq)]
struct Batch(Vec<(u64, Vec<u8>)>);

impl Batch {
    fn new(lengths: &[usize], mut seed: u64) -> Batch {
        let mut random = || {
            seed = seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            seed.rotate_left(8)
        };
        let packet = |&len| (random(), (0..len + TAG_LEN).map(|_| random() as u8).collect());
        Batch(lengths.iter().map(packet).collect())
    }

    fn packets(&mut self) -> Vec<Packet<'_>> {
        self.0.iter_mut().map(|(counter, data)| Packet { counter: *counter, data }).collect()
    }
}

/// Seals `plain`, lets `tamper` at the result, and opens it, with every subject.
fn check(key: &Key, plain: &Batch, tamper: impl FnOnce(&mut Batch)) {
    let lengths: Vec<usize> = plain.0.iter().map(|(_, data)| data.len() - TAG_LEN).collect();
    let mut sealed = plain.clone();
    key.library.seal(&mut sealed.packets());
    let mut received = sealed.clone();
    tamper(&mut received);

    for subject in Subject::all() {
        let case = format!("{} on lengths {lengths:?}", subject.name());
        let mut batch = plain.clone();
        subject.seal(key, &mut batch.packets());
        assert!(batch == sealed, "sealing differs: {case}");

        let mut batch = received.clone();
        let authentic = subject.open(key, &mut batch.packets());
        assert_eq!(authentic.unbounded_shr(lengths.len() as u32), 0, "{case}");
        for (i, &len) in lengths.iter().enumerate() {
            let intact = received.0[i] == sealed.0[i];
            let data = &batch.0[i].1;
            assert_eq!(authentic >> i & 1 == 1, intact, "packet {i}: {case}");
            if intact {
                assert!(data[..len] == plain.0[i].1[..len], "packet {i}: {case}");
            } else {
                let withheld = *data == received.0[i].1 || data.iter().all(|&byte| byte == 0);
                assert!(withheld, "forged packet {i} was decrypted: {case}");
            }
        }
    }
}

fn key() -> Key {
    Key::new(&std::array::from_fn(|i| i as u8 ^ 0xc3))
}

#[test]
fn every_length() {
    for len in 0..=2100 {
        // The company decides which route a length takes through a kernel.
        check(&key(), &Batch::new(&[len], len as u64), |_| {});
        let alike = [len, len * 3 / 4, len + 17, len, len * 7 / 8, len, len + 64];
        check(&key(), &Batch::new(&alike, len as u64), |_| {});
        check(&key(), &Batch::new(&[len, 2000, len], 1), |_| {});
        let mut among_empty = [0; 9];
        among_empty[len % 9] = len;
        check(&key(), &Batch::new(&among_empty, 2), |_| {});
    }
    check(&key(), &Batch::new(&[8960, 65_535, 1, 65_000], 3), |_| {});
}

#[test]
fn every_batch_size() {
    for size in 0..=MAX_BATCH {
        for len in [0, 64, 96, 577, 1280, 1420, 1424] {
            let mut lengths = vec![len; size];
            check(&key(), &Batch::new(&lengths, size as u64), |_| {});
            if let Some(last) = lengths.last_mut() {
                *last = len * size / (MAX_BATCH + 1);
            }
            check(&key(), &Batch::new(&lengths, size as u64), |_| {});
        }
    }
}

#[test]
fn a_forgery_in_any_lane_is_refused_alone() {
    for len in [64, 1420] {
        let plain = Batch::new(&[len; MAX_BATCH], 4);
        for lane in 0..MAX_BATCH {
            check(&key(), &plain, |batch| batch.0[lane].1[len + lane % TAG_LEN] ^= 1);
            check(&key(), &plain, |batch| batch.0[lane].1[lane * len / 64] ^= 0x80);
            check(&key(), &plain, |batch| batch.0[lane].0 ^= 1 << lane);
        }
    }
}

#[test]
fn every_bit_of_the_tag_counts() {
    for len in [0, 600] {
        for bit in 0..8 * TAG_LEN {
            check(&key(), &Batch::new(&[len; 5], 5), |batch| {
                batch.0[bit % 5].1[len + bit / 8] ^= 1 << (bit % 8);
            });
        }
    }
}

#[test]
fn packets_shorter_than_a_tag_are_refused() {
    for len in [0, 1420] {
        for kept in 0..TAG_LEN {
            check(&key(), &Batch::new(&[len; TAG_LEN], 6), |batch| batch.0[kept].1.truncate(kept));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8439),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_mix_of_lengths_and_forgeries(
        key: [u8; 32],
        seed: u64,
        forged: [u64; 2],
        lengths in (1..2000usize)
            .prop_flat_map(|limit| prop::collection::vec(0..limit, 0..=MAX_BATCH)),
    ) {
        check(&Key::new(&key), &Batch::new(&lengths, seed), |batch| {
            for (i, (_, data)) in batch.0.iter_mut().enumerate() {
                let at = seed as usize % data.len();
                data[at] ^= ((forged[0] & forged[1]) >> i & 1) as u8;
            }
        });
    }
}

#[test]
fn a_small_stack_is_enough() {
    let work = || check(&key(), &Batch::new(&[1420; MAX_BATCH], 7), |_| {});
    let thread = std::thread::Builder::new().stack_size(96 << 10).spawn(work);
    assert!(thread.is_ok_and(|thread| thread.join().is_ok()));
}

#[test]
#[should_panic(expected = "no room for its tag")]
fn sealing_needs_room_for_the_tag() {
    key().seal(&mut [Packet { counter: 0, data: &mut [0; TAG_LEN - 1] }]);
}

/// `.ci/constant-time` runs this under valgrind. The library is not ours to check, and the model
/// branches on purpose, to catch overflow.
#[test]
fn constant_time() {
    assert_has_kernels();
    let mut key = key();
    secrets::conceal(&mut *key.bytes);
    let (tag, digest) = blake2s::Hmac::new(&key.bytes).tag_and_hash(&[&*key.bytes], &[&*key.bytes]);
    assert_ne!(secrets::reveal(&blake2s::mac(&tag, &digest)), [0; 16]);
    blake2s::tests::hash_on_every_backend(&key.bytes);
    let kernels = Backend::supported().filter(|backend| !matches!(backend, Backend::Library));
    for subject in kernels.map(Subject::Backend).chain([Subject::Portable]) {
        for lengths in [[1, 16, 63, 64, 65, 130], [1420, 1424, 700, 1, 513, 2000]] {
            let plain = Batch::new(&lengths.repeat(3), 1);
            let mut batch = plain.clone();
            batch.0.iter_mut().for_each(|(_, data)| secrets::conceal(data));
            subject.seal(&key, &mut batch.packets());
            batch.0[0].1[0] ^= 1;
            assert_eq!(subject.open(&key, &mut batch.packets()), (1 << plain.0.len()) - 2);
            for ((_, opened), (_, sent)) in batch.0.iter().zip(&plain.0).skip(1) {
                let text = ..sent.len() - TAG_LEN;
                assert_eq!(secrets::reveal(&opened[text]), sent[text], "{}", subject.name());
            }
        }
    }
}

/// A build without them would pass every other test.
fn assert_has_kernels() {
    #[cfg(all(target_arch = "x86_64", not(feature = "library-crypto")))]
    assert!(crate::avx2::Avx2::detect().is_none() || crate::backend_names().count() > 1);
}

#[test]
#[cfg(feature = "library-crypto")]
fn no_kernel_runs_with_library_crypto() {
    assert_eq!(crate::backend_names().collect::<Vec<_>>(), ["aws-lc-rs"]);
}
