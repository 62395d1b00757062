//! One question's life upstream. [`step`] holds the rules, [`denial`] those for believing an NXDOMAIN, and [`table`] the
//! flights, their clients and their timers.

mod classify;
mod denial;
mod event;
mod failures;
mod recent;
mod step;
mod structure;
mod table;
#[cfg(test)]
mod tests;

pub(super) use classify::{Classifier, ReplyContext};
pub(super) use denial::{as_nxdomain, is_denial};
pub(super) use event::{Confidence, Event, Resolution, Step};
pub(super) use failures::Failures;
pub(super) use step::Purpose;
pub(super) use table::{Flights, Waiter};
