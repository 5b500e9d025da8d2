//! What every part of the control plane shares: names, the API's error, and fail points.
#![warn(missing_docs)]

mod advice;
mod error;
mod failpoint;
mod id;
mod name;

pub use advice::{Advice, Setting};
pub use error::{Context, Error, ErrorKind, Result, describe, found};
pub use failpoint::failpoint;
pub use id::{Id, random_bytes};
pub use name::Name;
