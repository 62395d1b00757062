//! The gateway before built-in backends.
