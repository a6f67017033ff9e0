//! Starting processes, and what they inherit.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use rustix::stdio;

/// The link in `/proc` is the running program even after an upgrade has replaced its file. Without
/// it, the path that started us still holds, since the daemon never changes its directory.
#[cfg(target_os = "linux")]
pub fn own_program() -> io::Result<PathBuf> {
    use std::ffi::{CStr, OsStr, c_char};
    use std::os::unix::ffi::OsStrExt;

    let running = PathBuf::from("/proc/self/exe");
    if running.exists() {
        return Ok(running);
    }
    // Before Linux 6.4, rustix needs `/proc` for this, and panics without.
    // SAFETY: this only reads what the kernel handed to the process.
    let started_as = unsafe { libc::getauxval(libc::AT_EXECFN) } as *const c_char;
    if started_as.is_null() {
        return Err(io::Error::other("cannot find our own program without /proc"));
    }
    // SAFETY: it is a C string at the top of the first stack, which lasts as long as the process.
    std::path::absolute(OsStr::from_bytes(unsafe { CStr::from_ptr(started_as) }.to_bytes()))
}

#[cfg(not(target_os = "linux"))]
pub fn own_program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// A bare chroot may lack it, so the error names it.
pub fn open_null() -> io::Result<File> {
    let null = File::options().read(true).write(true).open("/dev/null");
    null.map_err(|error| io::Error::other(format!("cannot open /dev/null: {error}")))
}

/// Keeps keys out of core dumps, and on Linux away from debuggers that lack `CAP_SYS_PTRACE`.
pub fn forbid_core_dumps() -> io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // The limit does not bind a `core_pattern` that pipes to a program.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}

/// Raises the limit on open descriptors to `wanted`, or as near as we may.
pub fn allow_descriptors(wanted: u64) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|now| now.max(wanted).min(maximum.unwrap_or(u64::MAX)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// Takes over a descriptor that our caller left open. The process must have opened nothing yet,
/// and must claim each number once.
pub fn claim_inherited(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: this only sets a flag, and fails if the descriptor is not open.
    let is_open = unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } != -1;
    // SAFETY: it is open, and was inherited: nothing in this process owns it.
    is_open.then(|| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// `None` in the child. The process must not have started a thread yet.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the process has one thread, so the child inherits no lock that another holds.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}

/// Runs `main` in a [`fork`] whose only descriptors are `socket`, and `log` for its output. It
/// ignores the signals that `pkill` sends to us both, and leaves our caller's process group.
pub fn fork_isolated(
    socket: &UnixStream,
    log: &PipeWriter,
    main: fn(UnixStream) -> u8,
) -> io::Result<Pid> {
    if let Some(child) = fork()? {
        return Ok(child);
    }
    let isolate_and_run = || -> io::Result<u8> {
        rustix::process::setpgid(None, None)?;
        stdio::dup2_stdin(socket)?;
        stdio::dup2_stdout(log)?;
        stdio::dup2_stderr(log)?;
        // SAFETY: `main` captures nothing and this function never returns, so whatever owns the
        // closed descriptors is never used or dropped. The other calls take only numbers.
        unsafe {
            close_from(libc::STDERR_FILENO + 1);
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2]
            {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
        Ok(main(io::stdin().as_fd().try_clone_to_owned()?.into()))
    };
    let status = catch_unwind(AssertUnwindSafe(isolate_and_run));
    std::process::exit(status.map_or(1, |status| status.unwrap_or(1)).into())
}

/// # Safety
/// Nothing may use the descriptors afterwards.
unsafe fn close_from(first: RawFd) {
    // SAFETY: the caller's promise; and these calls take only numbers.
    unsafe {
        #[cfg(target_os = "linux")]
        if libc::syscall(libc::SYS_close_range, first, libc::c_uint::MAX, 0) == 0 {
            return;
        }
        // Containers set limits in the billions.
        for fd in first..libc::getdtablesize().min(1 << 16) {
            libc::close(fd);
        }
    }
}

/// Has the kernel kill the command's process when the thread that starts it ends.
#[cfg(target_os = "linux")]
pub fn kill_with_parent(command: &mut std::process::Command) {
    use std::os::unix::process::CommandExt;

    use rustix::process::{Signal, set_parent_process_death_signal};
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// Becomes this user for good, in this group and no other.
pub fn change_user(uid: u32, gid: u32) -> io::Result<()> {
    // SAFETY: the first call reads one group; the others take only numbers.
    let is_changed = unsafe {
        libc::setgroups(1, &gid) == 0 && libc::setgid(gid) == 0 && libc::setuid(uid) == 0
    };
    if is_changed { Ok(()) } else { Err(io::Error::last_os_error()) }
}
