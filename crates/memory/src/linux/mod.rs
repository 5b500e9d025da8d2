//! Guest RAM on a Linux host.

mod history;
mod mapping;
mod on_demand;
mod origin;
mod pagemap;
mod restore;
mod userfault;
mod working_set;

pub use history::History;
pub(crate) use mapping::Mapping;
pub use mapping::check_address_space;
pub use on_demand::check_userfaultfd;
pub use working_set::WorkingSet;
