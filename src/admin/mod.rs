//! The read-only HTTP routes and the control socket. They only carry what [`crate::observe`] shows.

pub mod http;
mod pages;
pub mod socket;
