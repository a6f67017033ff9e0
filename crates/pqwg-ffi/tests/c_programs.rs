//! Compiles the programs in `c/` against the header and the library, and runs them.

#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;

use pqwg_core::Suite;
use pqwg_tests::{Keys, Pair};

/// Cargo puts the library beside this test.
fn compile(name: &str, library: &str, folder: &Path) -> PathBuf {
    let program = folder.join(name);
    let status = Command::new("cc")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Iinclude"])
        .arg(format!("tests/c/{name}.c"))
        .arg(std::env::current_exe().unwrap().with_file_name(library))
        .args(["-lpthread", "-ldl", "-lm", "-s", "-o"])
        .arg(&program)
        .status();
    assert!(status.unwrap().success());
    program
}

#[test]
fn every_function_works_from_c_in_every_suite() {
    let folder = tempfile::tempdir().unwrap();
    let suites: Vec<&str> = Suite::ALL.iter().map(|suite| suite.name()).collect();
    let program = compile("calls", "libpqwg_ffi.a", folder.path());
    let output = Command::new(program).args(&suites).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).lines().eq(suites));
}

#[test]
#[ignore = "needs root"]
fn a_c_program_that_ticks_each_second_pings_the_daemon() {
    let folder = tempfile::tempdir().unwrap();
    let program = compile("ping", "libpqwg_ffi.so", folder.path());
    for suite in ["wireguard", "pqwg", "l3-mlkem1024"] {
        let pair = Pair::new(suite);
        let preshared_key = Keys::generate("wireguard").private;
        let _daemon = pair.a.start_pqwgd("wg0", pair.a_conf().set("PresharedKey", &preshared_key));
        let files =
            [("own", &pair.b_keys.private), ("peer", &pair.a_keys.public), ("psk", &preshared_key)];
        let files = files.map(|(name, key)| pair.b.write(name, format!("{key}\n")));

        let mut command = pair.b.command(&program);
        let outcome = pair.b.spawn_command(command.arg("192.0.2.1").args(files)).finish();
        assert!(outcome.success(), "{suite}: {outcome}");
        assert_eq!(outcome.stdout, "sent 3000 bytes, received 3000\n");
    }
}
