//! A peer's configured endpoints.

use super::Path;

/// In order of preference. Each has the addresses of one name, which rank alike.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Endpoints(pub Vec<Vec<Path>>);

impl Endpoints {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_list(&self) -> bool {
        self.0.len() > 1
    }

    pub fn paths(&self) -> impl Iterator<Item = Path> {
        self.0.iter().flatten().copied()
    }

    pub fn contains(&self, path: Path) -> bool {
        self.rank(path) < self.0.len()
    }

    /// The lower, the better. An address that the peer has roamed to comes after all.
    pub fn rank(&self, path: Path) -> usize {
        let has_it = |paths: &Vec<Path>| paths.iter().any(|it| it.has_endpoint_of(path));
        self.0.iter().position(has_it).unwrap_or(self.0.len())
    }

    pub fn preferred_to(&self, path: Path) -> Vec<Path> {
        self.0[..self.rank(path)].concat()
    }

    /// `first`, and then the others in order.
    pub fn starting_with(&self, first: Option<Path>) -> Vec<Path> {
        let is_other = |path: &Path| first.is_none_or(|first| !first.has_endpoint_of(*path));
        first.into_iter().chain(self.paths().filter(is_other)).collect()
    }
}
