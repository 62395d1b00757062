//! The only `unsafe` code: system calls that no crate wraps as we need them.

pub mod alarm;
pub mod readable;
pub mod steering;
pub mod systemd;
pub mod udp;
