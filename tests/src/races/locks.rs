//! Stand-ins for parking_lot's locks. Outside [`together`](super::together) they are those locks.

#![allow(missing_docs, reason = "the items are parking_lot's")]

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::lock_api::{self, GuardNoSend, RawRwLock as _};

use super::IS_SCHEDULED;

pub type Mutex<T> = lock_api::Mutex<Raw, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Raw, T>;
pub type RwLock<T> = lock_api::RwLock<Raw, T>;
pub type RwLockUpgradableReadGuard<'a, T> = lock_api::RwLockUpgradableReadGuard<'a, Raw, T>;

pub struct Raw {
    lock: parking_lot::RawRwLock,
    /// They hold up new readers, so that a thread which reads twice can deadlock, as it really could.
    waiting_writers: AtomicUsize,
}

#[derive(Default)]
pub struct Condvar {
    notifications: AtomicUsize,
}

fn acquire(attempt: impl Fn() -> bool, block: impl FnOnce()) {
    if !IS_SCHEDULED.get() || std::thread::panicking() {
        return block();
    }
    // To shuttle this is only a chance to switch, while a yield also lowers the thread's priority.
    shuttle::thread::sleep(Duration::ZERO);
    while !attempt() {
        shuttle::thread::yield_now();
    }
}

impl Raw {
    fn acquire_to_write(&self, attempt: impl Fn() -> bool, block: impl FnOnce()) {
        self.waiting_writers.fetch_add(1, SeqCst);
        acquire(attempt, block);
        self.waiting_writers.fetch_sub(1, SeqCst);
    }
}

// SAFETY: each method returns only once the same method of the real lock has succeeded.
unsafe impl lock_api::RawRwLock for Raw {
    const INIT: Raw =
        Raw { lock: parking_lot::RawRwLock::INIT, waiting_writers: AtomicUsize::new(0) };
    type GuardMarker = GuardNoSend;

    fn lock_shared(&self) {
        let attempt = || self.waiting_writers.load(SeqCst) == 0 && self.try_lock_shared();
        acquire(attempt, || self.lock.lock_shared());
    }

    fn try_lock_shared(&self) -> bool {
        self.lock.try_lock_shared()
    }

    unsafe fn unlock_shared(&self) {
        // SAFETY: the caller holds it.
        unsafe { self.lock.unlock_shared() }
    }

    fn lock_exclusive(&self) {
        self.acquire_to_write(|| self.try_lock_exclusive(), || self.lock.lock_exclusive());
    }

    fn try_lock_exclusive(&self) -> bool {
        self.lock.try_lock_exclusive()
    }

    unsafe fn unlock_exclusive(&self) {
        // SAFETY: the caller holds it.
        unsafe { self.lock.unlock_exclusive() }
    }
}

// SAFETY: as above.
unsafe impl lock_api::RawRwLockUpgrade for Raw {
    fn lock_upgradable(&self) {
        acquire(|| self.try_lock_upgradable(), || self.lock.lock_upgradable());
    }

    fn try_lock_upgradable(&self) -> bool {
        self.lock.try_lock_upgradable()
    }

    unsafe fn unlock_upgradable(&self) {
        // SAFETY: the caller holds it.
        unsafe { self.lock.unlock_upgradable() }
    }

    unsafe fn upgrade(&self) {
        // SAFETY: the caller holds it.
        self.acquire_to_write(|| unsafe { self.try_upgrade() }, || unsafe { self.lock.upgrade() });
    }

    unsafe fn try_upgrade(&self) -> bool {
        // SAFETY: the caller holds it.
        unsafe { self.lock.try_upgrade() }
    }
}

// SAFETY: a lock that is only ever taken to write is a mutex.
unsafe impl lock_api::RawMutex for Raw {
    const INIT: Raw = <Raw as lock_api::RawRwLock>::INIT;
    type GuardMarker = GuardNoSend;

    fn lock(&self) {
        self.lock_exclusive();
    }

    fn try_lock(&self) -> bool {
        self.try_lock_exclusive()
    }

    unsafe fn unlock(&self) {
        // SAFETY: the caller holds it.
        unsafe { self.unlock_exclusive() }
    }
}

impl Condvar {
    pub fn notify_all(&self) {
        self.notifications.fetch_add(1, SeqCst);
    }

    pub fn wait_while<T>(&self, guard: &mut MutexGuard<T>, condition: impl Fn(&mut T) -> bool) {
        while condition(guard) {
            let before = self.notifications.load(SeqCst);
            let is_notified = || self.notifications.load(SeqCst) != before;
            let spin = || {
                while !is_notified() {
                    std::thread::yield_now();
                }
            };
            MutexGuard::unlocked(guard, || acquire(is_notified, spin));
        }
    }
}
