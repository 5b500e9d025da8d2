//! All the sandboxes of one server. Whatever calls the manager here may block.
//!
//! The manager knows what state each VM is in. The server adds what is E2B's: ids, tokens,
//! deadlines, metadata and limits. The files below build on each other in the order listed.

// The set of sandboxes, and the limits on it.
mod registry;
// What a VM's state means for its sandbox.
mod status;
// What each VM is granted.
mod grants;
// What clients do.
mod create;
mod lifecycle;
// What the server does unasked.
mod timeouts;
// Start-up.
mod adoption;

pub use registry::Sandboxes;
pub use status::{Described, Status};
