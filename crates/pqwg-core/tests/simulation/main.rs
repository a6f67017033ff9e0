//! Seeded simulations on a virtual clock. A seed fixes everything, so every failure repeats.
//!
//! `PQWG_SEEDS=0..100000` runs more seeds, and `PQWG_SEEDS=17` runs one and prints its faults.
//! `mutants.sh` breaks rules of the protocol on purpose, and expects the simulator to notice.

mod failover;
mod faults;
mod hostile;
mod monitor;
mod node;
mod rotation;
mod scenario;
mod wire;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;

use pqwg_core::Suite;
use world::Counts;

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("PQWG_SEEDS") else { return default };
    let number = |text: &str| text.parse().expect("PQWG_SEEDS is a seed, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn the_invariants_hold_through_every_fault() {
    let suites = Suite::ALL.iter().map(|suite| suite.name());
    let expected = suites.chain(faults::FAULTS.map(|(name, ..)| name)).chain(EFFECTS);
    simulate(scenario::run, seeds(0..200), expected);
}

#[test]
fn keys_change_through_every_fault() {
    simulate(rotation::run, seeds(0..40), rotation::EFFECTS);
}

#[test]
fn a_client_keeps_to_the_best_hub_that_works() {
    simulate(failover::run, seeds(0..200), failover::EFFECTS);
}

fn simulate(
    run: fn(u64, bool) -> Counts,
    seeds: Range<u64>,
    expected: impl IntoIterator<Item = &'static str>,
) {
    let count = seeds.end - seeds.start;
    let (left, total, failed) = (Mutex::new(seeds), Mutex::new(Counts::new()), Mutex::new(None));
    let next = || left.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_none());
    let work = || {
        while let Some(seed) = next() {
            match catch_unwind(|| run(seed, count == 1)) {
                Ok(counts) => counts.into_iter().for_each(|(what, times)| {
                    *total.lock().unwrap().entry(what).or_default() += times;
                }),
                Err(_) => *failed.lock().unwrap() = Some(seed),
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from))
            .for_each(|_| _ = scope.spawn(work));
    });
    if let Some(seed) = failed.into_inner().unwrap() {
        panic!("to see the faults that led to this, run with PQWG_SEEDS={seed}");
    }

    let total = total.into_inner().unwrap();
    println!("{count} seeds: {total:#?}");
    // A fault that never strikes would pass for one that is survived.
    for what in expected {
        assert!(count < 40 || total.contains_key(what), "never happened: {what}");
    }
}

const EFFECTS: [&str; 13] = [
    "lost",
    "duplicated",
    "delayed over 5 s",
    "withheld",
    "damaged",
    "Dagger failure",
    "delivered out of order",
    "endpoint changed",
    "gave up",
    "cookie_required",
    "replay",
    "source_not_allowed",
    "wrong_preshared_key",
];

#[test]
fn a_seed_fixes_the_whole_run() {
    assert_eq!(scenario::run(1, false), scenario::run(1, false));
}
