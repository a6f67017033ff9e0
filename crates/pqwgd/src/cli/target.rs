//! A tunnel as `up` and `down` take it: by its name, or by its file.

use std::path::{Path, PathBuf};

use crate::config::name;

/// Where wg-quick looks, in its order.
#[cfg(target_os = "linux")]
const FOLDERS: &[&str] = &["/etc/wireguard"];
#[cfg(not(target_os = "linux"))]
const FOLDERS: &[&str] =
    &["/etc/wireguard", "/usr/local/etc/wireguard", "/opt/homebrew/etc/wireguard"];

#[derive(Clone, Debug)]
pub struct Target {
    pub name: String,
    file: Option<PathBuf>,
}

impl Target {
    pub fn parse(text: &str) -> Result<Target, String> {
        let file = (text.ends_with(".conf") || text.contains('/')).then(|| PathBuf::from(text));
        let name = file.as_deref().map_or(text.to_owned(), name::of_file);
        name::check(&name).map_err(|rule| rule.to_string())?;
        Ok(Target { name, file })
    }

    pub fn is_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn file(&self) -> PathBuf {
        let in_folder = |folder: &&str| Path::new(folder).join(format!("{}.conf", self.name));
        let found = || FOLDERS.iter().map(in_folder).find(|file| file.exists());
        self.file.clone().or_else(found).unwrap_or_else(|| in_folder(&FOLDERS[0]))
    }
}
