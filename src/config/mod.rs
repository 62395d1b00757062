//! The configuration: a TOML file, its drop-ins, then `DNSGATE_SECTION__KEY` variables, then flags.
//!
//! Loading has four steps, which `load` takes in turn:
//!
//! 1. Each source is checked against [`KEYS`] by itself and becomes a layer, so that a problem is reported where it was
//!    written (`file`, `variables`, `layer`, `kind`).
//! 2. The layers are merged into a [`Config`], and each zone is given its kind (`merged`, `zone_kind`).
//! 3. The rules that span keys are applied (`validate`, `names`).
//! 4. Each problem is put into words, with its file and line or its variable (`problem`, `report`).

mod backend;
mod derived;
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
