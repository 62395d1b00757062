//! The rig's own servers. Each runs as a process, so that it can be pinned, timed and signalled.

pub mod backend;
pub mod relay;
pub mod replay;
