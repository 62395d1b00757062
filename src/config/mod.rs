//! The configuration: a TOML file, its drop-ins, then `DNSGATE_SECTION__KEY` variables, then flags.
//!
//! Each source is checked against [`KEYS`] by itself, so that a problem is reported where it was written. figment
//! then merges the sources into a [`Config`], and the rules that span keys are applied.

mod backend;
mod digest;
mod drop_in;
mod file;
mod keys;
mod kind;
mod last_good;
mod layer;
mod load;
mod merged;
mod names;
mod own_folder;
mod problem;
mod report;
mod schema;
mod secret;
mod spelling;
mod table;
mod validate;
mod variables;
mod warnings;
mod zone_kind;

pub use backend::BackendSpec;
pub use keys::KEYS;
pub use last_good::LastGood;
pub use load::{Loaded, Source};
pub use schema::*;
pub use secret::is_pasted_secret;
