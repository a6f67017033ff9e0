//! The `pqwgd` command.

fn main() {}
