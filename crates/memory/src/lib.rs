//! Guest RAM: its layout, the three ways to restore it, and which of its pages have changed.
//!
//! RAM is an array of pages, numbered as in snapshots and contiguous in the host's address space.
//! A [`Layout`] says where in the guest's address space each part appears. A [`Ram`] is made with
//! its final mapping, and offers no way to change it.

mod gate;
mod hint;
mod journal;
mod layout;
#[cfg(target_os = "linux")]
mod linux;
mod page_set;
mod plan;
mod ram;
mod restore;
#[cfg(windows)]
mod windows;

pub use gate::{DeviceAccess, Fallback, RestoreMode, gate};
pub use hint::Hint;
pub use journal::JournalAt;
pub use layout::{Attributes, GROWTH_STEP, HOLE, Layout, LayoutError, Span, Zone};
#[cfg(target_os = "linux")]
use linux as sys;
#[cfg(target_os = "linux")]
pub use linux::{WorkingSet, check_address_space, check_userfaultfd};
pub use page_set::PageSet;
pub use plan::{COPY_BUDGET, Plan};
pub use ram::{GuestMemory, Ram};
pub use restore::{Pager, Restore, Restored};
pub use sys::History;
#[cfg(windows)]
use windows as sys;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error(transparent)]
    Snapshot(#[from] ramet_snapshot::Error),
    #[error("cannot {action}: {error}")]
    Host { action: &'static str, error: std::io::Error },
    #[error(
        "ondemand needs userfaultfd, which is not permitted here ({0}); get access to \
         /dev/userfaultfd (sudo setfacl -m u:$USER:rw /dev/userfaultfd), or use --restore-mode mmap"
    )]
    Userfaultfd(std::io::Error),
    #[error("{name} holds {found} pages, where the snapshot's memory has {expected}")]
    WrongSize { name: String, found: u64, expected: u64 },
    #[error("the snapshot's memory is too scattered to map")]
    Scattered,
}

/// For `map_err`: says what the host refused.
fn host<E: Into<std::io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |error| Error::Host { action, error: error.into() }
}
