//! What there is to know about a configuration's tunnel, beside its file.

use std::path::Path;

use super::reload::Running;
use super::{Outcome, output, run};
use crate::Status;
use crate::config::name;
use crate::state::State;

pub struct Sources {
    pub name: String,
    /// `None` if a tunnel could not be asked.
    pub is_running: Option<bool>,
    pub status: Option<Status>,
    pub state: Option<State>,
}

impl Sources {
    pub fn of(file: &Path) -> Outcome<Sources> {
        let Running { mut tunnels, unknown } = Running::from_file(file)?;
        for (name, why) in &unknown {
            output::warn(format_args!("the running {name} could not be asked: {why}"));
        }
        let status = tunnels.pop().map(|(_, status)| status);
        let is_running = (status.is_some() || unknown.is_empty()).then_some(status.is_some());
        let name = status.as_ref().map_or(name::of_file(file), |status| status.name.clone());
        let state = State::load(&State::path(&run::state_directory(), &name));
        Ok(Sources { name, is_running, status, state })
    }
}
