//! When guest memory is registered with the hypervisor: all before the guest runs, or lazily.
//!
//! [`plan`] decides which ranges may wait for their first touch, and [`Registry`] carries that out.
//! It takes a hypervisor that can retry any access, which KVM cannot.
//! `docs/internals/lazy-registration.md` has the rules.

mod options;
mod plan;
mod registry;
mod report;

pub use options::{LOW_PREFIX, Options, Registration};
pub use plan::{Eager, Origin, Piece, plan};
pub use registry::{CHUNK, Mapper, Registry};
pub use report::{Cost, Report};
