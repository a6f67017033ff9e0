//! `key rotate`, `list` and `retire`.

mod list;
mod retire;
mod rotate;
mod usage;

use std::path::PathBuf;

use pqwg_core::Suite;

pub use list::list;
pub use retire::retire;
pub use rotate::rotate;

use super::target::Target;
use super::{Outcome, keys, output, unreachable};
use crate::api::uapi::client::{self, ClientError};
use crate::api::uapi::paths;
use crate::config::{Config, Escaped, backup};

pub fn print_public(target: &Target, suite: Suite) -> Outcome {
    let file = file_of(target)?;
    let config = backup::load(&file, Config::load)?;
    let key = config.interface.all_private_keys().rfind(|key| key.suite() == suite);
    let key = key.ok_or_else(|| format!("{} has no {suite} key", Escaped(file.display())))?;
    output::print(keys::public_key(key, "the").to_file())
}

/// The file that the tunnel runs from, or else would.
fn file_of(target: &Target) -> Outcome<PathBuf> {
    if target.is_file() {
        return Ok(target.file());
    }
    let name = &target.name;
    match client::status(&paths::find_socket(name)) {
        Ok(status) => Ok(status.config_file.ok_or_else(|| {
            format!("{name} was not started from a file, so pqwgd has no keys to edit; start it with `pqwgd up`")
        })?),
        Err(ClientError::NotRunning) if !unreachable::is_marked(name) => Ok(target.file()),
        Err(error) => Err(format!("{name}: {}", unreachable::cause(name, &error)).into()),
    }
}
