//! The benchmarks' command lines.

use std::collections::HashMap;
use std::process::exit;

/// Whether criterion was asked to measure, rather than to list, test or profile its cases.
pub fn criterion_measures() -> bool {
    let has = |flag: &str| std::env::args().any(|argument| argument.starts_with(flag));
    has("--bench") && !["--list", "--test", "--profile-time"].into_iter().any(has)
}

/// For the benchmarks that don't use criterion, options of the form `--name VALUE`. `--only` picks
/// rows, and the others are whole numbers.
pub struct Options {
    only: Option<Vec<String>>,
    numbers: HashMap<&'static str, u32>,
}

impl Options {
    /// Reads the command line, or exits with the usage. `numbers` gives each option's name,
    /// default and meaning.
    pub fn parse(rows: &[&str], numbers: &[(&'static str, u32, &str)]) -> Options {
        let mut arguments: Vec<String> = std::env::args().skip(1).collect();
        // `cargo test --all-targets` runs benchmarks too, without this flag and without root.
        if !arguments.iter().any(|argument| argument == "--bench") {
            exit(0);
        }
        arguments.retain(|argument| argument != "--bench");
        Options::from_arguments(&arguments, rows, numbers).unwrap_or_else(|problem| {
            eprintln!("{problem}\n\n  --only ROW,ROW\n      from: {}", rows.join(", "));
            for (name, default, meaning) in numbers {
                eprintln!("  {name} N\n      {meaning} (default {default})");
            }
            exit(2)
        })
    }

    fn from_arguments(
        arguments: &[String],
        rows: &[&str],
        numbers: &[(&'static str, u32, &str)],
    ) -> Result<Options, String> {
        let mut options = Options {
            only: None,
            numbers: numbers.iter().map(|&(name, default, _)| (name, default)).collect(),
        };
        for pair in arguments.chunks(2) {
            match pair {
                [name, list] if name == "--only" => {
                    if let Some(unknown) = list.split(',').find(|row| !rows.contains(row)) {
                        return Err(format!("no row is called {unknown:?}"));
                    }
                    options.only = Some(list.split(',').map(str::to_owned).collect());
                }
                [name, value] if options.numbers.contains_key(name.as_str()) => {
                    let number = value.parse().ok().filter(|&number| number > 0);
                    let number = number.ok_or(format!("{name} takes a number above 0"))?;
                    *options.numbers.get_mut(name.as_str()).expect("it was just found") = number;
                }
                _ => return Err("The options are:".into()),
            }
        }
        Ok(options)
    }

    /// Whether to measure this row.
    pub fn wants(&self, row: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only.iter().any(|name| name == row))
    }

    /// The value of one of the options given to [`Options::parse`].
    pub fn number(&self, name: &str) -> u32 {
        self.numbers[name]
    }
}
