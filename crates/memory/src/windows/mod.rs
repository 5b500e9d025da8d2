//! Guest RAM on a Windows host: enough to boot, capture and restore a bare guest.

mod history;
mod mapping;
mod restore;

pub use history::History;
pub(crate) use mapping::Mapping;

fn unsupported(action: &'static str) -> crate::Error {
    crate::host(action)(std::io::Error::new(std::io::ErrorKind::Unsupported, "not on Windows"))
}
