//! What whoever asks for a reload should hear about the new file.

use serde::{Deserialize, Serialize};

use crate::config::{Config, Interface, compare};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Review {
    pub warnings: Vec<String>,
    /// Of `[Interface]`, without its keys.
    pub changed_settings: Vec<String>,
}

#[derive(Default)]
pub(super) struct Reviewer {
    started_with: Option<Interface>,
    applied: Option<Interface>,
    staged: Option<Interface>,
    pub latest: Review,
}

impl Reviewer {
    pub fn stage(&mut self, config: &Config) {
        let new = config.interface.without_keys();
        let mut warnings: Vec<_> = config.warnings().iter().map(ToString::to_string).collect();
        let first = self.started_with.get_or_insert_with(|| new.clone());
        for setting in compare::needing_restart(first, &new) {
            let warning = format!("{setting} has changed, and takes effect at the next start");
            tracing::warn!("{warning}");
            warnings.push(warning);
        }
        let changed = self.applied.as_ref().map(|old| compare::reloaded(old, &new));
        self.latest = Review { warnings, changed_settings: changed.unwrap_or_default() };
        self.staged = Some(new);
    }

    pub fn commit(&mut self) {
        self.applied = self.staged.take();
    }
}
