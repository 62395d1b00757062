//! The I/O around the [model of a backend](crate::backend).
//!
//! The [`monitor`] keeps what is known of each [`zone`] of the [`plan`]. Each backend of a zone has a
//! [task](backend_task) that runs its health [`round`]s, on a [`schedule`] or at a worker's request. A round sends the
//! [`probe`]s, reads the agent's API, and has any failure [`explain`]ed. What the zone then knows is published as a
//! [`report`], which also says which agent to ask.

mod backend_task;
mod change_log;
mod election;
mod explain;
mod implied_api;
mod monitor;
mod pace;
pub(super) mod plan;
mod probe;
mod report;
mod round;
mod schedule;
pub(super) mod zone;

pub use monitor::{Monitor, survey};
pub use plan::{Plan, prepare};
pub use report::{ZoneReport, ZoneReports, agent_of};
