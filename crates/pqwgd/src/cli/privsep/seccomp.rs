//! The network process's system-call filter. Nothing on it opens a file, makes a socket, starts a
//! process or program, or signals another process.

use std::collections::BTreeMap;
use std::io;

use libc::{c_int, c_long};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

const ALLOWED: &[c_long] = &[
    // Packets, connections that others make, the parent and the log.
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_accept4,
    libc::SYS_getsockname,
    libc::SYS_getpeername,
    libc::SYS_getsockopt,
    libc::SYS_close,
    // Asking for a path's MTU, and dialling on a TCP socket that the parent made.
    libc::SYS_connect,
    // Waiting and waking.
    libc::SYS_ppoll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_pipe2,
    libc::SYS_timerfd_create,
    libc::SYS_timerfd_settime,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_restart_syscall,
    // Memory and random bytes.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_getrandom,
    // Threads, from start to end. A second filter refuses `clone3`.
    libc::SYS_clone3,
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_sched_getaffinity,
    libc::SYS_rt_sigreturn,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigaction,
    libc::SYS_sigaltstack,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// Filters the calling thread and those that it starts. Returns whether the system could.
pub(super) fn install() -> io::Result<bool> {
    let Ok(architecture) = TargetArch::try_from(std::env::consts::ARCH) else { return Ok(false) };
    for filter in filters(architecture).map_err(io::Error::other)? {
        match seccompiler::apply_filter(&filter) {
            // An old or small kernel, an emulator, or a container's own filter.
            Err(seccompiler::Error::Seccomp(_)) => return Ok(false),
            outcome => outcome.map_err(io::Error::other)?,
        }
    }
    Ok(true)
}

fn filters(architecture: TargetArch) -> Result<[BpfProgram; 2], BackendError> {
    use SeccompCmpOp::{Eq, MaskedEq};
    let rule = |conditions: &[(u8, SeccompCmpOp, u64)]| {
        let conditions = conditions.iter().map(|(argument, test, value)| {
            SeccompCondition::new(*argument, SeccompCmpArgLen::Dword, test.clone(), *value)
        });
        SeccompRule::new(conditions.collect::<Result<_, _>>()?)
    };
    let not_executable = rule(&[(2, MaskedEq(libc::PROT_EXEC as u64), 0)])?;
    let thread = libc::CLONE_THREAD as u64;
    let option = |level: c_int, name: c_int| rule(&[(1, Eq, level as u64), (2, Eq, name as u64)]);
    let with_rules = [
        (libc::SYS_mmap, not_executable.clone()),
        (libc::SYS_mprotect, not_executable),
        (libc::SYS_clone, rule(&[(0, MaskedEq(thread), thread)])?),
        (libc::SYS_tgkill, rule(&[(0, Eq, std::process::id().into())])?),
        (libc::SYS_prctl, rule(&[(0, Eq, libc::PR_SET_NAME as u64)])?),
        (libc::SYS_ioctl, rule(&[(1, Eq, libc::FIONBIO as _)])?),
        (libc::SYS_setsockopt, option(libc::SOL_SOCKET, libc::SO_SNDBUF)?),
        (libc::SYS_setsockopt, option(libc::IPPROTO_IP, libc::IP_MTU_DISCOVER)?),
        (libc::SYS_setsockopt, option(libc::IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER)?),
        (libc::SYS_fcntl, rule(&[(1, Eq, libc::F_DUPFD_CLOEXEC as u64)])?),
        // Debug builds check descriptors with these.
        (libc::SYS_fcntl, rule(&[(1, Eq, libc::F_GETFD as u64)])?),
        (libc::SYS_fcntl, rule(&[(1, Eq, libc::F_GETFL as u64)])?),
    ];
    let mut allowed: BTreeMap<_, Vec<_>> = ALLOWED.iter().map(|&it| (number(it), vec![])).collect();
    for (call, rule) in with_rules {
        allowed.entry(number(call)).or_default().push(rule);
    }
    // A filter can't read the flags of `clone3`. Told that it is missing, glibc uses `clone`.
    let clone3 = BTreeMap::from([(number(libc::SYS_clone3), vec![])]);
    let fail = |errno| SeccompAction::Errno(errno as u32);
    Ok([
        SeccompFilter::new(clone3, SeccompAction::Allow, fail(libc::ENOSYS), architecture)?
            .try_into()?,
        // Other calls fail rather than kill: glibc's allocator and the panic handler try to open
        // files, and do well without.
        SeccompFilter::new(allowed, fail(libc::EPERM), SeccompAction::Allow, architecture)?
            .try_into()?,
    ])
}

// `c_long` is narrower than `i64` on 32-bit targets.
#[allow(clippy::useless_conversion)]
fn number(call: c_long) -> i64 {
    call.into()
}

#[test]
fn a_filtered_thread_and_its_threads_compute_but_open_and_start_nothing() {
    let attempts = || {
        let file = std::fs::File::open("/dev/null").map(drop);
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").map(drop);
        let program = std::process::Command::new("/bin/true").status().map(drop);
        let sum: usize = vec![1u8; 1 << 20].into_iter().map(usize::from).sum();
        ([file, socket, program].map(|outcome| outcome.unwrap_err().kind()), sum)
    };
    let filtered = std::thread::spawn(move || {
        assert!(install().unwrap());
        std::thread::spawn(attempts).join().unwrap()
    });
    assert_eq!(filtered.join().unwrap(), ([io::ErrorKind::PermissionDenied; 3], 1 << 20));
    std::fs::File::open("/dev/null").expect("other threads are not filtered");
}
