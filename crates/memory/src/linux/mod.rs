//! Restoring, capturing and rewinding guest RAM on a Linux host.

mod changes;
mod mapped_snapshot;
mod on_demand;
mod pagemap;
mod restore;
mod rewind;
#[cfg(test)]
mod tests;
mod tracker;
mod userfault;
mod working_set;

pub use on_demand::check_userfaultfd;
pub use restore::Restored;
pub use tracker::RamTracker;
pub use working_set::WorkingSet;
