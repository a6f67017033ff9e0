//! The private parsers that the fuzz targets drive.

pub use crate::api::metrics::http::{MAX_REQUEST, route};
pub use crate::api::uapi::request::Parser;
pub use crate::cli::privsep::messages::read_call;
pub use crate::config::keys::read_private_key;
pub use crate::datapath::fuzzing::run_frame;
pub use crate::host::dns_query::Query;
