//! Guest RAM on a Windows host: enough to boot, capture and restore a bare guest.

mod history;
mod restore;

pub use history::History;
pub use restore::Restored;
