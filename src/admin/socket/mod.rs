//! The control socket: reload, and anything that shows names or clients.
