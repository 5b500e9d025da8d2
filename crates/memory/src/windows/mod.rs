//! Guest RAM on a Windows host: enough to boot, capture and restore a bare guest.

mod restore;
#[cfg(test)]
mod tests;
mod tracker;

pub use restore::Restored;
pub use tracker::RamTracker;
