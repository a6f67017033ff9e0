//! Compiles `c/saber.c` once for each instruction set.

use std::env;

/// log2 of p and of T.
const DAGGER: (&str, &str) = ("9", "3");
const SABER: (&str, &str) = ("10", "4");

const AVX2: [&str; 3] = ["-mavx2", "-mbmi", "-mbmi2"];
const AVX512: [&str; 3] = ["-mavx512f", "-mavx512bw", "-mavx512vl"];

fn main() {
    println!("cargo::rerun-if-changed=c");
    println!("cargo::rerun-if-env-changed=PQWG_CHECKOUT");
    compile("pqwg_dagger_portable", DAGGER, "8", &[], true);
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64") {
        compile("pqwg_dagger_avx2", DAGGER, "16", &AVX2, true);
        let flags = [AVX2, AVX512].concat();
        compile("pqwg_dagger_avx512", DAGGER, "32", &flags, true);
    }
    if is_in_checkout() {
        // Only the unit tests link these: Saber itself, and AVX-512's lane count on any CPU.
        compile("pqwg_saber_portable", SABER, "8", &[], false);
        compile("pqwg_dagger_wide", DAGGER, "32", &[], false);
    }
}

/// False in a dependent's build: only the repository's `.cargo/config.toml` sets the variable.
fn is_in_checkout() -> bool {
    env::var_os("PQWG_CHECKOUT").is_some()
}

fn compile(name: &str, (p_bits, t_bits): (&str, &str), lanes: &str, flags: &[&str], link: bool) {
    let mut build = cc::Build::new();
    for flag in flags {
        build.flag(flag);
    }
    build
        .file("c/saber.c")
        .std("gnu11")
        .define("KERNEL", name)
        .define("P_BITS", p_bits)
        .define("T_BITS", t_bits)
        .define("LANES", lanes)
        // Every profile gets the code whose timing and stack depth the tests have checked.
        .opt_level(3)
        .debug(false)
        .warnings(true)
        .extra_warnings(true)
        // A newer compiler's new warning must not stop a dependent's build, or a user's release build.
        .warnings_into_errors(is_in_checkout() && env::var("PROFILE").is_ok_and(|it| it == "debug"))
        .cargo_metadata(link)
        .compile(name);
}
