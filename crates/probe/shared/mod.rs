//! What the guest and its client must agree on. Both compile this source.

pub mod arena;
pub mod command;
pub mod pattern;
pub mod work;
