//! The way into the emulated host, and what crosses it.
//!
//! Each call is one connection to a new `ramet __service` process in there.

pub mod call;
pub mod connector;
pub mod tunnel;
