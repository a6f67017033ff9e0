//! The `pqwgd` command, as far as it goes without root.

mod basics;
mod hub;
mod keys;
mod peers;
mod proxy;
mod released;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// A folder to work in.
struct Folder(tempfile::TempDir);

struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
        self.set_mode(name, 0o600);
    }

    fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }

    fn set_mode(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Only spaces separate the arguments.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pqwgd"));
        command
            .args(line.split(' ').filter(|word| !word.is_empty()))
            .current_dir(self.0.path())
            .env_clear();
        command
    }

    fn feed(&self, line: &str, input: &str) -> Finished {
        let mut command = self.command(line);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Finished {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    fn succeed(&self, line: &str) -> Finished {
        let ran = self.feed(line, "");
        assert_eq!(ran.code, Some(0), "pqwgd {line}: {}", ran.stderr);
        ran
    }

    #[track_caller]
    fn fail(&self, line: &str, code: i32, words: &str) {
        let ran = self.feed(line, "");
        assert_eq!((ran.code, &*ran.stdout), (Some(code), ""), "pqwgd {line}: {}", ran.stderr);
        assert!(ran.stderr.contains(words), "pqwgd {line}: {}", ran.stderr);
    }

    /// Standard output is a device that is always full or, where there is none, not writable.
    fn with_failing_output(&self, line: &str) -> std::process::Output {
        let full = fs::File::options()
            .write(true)
            .open("/dev/full")
            .or_else(|_| fs::File::open("/dev/null"));
        self.command(line).stdout(full.unwrap()).output().unwrap()
    }
}
