//! Edits of the private keys in `[Interface]`. No key file is ever overwritten.

use pqwg_core::{PrivateKey, Suite};

use super::editor::{FileEditor, key_file_name};
use super::settings::Setting;
use super::syntax::Line;
use super::text::Text;
use super::{Error, writer};

const PRIVATE: &str = ".key";

impl FileEditor {
    /// Adds, replaces or removes a suite's key, inline.
    pub fn set_private_key(&mut self, suite: Suite, key: Option<&PrivateKey>) {
        let value = writer::secrets(key.map(PrivateKey::expose_text));
        self.replace_private_key(suite, Setting::PrivateKey, value);
    }

    /// Gives a suite a new key. It goes inline only if all the owner's keys are.
    pub fn add_private_key(&mut self, key: &PrivateKey) -> Result<(), Error> {
        let lines = self.key_lines();
        if !lines.is_empty() && lines.iter().all(|(line, _)| !is_file(line)) {
            self.set_private_key(key.suite(), Some(key));
            return Ok(());
        }
        let name = key_file_name(key.public_key().fingerprint(), PRIVATE);
        let path = self.write_key_file(&name, &Text::from_iter([&*key.expose_text(), "\n"]))?;
        self.replace_private_key(key.suite(), Setting::PrivateKeyFile, writer::lines([path]));
        Ok(())
    }

    /// The same, and the key that the suite had becomes its newest old one.
    #[cfg(feature = "cli")]
    pub fn rotate_private_key(&mut self, key: &PrivateKey) -> Result<(), Error> {
        let (lines, interface) = (self.key_lines(), &self.config().interface);
        let former = interface
            .private_key(key.suite())
            .filter(|it| !interface.old_private_keys.contains(it));
        let former = lines.iter().rfind(|(_, key)| Some(key) == former);
        self.add_private_key(key)?;
        if let Some((line, _)) = former {
            let end = lines.iter().map(|(line, _)| line.span.end).max().unwrap_or_default();
            let setting =
                if is_file(line) { Setting::OldPrivateKeyFile } else { Setting::OldPrivateKey };
            let (document, _) = self.interface_block();
            let value = Text::from_iter([document.value(line)]);
            document.replace([], end, setting, vec![value]);
        }
        Ok(())
    }

    /// Removes a key, old or not, with its file if we wrote that.
    #[cfg(feature = "cli")]
    pub fn remove_private_key(&mut self, key: &PrivateKey) {
        for (line, _) in self.key_lines().into_iter().filter(|(_, other)| other == key) {
            let (document, _) = self.interface_block();
            let path = is_file(&line).then(|| document.value(&line).to_owned());
            document.replace([&line], line.span.end, Setting::PrivateKey, Vec::new());
            self.discard_if_ours(
                path.as_deref(),
                key_file_name(key.public_key().fingerprint(), PRIVATE),
            );
        }
    }

    #[cfg(feature = "cli")]
    pub fn set_upgrade(&mut self, suite: Option<Suite>) {
        let (document, block) = self.interface_block();
        let after = block.entries(Setting::KeyUpdates).last().map_or(block.end(), |it| it.span.end);
        document.replace(
            block.entries(Setting::UpgradeTo),
            after,
            Setting::UpgradeTo,
            writer::lines(suite),
        );
    }

    fn replace_private_key(&mut self, suite: Suite, setting: Setting, value: Vec<Text>) {
        let is_current =
            |line: &Line| line.setting.is_some_and(|it| it.stands_for(Setting::PrivateKey));
        let mut lines = self.key_lines();
        lines.retain(|(line, _)| is_current(line));
        let (document, block) = self.interface_block();
        let end = lines.last().map_or(block.end(), |(line, _)| line.span.end);
        let in_suite = lines.iter().filter(|(_, key)| key.suite() == suite);
        document.replace(in_suite.map(|(line, _)| line), end, setting, value);
    }

    /// Each line that gives a private key: the old ones, and then the others.
    fn key_lines(&mut self) -> Vec<(Line, PrivateKey)> {
        let (_, block) = self.interface_block();
        let lines = block.entries(Setting::OldPrivateKey).chain(block.entries(Setting::PrivateKey));
        let keys = self.parsed.old_private_keys.iter().chain(&self.parsed.private_keys);
        lines.cloned().zip(keys.map(|(_, key)| key.clone())).collect()
    }
}

fn is_file(line: &Line) -> bool {
    matches!(line.setting, Some(Setting::PrivateKeyFile | Setting::OldPrivateKeyFile))
}
