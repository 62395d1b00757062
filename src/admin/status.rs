//! The status document, served at `/status` and on the control socket.
