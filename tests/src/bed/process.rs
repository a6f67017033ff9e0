//! Programs that run in a host, and what they print.

use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use crate::{Host, PATIENCE, wait_for, wait_until, within};

/// How many of its last lines a process shows when a test fails.
const LINES_SHOWN: usize = 60;

/// A running program. Dropping it kills it, and shows its output if the test is failing.
#[must_use = "dropping a process kills it"]
pub struct Process {
    label: String,
    child: Child,
    stdout: File,
    stderr: File,
    host: Host,
}

/// How a program ended.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Process {
    #[track_caller]
    pub(crate) fn start(host: &Host, label: &str, command: &mut Command) -> Self {
        // Files, since a pipe could fill up, or be held open by a daemon that forked.
        let mut start = || {
            let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
            command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
            let child = command.spawn()?;
            std::io::Result::Ok(Self {
                label: label.into(),
                child,
                stdout,
                stderr,
                host: host.clone(),
            })
        };
        match start() {
            Ok(process) => process,
            Err(error) => panic!("[{}] cannot start `{label}`: {error}", host.name()),
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits until it has printed `text`, on either stream.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("`{}` prints {text:?}", self.label), || {
            self.log().contains(text) || self.stdout().contains(text)
        });
    }

    /// Whether it has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// Sends it a signal, such as `libc::SIGHUP`, unless it has exited.
    pub fn signal(&mut self, signal: libc::c_int) {
        if self.is_running() {
            // SAFETY: kill takes only numbers. The child is not yet reaped, so the id is still its.
            unsafe { libc::kill(self.id() as libc::pid_t, signal) };
        }
    }

    /// Runs `task` while its whole [`family`](Self::family) is stopped.
    pub fn while_stopped<T>(&self, task: impl FnOnce() -> T) -> T {
        let ids: Vec<_> = self.family().iter().map(u32::to_string).collect();
        self.host.run(&format!("kill -STOP {}", ids.join(" ")));
        let result = task();
        self.host.run(&format!("kill -CONT {}", ids.join(" ")));
        result
    }

    /// Waits for it to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("`{}` exits", self.label), || self.status())
    }

    /// Waits for it to exit, and returns all that it printed.
    #[track_caller]
    pub fn finish(self) -> Outcome {
        self.finish_within(2 * PATIENCE)
    }

    /// [`Process::finish`] with a limit of the caller's.
    #[track_caller]
    pub fn finish_within(mut self, limit: Duration) -> Outcome {
        let Some(status) = within(limit, || self.status()) else {
            panic!("`{}` still runs after {limit:?}", self.label);
        };
        Outcome { status, stdout: self.stdout(), stderr: self.log() }
    }

    /// Sends SIGTERM, and requires exit status 0.
    #[track_caller]
    pub fn stop(mut self) -> Outcome {
        self.signal(libc::SIGTERM);
        let status = self.wait();
        assert!(status.success(), "`{}` ended with {status}", self.label);
        self.finish()
    }

    /// Sends SIGKILL, and waits until it is gone.
    #[track_caller]
    pub fn kill(mut self) -> Outcome {
        let family = self.family();
        self.signal(libc::SIGKILL);
        // A daemon's network process follows by itself. A zombie counts as one thread.
        let is_gone = |&id: &u32| {
            status_field(id, "Threads:").is_none_or(|threads| threads == 1 && !has_descriptors(id))
        };
        let is_ours = |id: &&u32| is_network_process(**id);
        wait_until("it is gone", || family.iter().filter(is_ours).all(is_gone));
        self.finish()
    }

    /// The id of a daemon's network process.
    #[track_caller]
    pub fn network_id(&self) -> u32 {
        self.family().into_iter().find(|&id| is_network_process(id)).expect("the daemon has split")
    }

    /// The ids of the process and of all its running descendants.
    pub fn family(&self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").expect("/proc is mounted");
        let ids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let parents: Vec<(u32, u64)> =
            ids.filter_map(|id| Some((id, status_field(id, "PPid:")?))).collect();
        let mut family = vec![self.id()];
        let mut searched = 0;
        while let Some(&member) = family.get(searched) {
            let children = parents.iter().filter(|(_, parent)| *parent == u64::from(member));
            family.extend(children.map(|(id, _)| id));
            searched += 1;
        }
        family
    }

    /// The resident memory of its [`family`](Self::family), in bytes. Pages that they share count
    /// once for each.
    pub fn memory(&self) -> u64 {
        self.memory_field("VmRSS:")
    }

    /// The same, at each member's peak.
    pub fn peak_memory(&self) -> u64 {
        self.memory_field("VmHWM:")
    }

    fn memory_field(&self, name: &str) -> u64 {
        assert!(status_field(self.id(), name).is_some(), "`{}` is not running", self.label);
        1024 * self.family().into_iter().filter_map(|id| status_field(id, name)).sum::<u64>()
    }

    /// The CPU time that all threads of its [`family`](Self::family) have used.
    pub fn cpu_time(&self) -> Duration {
        assert!(cpu_time(self.id()).is_some(), "`{}` is not running", self.label);
        self.family().into_iter().filter_map(cpu_time).sum()
    }

    /// The writable memory of its [`family`](Self::family), with a label for each region.
    pub fn writable_memory(&self) -> Vec<(String, Vec<u8>)> {
        let read = |id: u32| {
            let memory = File::open(format!("/proc/{id}/mem")).expect("root may read it");
            let maps = fs::read_to_string(format!("/proc/{id}/maps")).expect("it is running");
            let region = |line: &str| {
                let (start, end) = line.split_once(" rw")?.0.split_once('-')?;
                let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
                let mut bytes = vec![0; (end? - start?) as usize];
                memory.read_exact_at(&mut bytes, start?).expect("it is stopped");
                let role = if is_network_process(id) { "network process" } else { "parent" };
                Some((format!("{role}, {line}"), bytes))
            };
            maps.lines().filter_map(region).collect::<Vec<_>>()
        };
        self.while_stopped(|| self.family().into_iter().flat_map(read).collect())
    }

    /// One of its files under `/proc`, such as `status`.
    pub fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.id()))
            .unwrap_or_else(|error| panic!("`{}` has no {name}: {error}", self.label))
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("only this handle reaps the child")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("---- [{}] {} ----", self.host.name(), self.label);
            for text in [self.stdout(), self.log()] {
                let skipped = text.lines().count().saturating_sub(LINES_SHOWN);
                text.lines().skip(skipped).for_each(|line| eprintln!("{line}"));
            }
        }
    }
}

impl Outcome {
    /// Whether it exited with status 0.
    pub fn success(&self) -> bool {
        self.status.success()
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}{}", self.status, self.stdout, self.stderr)
    }
}

/// The number after `name` in a process's `status` file.
fn status_field(id: u32, name: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().next()?.parse().ok()
}

fn is_network_process(id: u32) -> bool {
    fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name == "pqwgd-net\n")
}

/// False only once the kernel has finished closing them.
fn has_descriptors(id: u32) -> bool {
    fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|it| !it.contains("\nState:\tZ"))
}

fn cpu_time(id: u32) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both calls write only to the variables that they are given.
    let read = unsafe {
        libc::clock_getcpuclockid(id as libc::pid_t, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Reads by position, since the child shares the file's offset.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().map_or(0, |file| file.len() as usize)];
    file.read_exact_at(&mut bytes, 0).expect("a log only grows");
    String::from_utf8_lossy(&bytes).into_owned()
}
