//! `reload`, and the reload that follows an edit.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::api::uapi::client::{self, ClientError};
use crate::api::uapi::paths;
use crate::config::name;
use crate::sys::file::is_same_path;
use crate::{Error, Status};

use super::run_file::RunFile;
use super::{Outcome, output, unreachable};

pub fn run(interface: &str) -> Outcome {
    unreachable::note_if_elsewhere(interface);
    let report = client::reload(&paths::find_socket(interface)).map_err(|error| match error {
        ClientError::Refused(why) => format!("{interface} keeps its configuration: {why}"),
        error => format!("{interface}: {}", unreachable::cause(interface, &error)),
    })?;
    // Standard output stays as scripts know it.
    output::print(format_args!("Reloaded {interface}.\n"))?;
    if let Some(report) = report {
        report.changes.iter().for_each(|change| output::note(format_args!("  {change}")));
        if report.changes.is_empty() && report.warnings.is_empty() {
            output::note("  no change");
        }
        report.warnings.iter().for_each(output::warn);
    }
    Ok(())
}

/// The tunnels that run from one file.
#[derive(Default)]
pub struct Running {
    pub tunnels: Vec<(String, Status)>,
    /// Namesakes that may do so too, each with why it could not be asked.
    pub unknown: Vec<(String, String)>,
}

impl Running {
    /// Leaves out a namesake that runs from another file.
    pub fn from_file(file: &Path) -> Outcome<Running> {
        let real = fs::canonicalize(file)?;
        let is_it = |path: &Path| is_same_path(path, &real);
        // A tunnel is named after the link that it was started by.
        let mut names = BTreeSet::from_iter(paths::interfaces().unwrap_or_default());
        names.retain(|name| {
            let run = RunFile::open(name).ok().flatten().and_then(|it| it.read());
            run.is_some_and(|run| is_it(&run.config_file))
        });
        names.extend([file, &real].map(name::of_file));

        let mut running = Running::default();
        for name in names {
            let why = match client::status(&paths::find_socket(&name)) {
                Ok(Status { config_file: None, .. }) => "it was not started from a file".to_owned(),
                Ok(status) => {
                    let is_ours = status.config_file.as_deref().is_some_and(is_it);
                    running.tunnels.extend(is_ours.then_some((name, status)));
                    continue;
                }
                Err(ClientError::NotRunning) if !unreachable::is_marked(&name) => continue,
                Err(error) => unreachable::cause(&name, &error),
            };
            running.unknown.push((name, why));
        }
        Ok(running)
    }
}

/// Reloads the tunnel that runs from `file`, and warns of one that is out of reach.
pub fn if_running(file: &Path) -> Outcome {
    reload_all(file)?.iter().for_each(output::warn);
    Ok(())
}

/// The same for an edit that takes access away, which has failed if a tunnel is out of reach.
pub fn to_cut_off(file: &Path) -> Outcome {
    or_fail(file, "the peer is not cut off yet")
}

pub fn to_stop_answering(file: &Path) -> Outcome {
    or_fail(file, "the old key is still answered")
}

fn or_fail(file: &Path, consequence: &str) -> Outcome {
    match reload_all(file)?.pop() {
        Some(missed) => Err(format!("{consequence}, since {missed}").into()),
        None => Ok(()),
    }
}

/// Returns a line for each tunnel that was out of reach.
fn reload_all(file: &Path) -> Outcome<Vec<String>> {
    let Running { tunnels, unknown: mut missed } = Running::from_file(file)?;
    for (name, _) in tunnels {
        match client::reload(&paths::find_socket(&name)) {
            Ok(_) => output::note(format_args!("Reloaded {name}.")),
            // Its hooks are running, and may be who asked for the edit.
            Err(ClientError::Refused(why)) if why == Error::Stopped.to_string() => {
                missed.push((name, "it is starting or stopping".to_owned()));
            }
            Err(error) => {
                // We have just read the same file.
                let is_older = error.to_string().contains("unknown key");
                let advice =
                    if is_older { "\nIt is an older version, so restart it instead." } else { "" };
                let failure = format!("the file was changed, but {name} did not reload: {error}");
                return Err((failure + advice).into());
            }
        }
    }
    let line = |(name, why)| format!("the running {name} was not reloaded: {why}");
    Ok(missed.into_iter().map(line).collect())
}
