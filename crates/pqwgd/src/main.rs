//! The `pqwgd` command.

// Once cli/{run,demo,logging,sandbox}.rs and `pqwgd::internal::client` exist, this file is:
//     mod cli;
//     fn main() -> std::process::ExitCode { cli::main() }
// cli/mod.rs calls `run::run(&RunArgs) -> Outcome` and `demo::run(&DemoArgs) -> Outcome`.
fn main() {}
