//! Runs real code on threads whose order shuttle chooses.
//!
//! The code under test takes its locks from [`locks`]. A thread can be switched away before it takes
//! any of them, so an atomic operation counts as part of the step around it.

pub mod locks;

use std::cell::Cell;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};

thread_local! {
    /// Shuttle's threads all run on the one that called it.
    static IS_SCHEDULED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `test` under 200 schedules, or as many as `$PQWG_SCHEDULES` says. Half switch at random. The
/// others switch rarely, and so find the races that need one thread to stall for long.
pub fn explore(test: impl Fn() + Clone + Send + Sync + 'static) {
    let schedules: usize =
        std::env::var("PQWG_SCHEDULES").map_or(200, |count| count.parse().expect("a number"));
    let mut config = Config::new();
    config.stack_size = 8 << 20;
    config.failure_persistence = FailurePersistence::None;
    Runner::new(RandomScheduler::new_from_seed(1, schedules / 2), config.clone()).run(test.clone());
    Runner::new(PctScheduler::new_from_seed(1, 3, schedules / 2), config).run(test);
}

/// Within [`explore`], runs each task on a thread. One that waits for ever fails the test.
pub fn together<T: Send, const N: usize>(tasks: [&(dyn Fn() -> T + Sync); N]) -> [T; N] {
    IS_SCHEDULED.set(true);
    let results = shuttle::thread::scope(|scope| {
        let threads = tasks.map(|task| scope.spawn(task));
        threads.map(|thread| thread.join().expect("shuttle passes a panic on"))
    });
    IS_SCHEDULED.set(false);
    results
}
