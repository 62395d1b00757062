//! How the [`Engine`](super::Engine) passes a query between its parts, in the order in which that happens.

mod arrival;
mod asking;
mod ending;
mod refresh;

pub(super) use refresh::Refreshes;
