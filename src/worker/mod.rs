//! One thread a core, moving bytes for its engine.

mod handle;

pub use handle::{Command, Handle, Subscription, Tap};
