//! Guest RAM on a Linux host.

mod history;
mod mapping;
mod on_demand;
mod pagemap;
mod restore;
mod userfault;

pub use history::History;
pub(crate) use mapping::Mapping;
pub use mapping::check_address_space;
pub use on_demand::check_userfaultfd;
