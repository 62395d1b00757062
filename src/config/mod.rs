//! The configuration: a TOML file, then `DNSGATE_SECTION__KEY` variables, then flags.

mod backend;
mod load;
mod schema;
mod zone;

pub use backend::BackendSpec;
pub use load::Source;
pub use schema::*;
pub use zone::{ConsulConfig, ZoneConfig};
