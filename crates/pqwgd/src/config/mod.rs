//! The configuration file: wg-quick's format, with additions.
//!
//! ```
//! use pqwgd::config::Config;
//!
//! let text = "
//!     [Interface]
//!     PrivateKey = l3-mlkem768:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=
//!     Address = 10.0.0.1/24
//!     ListenPort = 51820
//! ";
//! let config = Config::parse(text.as_bytes(), ".")?;
//! assert_eq!(config.interface.listen_port, Some(51820));
//! # Ok::<(), pqwgd::config::Error>(())
//! ```

pub(crate) mod backup;
pub(crate) mod compare;
mod consistency;
mod document;
pub(crate) mod editor;
mod endpoint;
mod error;
mod escape;
mod export;
#[cfg(feature = "cli")]
mod freed;
pub(crate) mod invitation;
pub(crate) mod key_edits;
pub(crate) mod keys;
mod limits;
mod model;
pub(crate) mod name;
mod net;
mod own_keys;
mod parser;
pub(crate) mod prefixes;
pub(crate) mod save;
mod settings;
mod syntax;
mod text;
pub(crate) mod time;
pub(crate) mod validate;
mod values;
#[cfg(feature = "cli")]
pub(crate) mod wireproxy;
pub(crate) mod writer;

use std::path::Path;

pub use endpoint::Endpoint;
pub use error::{Error, Warning};
pub(crate) use escape::Escaped;
pub use model::{Config, Destination, Gateway, Interface, Peer, Table};
pub use net::Address;
use parser::{Parser, Purpose};
pub(crate) use text::Text;

pub(crate) const DEFAULT_PORT: u16 = 51820;

impl Config {
    /// Reads a file, with the files that it includes and the key files that it names.
    ///
    /// Of a Classic McEliece `PublicKeyFile`, only the header line is read now. The rest is read
    /// and checked when a handshake needs it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Parser::new(Purpose::Run).load(path.as_ref())?.config)
    }

    /// Like [`Config::load`], but also checks every key file in full, as `pqwgd check` does.
    pub fn load_verified(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(Parser::new(Purpose::Verify).load(path.as_ref())?.config)
    }

    /// Reads a file's contents from memory. Relative paths in it start at `folder`.
    pub fn parse(contents: &[u8], folder: impl AsRef<Path>) -> Result<Self, Error> {
        let text = Text::read(contents, contents.len(), limits::FILE)?;
        Ok(Parser::new(Purpose::Run).parse(text, None, folder.as_ref())?.config)
    }
}
