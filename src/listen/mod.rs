//! The clients' side of the sockets: which ones are [`Listening`], how many [`connections`] they may have, and the
//! [`ClientStream`] that lets one loop serve TCP and TLS alike.

mod bind;
mod caps;
pub mod connections;
pub mod framing;
mod listening;
mod stream;
mod tuning;

pub use caps::ConnectionLimits;
pub use listening::Listening;
pub use stream::{Accepted, ClientStream, TlsStream};
