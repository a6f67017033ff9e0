//! Hardening that only the binary may apply: a library must leave its process alone.
//!
//! Threads share their memory, so confining some of them raises the cost of an exploit without
//! containing one as a separate process would.

use std::io;

use rustix::process::{Resource, Rlimit, setrlimit};

/// Keeps keys out of core dumps, and on Linux away from debuggers that lack `CAP_SYS_PTRACE`.
pub fn forbid_core_dumps() -> io::Result<()> {
    let nothing = Rlimit { current: Some(0), maximum: Some(0) };
    setrlimit(Resource::Core, nothing)?;
    // The limit does not bind a `core_pattern` that pipes to a program.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}

/// The tunnel's thread hook. On Linux it takes every capability from the calling thread, and all
/// system calls but those that move packets. Elsewhere it does nothing.
pub fn confine_thread() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    linux::confine_thread().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot confine a thread: {error}"))
    })?;
    Ok(())
}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::BTreeMap;
    use std::io;
    use std::sync::Once;

    use rustix::thread::{CapabilitySet, CapabilitySets};
    use seccompiler::{
        BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
        SeccompRule, TargetArch,
    };

    pub fn confine_thread() -> io::Result<()> {
        let none = CapabilitySets {
            effective: CapabilitySet::empty(),
            permitted: CapabilitySet::empty(),
            inheritable: CapabilitySet::empty(),
        };
        rustix::thread::set_capabilities(None, none)?;
        rustix::thread::set_no_new_privs(true)?;

        let Some(filter) = filter().map_err(io::Error::other)? else {
            warn_unfiltered();
            return Ok(());
        };
        match seccompiler::apply_filter(&filter) {
            Err(seccompiler::Error::Seccomp(error))
                if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EINVAL)) =>
            {
                warn_unfiltered();
                Ok(())
            }
            outcome => outcome.map_err(io::Error::other),
        }
    }

    fn warn_unfiltered() {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| tracing::warn!("no seccomp here: system calls are not filtered"));
    }

    /// Nothing here opens a file, makes a socket, starts a thread or program, or signals another process.
    const ALLOWED: &[libc::c_long] = &[
        // Packets and log lines.
        libc::SYS_read,
        libc::SYS_write,
        libc::SYS_writev,
        libc::SYS_recvmmsg,
        libc::SYS_sendmmsg,
        libc::SYS_ppoll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll,
        // The metrics server; `ioctl` has a rule of its own.
        libc::SYS_accept4,
        libc::SYS_recvfrom,
        libc::SYS_sendto,
        // Asking for a path's MTU.
        libc::SYS_connect,
        libc::SYS_getsockopt,
        // Locks and time.
        libc::SYS_futex,
        libc::SYS_sched_yield,
        libc::SYS_clock_gettime,
        libc::SYS_clock_nanosleep,
        libc::SYS_restart_syscall,
        // Memory; `mmap` and `mprotect` have rules of their own.
        libc::SYS_brk,
        libc::SYS_madvise,
        libc::SYS_mremap,
        libc::SYS_munmap,
        // Hash tables' seeds.
        libc::SYS_getrandom,
        // Signals that land on this thread, and its end.
        libc::SYS_rt_sigreturn,
        libc::SYS_rt_sigprocmask,
        libc::SYS_rt_sigaction,
        libc::SYS_sigaltstack,
        libc::SYS_getpid,
        libc::SYS_gettid,
        libc::SYS_close,
        libc::SYS_exit,
        libc::SYS_exit_group,
    ];

    /// `None` on an architecture that the compiler of filters does not know.
    fn filter() -> Result<Option<BpfProgram>, seccompiler::BackendError> {
        let Ok(architecture) = TargetArch::try_from(std::env::consts::ARCH) else {
            return Ok(None);
        };
        let only_if = |argument, test, value| {
            let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
            SeccompRule::new(vec![condition]).map(|rule| vec![rule])
        };
        let not_executable = || only_if(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0);
        let this_process = only_if(0, SeccompCmpOp::Eq, std::process::id().into())?;

        let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
        rules.insert(libc::SYS_mmap, not_executable()?);
        rules.insert(libc::SYS_mprotect, not_executable()?);
        rules.insert(libc::SYS_tgkill, this_process);
        rules.insert(libc::SYS_ioctl, only_if(1, SeccompCmpOp::Eq, libc::FIONBIO as _)?);
        // `c_long` is narrower than `i64` on 32-bit targets.
        #[allow(clippy::useless_conversion)]
        let rules = rules.into_iter().map(|(call, rule)| (call.into(), rule));

        // Other calls fail rather than kill: glibc's allocator and the panic handler try to open
        // files, and do well without.
        let refuse = SeccompAction::Errno(libc::EPERM as u32);
        let filter =
            SeccompFilter::new(rules.collect(), refuse, SeccompAction::Allow, architecture)?;
        filter.try_into().map(Some)
    }

    #[cfg(test)]
    mod tests {
        use std::io::ErrorKind::PermissionDenied;

        #[test]
        fn a_confined_thread_computes_but_opens_and_starts_nothing() {
            let confined = std::thread::spawn(|| {
                super::confine_thread().unwrap();
                let file = std::fs::File::open("/dev/null").map(drop);
                let socket = std::net::UdpSocket::bind("127.0.0.1:0").map(drop);
                let program = std::process::Command::new("/bin/true").status().map(drop);
                let sum: usize = vec![1u8; 1 << 20].into_iter().map(usize::from).sum();
                (file, socket, program, sum)
            });
            let (file, socket, program, sum) = confined.join().unwrap();
            assert_eq!(file.unwrap_err().kind(), PermissionDenied);
            assert_eq!(socket.unwrap_err().kind(), PermissionDenied);
            assert!(program.is_err());
            assert_eq!(sum, 1 << 20);
            std::fs::File::open("/dev/null").expect("other threads are not confined");
        }
    }
}
